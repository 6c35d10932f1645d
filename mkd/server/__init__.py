"""The engine behind an OpenAI-compatible endpoint. Needs the `serve` extra."""
