"""Writing a model in other formats."""
