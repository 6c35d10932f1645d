"""Fitting a model and its two pools into the machine, before anything large is read."""

import bisect
import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from mkd.base import jax_settings
from mkd.base.arithmetic import round_up
from mkd.base.validate import format_bytes
from mkd.config import Phase
from mkd.engine.budget import Budget, planned_gpu
from mkd.engine.options import Options
from mkd.errors import MkdWarning, OptionError
from mkd.memory import byte_counts, planner
from mkd.memory.pools import PoolBytes
from mkd.phase.groups import source_of
from mkd.phase.phase_setup import Setup
from mkd.scheduler.sizes import Sizes

# A CPU shares its memory with everything else, so its defaults are modest.
_CPU_KV_MEMORY = 1 << 30
_CPU_PREFILL_KV_MEMORY = 2 << 30
# Of the free memory, what the decode pool leaves for the prefix cache, unless `mkd plan` has promised it.
_PREFIX_FRACTION = 0.25
_DEFAULT_CONTEXT = {"cpu": 8192, "accelerator": 32768}
DEFAULT_CHUNK = {"cpu": 256, "accelerator": 2048}
DEFAULT_BATCH = 64
# Of the decode pool, what recurrent state and `kv_recent`'s copies take by default. With the copies, four
# bits then hold more tokens than FP8.
_RESERVED_FRACTION = 0.25


class Fit(NamedTuple):
    """The sizes of an engine's pools and steps on this machine."""

    sizes: Sizes
    kv_bytes: int  # of the decode pool, on each device
    pool_limit: str | None  # why the decode pool is smaller than `mkd plan` says, if it is


class DraftNeeds(NamedTuple):
    """What a drafter asks of an engine's steps and memory."""

    tokens: int = 0  # the most for one request in a step
    rows: int = 0  # of a step that has any
    setups: Sequence[Setup] = ()  # for each phase, if it runs on the device with a cache group of its own
    reserved: int = 0  # bytes of each decode device, for a smaller model's pool

    def setup(self, phase: Phase) -> Setup | None:
        return next((setup for setup in self.setups if setup.phase == phase), None)


_NO_DRAFTS = DraftNeeds()


@jax_settings.standalone
def require_room_for_weights(prefill: Setup, decode: Setup, role: str) -> None:
    Budget(prefill, decode, role, weights_are_loaded=False).require(0, 0)


def pool_bytes(setup: Setup, options: Options, drafts: DraftNeeds = _NO_DRAFTS) -> PoolBytes:
    """Of this phase's pool, with the context and the chunk that it has if memory allows.

    Its sizes give the other phase the same cache groups.
    """
    config, cached = setup.config, [setup, *filter(None, [drafts.setup(setup.phase)])]
    kind = "cpu" if setup.platform == "cpu" else "accelerator"
    if options.max_context and options.max_context > config.max_positions:
        raise OptionError(
            f"max_context is {options.max_context}, but the model has {config.max_positions} positions"
        )
    context = options.max_context or min(config.max_positions, _DEFAULT_CONTEXT[kind])
    groups = tuple(group for one in cached for group in one.cache_groups)
    sizes = Sizes(
        options.page_size,
        prefill_pages=0,
        decode_pages=0,
        max_context=context,
        max_batch=options.max_batch or DEFAULT_BATCH,
        prefill_chunk=min(options.prefill_chunk or DEFAULT_CHUNK[kind], context),
        max_queue=options.max_queue,
        prefill_budget=options.prefill_budget,
        has_few_shapes=options.step_shapes == "few" or (options.step_shapes == "auto" and kind != "cpu"),
        token_ways=setup.token_ways,
        prefill_groups=groups,
        decode_groups=groups,
        draft_tokens=drafts.tokens,
        draft_batch=drafts.rows,
        drafts_on_device=bool(drafts.setups),
    )
    token_bytes = (size for one in cached for size in byte_counts.group_bytes_per_token(*one.kv_placement))
    return PoolBytes(setup.phase, sizes, tuple(token_bytes)).with_state(
        byte_counts.slot_bytes(*setup.placement)
    )


