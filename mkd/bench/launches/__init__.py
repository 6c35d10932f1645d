"""What a decode step launches on a GPU, read from the compiler on a machine that has none."""
