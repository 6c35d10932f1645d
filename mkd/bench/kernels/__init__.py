"""Checks and times the Pallas kernels on random data. `runner.run` is the entry point."""
