"""A model with pools of its own, serving requests."""

from mkd.engine.engine import Engine

__all__ = ["Engine"]
