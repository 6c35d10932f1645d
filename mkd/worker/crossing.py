"""What crosses between host and device in a step: one array of words goes up, and one comes down."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mkd.cache.receipt import Receipt
from mkd.cache.table import FAULT_KINDS, RECEIPT, PageTable, RowFaults, read_fault
from mkd.errors import Fault
from mkd.model.sampler import Sampler
from mkd.scheduler.plans import Prediction
from mkd.steps import StepOutput


class Inputs(NamedTuple):
    table: PageTable
    sampler: Sampler
    tokens: Array  # int32 [rows, chunk]


def upload(table: PageTable, sampler: Sampler, tokens: np.ndarray) -> np.ndarray:
    """uint32 [rows, words], from NumPy arrays."""
    fields = (
        *(table.pages, table.generations, table.digests, table.starts, table.counts),
        *(sampler.temperature, sampler.top_p, sampler.top_k, sampler.seed, sampler.forced),
        tokens,
    )
    return np.concatenate([field.view(np.uint32).reshape(len(tokens), -1) for field in fields], axis=1)


def uploaded(words: Array, table_width: int) -> Inputs:
    """The inverse of `upload`, on the device."""
    borders = np.cumsum([table_width] * 3 + [1, 1, 1, 1, 1, 2, 1])
    pages, generations, digests, starts, counts, *settings, tokens = jnp.split(words, borders, axis=1)
    temperature, top_p, top_k, seed, forced = settings
    return Inputs(
        PageTable(_integers(pages), generations, digests, _integers(starts[:, 0]), _integers(counts[:, 0])),
        Sampler(
            _floats(temperature[:, 0]),
            _floats(top_p[:, 0]),
            _integers(top_k[:, 0]),
            seed,
            _integers(forced[:, 0]),
        ),
        _integers(tokens),
    )


def with_flags(words: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """An upload with one more word for each row."""
    return np.concatenate([words, flags[:, None]], axis=1, dtype=np.uint32)


def without_flags(words: Array) -> tuple[Array, Array]:
    """The inverse of `with_flags`, on the device."""
    return words[:, :-1], words[:, -1] != 0


def report(output: StepOutput) -> Array:
    """uint32 [rows, words]: all of the output but its logits."""
    rows, faults = len(output.tokens), output.faults
    fields = (
        *(output.tokens, output.logprobs, jnp.full(rows, output.saturated), output.receipts),
        *(faults.codes, faults.pages, faults.expected, faults.found),
    )
    return jnp.concatenate(
        [lax.bitcast_convert_type(f, jnp.uint32).reshape(rows, -1) for f in fields], axis=1
    )


def reported(
    words: np.ndarray, request_ids: Sequence[int], stage: str
) -> tuple[list[Prediction | Fault], int]:
    """From a `report` on the host: an outcome for each of the first rows, and the saturated KV count."""
    integers = words.view(np.int32)
    tokens, logprobs = integers[:, 0].tolist(), words.view(np.float32)[:, 1].tolist()
    saturated, receipts = int(integers[0, 2]), words[:, 3:8].tolist()
    outcomes: list[Prediction | Fault] = []
    for row, request_id in enumerate(request_ids):
        if tokens[row] >= 0:
            outcomes.append(Prediction(tokens[row], logprobs[row], Receipt(*receipts[row])))
        else:
            faults = RowFaults(integers[:, 8], integers[:, 9], words[:, 10:13], words[:, 13:16])  # type: ignore[arg-type]
            # With no fault of its own, the device took the row for padding.
            outcomes.append(
                read_fault(faults, row, request_id, stage) or Fault(request_id, FAULT_KINDS[RECEIPT], stage)
            )
    return outcomes, saturated


def _integers(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.int32)


def _floats(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.float32)
