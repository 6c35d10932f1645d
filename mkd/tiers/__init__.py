"""Where prompt pages are kept outside the pools: host memory, and a store. Nothing here calls JAX."""
