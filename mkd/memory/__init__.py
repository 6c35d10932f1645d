"""What fits, from shapes alone."""
