"""Recipes that differ only in decode compute each prompt once, and pass it on through a temporary store.

The store's own keys decide what is shared, and a page keeps its bits, so this changes no result.
"""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mkd import backends
from mkd.engine import Engine, Model
from mkd.engine.options import Options
from mkd.evaluate.recipes import Recipe
from mkd.model.identity import has_built_in_backends

_MOST_BYTES, _LEAST_BYTES = 16 << 30, 256 << 20
_PATIENCE_SECONDS = 600  # nobody is waiting for a first token


@contextlib.contextmanager
def sharing_prefill(recipes: Sequence[Recipe], options: Mapping[str, Any]) -> Iterator[list[Recipe]]:
    """The same recipes. Those whose prefill is also another's have a store until the block ends."""
    sides = [_prefill_side(recipe, options) for recipe in recipes]
    are_shared = [side is not None and sides.count(side) > 1 for side in sides]
    size = min(shutil.disk_usage(tempfile.gettempdir()).free // 4, _MOST_BYTES)
    if not any(are_shared) or size < _LEAST_BYTES:
        yield list(recipes)
        return
    with tempfile.TemporaryDirectory(prefix="mkd-eval-") as folder:
        store = {"kv_store": folder, "kv_store_size": size, "kv_store_timeout": _PATIENCE_SECONDS}
        yield [
            dataclasses.replace(recipe, temporary_store=store) if is_shared else recipe
            for recipe, is_shared in zip(recipes, are_shared, strict=True)
        ]


def _prefill_side(recipe: Recipe, options: Mapping[str, Any]) -> object:
    """Equal for recipes that may share pages. None where a store is refused, or is not worth its disk."""
    parsed = Options.parse(options)
    if isinstance(recipe.model, Engine) or parsed.kv_store or parsed.prefill_urls or not parsed.prefix_cache:
        return None
    setup, _ = recipe.setups(options)
    if setup.platform != "cpu" or setup.mesh.is_multi_process or not backends.is_built_in(setup.backend):
        return None
    if isinstance(recipe.model, Model):
        weights = recipe.model.prefill_weights
        return id(weights) if has_built_in_backends(weights) else None
    return recipe.model, setup.precision
