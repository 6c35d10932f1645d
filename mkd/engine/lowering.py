"""An engine's own steps, lowered with shapes in place of data, for devices that need not be present."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mkd.backends.native.arena import Arena
from mkd.base import jax_settings
from mkd.base.arithmetic import ceil_div
from mkd.cache.kv_cache import Cache, abstract_cache
from mkd.checkpoint.loader import abstract_weights
from mkd.engine.options import Options
from mkd.engine.sizing import DEFAULT_BATCH, DEFAULT_CHUNK
from mkd.phase.phase_setup import Setup
from mkd.scheduler.sizes import Sizes
from mkd.steps import UPDATES_SPEC
from mkd.worker import compiled, layout
from mkd.worker.stacking import packed

_PAGES = 16384  # the pool's size changes no kernel
_WHOLE = PartitionSpec()


class StepsWithoutData:
    """As an engine with the default options and this `max_context` runs them, once it has warmed up."""

    def __init__(
        self,
        setup: Setup,
        max_context: int,
        pages: int = _PAGES,
        drafter: Setup | None = None,
        drafts: int = 0,
    ) -> None:
        self._setup, self._drafter = setup, drafter
        chunk, groups = min(DEFAULT_CHUNK["accelerator"], max_context), setup.cache_groups
        with_drafter = groups + (drafter.cache_groups if drafter else ())
        self._sizes = Sizes(
            Options.page_size,
            pages,
            pages,
            max_context,
            DEFAULT_BATCH,
            chunk,
            1,
            has_few_shapes=True,
            token_ways=setup.token_ways,
            prefill_groups=with_drafter,
            decode_groups=with_drafter,
            draft_tokens=drafts,
            draft_batch=DEFAULT_BATCH if drafts else 0,
            drafts_on_device=drafter is not None,
            snapshot_pages=ceil_div(pages, DEFAULT_BATCH),  # about as many slots as in decode
        )
        self._unpacked = weights = abstract_weights(setup)
        self._weights = packed(weights, Arena([])) if setup.phase == "decode" else weights
        self._pages = self._sizes.group_pages(setup.phase)
        self._cache = abstract_cache(setup, self._pages[: len(groups)], self._sizes.page_size, {})
        self._drafting = drafter and drafter.config.drafter

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The rows, and tokens a row, of each step that warming up compiles."""
        return self._sizes.step_shapes(self._setup.phase)

    @property
    def arrays_passed(self) -> int:
        return len(jax.tree.leaves((self._cache, self._weights, self._host_inputs(1, 1))))

    @jax_settings.traceable
    def lower(self, rows: int, tokens: int = 1) -> jax.stages.Lowered:
        setup, taps = self._setup, self._drafting.taps if self._drafting else ()
        specs = compiled.specs_of(self._cache)
        step = compiled.step(setup, specs, self._inputs(tokens), True, taps)
        return _lowered(
            step, setup, self._cache, {"weights": self._weights} | self._host_inputs(rows, tokens)
        )

    @jax_settings.traceable
    def lower_settling(self, rows: int, tokens: int) -> jax.stages.Lowered:
        """The part that gives recurrent state the tokens that stood, after a decode step of several."""
        _, output = self.lower(rows, tokens).out_info
        updates = jax.tree.map(
            lambda spec, part: jax.tree.map(lambda one: self._array(one.shape, one.dtype, spec), part),
            UPDATES_SPEC,
            output.updates,
        )
        settle = compiled.settling(self._setup, compiled.specs_of(self._cache), tokens)
        return _lowered(
            settle, self._setup, self._cache, {"updates": updates, "results": self._results(rows, tokens)}
        )

    @jax_settings.traceable
    def lower_drafter(self, rows: int, tokens: int) -> jax.stages.Lowered:
        """The part that follows a decode step of this shape."""
        assert self._drafter and self._drafting
        setup, drafts = self._drafter, self._sizes.draft_tokens
        cache = abstract_cache(setup, self._pages[-1:], self._sizes.page_size, {})
        draft = compiled.drafting(
            setup.phase, setup.mesh, compiled.specs_of(cache), self._inputs(tokens), True, drafts
        )
        others = {
            "weights": abstract_weights(setup),
            "borrowed": {name: self._unpacked.outer[name] for name in self._drafting.borrowed},
            "results": self._results(rows, tokens),
            "states": self._array(
                (rows, tokens, len(self._drafting.taps) * self._setup.config.hidden), np.float32
            ),
        }
        return _lowered(draft, setup, cache, others | self._host_inputs(rows, tokens))

    def _inputs(self, tokens: int) -> np.dtype:
        return layout.inputs_layout(self._setup.phase, len(self._pages), self._sizes.table_width, tokens)

    def _host_inputs(self, rows: int, tokens: int) -> dict[str, Any]:
        return {
            "words": self._array((rows, self._inputs(tokens).itemsize // 4), np.uint32),
            "previous": self._array(self._sizes.carried_shape, np.int32),
        }

    def _results(self, rows: int, tokens: int) -> jax.ShapeDtypeStruct:
        return self._array((rows, layout.results_layout(tokens).itemsize // 4), np.uint32)

    def _array(
        self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec = _WHOLE
    ) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._setup.mesh, spec))


def _lowered(function: jax.stages.Wrapped, setup: Setup, cache: Cache, others: Any) -> jax.stages.Lowered:
    with jax.sharding.use_abstract_mesh(setup.mesh.abstract_mesh):
        return function.lower(
            *compiled.FlatCache.of(cache), jax.tree.structure(cache), Options.integrity, others
        )
