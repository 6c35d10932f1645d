"""What passes between host and device in a step: one array of words goes up, and one comes down.

A layout is a NumPy structured dtype of 32-bit fields. It describes one row, for both sides.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mkd.base.arithmetic import ceil_div
from mkd.cache.receipt import Receipt
from mkd.cache.table import FAULT_KINDS, RECEIPT, PageTable, RowFaults, read_fault
from mkd.config import Phase
from mkd.errors import Fault
from mkd.model.sampler import Sampler
from mkd.model.steering import BatchSteering
from mkd.scheduler.work import Prediction, Row, RowSteering, padded, page_table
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
    """Any drafts follow these fields."""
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


def after_previous(
    table: PageTable, tokens: Array, previous: Array, page_size: int
) -> tuple[PageTable, Array]:
    """On the device: decode's inputs, with what the host left to `result_of_row` filled in.

    `previous` has a token for each row of that step. With a drafter it is as `carry_over` makes it.
    """
    if previous.ndim == 1:
        return table, jnp.where(tokens < 0, previous[~tokens], tokens)
    follows = tokens[:, :1] < 0
    carried = jnp.where(follows, previous[~tokens[:, 0]], -1)
    chosen, drafts = jnp.split(carried, [carried.shape[1] // 2 + 1], axis=1)
    decoded = jnp.where(chosen[:, 1:] >= 0, chosen[:, :-1], -1)  # a choice is cached if another follows it
    last = jnp.take_along_axis(chosen, (decoded >= 0).sum(1, keepdims=True), axis=1)
    inputs = _resized(jnp.concatenate([last, drafts], axis=1), tokens.shape[1])
    return table.after(decoded, page_size), jnp.where(follows, inputs, tokens)


def carry_over(chosen: Array, drafts: Array, most_drafts: int) -> Array:
    """int32 [rows, 2 * most_drafts + 1]: what each row chose, and then its drafts."""
    return jnp.concatenate([_resized(chosen, most_drafts + 1), _resized(drafts, most_drafts)], axis=1)


def write_steering(
    rows: Sequence[RowSteering | None], shape: tuple[int, int, int], zeros: Callable[[type], Array]
) -> BatchSteering:
    """For logits of this shape. `zeros` stands in for an array that no row needs, to save its upload."""
    height, choices, vocab = shape
    given = {index: row for index, row in enumerate(rows) if row}

    def by_token(name: str, dtype: type) -> Any:
        lines = {index: line for index, row in given.items() if (line := getattr(row, name)) is not None}
        if not lines:
            return zeros(dtype)
        array: np.ndarray = np.zeros((height, vocab), dtype)
        array[list(lines)] = list(lines.values())
        return array

    counts, banned = np.zeros(height, np.int32), np.zeros((height, choices, ceil_div(vocab, 32)), np.uint32)
    penalties = np.tile(np.array([1, 0, 0, 0], np.float32), (height, 1))
    for index, row in given.items():
        counts[index], penalties[index] = len(row.banned), row.penalties
        for choice, mask in enumerate(row.banned):
            if mask is not None:
                banned[index, choice] = mask
    biases, uses = by_token("biases", np.float32), by_token("uses", np.int32)
    return BatchSteering(counts, banned, biases, uses, penalties)  # type: ignore[arg-type]


def write_results(output: StepOutput) -> Array:
    """On the device: all of the output but its logits."""
    fields = {
        "tokens": output.tokens,
        "logprobs": output.logprobs,
        "saturated": jnp.full(len(output.tokens), output.saturated),
        "receipt": output.receipts,
    }
    return _pack(jnp, fields | vars(output.faults), results_layout(output.tokens.shape[1]))


def output_of(results: Array, choices: int, logits: Any = None) -> StepOutput:
    """On the device: the reverse of `write_results`."""
    fields = _unpack(results, results_layout(choices))
    faults, saturated = _filled(RowFaults, fields), fields["saturated"][0]
    return StepOutput(fields["tokens"], fields["logprobs"], logits, faults, saturated, fields["receipt"])


def read_results(
    words: np.ndarray, choices: int, rows: Sequence[Row], stage: str
) -> tuple[list[Prediction | Fault], int]:
    """An outcome for each row, and how many KV values saturated."""
    layout = results_layout(choices)
    results = words[:, : layout.itemsize // 4].view(layout)[:, 0]
    drafts = words[:, layout.itemsize // 4 :].tolist()
    tokens, logprobs, receipts = (results[name].tolist() for name in ("tokens", "logprobs", "receipt"))
    outcomes: list[Prediction | Fault] = []
    for index, row in enumerate(rows):
        if count := choices - tokens[index].count(-1):
            chosen, receipt = tokens[index][:count], Receipt(*receipts[index])
            outcomes.append(Prediction(chosen, logprobs[index][:count], receipt, drafts=drafts[index]))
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


def _resized(tokens: Array, width: int) -> Array:
    return jnp.pad(tokens[:, :width], ((0, 0), (0, max(width - tokens.shape[1], 0))), constant_values=-1)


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
