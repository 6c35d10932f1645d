"""The page check's parts, timed apart from any step, on a table of an engine's sizes."""

import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mkd.base import jax_settings
from mkd.base.arithmetic import buckets
from mkd.cache.check import check, commit
from mkd.cache.receipt import Receipt
from mkd.model.sealing import sealed_receipts
from mkd.scheduler.pool import Holding, Pool
from mkd.scheduler.request import Request
from mkd.scheduler.settings import Settings
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.state import RequestState
from mkd.scheduler.work import Prediction, page_table

_REPEATS_IN_ONE_CALL, _SAMPLES = 32, 200


@jax_settings.standalone
def check_seconds(sizes: Sizes, requests: int, context: int) -> tuple[float, float]:
    """Seconds of one decode step that the check takes on the device, and on the host.

    The device figure is the whole check and the receipts, with the range check and write slots that are
    never off. It is repeated inside one call, as it has no dispatch of its own in a step. The host figure is
    advancing each request's digests, building the whole table, and reading and comparing the receipts.
    """
    groups, pages, height = sizes.decode_groups, sizes.group_pages("decode"), buckets(1, requests)[-1]
    pool = Pool(groups, pages, sizes.page_size, sizes.most_added("decode"))
    running = [
        RequestState(Request(id, [1] * context, Settings(), 0), sizes.page_size, prefix_cache=False)
        for id in range(requests)
    ]
    for state in running:
        state.holding, state.computed = Holding(pool, [], pool.pages_of([], context)), context
        state.holding.grow(context + 1)

    def table() -> Any:
        return page_table(
            [state.decode_row(context, [1]) for state in running], height, len(groups), sizes.table_width
        )

    inputs = table(), np.zeros((height, 1), np.int32)
    copies = jax.device_put(jax.tree.map(lambda array: np.stack([array] * _REPEATS_IN_ONE_CALL), inputs))
    stamps = jax.device_put([np.zeros((count, 3), np.uint32) for count in pages])
    receipts = jax.device_put(np.zeros((height, len(Receipt._fields)), np.uint32))

    @jax.jit
    def device_work(stamps: list[jax.Array], copies: Any) -> Any:
        def once(inputs: Any) -> Any:
            table, tokens = inputs
            verdict = check(table, stamps, groups, 1, sizes.page_size, "full")
            rows, word = verdict.tables[0].rows, table.digests[:, 0]
            committed = commit(verdict, stamps, tokens, rows.counts, "decode", "full")
            receipts = sealed_receipts(rows, rows.counts, committed[0], sizes.page_size, word, word)
            return verdict.tables, verdict.faults, committed, receipts

        return jax.lax.map(once, copies)

    def host_work() -> None:
        table()
        for state, found in zip(running, np.asarray(receipts).tolist(), strict=False):
            state.request.token_ids.append(1)
            state.ledger.receipt(
                state.known, state.lease_of(context), Prediction([1], [0.0], Receipt(*found))
            )

    device = _median_seconds(lambda: jax.block_until_ready(device_work(stamps, copies)))
    return device / _REPEATS_IN_ONE_CALL, _median_seconds(host_work)


def _median_seconds(action: Callable[[], Any]) -> float:
    return float(np.median(timeit.repeat(action, number=1, repeat=_SAMPLES)))
