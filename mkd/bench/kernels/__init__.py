"""Checks and times the Hopper kernels on random data. `runner.run` is the entry point."""
