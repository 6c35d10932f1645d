"""A source of tensors that calibrates each layer when it is first read."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mkd.checkpoint.source import Source
from mkd.config import Precision
from mkd.convert.calibration.activations import ExactRun, Observed
from mkd.convert.calibration.expert import STAGES, Tokens, calibrate_expert
from mkd.convert.calibration.rounding import Rounded
from mkd.formats import Matrix, WeightFormat
from mkd.formats.codes import FP8_MAX
from mkd.formats.matrix import dequantize, pack_int4
from mkd.formats.weights import Int4
from mkd.model.inventory import Tensor, inventory

# Other text will have larger values than the sample. FP8 has fifteen octaves, so three are cheap.
_KV_HEADROOM = 8
_HELD_OUT_EVERY = 8
_HELD_OUT_RUN = 64  # neighbours are alike, so they are held out together


class CalibratedSource:
    """Layers must be read in order. `kv_scales` and `report` are complete after the last."""

    def __init__(
        self,
        source: Source,
        lossless_format: str,
        rows: np.ndarray,
        precisions: Sequence[Precision],
        steps: int,
    ) -> None:
        self.config = source.config
        self.kv_scales: dict[str, float] = {}
        self.report: dict[str, Any] = {
            "tokens": rows.size,
            "steps": steps,
            "kept": Counter[str](),
            "error_over_nearest": [],
            "too_few_tokens": [],
        }
        self._source, self._steps = source, steps
        self._groups = sorted({one.group for one in precisions if isinstance(one.weight_format, Int4)})
        self._run = ExactRun(source, lossless_format, rows)
        self._calibrated: dict[tuple[str, WeightFormat], Matrix] = {}

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        if tensor.layer == self._run.layers_done:
            with jax.default_matmul_precision("highest"):
                self._calibrate_layer(self._run.layers_done)
        stored = zip(formats, self._source.read(tensor, formats), strict=True)
        return [self._calibrated.get((tensor.path, format), matrix) for format, matrix in stored]

    def _calibrate_layer(self, layer: int) -> None:
        observed = self._run.advance()
        for name, peaks in observed.kv_peaks.items():
            # A power of two changes only the exponent, so it adds no rounding of its own.
            wanted = float(peaks.max()) * _KV_HEADROOM / FP8_MAX or 1.0
            self.kv_scales[f"{layer}.{name}"] = 2.0 ** math.ceil(math.log2(wanted))
        self._calibrated = {}
        tensors = [t for t in inventory(self.config) if t.layer == layer and t.role == "weights"]
        for group in self._groups if tensors else []:
            int4 = Int4(group)
            stored = [self._source.read(tensor, [int4])[0] for tensor in tensors]
            if int4.can_adopt(stored[0].weight_format):
                continue  # the publisher's own codes cannot be bettered from themselves
            for tensor, matrix in zip(tensors, self._round(layer, stored, observed, group), strict=True):
                self._calibrated[tensor.path, int4] = matrix

    def _round(self, layer: int, stored: Sequence[Matrix], observed: Observed, group: int) -> list[Matrix]:
        """The gate, up and down matrices, or stacks of them."""
        is_dense, count = len(stored[0].shape) == 2, len(observed.inputs)
        stacks = jax.tree.map(lambda array: array[None] if is_dense else array, list(stored))
        is_held_out = np.arange(count) // _HELD_OUT_RUN % _HELD_OUT_EVERY == 2
        fitting = observed.inputs[~is_held_out]
        prior = Tokens(fitting, np.full(len(fitting), len(fitting) ** -0.5, np.float32)).moment()
        packed, errors = [], Counter[str]()
        for expert in range(stacks[0].shape[0]):
            gate, up, down = map(dequantize, jax.tree.map(lambda array, at=expert: array[at], stacks))
            fit, held_out = (_routed(observed, expert, among) for among in (~is_held_out, is_held_out))
            outcome = calibrate_expert(
                jnp.concatenate([gate, up]), down, fit, held_out, prior, group, self._steps
            )
            self.report["kept"][outcome.stage] += 1
            errors.update(outcome.errors)
            if not outcome.errors:
                seen = len(fit.weights) + len(held_out.weights)
                self.report["too_few_tokens"].append({"layer": layer, "expert": expert, "tokens": seen})
            packed.append(jax.device_get(_pack(outcome.gate_up, outcome.down)))
        if errors["nearest"]:
            ratios = {stage: errors[stage] / errors["nearest"] for stage in STAGES[1:] if stage in errors}
            self.report["error_over_nearest"].append({"layer": layer, **ratios})
        return packed[0] if is_dense else jax.tree.map(lambda *arrays: np.stack(arrays), *packed)


def _routed(observed: Observed, expert: int, among: np.ndarray) -> Tokens:
    tokens, places = np.nonzero((observed.experts == expert) & among[:, None])
    return Tokens(observed.inputs[tokens], observed.weights[tokens, places])


@jax.jit
def _pack(gate_up: Rounded, down: Rounded) -> list[Matrix]:
    halves = zip(jnp.split(gate_up.steps, 2), jnp.split(gate_up.scales, 2), strict=True)
    return [pack_int4(*parts) for parts in (*halves, down)]
