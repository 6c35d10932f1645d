"""Prefill in other processes: a decode process asks over HTTP, and pulls the pages with JAX's transfer."""
