"""One decoder for every family and both phases."""
