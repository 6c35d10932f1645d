"""How much of a model fits on some GPUs and how fast it should run, from its config.json alone."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mkd.base import validate
from mkd.base.display import html_fields
from mkd.base.validate import format_bytes
from mkd.checkpoint import ModelName, Outline, drafter_outline, outline, parse_draft
from mkd.checkpoint.drafters import drafter_precision, drafter_ways
from mkd.checkpoint.files import pinned
from mkd.config import PAGE_SIZE, KvChoice, ModelConfig, Phase, Precision, WeightChoice
from mkd.errors import MkdWarning, OptionError
from mkd.memory import byte_counts
from mkd.memory.gpus import Gpu, GpuChoice, display_name, gpu_of
from mkd.memory.pools import PoolBytes
from mkd.memory.speed import PREFILL_CHUNK, Replica
from mkd.phase.sharding import KV_SHARDINGS, token_ways
from mkd.scheduler.sizes import Sizes

DEFAULT_MEMORY_FRACTION = 0.83
HOW_SPEED_IS_ESTIMATED = (
    "Speed is estimated from launches, collectives, reads and arithmetic, with four constants fitted to "
    "published Kimi K2.6 figures on H200s. For GLM 5.2 it is up to 59% too high in decode."
)


class PrintedPlan(abc.ABC):
    """A plan that prints, in a terminal or a notebook, as a title, its figures and its assumptions."""

    assumptions: list[str]

    @abc.abstractmethod
    def _title(self) -> str: ...

    @abc.abstractmethod
    def _figures(self) -> dict[str, str]: ...

    def __repr__(self) -> str:
        figures = self._figures()
        width = max(map(len, figures)) + 2
        lines = [f"  {name:{width}}{figure}" for name, figure in figures.items()]
        return "\n".join([self._title(), *lines, "Assumptions", *(f"  - {one}" for one in self.assumptions)])

    def _repr_html_(self) -> str:
        return html_fields(self._title(), self._figures() | {"assumptions": "\n".join(self.assumptions)})


@dataclass(frozen=True, repr=False)
class Plan(PrintedPlan):
    """The memory and the estimated speed of one phase of a model on some GPUs."""

    model: str
    device: str
    gpus: int
    precision: Precision
    memory_fraction: float
    context: int
    weight_bytes: int  # one copy of the model
    weight_bytes_per_gpu: int  # with what each GPU repeats
    kv_bytes_per_token: int  # one copy, in every layer
    kv_bytes_per_token_per_gpu: int
    kv_tokens: int  # that the layers which keep the most have room for; 0 if the weights do not fit
    concurrent_requests: int  # of `context` tokens each
    estimated_decode_ceiling: dict[int, float]  # tokens a second, by concurrent requests
    assumptions: list[str]
    kv_sharding: str
    estimated_decode: dict[int, float]  # tokens a second, by concurrent requests
    estimated_prefill: float  # tokens a second for a prompt of `context`, or 0 if that does not fit
    state_bytes_per_request: int  # one copy of its recurrent state, however long it is; 0 with no such layer
    state_bytes_per_request_per_gpu: int
    state_in_tokens: int  # the context from which a request's pages take more of a GPU than its state
    limited_by: str  # "state" or "pages": which takes more of the pool at `context`

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"precision": self.precision.to_dict()}

    def _title(self) -> str:
        formats = f"{self.precision.weights} weights, {self.precision.rest} rest, {self.precision.kv} KV"
        if self.precision.kv_recent:
            formats += f" with {self.precision.kv_recent:,} recent tokens wide"
        if self.state_bytes_per_request:
            formats += f", {self.precision.state} state"
        if count := len(self.precision.overrides):
            formats += f", {count} {'override' if count == 1 else 'overrides'}"
        split = ", split by tokens" if self.kv_sharding == "tokens" else ""
        return f"{self.model} on {self.gpus} x {display_name(self.device)}: {formats}{split}"

    def _figures(self) -> dict[str, str]:
        def by_rows(speeds: dict[int, float]) -> str:
            return ", ".join(f"{speed:,.0f} tok/s at {rows}" for rows, speed in speeds.items()) or "none"

        too_large = "the weights and one request's state" if self.state_bytes_per_request else "the weights"
        prefill = f"{self.estimated_prefill:,.0f} tok/s" if self.estimated_prefill else "none"
        return {
            "weights": f"{format_bytes(self.weight_bytes)}; {format_bytes(self.weight_bytes_per_gpu)} a GPU",
            "KV per token": f"{self.kv_bytes_per_token:,} B; {self.kv_bytes_per_token_per_gpu:,} B a GPU",
            **self._state_figures(),
            "resident tokens": f"{self.kv_tokens:,}" if self.kv_tokens else f"0: {too_large} do not fit",
            "concurrent requests": f"{self.concurrent_requests:,} of {self.context:,} tokens",
            "decode (estimate)": by_rows(self.estimated_decode),
            "decode ceiling (estimate)": by_rows(self.estimated_decode_ceiling),
            "prefill (estimate)": prefill,
        }

    def _state_figures(self) -> dict[str, str]:
        if not self.state_bytes_per_request:
            return {}
        whole, per_gpu = self.state_bytes_per_request, self.state_bytes_per_request_per_gpu
        return {
            "state per request": f"{format_bytes(whole)}; {format_bytes(per_gpu)} a GPU",
            "runs out first": f"{self.limited_by}; a request's pages outweigh its state from "
            f"{self.state_in_tokens:,} tokens on",
        }


def read_outline(model: Mapping[str, Any] | ModelName, revision: str | None) -> tuple[Outline, list[str]]:
    """The model to plan for, and any caveats for the plan's assumptions."""
    if isinstance(model, Mapping) and revision is not None:
        raise OptionError("revision goes with a hub name, and not with the contents of a config.json")
    found = outline(model if isinstance(model, Mapping) else pinned(model, revision))
    if not found.obstacle:
        return found, []
    caveat = f"mkd cannot load this checkpoint, so the plan is for its architecture: {found.obstacle}."
    warnings.warn(caveat, MkdWarning, stacklevel=3)
    return found, [caveat]


