"""What every layer needs: argument checks, limits, files and locks."""
