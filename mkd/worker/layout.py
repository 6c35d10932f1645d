"""What passes between host and device in a step: one array of words goes up, and one comes down.

A layout is a NumPy structured dtype of 32-bit fields. It describes one row, for both sides.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.cache.receipt import Receipt
from mkd.cache.table import FAULT_KINDS, RECEIPT, PageTable, RowFaults, read_fault
from mkd.config import Phase
from mkd.errors import Fault
from mkd.model.sampler import Sampler
from mkd.scheduler.work import Prediction, Row, padded, page_table
from mkd.steps import StepOutput


@functools.cache
def inputs_layout(phase: Phase, groups: int, table_width: int, chunk: int) -> np.dtype:
    """A row of prefill chooses one token, and a row of decode one after each of its `chunk`."""
    return np.dtype(
        [
            ("pages", np.int32, (groups, table_width)),
            ("generations", np.uint32, (groups, table_width)),
            ("digests", np.uint32, (table_width,)),
            ("starts", np.int32),
            ("counts", np.int32),
            ("temperature", np.float32),
            ("top_p", np.float32),
            ("top_k", np.int32),
            ("seed", np.uint32, (2,)),
            ("forced", np.int32, (chunk if phase == "decode" else 1,)),
            ("tokens", np.int32, (chunk,)),
            ("wants_logits", np.uint32),
        ]
    )


@functools.cache
def results_layout(choices: int) -> np.dtype:
    return np.dtype(
        [
            ("tokens", np.int32, (choices,)),  # -1 after the last
            ("logprobs", np.float32, (choices,)),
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
    table = page_table(rows, height, *layout["pages"].shape)
    fields = vars(table) | vars(sampler(rows, height, *layout["forced"].shape))
    fields["tokens"] = tokens(rows, height, *layout["tokens"].shape)
    fields["wants_logits"] = padded([row.wants_logits for row in rows], height, np.uint32)
    return _pack(np, fields, layout)


def read_inputs(words: Array, layout: np.dtype) -> tuple[PageTable, Sampler, Array, Array]:
    """On the device: the table, the sampler, the tokens, and which rows want their logits."""
    fields = _unpack(words, layout)
    return _filled(PageTable, fields), _filled(Sampler, fields), fields["tokens"], fields["wants_logits"] != 0


def write_results(output: StepOutput) -> Array:
    """On the device: all of the output but its logits."""
    fields = {
        "tokens": output.tokens,
        "logprobs": output.logprobs,
        "saturated": jnp.full(len(output.tokens), output.saturated),
        "receipt": output.receipts,
    }
    return _pack(jnp, fields | vars(output.faults), results_layout(output.tokens.shape[1]))


def read_results(
    words: np.ndarray, choices: int, rows: Sequence[Row], stage: str
) -> tuple[list[Prediction | Fault], int]:
    """An outcome for each row, and how many KV values saturated."""
    results = words.view(results_layout(choices))[:, 0]
    tokens, logprobs, receipts = (results[name].tolist() for name in ("tokens", "logprobs", "receipt"))
    outcomes: list[Prediction | Fault] = []
    for index, row in enumerate(rows):
        if count := choices - tokens[index].count(-1):
            outcomes.append(
                Prediction(tokens[index][:count], logprobs[index][:count], Receipt(*receipts[index]))
            )
            continue
        faults = _filled(RowFaults, results)
        fault = read_fault(faults, index, row.request_id, stage)
        # With no fault of its own, the device took the row for padding.
        outcomes.append(fault or Fault(row.request_id, FAULT_KINDS[RECEIPT], stage))
    return outcomes, int(results["saturated"][0])


def tokens(rows: Sequence[Row], height: int, chunk: int) -> np.ndarray:
    inputs = np.zeros((height, chunk), np.int32)
    for index, row in enumerate(rows):
        inputs[index, : len(row.tokens)] = row.tokens
    return inputs


def sampler(rows: Sequence[Row], height: int, choices: int) -> Sampler:
    arrays = Sampler.greedy(height).replace(forced=np.full((height, choices), -1, np.int32))
    for index, row in enumerate(rows):
        if row.forced:
            arrays.forced[index, : len(row.forced)] = row.forced
        if row.draw:
            arrays.temperature[index], arrays.seed[index] = row.draw.temperature, row.draw.seed
            arrays.top_p[index], arrays.top_k[index] = row.draw.top_p, row.draw.top_k
    return arrays


def _filled(kind: Any, fields: Any) -> Any:
    """A pytree node whose arrays are the fields of the same names."""
    arrays = [field.name for field in dataclasses.fields(kind) if field.metadata.get("pytree_node", True)]
    return kind(**{name: fields[name] for name in arrays})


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