def planned_kv_bytes(
    models: Sequence[tuple[ModelConfig, Precision]],
    gpu: Gpu,
    gpus: int,
    memory_fraction: float = DEFAULT_MEMORY_FRACTION,
) -> int:
    """What is left for the pool on each GPU, beside a model and any drafter."""
    held = sum(
        byte_counts.weight_bytes(config, [precision], gpus, nominal=True) for config, precision in models
    )
    return max(int(gpu.memory * memory_fraction) - held, 0)


def capacity(replica: Replica, phase: Phase, memory_fraction: float, context: int) -> tuple[int, int]:
    """How many requests of `context` tokens fit, and the pages of an engine with that `max_batch`."""
    held = [(one.config, one.precision) for one in replica.models]
    room = planned_kv_bytes(held, replica.gpu, replica.gpus, memory_fraction)
    pool = pool_of(replica, phase, context)
    requests = pool.requests_in(room)
    return requests, pool.for_batch(max(requests, 1)).pages_in(room)


def pool_of(replica: Replica, phase: Phase, context: int) -> PoolBytes:
    token_bytes = tuple(
        size
        for one in replica.models
        for size in byte_counts.group_bytes_per_token(
            one.config, one.precision, one.gpus, one.token_ways, nominal=True
        )
    )
    return PoolBytes(phase, _sizes(replica, context), token_bytes).with_state(replica.slot_bytes)


def with_drafter(replica: Replica, drafter: ModelConfig | None) -> Replica:
    if not drafter:
        return replica
    precision = drafter_precision(drafter, replica.config, replica.precision)
    ways = drafter_ways(drafter, replica.gpus, replica.token_ways)
    return dataclasses.replace(replica, drafter=Replica(drafter, precision, replica.gpu, replica.gpus, ways))


def read_drafter(
    model: Mapping[str, Any] | ModelName, revision: str | None, target: ModelConfig, draft: ModelName | None
) -> tuple[ModelConfig | None, list[str]]:
    """The drafter whose memory a plan counts, and what its assumptions say of drafts."""
    if draft is None or (draft := parse_draft("draft", draft)) == "none":
        return None, []
    named = model if isinstance(model, Mapping) else pinned(model, revision)
    if drafter := drafter_outline(named, target, draft):
        return drafter, [f"The weights and cache of {draft} are counted, but not what its drafts gain."]
    return None, ["Neither the drafter's memory nor what its drafts gain is counted."]


