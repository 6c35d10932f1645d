"""What a decode step launches on Hopper GPUs, read from the compiler on a machine that has none."""
