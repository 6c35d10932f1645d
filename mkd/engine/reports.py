"""What the engine reports."""

from dataclasses import dataclass

import numpy as np

from mkd.base.display import html_fields


@dataclass(frozen=True)
class Score:
    token_ids: list[int]  # the continuation's
    logprobs: list[float]  # one for each of them
    logits: np.ndarray | None  # float32 [tokens, vocab], on request


@dataclass(frozen=True)
class Stats:
    """The first five describe the engine now, and the rest count from its start."""

    pages_in_use: int  # held by live requests, in both pools
    kv_tokens: int  # what the decode pool can hold
    waiting: int
    running: int
    kv_bytes: int  # of the decode pool, on each device
    prompt_tokens: int  # really prefilled: prefix hits are left out, and replays are counted
    generated_tokens: int
    prefix_hit_tokens: int
    preemptions: int
    faults: int
    pages_checked: int
    saturated_values: int  # KV values clipped to the FP8 range
    prefill_seconds: float  # with the handoff, and without compiling
    decode_seconds: float
    decode_tokens: int  # rows of decode steps, replays included
    compilations: int  # executables built, or fetched from the cache on disk
    compile_seconds: float

    def _repr_html_(self) -> str:
        return html_fields("Stats", {name: f"{round(value, 3):,}" for name, value in vars(self).items()})