def window_assumptions(replica: Replica, context: int) -> list[str]:
    sizes = _sizes(replica, context)
    held = list(zip(sizes.decode_groups, sizes.most_pages_held("decode"), strict=True))
    assumptions = [
        f"{len(group.layers)} of {replica.config.layers} layers have a sliding window of {group.window:,} "
        f"tokens. In decode they read only that, and hold at most {most * PAGE_SIZE:,} tokens of a request."
        for group, most in held
        if group.window and not group.copy
    ]
    if wide := sum(most for group, most in held if group.copy and group.window == held[0][0].window):
        assumptions.append(f"Each request also holds {wide * PAGE_SIZE:,} tokens in BF16, for kv_recent.")
    return assumptions


def state_assumptions(replica: Replica) -> list[str]:
    config, state = replica.config, replica.precision.state
    if not config.recurrent_layers:
        return [f"No layer is recurrent, so state={state} changes nothing."] if replica.rounds_state else []
    assumptions = [
        f"{len(config.recurrent_layers)} of {config.layers} layers are recurrent. A request holds one slot "
        "of their state, split by heads, which each decode step reads and writes."
    ]
    if replica.rounds_state:
        assumptions.append(f"State is rounded to {state} after every token, which is slower than f32.")
    return assumptions


def _sizes(replica: Replica, context: int) -> Sizes:
    """Of an engine with the default page and chunk, before it has any pages."""
    groups = tuple(group for one in replica.models for group in one.cache_groups)
    return Sizes(
        PAGE_SIZE,
        prefill_pages=0,
        decode_pages=0,
        max_context=context,
        max_batch=1,
        prefill_chunk=PREFILL_CHUNK,
        max_queue=1,
        token_ways=replica.token_ways,
        prefill_groups=groups,
        decode_groups=groups,
    )