@jax_settings.standalone
def fit(
    prefill: Setup,
    decode: Setup,
    options: Options,
    drafts: DraftNeeds = _NO_DRAFTS,
    *,
    weights_are_loaded: bool,
) -> Fit:
    """A drafter's weights are never loaded yet."""
    for group in decode.cache_groups:
        source_of(group, prefill.cache_groups)  # which raises if the handoff could not fill it
    prefill_pool, decode_pool = pool_bytes(prefill, options, drafts), pool_bytes(decode, options, drafts)
    # Both phases take their context and chunk from the decode devices.
    own = prefill_pool.sizes
    sizes = dataclasses.replace(
        decode_pool.sizes, prefill_groups=own.prefill_groups, snapshot_pages=own.snapshot_pages
    )
    prefill_pool, decode_pool = (dataclasses.replace(one, sizes=sizes) for one in (prefill_pool, decode_pool))
    budget = Budget(prefill, decode, options.role, weights_are_loaded, drafts.setups, drafts.reserved)
    decode_pages, planned = _decode_pages(decode, prefill_pool, decode_pool, options, budget, drafts)
    if decode_pages and not options.max_batch and decode_pool.reserved_bytes:
        batch = _batch_that_leaves_room(decode_pool, decode_pool.of(decode_pages))
        prefill_pool, decode_pool = prefill_pool.for_batch(batch), decode_pool.for_batch(batch)
        decode_pages, planned = _decode_pages(decode, prefill_pool, decode_pool, options, budget, drafts)
    if options.role == "decode":
        prefill_pages = 0
    elif options.prefill_kv_memory:
        prefill_pages = _pages_in("prefill_kv_memory", options.prefill_kv_memory, prefill_pool)
    elif options.role == "prefill" and options.kv_memory:  # it is this process's only pool
        prefill_pages = _pages_in("kv_memory", options.kv_memory, prefill_pool)
    else:
        prefill_pages = _default_prefill_pages(
            prefill, prefill_pool, decode_pool, options, budget, decode_pages, drafts
        )
    prefill_kv = prefill_pool.of(prefill_pages)
    budget.require(prefill_kv, decode_pool.of(decode_pages))

    limit = None
    if planned and decode_pages < planned:
        tokens, promised = decode_pages * options.page_size, planned * options.page_size
        shortfall = f"the decode pool holds {tokens:,} tokens of the {promised:,} planned"
        if options.kv_memory and decode_pages < decode_pool.most_pages:
            limit = f"{shortfall}, since kv_memory is set"
        elif decode_pages >= decode_pool.sizes.max_batch * decode_pool.request_pages:
            limit = f"{shortfall}, since max_batch requests of max_context can use no more"
        else:
            limit = f"{shortfall}: {budget.obstacle(prefill_kv)}"
            warnings.warn(limit, MkdWarning, stacklevel=4)

    sizes = dataclasses.replace(decode_pool.sizes, prefill_pages=prefill_pages, decode_pages=decode_pages)
    if not options.max_context:
        sizes = _with_context_that_fits(sizes)
    return Fit(sizes, dataclasses.replace(decode_pool, sizes=sizes).of(sizes.decode_pages), limit)


def _with_context_that_fits(sizes: Sizes) -> Sizes:
    context = min(sizes.max_context, sizes.longest_in("decode" if sizes.decode_pages else "prefill"))
    sizes = dataclasses.replace(sizes, max_context=context, prefill_chunk=min(sizes.prefill_chunk, context))
    # With a shorter chunk, a window needs fewer pages.
    return dataclasses.replace(sizes, decode_pages=max(sizes.group_pages("decode")))


def _decode_pages(
    decode: Setup,
    prefill_pool: PoolBytes,
    pool: PoolBytes,
    options: Options,
    budget: Budget,
    drafts: DraftNeeds,
) -> tuple[int, int | None]:
    """The pool's pages, and how many `mkd plan` promises."""
    if options.role == "prefill":
        return 0, None
    planned = _planned_pages(decode, pool, drafts)
    if options.kv_memory:
        return min(_pages_in("kv_memory", options.kv_memory, pool), pool.most_pages), planned
    return _default_decode_pages(decode, prefill_pool, pool, options, budget, planned), planned


