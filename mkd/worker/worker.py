"""One phase on its devices: its weights, its cache, and the steps that change that cache.

A step has up to four parts, which follow each other on the device: the model, steering, the updates to
recurrent state of a row's several tokens, and a drafter.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import PartitionSpec

from mkd.backends.deferred import Packed
from mkd.base import cache_folder
from mkd.base.arithmetic import bucket_for
from mkd.cache.kv_cache import Cache
from mkd.model.weights import Weights
from mkd.phase.sharding import place
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.work import Outcomes, Prediction, Row, RowSteering, Step
from mkd.worker import compiled, layout
from mkd.worker.device_cache import DeviceCache
from mkd.worker.meter import Meter


@dataclass
class Launched:
    """A step on the device. Its output is final once it has been finished."""

    step: Step
    inputs: np.dtype  # the layout of the words
    words: np.ndarray
    previous: jax.Array
    output: compiled.Output


class Worker:
    """It pads each step to one of a few shapes, so that compilation is bounded."""

    def __init__(
        self,
        weights: Weights,
        packed: Weights | Packed,
        sizes: Sizes,
        integrity: str,
        meter: Meter,
        drafter: Weights | None = None,
    ) -> None:
        """`packed` is `weights` as the step takes them."""
        self.weights, self.packed = weights, packed
        self._setup, self._sizes, self._integrity, self._meter = weights.setup, sizes, integrity, meter
        self._own = DeviceCache(weights, 0, sizes, integrity)
        self._drafter = DeviceCache(drafter, self._own.groups.stop, sizes, integrity) if drafter else None
        self.caches = [self._own, *filter(None, [self._drafter])]
        shape = drafter and drafter.setup.config.drafter
        self._taps = shape.taps if shape else ()
        self._borrowed = {name: weights.outer[name] for name in (shape.borrowed if shape else ())}
        self._groups = sizes.groups(self._setup.phase)
        self._heights = sizes.decode_heights
        # Random draws nearly double a tiny step's compilation, so they are left out until first needed.
        self._draws = False
        self._kinds_launched: set[Hashable] = set()
        self._zeros: dict[Hashable, jax.Array] = {}
        nothing = np.zeros(sizes.carried_shape, np.int32)
        self._carried = place(nothing, (drafter or weights).setup.mesh, PartitionSpec())

    @property
    def cache(self) -> Cache:
        """The model's own."""
        return self._own.cache

    def cache_of(self, group: int) -> DeviceCache:
        return next(cache for cache in self.caches if group in cache.groups)

    def reset(self) -> None:
        for cache in self.caches:
            cache.reset()

    def undo_last_step(self) -> None:
        """With the old stamps, the slots that it wrote count as unwritten, and it can be run again.

        That does not hold for recurrent state.
        """
        for cache, stamps in zip(self.caches, self.stamps_before_last_step, strict=True):
            cache.stamps = stamps

    def warm_up(self, *, with_steering: bool = True) -> None:
        """Run each shape once on nothing but padding, which changes no page."""
        self._draws, phase, sizes = True, self._setup.phase, self._sizes
        for shape in sizes.step_shapes(phase):
            for drafts in sizes.drafts_made(phase, *shape):
                launched = self._run(Step(phase, (), drafts), *shape)
                if with_steering and (phase == "prefill" or shape[1] in (1, sizes.draft_tokens + 1)):
                    self._steer(launched, [])
                self._settle(launched)
                self._draft(launched)

    def launch(self, step: Step) -> Launched:
        """A step that is steered must then be finished."""
        rows, sizes = step.rows, self._sizes
        longest = max(len(row.tokens) for row in rows)
        if step.phase == "prefill":
            width = bucket_for(longest, sizes.prefill_widths)
            height = 1 if len(rows) == 1 else sizes.prefill_rows(width)
        elif step.is_of_known_tokens:
            height, width = 1, sizes.decode_chunk
        else:
            height, width = (
                bucket_for(len(rows), self._heights),
                1 if longest == 1 else sizes.draft_tokens + 1,
            )
        self._draws = self._draws or any(row.draw for row in rows)
        self.count_checks(rows, range(len(self._groups)))
        launched = self._run(step, height, width)
        if not step.is_steered:
            self.finish(launched, [])
        return launched

    def finish(self, launched: Launched, steerings: Sequence[RowSteering | None]) -> None:
        if any(steerings):
            self._steer(launched, steerings)
        self._settle(launched)
        self._draft(launched)
        if not launched.step.is_of_known_tokens:  # which may come between a step that chooses and the next
            self._carried = launched.output.carried
        launched.output.results.copy_to_host_async()

    def outcomes(self, launched: Launched) -> Outcomes:
        return self._outcomes(launched.step.rows, launched.output.results, launched.output.logits)

    def count_checks(self, rows: Sequence[Row], groups: Sequence[int]) -> None:
        if self._integrity != "off":
            self._meter.pages_checked += sum(
                len(self._groups[group].needed(row.start, row.start + len(row.tokens), self._sizes.page_size))
                for row in rows
                for group in groups
            )

    def _run(self, step: Step, height: int, width: int) -> Launched:
        sizes, own = self._sizes, self._own
        inputs = layout.inputs_layout(step.phase, len(self._groups), sizes.table_width, width)
        words, before = layout.write_inputs(step.rows, height, inputs), [one.stamps for one in self.caches]
        run = compiled.step(self._setup, own.specs, inputs, self._draws, self._taps)
        with self._compiling(run, height):
            output = own.change(run, weights=self.packed, words=words, previous=self._carried)
        self.stamps_before_last_step = before
        return Launched(step, inputs, words, self._carried, output)

    def _steer(self, launched: Launched, steerings: Sequence[RowSteering | None]) -> None:
        output, mesh, vocab = launched.output, self._setup.mesh, self._setup.config.vocab
        height, (choices,) = len(launched.words), launched.inputs["forced"].shape

        def placed(array: np.ndarray | jax.Array) -> jax.Array:
            return array if isinstance(array, jax.Array) else place(array, mesh, PartitionSpec())

        def zeros(dtype: type) -> jax.Array:
            if (height, dtype) not in self._zeros:
                self._zeros[height, dtype] = placed(np.zeros((height, vocab), dtype))
            return self._zeros[height, dtype]

        steering = jax.tree.map(placed, layout.write_steering(steerings, (height, choices, vocab), zeros))
        steer = compiled.steering(
            self._setup, self._sizes.page_size, launched.inputs, self._draws, self._integrity
        )
        with self._compiling(steer, height):
            self._own.stamps, results, carried = steer(
                self.stamps_before_last_step[0], launched.words, launched.previous, *output[:2], steering
            )
        launched.output = output._replace(results=results, carried=carried)

    def _settle(self, launched: Launched) -> None:
        if not (updates := launched.output.updates):
            return
        settle = compiled.settling(self._setup, self._own.specs, *launched.inputs["forced"].shape)
        with self._compiling(settle, len(launched.words)):
            self._own.change(settle, updates=updates, results=launched.output.results)
        launched.output = launched.output._replace(updates=None)

    def _draft(self, launched: Launched) -> None:
        if not (drafter := self._drafter):
            return
        step, output, mesh = launched.step, launched.output, drafter.weights.setup.mesh
        draws = self._draws and step.drafts > 0
        draft = compiled.drafting(step.phase, mesh, drafter.specs, launched.inputs, draws, step.drafts)
        with self._compiling(draft, len(launched.words)):
            results, carried, _ = drafter.change(
                draft,
                weights=drafter.weights,
                borrowed=self._borrowed,
                words=launched.words,
                previous=launched.previous,
                results=output.results,
                states=output.states,
            )
        launched.output = output._replace(results=results, carried=carried, states=None)

    @contextlib.contextmanager
    def _compiling(self, *kind: object) -> Iterator[None]:
        """Opening the compilation cache is too slow for every step, and only a new kind of call needs it."""
        with contextlib.nullcontext() if kind in self._kinds_launched else cache_folder.on_disk():
            yield
        self._kinds_launched.add(kind)

    def _outcomes(self, rows: Sequence[Row], results: jax.Array, logits: jax.Array) -> Outcomes:
        choices = logits.shape[1] if logits.ndim == 3 else 1
        outcomes, saturated = layout.read_results(np.asarray(results), choices, rows, self._setup.phase)
        self._meter.saturated_values += saturated
        for index, (row, outcome) in enumerate(zip(rows, outcomes, strict=True)):
            if row.wants_logits and isinstance(outcome, Prediction):
                by_choice = np.atleast_2d(np.asarray(logits)[index])
                outcomes[index] = outcome._replace(logits=by_choice[: len(outcome.tokens)])
        return outcomes