def plan(
    model: Mapping[str, Any] | ModelName,
    *,
    device: GpuChoice = "h200",
    gpus: int = 1,
    weights: WeightChoice | None = None,
    rest: WeightChoice | None = None,
    kv: KvChoice | None = None,
    group: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    memory_fraction: float = DEFAULT_MEMORY_FRACTION,
    context: int | None = None,
    revision: str | None = None,
    kv_sharding: str = "heads",
    draft: ModelName | None = None,
    kv_recent: int | None = None,
    state: KvChoice | None = None,
) -> Plan:
    """Plan one phase. `model` is a hub name, a folder, a config.json or its contents.

    With no `weights`, the formats that are not given are those in which the decode phase would be loaded.
    Otherwise `kv` defaults to FP8. `device` is a GPU's name, an `mkd.Gpu`, its fields or a TOML file of them.
    With a `draft` of "mtp" or an EAGLE-3 checkpoint, its weights and cache are counted.
    `state` is the format of any recurrent layers' state, which is float32 by default.
    """
    gpu = gpu_of(device)
    kv_sharding = validate.choice("kv_sharding", kv_sharding, KV_SHARDINGS)
    gpus = validate.integer("gpus", gpus, 1, 4096)
    memory_fraction = validate.number("memory_fraction", memory_fraction, 0.01, 1)
    subject, caveats = read_outline(model, revision)
    config = subject.config
    formats: dict[str, Any] = {"kv": kv, "rest": rest, "group": group, "kv_recent": kv_recent, "state": state}
    given = {name: one for name, one in formats.items() if one is not None}
    if weights is None:
        precision = _amended(subject.precisions[1], overrides or {}, **given)
    else:
        precision = Precision(weights, **{"kv": "fp8", **given}, overrides=overrides or {})
    context = min(8192, config.max_positions) if context is None else context
    context = validate.integer("context", context, 1, config.max_positions)

    ways = token_ways(config, gpus, kv_sharding)
    drafter, about_drafts = read_drafter(model, revision, config, draft)
    replica = with_drafter(Replica(config, precision, gpu, gpus, ways), drafter)
    alone = with_drafter(Replica(config, precision, gpu, 1), drafter)
    requests, pages = capacity(replica, "decode", memory_fraction, context)
    batches = [rows for rows in sorted({1, 32, requests}) if 0 < rows <= requests]
    step_bytes = functools.partial(byte_counts.decode_step_bytes, config, precision, gpus, nominal=True)
    prefiller = with_drafter(Replica(config, precision, gpu, gpus), drafter)
    prompts, _ = capacity(prefiller, "prefill", memory_fraction, context)
    simulated = byte_counts.simulated_formats(config, precision)
    state_in_tokens = _state_in_tokens(replica)
    return Plan(
        model=subject.name,
        device=gpu.name,
        gpus=gpus,
        precision=precision,
        memory_fraction=memory_fraction,
        context=context,
        weight_bytes=_weight_bytes(alone),
        weight_bytes_per_gpu=_weight_bytes(replica),
        kv_bytes_per_token=whole_token_bytes(replica),
        kv_bytes_per_token_per_gpu=_token_bytes(replica),
        kv_tokens=pages * PAGE_SIZE,
        concurrent_requests=requests,
        estimated_decode_ceiling={
            rows: rows * (gpu.bandwidth_tb_s * 1e12) / step_bytes(rows, context, ways) for rows in batches
        },
        kv_sharding="tokens" if ways > 1 else "heads",
        estimated_decode={rows: rows / replica.decode_step(rows, context).seconds() for rows in batches},
        estimated_prefill=context / prefiller.prefill_seconds(context) if prompts else 0.0,
        state_bytes_per_request=replica.whole_slot_bytes,
        state_bytes_per_request_per_gpu=replica.slot_bytes,
        state_in_tokens=state_in_tokens,
        limited_by="state" if context < state_in_tokens else "pages",
        assumptions=[
            *caveats,
            f"Each GPU has {format_bytes(gpu.memory)}, of which {memory_fraction:g} holds weights and KV.",
            "The GPUs serve one phase. Heads, MLP widths, the vocabulary and the experts are split.",
            "Routers, norms, latent down-projections and "
            f"{'index keys' if ways > 1 else 'a latent cache'} are repeated on every GPU.",
            *window_assumptions(replica, context),
            *state_assumptions(replica),
            *about_drafts,
            f"{'Vision' if drafter else 'MTP layers and vision'} towers are not loaded. "
            "FP8 KV has no scales per token.",
            f"The ceiling is {gpu.bandwidth_tb_s:g} TB/s over the bytes that a step must move, with "
            "routing uniform and balanced. It leaves out all other work, so it does not rank recipes.",
            HOW_SPEED_IS_ESTIMATED,
            *(f"{name} is simulated, so its bytes are nominal." for name in simulated),
        ],
    )


def _weight_bytes(replica: Replica) -> int:
    return sum(
        byte_counts.weight_bytes(one.config, [one.precision], one.gpus, nominal=True)
        for one in replica.models
    )


def whole_token_bytes(replica: Replica) -> int:
    """Of one copy of a token's KV."""
    return sum(
        byte_counts.kv_bytes_per_token(one.config, one.precision, 1, 1, nominal=True)
        for one in replica.models
    )


def _token_bytes(replica: Replica) -> int:
    return sum(
        byte_counts.kv_bytes_per_token(one.config, one.precision, one.gpus, one.token_ways, nominal=True)
        for one in replica.models
    )


def _state_in_tokens(replica: Replica) -> int:
    """Pages are whole, so this is the first token of the page with which they outweigh a slot."""
    if not replica.slot_bytes:
        return 0
    return replica.slot_bytes // (_token_bytes(replica) * PAGE_SIZE) * PAGE_SIZE + 1


def _amended(loaded: Precision, overrides: Mapping[str, Any], **formats: Any) -> Precision:
    """The first pattern that matches wins, so the checkpoint's own overrides go last."""
    amended = dataclasses.replace(loaded, overrides=overrides, **formats)
    own = {pattern: one for pattern, one in loaded.overrides.items() if pattern not in amended.overrides}
    return dataclasses.replace(amended, overrides={**amended.overrides, **own})
