"""How weights and KV are stored."""
