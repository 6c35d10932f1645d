"""JSON schemas as grammars, which llguidance follows."""
