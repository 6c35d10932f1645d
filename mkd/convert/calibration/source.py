"""A source of tensors that calibrates each layer when it is first read."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mkd.checkpoint.source import Source
from mkd.config import GroupedAttention, LatentAttention, Precision
from mkd.convert.calibration import cache
from mkd.convert.calibration.activations import ExactRun, Observed
from mkd.convert.calibration.fitting import (
    STAGES,
    Outcome,
    Target,
    Tokens,
    calibrate_expert,
    calibrate_projection,
)
from mkd.formats import Matrix, WeightFormat
from mkd.formats.kv import RotatedKv
from mkd.formats.weights import Integer
from mkd.model.inventory import Tensor, inventory

_HELD_OUT_EVERY = 8
_HELD_OUT_RUN = 64  # neighbours are alike, so they are held out together

# Attention's matrices, by the note that holds their input.
_PROJECTIONS = {
    "attention_input": ("q", "k", "v", "q_down", "kv_down", "index_k"),
    "query_latent": ("q_up", "index_q"),
    "mixed_values": ("o",),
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
        self._run = ExactRun(source, lossless_format, rows)
        self._is_held_out = np.arange(rows.size) // _HELD_OUT_RUN % _HELD_OUT_EVERY == 2
        self._calibrated: dict[tuple[str, WeightFormat], Matrix] = {}
        self._vectors: dict[str, np.ndarray] = {}

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        if tensor.layer == self._run.layers_done:
            with jax.default_matmul_precision("highest"):
                self._calibrate_layer(self._run.layers_done)
        if tensor.name in self._vectors:
            return [Matrix(self._vectors[tensor.name].ravel())] * len(formats)  # type: ignore[arg-type]
        stored = zip(formats, self._source.read(tensor, formats), strict=True)
        return [self._calibrated.get((tensor.path, format), matrix) for format, matrix in stored]

    def _has_integer_keys(self, layer: int) -> bool:
        name = next(iter(self._source.config.cached(layer)))
        return any(isinstance(one.cached_format(layer, name), RotatedKv) for one in self._precisions)

    def _calibrate_layer(self, layer: int) -> None:
        observed = self._run.advance()
        self._fit_cache(layer, observed)
        self._calibrated = {}
        tensors = {tensor.name: tensor for tensor in inventory(self.config) if tensor.layer == layer}
        for precision in self._precisions:
            outcomes = self._fit_attention(tensors, precision, observed)
            self._report(layer, "attention_error_over_nearest", outcomes)
            for names in (names for names in _MLPS if names[0] in tensors):
                outcomes = self._fit_mlp([tensors[name] for name in names], precision, observed)
                self._report(layer, "error_over_nearest", outcomes)

    def _fit_cache(self, layer: int, observed: Observed) -> None:
        cached = {name: observed[name] for name in self.config.cached(layer)}
        shape, rope = self.config.layer_configs[layer].attention, self.config.layer_configs[layer].rope
        if self._adds_balance:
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
        self.kv_scales |= {f"{layer}.{name}": cache.fp8_scale(values) for name, values in cached.items()}

    def _fit_attention(
        self, tensors: Mapping[str, Tensor], precision: Precision, observed: Observed
    ) -> list[Outcome]:
        outcomes = []
        for note, names in _PROJECTIONS.items():
            present = [tensors[name] for name in names if name in tensors]
            wanted = {tensor: job for tensor in present if (job := self._job(tensor, precision))[1]}
            if not wanted:
                continue
            fit = _evenly(observed[note][~self._is_held_out])
            held_out = _evenly(observed[note][self._is_held_out])
            moment = fit.moment()
            for tensor, (stored, format) in wanted.items():
                target = Target(stored.dequantize(), format)
                outcomes.append(calibrate_projection(target, fit, held_out, moment, self._steps))
                self._keep(tensor, format, outcomes[-1].matrices[0])
        return outcomes

    def _fit_mlp(self, tensors: Sequence[Tensor], precision: Precision, observed: Observed) -> list[Outcome]:
        """For the gate, up and down matrices, or stacks of them."""
        stored, formats = zip(*(self._job(tensor, precision) for tensor in tensors), strict=True)
        if not any(formats):
            return []
        inputs, is_routed = observed["mlp_input"], tensors[0].is_expert
        stacks = jax.tree.map(lambda array: array if is_routed else array[None], stored)
        # Later layers normalise the stream, so an error counts relative to its size.
        weights = (np.mean(observed["hidden"] ** 2, axis=-1, keepdims=True) + 1e-12) ** -0.5
        weights = weights * observed["shares"] if is_routed else weights
        chosen = observed["experts"] if is_routed else np.zeros(weights.shape, int)
        prior = _evenly(inputs[~self._is_held_out]).moment()
        outcomes = []
        for expert in range(stacks[0].shape[0]):
            one = jax.tree.map(lambda array, at=expert: array[at], stacks)
            gate, up, down = (Target(m.dequantize(), f) for m, f in zip(one, formats, strict=True))
            fit_at = np.nonzero((chosen == expert) & ~self._is_held_out[:, None])
            held_out_at = np.nonzero((chosen == expert) & self._is_held_out[:, None])
            fit, held_out = (Tokens(inputs[at[0]], weights[at]) for at in (fit_at, held_out_at))
            outcome = calibrate_expert(gate, up, down, fit, held_out, prior, self._steps)
            outcomes.append(outcome._replace(matrices=jax.device_get(outcome.matrices)))
            if not outcome.errors:
                tokens = int((chosen == expert).sum())
                starved = {"layer": tensors[0].layer, "expert": expert, "tokens": tokens}
                self.report["too_few_tokens"].append(starved)
        join = (lambda *arrays: np.stack(arrays)) if is_routed else (lambda array: array)
        whole = jax.tree.map(join, *(outcome.matrices for outcome in outcomes))
        for tensor, format, matrix in zip(tensors, formats, whole, strict=True):
            self._keep(tensor, format, matrix)
        return outcomes

    def _job(self, tensor: Tensor, precision: Precision) -> tuple[Matrix, Integer | None]:
        """The matrix as it stands, and the format to calibrate it for, if there is that to do."""
        format = tensor.format(self.config, precision)
        stored = self._calibrated.get((tensor.path, format)) or self._source.read(tensor, [format])[0]
        # The publisher's own codes cannot be bettered from themselves.
        is_open = isinstance(format, Integer) and not format.can_adopt(stored.weight_format)
        return stored, format if is_open else None  # type: ignore[return-value]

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


def _evenly(inputs: np.ndarray) -> Tokens:
    """Weighted so that their moment is the mean one."""
    return Tokens(inputs, np.full(len(inputs), max(len(inputs), 1) ** -0.5, np.float32))
