"""From a source and options to an executable, for this process or for export."""
