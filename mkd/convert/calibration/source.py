"""A source of tensors that calibrates each layer when it is first read."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401  (it loads the BLAS that JAX factorises with, so that it can be limited)
from threadpoolctl import threadpool_limits

from mkd.base import jax_settings
from mkd.checkpoint.source import Source
from mkd.config import GroupedAttention, LatentAttention, Precision
from mkd.convert.calibration import cache
from mkd.convert.calibration.activations import Observed, SampleRun
from mkd.convert.calibration.fitting import STAGES, Expert, Outcome, Target, calibrate_projection
from mkd.convert.calibration.routing import Routing
from mkd.convert.calibration.tokens import evenly
from mkd.formats import Matrix, WeightFormat
from mkd.formats.kv import RotatedKv
from mkd.formats.weights import FourBit, Integer
from mkd.model.inventory import Tensor, inventory

_EXPERTS_AT_ONCE = 3  # rounding is serial, so another's matmuls fill the cores meanwhile
_HELD_OUT_EVERY = 8
_HELD_OUT_RUN = 64  # neighbours are alike, so they are held out together
# BLAS's threads spin after each call, which takes more from XLA's than they save on a small factorisation.
_WIDEST_FOR_ONE_BLAS_THREAD = 2048

# Attention's matrices, by the note that holds their input.
_PROJECTIONS = {
    "attention_input": (
        *("q", "k", "v", "q_down", "kv_down", "index_k", "output_gate"),
        *("delta_q", "delta_k", "delta_v", "delta_gate"),
    ),
    "query_latent": ("q_up", "index_q"),
    "mixed_values": ("o", "delta_o"),
}
_MLPS = [[f"{prefix}{name}" for name in ("gate", "up", "down")] for prefix in ("", "shared_", "expert_")]


class CalibratedSource:
    """Wraps a source, and gives its tensors calibrated.

    Layers must be read in order. `kv_scales` and `report` are complete after the last.
    Where phases hold a matrix alike, it is calibrated once, for the first of `precisions`.
    """

    def __init__(
        self,
        source: Source,
        lossless_format: str,
        rows: np.ndarray,
        precisions: Sequence[Precision],
        steps: int,
    ) -> None:
        self._source, self._precisions, self._steps = source, precisions, steps
        self._adds_balance = not source.config.has_key_balance and any(
            map(self._has_integer_keys, range(source.config.layers))
        )
        self.config = (
            dataclasses.replace(source.config, has_key_balance=True) if self._adds_balance else source.config
        )
        self.kv_scales: dict[str, float] = {}
        self.report: dict[str, Any] = {
            "tokens": rows.size,
            "steps": steps,
            "kept": Counter[str](),
            "error_over_nearest": [],
            "attention_error_over_nearest": [],
            "too_few_tokens": [],
            "keys_are_centred": self.config.has_key_balance,
        }
        # INT8's squared error is under a hundredth of four bits', so beside those it matters little.
        has_four_bit_experts = any(
            isinstance(tensor.format(source.config, precision), FourBit)
            for tensor in inventory(source.config)
            for precision in precisions
            if tensor.is_expert
        )
        self._run = SampleRun(source, lossless_format, rows, may_use_int8=has_four_bit_experts)
        self._is_held_out = np.arange(rows.size) // _HELD_OUT_RUN % _HELD_OUT_EVERY == 2
        self._calibrated: dict[tuple[str, WeightFormat], Matrix] = {}
        self._vectors: dict[str, np.ndarray] = {}

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        if tensor.layer == self._run.layers_done:
            blas_threads = 1 if self.config.hidden <= _WIDEST_FOR_ONE_BLAS_THREAD else None
            with jax.default_matmul_precision("highest"), threadpool_limits(blas_threads, "blas"):
                self._calibrate_layer(self._run.layers_done)
        if tensor.name in self._vectors:
            return [Matrix(self._vectors[tensor.name].ravel())] * len(formats)  # type: ignore[arg-type]
        stored = zip(formats, self._source.read(tensor, formats), strict=True)
        return [self._calibrated.get((tensor.path, format), matrix) for format, matrix in stored]

    def _has_integer_keys(self, layer: int) -> bool:
        name = next(iter(self._source.config.cached(layer)), None)
        if name is None:
            return False
        return any(isinstance(one.cached_format(layer, name), RotatedKv) for one in self._precisions)

    def _calibrate_layer(self, layer: int) -> None:
        observed = self._run.advance()
        with ThreadPoolExecutor(1) as beside:  # it is mostly NumPy, on one core
            cache_fit = beside.submit(jax_settings.running(self._fit_cache), layer, observed)
            self._fit_weights(layer, observed)
        cache_fit.result()

    def _fit_weights(self, layer: int, observed: Observed) -> None:
        self._calibrated = {}
        tensors = {tensor.name: tensor for tensor in inventory(self.config) if tensor.layer == layer}
        for precision in self._precisions:
            outcomes = self._fit_attention(tensors, precision, observed)
            self._report(layer, "attention_error_over_nearest", outcomes)
        for names in (names for names in _MLPS if names[0] in tensors):
            for outcomes in self._fit_mlp([tensors[name] for name in names], observed):
                self._report(layer, "error_over_nearest", outcomes)

    def _fit_cache(self, layer: int, observed: Observed) -> None:
        cached = {name: observed[name] for name in self.config.cached(layer)}
        shape, rope = self.config.layer_configs[layer].attention, self.config.layer_configs[layer].rope
        if self._adds_balance and cached:
            name = next(iter(cached))
            is_grouped = isinstance(shape, GroupedAttention)
            centre, balance = np.zeros_like(cached[name][0]), np.ones_like(cached[name][0])
            if self._has_integer_keys(layer):
                keys = cache.at_far_positions(cached[name], rope, getattr(shape, "kv_rank", 0))
                centre = keys.mean(0)
                if is_grouped:  # a latent is a value too, so its columns keep their sizes
                    balance = cache.balance(keys, cache.at_far_positions(observed["queries"], rope))
            self._vectors = {"key_centre": centre, "key_balance": balance}
            cached[name] = (cached[name] - centre) / balance
        if isinstance(shape, LatentAttention):
            cached["latents"], cached["rotary"] = np.split(cached["latents"], [shape.kv_rank], axis=-1)
        self.kv_scales |= {
            f"{layer}.{name}": cache.fp8_scale(values) for name, values in cached.items() if values.size
        }

    def _fit_attention(
        self, tensors: Mapping[str, Tensor], precision: Precision, observed: Observed
    ) -> list[Outcome]:
        outcomes = []
        for note, names in _PROJECTIONS.items():
            present = [tensors[name] for name in names if name in tensors]
            wanted = {tensor: job for tensor in present if (job := self._job(tensor, precision))[1]}
            if not wanted:
                continue
            fit = evenly(observed[note][~self._is_held_out])
            held_out = evenly(observed[note][self._is_held_out])
            moment = fit.moment()
            for tensor, (stored, format) in wanted.items():
                target = Target(stored.dequantize(), format)
                outcomes.append(calibrate_projection(target, fit, held_out, moment, self._steps))
                self._keep(tensor, format, outcomes[-1].matrices[0])
        return outcomes

    def _fit_mlp(self, tensors: Sequence[Tensor], observed: Observed) -> list[list[Outcome]]:
        """For the gate, up and down matrices, or stacks of them. By precision, and then by expert."""
        stored, recipes = self._mlp_jobs(tensors)
        if not recipes:
            return []
        is_routed = tensors[0].is_expert
        activation = self.config.layer_configs[tensors[0].layer or 0].feed_forward.activation
        stacks = jax.tree.map(lambda array: array if is_routed else array[None], stored)
        routing = Routing(observed, self._is_held_out, stacks[0].shape[0] if is_routed else None)

        @jax_settings.running
        def calibrate(index: int) -> tuple[list[Outcome], bool]:
            with jax.default_matmul_precision("highest"):  # each thread has its own
                weights = _dequantized(jax.tree.map(lambda array: array[index], stacks))
                effort = routing.effort(index, self._steps)
                expert = Expert(weights, activation, *routing.tokens(index), routing.prior, effort)
                found = map(expert.calibrate, recipes)
                on_host = [one._replace(matrices=jax.device_get(one.matrices)) for one in found]
            return on_host, expert.has_enough_tokens

        with ThreadPoolExecutor(_EXPERTS_AT_ONCE) as threads:
            results = list(threads.map(calibrate, range(stacks[0].shape[0])))
        outcomes: list[list[Outcome]] = [[] for _ in recipes]
        for index, (by_recipe, has_enough_tokens) in enumerate(results):
            for outcome, so_far in zip(by_recipe, outcomes, strict=True):
                so_far.append(outcome)
                if not has_enough_tokens:
                    starved = {"layer": tensors[0].layer, "expert": index, "tokens": routing.count(index)}
                    self.report["too_few_tokens"].append(starved)
        join = (lambda *arrays: np.stack(arrays)) if is_routed else (lambda array: array)
        for formats, by_expert in zip(recipes, outcomes, strict=True):
            whole = jax.tree.map(join, *(outcome.matrices for outcome in by_expert))
            for tensor, format, matrix in zip(tensors, formats, whole, strict=True):
                self._keep(tensor, format, matrix)
        return outcomes

    def _mlp_jobs(self, tensors: Sequence[Tensor]) -> tuple[list[Matrix], list[list[Integer | None]]]:
        """The stored matrices, and the formats of each precision that leaves something to calibrate."""
        stored = [self._source.read(t, [t.format(self.config, self._precisions[0])])[0] for t in tensors]
        recipes: list[list[Integer | None]] = []
        for precision in self._precisions:
            formats = [self._open_format(*each, precision) for each in zip(tensors, stored, strict=True)]
            for earlier in recipes:
                formats = [None if now == done else now for now, done in zip(formats, earlier, strict=True)]
            if any(formats):
                recipes.append(formats)
        return stored, recipes

    def _job(self, tensor: Tensor, precision: Precision) -> tuple[Matrix, Integer | None]:
        """The matrix as it stands, and the format to calibrate it for, if there is that to do."""
        format = tensor.format(self.config, precision)
        stored = self._calibrated.get((tensor.path, format)) or self._source.read(tensor, [format])[0]
        return stored, self._open_format(tensor, stored, precision)

    def _open_format(self, tensor: Tensor, stored: Matrix, precision: Precision) -> Integer | None:
        format = tensor.format(self.config, precision)
        # The publisher's own codes cannot be bettered from themselves.
        return format if isinstance(format, Integer) and not format.can_adopt(stored.weight_format) else None

    def _keep(self, tensor: Tensor, format: Integer | None, matrix: Matrix | None) -> None:
        if format and matrix:
            self._calibrated[tensor.path, format] = matrix

    def _report(self, layer: int, heading: str, outcomes: Sequence[Outcome]) -> None:
        self.report["kept"].update(outcome.stage for outcome in outcomes)
        measured = [outcome.errors for outcome in outcomes if outcome.errors]
        if plain := sum(errors["nearest"] for errors in measured):
            stages = STAGES[1:] if self._steps else STAGES[1:2]
            row: dict[str, float] = {"layer": layer}
            for stage in stages:
                row[stage] = sum(errors.get(stage, errors["gptq"]) for errors in measured) / plain
            self.report[heading].append(row)


@jax.jit
def _dequantized(matrices: Sequence[Matrix]) -> list[jax.Array]:
    return [matrix.dequantize() for matrix in matrices]
