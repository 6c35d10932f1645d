"""The host loop. `request`, `allocator`, `holding` and `scheduler` never import JAX."""
