"""How much of a model fits on some GPUs, from its config.json alone."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mkd.base import validate
from mkd.base.arithmetic import ceil_div
from mkd.base.display import html_fields
from mkd.base.validate import format_bytes
from mkd.checkpoint import ModelName, outline
from mkd.checkpoint.files import pinned
from mkd.config import KvChoice, ModelConfig, Precision, WeightChoice
from mkd.errors import MkdWarning, OptionError
from mkd.memory import byte_counts


class Gpu(NamedTuple):
    memory: int
    bandwidth: float  # bytes a second, as on the maker's data sheet


GPUS = {"h100": Gpu(int(79.1 * 2**30), 3.35e12), "h200": Gpu(int(140.4 * 2**30), 4.8e12)}
DEFAULT_MEMORY_FRACTION = 0.83


class _Unstated(str):
    """A default that gives way to what the checkpoint holds."""


_INT4, _FP8 = _Unstated("int4"), _Unstated("fp8")


@dataclass(frozen=True)
class Plan:
    model: str
    device: str
    gpus: int
    precision: Precision
    memory_fraction: float
    context: int
    weight_bytes: int  # one copy of the model
    weight_bytes_per_gpu: int  # with what each GPU repeats
    kv_bytes_per_token: int  # one copy
    kv_bytes_per_token_per_gpu: int
    kv_tokens: int  # 0 if the weights do not fit
    concurrent_requests: int  # of `context` tokens each
    estimated_decode_ceiling: dict[int, float]  # tokens a second, by concurrent requests
    assumptions: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(dataclasses.replace(self, precision=self.precision.to_dict()))  # type: ignore[arg-type]

    def __repr__(self) -> str:
        figures = (f"  {name:27}{figure}" for name, figure in self._figures().items())
        return "\n".join(
            [self._title(), *figures, "Assumptions", *(f"  - {one}" for one in self.assumptions)]
        )

    def _repr_html_(self) -> str:
        return html_fields(self._title(), self._figures() | {"assumptions": "\n".join(self.assumptions)})

    def _title(self) -> str:
        formats = f"{self.precision.weights} weights, {self.precision.rest} rest, {self.precision.kv} KV"
        if count := len(self.precision.overrides):
            formats += f", {count} override{'s' * (count > 1)}"
        return f"{self.model} on {self.gpus} x {self.device.upper()}: {formats}"

    def _figures(self) -> dict[str, str]:
        ceilings = [f"{speed:,.0f} tok/s at {rows}" for rows, speed in self.estimated_decode_ceiling.items()]
        return {
            "weights": f"{format_bytes(self.weight_bytes)}; {format_bytes(self.weight_bytes_per_gpu)} a GPU",
            "KV per token": f"{self.kv_bytes_per_token:,} B; {self.kv_bytes_per_token_per_gpu:,} B a GPU",
            "resident tokens": f"{self.kv_tokens:,}" if self.kv_tokens else "0: the weights do not fit",
            "concurrent requests": f"{self.concurrent_requests:,} of {self.context:,} tokens",
            "decode ceiling (estimate)": ", ".join(ceilings) or "none",
        }


def planned_kv_bytes(
    config: ModelConfig,
    precision: Precision,
    gpu: Gpu,
    gpus: int,
    memory_fraction: float = DEFAULT_MEMORY_FRACTION,
) -> int:
    """What is left for the pool on each GPU."""
    held = byte_counts.weight_bytes(config, [precision], gpus, nominal=True)
    return max(int(gpu.memory * memory_fraction) - held, 0)


def plan(
    model: Mapping[str, Any] | ModelName,
    *,
    device: str = "h200",
    gpus: int = 1,
    weights: WeightChoice = _INT4,
    rest: WeightChoice | None = None,
    kv: KvChoice = _FP8,
    group: int = 32,
    overrides: Mapping[str, Any] | None = None,
    memory_fraction: float = DEFAULT_MEMORY_FRACTION,
    context: int | None = None,
    revision: str | None = None,
) -> Plan:
    """Plan one phase. `model` is a hub name, a folder, a config.json or its contents.

    With no `weights`, the formats are those in which the model's decode phase would be loaded.
    """
    precision, page_size = Precision(weights, kv, rest, group, overrides=overrides or {}), 64
    device = validate.choice("device", device, GPUS)
    gpus = validate.integer("gpus", gpus, 1, 4096)
    memory_fraction = validate.number("memory_fraction", memory_fraction, 0.01, 1)
    if isinstance(model, Mapping) and revision is not None:
        raise OptionError("revision goes with a hub name, and not with the contents of a config.json")
    config, loaded, obstacle = outline(model if isinstance(model, Mapping) else pinned(model, revision))
    if weights is _INT4:
        own = {
            pattern: one for pattern, one in loaded.overrides.items() if pattern not in precision.overrides
        }
        precision = dataclasses.replace(
            loaded,
            kv=loaded.kv if kv is _FP8 else kv,
            rest=rest or loaded.rest,
            group=loaded.group if group == Precision.group else group,
            overrides={**precision.overrides, **own},
        )
    cannot_load = (
        [f"mkd cannot load this checkpoint, so the plan is for its architecture: {obstacle}."]
        if obstacle
        else []
    )
    if cannot_load:
        warnings.warn(cannot_load[0], MkdWarning, stacklevel=2)
    context = min(8192, config.max_positions) if context is None else context
    context = validate.integer("context", context, 1, config.max_positions)

    gpu = GPUS[device]
    weight_bytes = functools.partial(byte_counts.weight_bytes, config, [precision], nominal=True)
    token_bytes = functools.partial(byte_counts.kv_bytes_per_token, config, precision, nominal=True)
    step_bytes = functools.partial(byte_counts.decode_step_bytes, config, precision, gpus, nominal=True)
    pages = planned_kv_bytes(config, precision, gpu, gpus, memory_fraction) // (token_bytes(gpus) * page_size)
    requests = pages // ceil_div(context, page_size)
    simulated = byte_counts.simulated_formats(config, precision)
    return Plan(
        model=config.family if isinstance(model, Mapping) else str(model),
        device=device,
        gpus=gpus,
        precision=precision,
        memory_fraction=memory_fraction,
        context=context,
        weight_bytes=weight_bytes(1),
        weight_bytes_per_gpu=weight_bytes(gpus),
        kv_bytes_per_token=token_bytes(1),
        kv_bytes_per_token_per_gpu=token_bytes(gpus),
        kv_tokens=pages * page_size,
        concurrent_requests=requests,
        estimated_decode_ceiling={
            rows: rows * gpu.bandwidth / step_bytes(rows, context)
            for rows in sorted({1, 32, requests})
            if 0 < rows <= requests
        },
        assumptions=[
            *cannot_load,
            f"Each GPU has {format_bytes(gpu.memory)}, of which {memory_fraction:g} holds weights and KV.",
            "The GPUs serve one phase. Heads, MLP widths, the vocabulary and the experts are split.",
            "Routers, norms, latent down-projections and a latent cache are repeated on every GPU.",
            "MTP layers and vision towers are not loaded. FP8 KV has no scales per token.",
            f"The ceiling is {gpu.bandwidth / 1e12:g} TB/s over the bytes that a step must read, with "
            "routing uniform and balanced. Compute and communication are left out, so real speed is lower.",
            *(f"{name} is simulated, so its bytes are nominal." for name in simulated),
        ],
    )
