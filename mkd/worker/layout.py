"""What passes between host and device in a step: one array of words goes up, and one comes down.

A layout is a NumPy structured dtype of 32-bit fields. It describes one row, for both sides.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.cache.receipt import Receipt
from mkd.cache.table import FAULT_KINDS, RECEIPT, PageTable, RowFaults, read_fault
from mkd.errors import Fault
from mkd.model.sampler import Sampler
from mkd.scheduler.work import Prediction, Row, padded, page_table
from mkd.steps import StepOutput


@functools.cache
def inputs_layout(table_width: int, chunk: int) -> np.dtype:
    return np.dtype(
        [
            ("pages", np.int32, (table_width,)),
            ("generations", np.uint32, (table_width,)),
            ("digests", np.uint32, (table_width,)),
            ("starts", np.int32),
            ("counts", np.int32),
            ("temperature", np.float32),
            ("top_p", np.float32),
            ("top_k", np.int32),
            ("seed", np.uint32, (2,)),
            ("forced", np.int32),
            ("tokens", np.int32, (chunk,)),
            ("wants_logits", np.uint32),
        ]
    )


RESULTS_LAYOUT = np.dtype(
    [
        ("token", np.int32),
        ("logprob", np.float32),
        ("saturated", np.int32),  # of the whole step
        ("receipt", np.uint32, (len(Receipt._fields),)),
        ("codes", np.int32),
        ("pages", np.int32),
        ("expected", np.uint32, (3,)),
        ("found", np.uint32, (3,)),
    ]
)


def write_inputs(rows: Sequence[Row], height: int, layout: np.dtype) -> np.ndarray:
    """uint32 [height, words]. It is a new array, since a reused one could change under a running step."""
    (table_width,), (chunk,) = layout["pages"].shape, layout["tokens"].shape
    fields = vars(page_table(rows, height, table_width)) | vars(sampler(rows, height))
    fields["tokens"] = tokens(rows, height, chunk)
    fields["wants_logits"] = padded([row.wants_logits for row in rows], height, np.uint32)
    return _pack(np, fields, layout)


def read_inputs(words: Array, layout: np.dtype) -> tuple[PageTable, Sampler, Array, Array]:
    """On the device: the table, the sampler, the tokens, and which rows want their logits."""
    fields = _unpack(words, layout)
    table = PageTable(*(fields[name] for name in ("pages", "generations", "digests", "starts", "counts")))
    settings = Sampler(*(fields[name] for name in ("temperature", "top_p", "top_k", "seed", "forced")))
    return table, settings, fields["tokens"], fields["wants_logits"] != 0


def write_results(output: StepOutput) -> Array:
    """On the device: all of the output but its logits."""
    fields = {
        "token": output.tokens,
        "logprob": output.logprobs,
        "saturated": jnp.full(len(output.tokens), output.saturated),
        "receipt": output.receipts,
    }
    return _pack(jnp, fields | vars(output.faults), RESULTS_LAYOUT)


def read_results(words: np.ndarray, rows: Sequence[Row], stage: str) -> tuple[list[Prediction | Fault], int]:
    """An outcome for each row, and how many KV values saturated."""
    results = words.view(RESULTS_LAYOUT)[:, 0]
    tokens, logprobs, receipts = (results[name].tolist() for name in ("token", "logprob", "receipt"))
    outcomes: list[Prediction | Fault] = []
    for index, row in enumerate(rows):
        if tokens[index] >= 0:
            outcomes.append(Prediction(tokens[index], logprobs[index], Receipt(*receipts[index])))
            continue
        faults = RowFaults(*(results[name] for name in ("codes", "pages", "expected", "found")))
        fault = read_fault(faults, index, row.request_id, stage)
        # With no fault of its own, the device took the row for padding.
        outcomes.append(fault or Fault(row.request_id, FAULT_KINDS[RECEIPT], stage))
    return outcomes, int(results["saturated"][0])


def tokens(rows: Sequence[Row], height: int, chunk: int) -> np.ndarray:
    inputs = np.zeros((height, chunk), np.int32)
    for index, row in enumerate(rows):
        inputs[index, : len(row.tokens)] = row.tokens
    return inputs


def sampler(rows: Sequence[Row], height: int) -> Sampler:
    arrays = Sampler.greedy(height)
    for index, row in enumerate(rows):
        arrays.forced[index] = row.forced
        if row.draw:
            arrays.temperature[index], arrays.seed[index] = row.draw.temperature, row.draw.seed
            arrays.top_p[index], arrays.top_k[index] = row.draw.top_p, row.draw.top_k
    return arrays


def _pack(xp: Any, fields: Mapping[str, Any], layout: Any) -> Any:
    """With `xp` NumPy or jax.numpy."""
    columns = [fields[name].view(np.uint32) for name in layout.names]
    return xp.concatenate([column.reshape(len(column), -1) for column in columns], axis=1)


def _unpack(words: Array, layout: Any) -> dict[str, Array]:
    fields = {}
    for name, (dtype, offset) in layout.fields.items():
        columns = words[:, offset // 4 : (offset + dtype.itemsize) // 4]
        fields[name] = columns.view(dtype.base).reshape(len(words), *dtype.shape)
    return fields
