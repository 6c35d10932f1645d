"""Fitting a model and its two pools into the machine, before anything large is read."""

import warnings
from typing import NamedTuple

from mkd.base import jax_settings
from mkd.base.arithmetic import ceil_div, round_down, round_up
from mkd.base.validate import format_bytes
from mkd.cache.groups import cache_groups
from mkd.engine.budget import Budget, planned_gpu
from mkd.engine.options import Options
from mkd.errors import MkdWarning, OptionError
from mkd.memory import byte_counts, planner
from mkd.phase.phase_setup import Setup
from mkd.scheduler.sizes import Sizes

# A CPU shares its memory with everything else, so its defaults are modest.
_CPU_KV_MEMORY = 1 << 30
_CPU_PREFILL_KV_MEMORY = 2 << 30
# Of the free memory, what the decode pool leaves for the prefix cache, unless `mkd plan` has promised it.
_PREFIX_FRACTION = 0.25
_DEFAULT_CONTEXT = {"cpu": 8192, "accelerator": 32768}
DEFAULT_CHUNK = {"cpu": 256, "accelerator": 2048}


class Fit(NamedTuple):
    """The sizes of an engine's pools and steps on this machine."""

    sizes: Sizes
    pool_limit: str | None  # why the decode pool is smaller than `mkd plan` says, if it is


@jax_settings.standalone
def require_room_for_weights(prefill: Setup, decode: Setup, role: str) -> None:
    Budget(prefill, decode, role, weights_are_loaded=False).require(0, 0)


@jax_settings.standalone
def fit(prefill: Setup, decode: Setup, options: Options, *, weights_are_loaded: bool) -> Fit:
    config, page_size = decode.config, options.page_size
    kind = "cpu" if decode.platform == "cpu" else "accelerator"
    if options.max_context and options.max_context > config.max_positions:
        raise OptionError(
            f"max_context is {options.max_context}, but the model has {config.max_positions} positions"
        )
    context = options.max_context or min(config.max_positions, _DEFAULT_CONTEXT[kind])
    context_pages = ceil_div(context, page_size)

    budget = Budget(prefill, decode, options.role, weights_are_loaded)
    planned = None if options.role == "prefill" else _planned_pages(decode, page_size)
    if options.role == "prefill":
        decode_pages = 0
    elif options.kv_memory:
        decode_pages = _pages_in("kv_memory", options.kv_memory, decode, page_size)
    else:
        decode_pages = _default_decode_pages(prefill, decode, options, budget, context_pages, planned)
    if options.role == "decode":
        prefill_pages = 0
    elif options.prefill_kv_memory:
        prefill_pages = _pages_in("prefill_kv_memory", options.prefill_kv_memory, prefill, page_size)
    elif options.role == "prefill" and options.kv_memory:  # it is this process's only pool
        prefill_pages = _pages_in("kv_memory", options.kv_memory, prefill, page_size)
    else:
        prefill_pages = _default_prefill_pages(prefill, decode, options, budget, context_pages, decode_pages)
    prefill_kv = prefill_pages * _page_bytes(prefill, page_size)
    budget.require(prefill_kv, decode_pages * _page_bytes(decode, page_size))

    limit = None
    if planned and decode_pages < planned:
        tokens, promised = decode_pages * page_size, planned * page_size
        shortfall = f"the decode pool holds {tokens:,} tokens of the {promised:,} planned"
        if options.kv_memory:
            limit = f"{shortfall}, since kv_memory is set"
        elif decode_pages >= options.max_batch * context_pages:
            limit = f"{shortfall}, since max_batch requests of max_context can use no more"
        else:
            limit = f"{shortfall}: {budget.obstacle(prefill_kv)}"
            warnings.warn(limit, MkdWarning, stacklevel=4)

    context = options.max_context or min(context, (decode_pages or prefill_pages) * page_size)
    chunk = min(options.prefill_chunk or DEFAULT_CHUNK[kind], context)
    sizes = Sizes(
        page_size,
        prefill_pages,
        decode_pages,
        context,
        options.max_batch,
        chunk,
        options.max_queue,
        options.prefill_budget,
        has_few_shapes=options.step_shapes == "few" or (options.step_shapes == "auto" and kind != "cpu"),
        token_ways=decode.token_ways,
        cache_groups=cache_groups(config),
    )
    return Fit(sizes, limit)


def _default_decode_pages(
    prefill: Setup, decode: Setup, options: Options, budget: Budget, context_pages: int, planned: int | None
) -> int:
    prefill_page, decode_page = (_page_bytes(setup, options.page_size) for setup in (prefill, decode))
    prefill_kv = options.prefill_kv_memory or context_pages * prefill_page
    if options.role == "decode":
        prefill_kv = prefill_page = 0
    spare = budget.spare(prefill_kv)
    if not planned and options.role == "both" and options.prefix_cache and not options.prefill_kv_memory:
        spare = min(spare, budget.spare(int(budget.spare(0) * _PREFIX_FRACTION)))
    if decode.platform == "cpu":
        spare = min(spare, _CPU_KV_MEMORY // decode.mesh.size)
    ways = decode.token_ways  # each holds as many pages
    pages = min(round_down(spare // decode_page, ways), round_up(options.max_batch * context_pages, ways))
    context_pages = round_up(context_pages, ways)
    if planned:
        pages = min(pages, max(planned, context_pages))
    if options.max_context:
        return max(pages, context_pages)
    if pages < context_pages:  # a tight fit: shorten both pools
        pages = min(budget.spare(0) // (prefill_page + decode_page), context_pages)
    return max(round_down(pages, ways), ways)


def _default_prefill_pages(
    prefill: Setup, decode: Setup, options: Options, budget: Budget, context_pages: int, decode_pages: int
) -> int:
    """One longest prompt at least, and as memory allows, as many conversations as can decode at once."""
    page = _page_bytes(prefill, options.page_size)
    spare = budget.spare_for_prefill(decode_pages * _page_bytes(decode, options.page_size))
    if planned_gpu(prefill) and options.role == "both" and options.prefill_mesh is None:
        spare //= 2  # the user's other arrays must also fit in what the plan leaves
    if prefill.platform == "cpu":
        spare = min(spare // 2, _CPU_PREFILL_KV_MEMORY // prefill.mesh.size)
    # With no prefix cache, the pool need only hold a short prompt beside a long one.
    wanted = (options.max_batch if options.prefix_cache else 2) * context_pages
    planned = _planned_pages(prefill, options.page_size) or wanted
    pages = max(min(spare // page, wanted, planned), context_pages)
    return min(pages, decode_pages) if decode_pages else pages


def _planned_pages(setup: Setup, page_size: int) -> int | None:
    """What `mkd plan` promises for these devices, if it knows them."""
    if not (gpu := planned_gpu(setup)):
        return None
    room = planner.planned_kv_bytes(setup.config, setup.precision, gpu, setup.mesh.size)
    return round_down(room // _page_bytes(setup, page_size), setup.token_ways)


def _page_bytes(setup: Setup, page_size: int) -> int:
    return byte_counts.kv_bytes_per_token(*setup.kv_placement) * page_size


def _pages_in(option: str, memory: int, setup: Setup, page_size: int) -> int:
    page = _page_bytes(setup, page_size)
    if memory < (least := page * setup.token_ways):
        raise OptionError(f"{option} is {format_bytes(memory)}, less than one page of {format_bytes(least)}")
    return round_down(memory // page, setup.token_ways)
