"""What fits and how fast it should run, from shapes alone."""
