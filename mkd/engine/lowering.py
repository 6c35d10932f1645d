"""An engine's own steps, lowered with shapes in place of data, for devices that need not be present."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mkd.backends.native.arena import Arena
from mkd.base import jax_settings
from mkd.cache.groups import cache_groups
from mkd.cache.kv_cache import abstract_cache
from mkd.checkpoint.loader import abstract_weights
from mkd.engine.options import Options
from mkd.engine.sizing import DEFAULT_CHUNK
from mkd.phase.phase_setup import Setup
from mkd.scheduler.sizes import LARGEST_BATCH, Sizes
from mkd.worker import compiled, layout
from mkd.worker.stacking import packed

_PAGES = 16384  # the pool's size changes no kernel


class StepsWithoutData:
    """As an engine with the default options and this `max_context` runs them, once it has warmed up."""

    def __init__(self, setup: Setup, max_context: int, pages: int = _PAGES) -> None:
        self._setup, self._whole = setup, NamedSharding(setup.mesh, PartitionSpec())
        chunk = min(DEFAULT_CHUNK["accelerator"], max_context)
        self._sizes = Sizes(
            Options.page_size,
            pages,
            pages,
            max_context,
            Options.max_batch,
            chunk,
            1,
            has_few_shapes=True,
            token_ways=setup.token_ways,
            cache_groups=cache_groups(setup.config),
        )
        weights = abstract_weights(setup)
        self._weights = packed(weights, Arena([])) if setup.phase == "decode" else weights
        self._cache = abstract_cache(setup, self._sizes.group_pages(setup.phase), self._sizes.page_size, {})

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The rows, and tokens a row, of each step that warming up compiles."""
        return self._sizes.step_shapes(self._setup.phase)

    @property
    def arrays_passed(self) -> int:
        return len(jax.tree.leaves((self._cache, self._others(1, 1))))

    @jax_settings.traceable
    def lower(self, rows: int, tokens: int = 1) -> jax.stages.Lowered:
        mesh, structure = self._setup.mesh, jax.tree.structure(self._cache)
        specs = compiled.specs_of(self._cache)
        inputs = self._inputs(tokens)
        step = compiled.step(self._setup.phase, mesh, specs, inputs, draws=True)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return step.lower(
                *compiled.FlatCache.of(self._cache), structure, Options.integrity, self._others(rows, tokens)
            )

    def _inputs(self, tokens: int) -> np.dtype:
        return layout.inputs_layout(
            self._setup.phase, len(self._cache.groups), self._sizes.table_width, tokens
        )

    def _others(self, rows: int, tokens: int) -> dict[str, Any]:
        words = layout.write_inputs([], rows, self._inputs(tokens))
        return {
            "weights": self._weights,
            "words": jax.ShapeDtypeStruct(words.shape, words.dtype, sharding=self._whole),
            "previous": jax.ShapeDtypeStruct((LARGEST_BATCH,), np.int32, sharding=self._whole),
        }
