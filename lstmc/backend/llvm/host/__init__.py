"""What only the JIT needs: code in this process, the quick call from Python, threads and probes."""
