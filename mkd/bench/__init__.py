"""Benchmarks. Each returns plain data, which the command line prints or saves."""
