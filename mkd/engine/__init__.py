"""A model, and an engine that serves requests with it."""

from mkd.engine.engine import Engine
from mkd.engine.model import Model

__all__ = ["Engine", "Model"]
