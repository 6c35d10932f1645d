"""The host loop: which request runs next, and on which pages. Nothing here uses JAX."""