def _batch_that_leaves_room(pool: PoolBytes, memory: int) -> int:
    """Slots and wide pages are set aside for a full batch, so a large one would leave a pool few tokens."""

    def set_aside(requests: int) -> int:
        return pool.for_batch(requests).reserved_bytes

    within_share = bisect.bisect_right(
        range(1, DEFAULT_BATCH + 1), memory * _RESERVED_FRACTION, key=set_aside
    )
    return min(max(within_share, pool.requests_in(memory), 1), DEFAULT_BATCH)


def _default_decode_pages(
    decode: Setup,
    prefill_pool: PoolBytes,
    pool: PoolBytes,
    options: Options,
    budget: Budget,
    planned: int | None,
) -> int:
    has_prefill = options.role != "decode"
    prefill_kv = options.prefill_kv_memory or prefill_pool.of(prefill_pool.request_pages)
    spare = budget.spare(prefill_kv if has_prefill else 0)
    if not planned and options.role == "both" and options.prefix_cache and not options.prefill_kv_memory:
        spare = min(spare, budget.spare(int(budget.spare(0) * _PREFIX_FRACTION)))
    if decode.platform == "cpu":
        spare = min(spare, _CPU_KV_MEMORY // decode.mesh.size)
    pages = min(pool.pages_in(spare), round_up(pool.sizes.max_batch * pool.request_pages, pool.ways))
    request_pages = round_up(pool.request_pages, pool.ways)
    if planned:
        pages = min(pages, max(planned, request_pages))
    if options.max_context or pages >= request_pages:
        return max(pages, request_pages)

    def both_pools(pages: int) -> int:
        prompt_pages = _prefill_pages_beside(pages, prefill_pool, pool) if has_prefill else 0
        return pool.of(pages) + prefill_pool.of(prompt_pages)

    # A tight fit: shorten both pools.
    counts = range(pool.ways, request_pages + 1, pool.ways)
    return max(bisect.bisect_right(counts, budget.spare(0), key=both_pools), 1) * pool.ways


def _default_prefill_pages(
    prefill: Setup,
    pool: PoolBytes,
    decode_pool: PoolBytes,
    options: Options,
    budget: Budget,
    decode_pages: int,
    drafts: DraftNeeds,
) -> int:
    """One longest prompt at least, and as memory allows, as many conversations as can decode at once."""
    spare = budget.spare_for_prefill(decode_pool.of(decode_pages))
    if planned_gpu(prefill) and options.role == "both" and options.prefill_mesh is None:
        spare //= 2  # the user's other arrays must also fit in what the plan leaves
    if prefill.platform == "cpu":
        spare = min(spare // 2, _CPU_PREFILL_KV_MEMORY // prefill.mesh.size)
    # With no prefix cache, the pool need only hold a short prompt beside a long one.
    wanted = pool.sizes.max_batch * pool.sizes.table_width if options.prefix_cache else 2 * pool.request_pages
    planned = _planned_pages(prefill, pool, drafts) or wanted
    pages = max(min(pool.pages_in(spare), wanted, planned), pool.request_pages)
    # Where windows and not memory bound the decode pool, it takes a full batch of any length.
    if not decode_pages or decode_pages == decode_pool.most_pages:
        return pages
    return min(pages, _prefill_pages_beside(decode_pages, pool, decode_pool))


def _prefill_pages_beside(decode_pages: int, pool: PoolBytes, decode_pool: PoolBytes) -> int:
    """As many, unless a prompt that can decode needs more. A window holds a longer chunk in prefill."""
    if decode_pages < decode_pool.request_pages:
        return decode_pages
    return max(decode_pages, pool.request_pages)


def _planned_pages(setup: Setup, pool: PoolBytes, drafts: DraftNeeds) -> int | None:
    """What fits in the bytes that `mkd plan` promises for these devices, if it knows them."""
    if not (gpu := planned_gpu(setup)):
        return None
    held = [(one.config, one.precision) for one in (setup, drafts.setup(setup.phase)) if one]
    return pool.pages_in(planner.planned_kv_bytes(held, gpu, setup.mesh.size))


def _pages_in(option: str, memory: int, pool: PoolBytes) -> int:
    if memory < (least := pool.of(pool.ways)):
        raise OptionError(f"{option} is {format_bytes(memory)}, less than one page of {format_bytes(least)}")
    return pool.pages_in(memory)
