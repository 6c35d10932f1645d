"""The gated delta rule, 64 tokens at a time on the tensor cores.

`delta_chunks` does all that does not depend on the state. Here a block carries 64 of a state's columns
through a row's chunks, with `S` the state at a chunk's start:

    updates = inverse @ (v + reading_keys @ S)
    outputs = queries @ S + query_scores @ updates
    S = decay * S + writing_keys @ updates

All of it is done transposed. The state and the updates are then left operands, which stay in registers, and
every right operand is a prepared tile, just as it arrives.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import delta_chunks, delta_operands, split_tiles, tiles
from pallas_kernels.copies import Ring, Window
from pallas_kernels.delta_chunks import CHUNK, Order
from pallas_kernels.delta_operands import Tokens
from pallas_kernels.launch import LANE_PARAMS, Index, Ref, entry_point, kernel
from pallas_kernels.split_tiles import SHAPE, SIDE, Parts, split
from pallas_kernels.tiles import WGMMA

_KEY_WIDTHS = range(SIDE, 129, SIDE)
_STAGES = 6  # of 16 KiB, which every card has room for


@entry_point()
def chunked_delta_rule(
    states: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    counts: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    *,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """As `delta_rule`, for many tokens. `K` is 64 or 128, and `V` a multiple of 64.

    The state and every sum are float32, and each product's operands keep 16 bits. A NaN in a live token also
    reaches the earlier outputs of its chunk.
    """
    tokens = Tokens(counts, q, k, v, log_decay, beta)
    delta_operands.check(states, sources, targets, tokens, _KEY_WIDTHS, SIDE)
    rows, length, heads, width = v.shape
    if length % CHUNK:
        tokens = Tokens(jnp.minimum(counts, length), *map(_with_whole_chunks, tokens[1:]))
    held = jax.new_ref(states)
    outputs = kernel(
        functools.partial(_run_columns, held),
        out_type=jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32),
        scratch_types=(split_tiles.scratch_type(_STAGES), Ring.barriers(2, _STAGES)),
        grid=(rows, heads, width // SIDE),
        grid_names=("state_row", "state_head", "state_columns"),
        kernel_name="chunked_delta_rule",
        compiler_params=LANE_PARAMS.replace(reduction_scratch_bytes=0),
    )(sources, targets, tokens.counts, tokens.v, *delta_chunks.prepare(tokens))
    return outputs[:, :length], jax.freeze(held)


def _with_whole_chunks(array: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, 0), (0, -array.shape[1] % CHUNK)] + [(0, 0)] * (array.ndim - 2))


def _load_transposed(source: Ref) -> jax.Array:
    return plgpu.layout_cast(tiles.load_transposed(source), WGMMA)


def _live_columns(tile: jax.Array, live: jax.Array) -> jax.Array:
    """As `tiles.keep_first`, but with constants on the left, which need no registers."""
    column = tiles.indices(SHAPE, 1)
    in_lane = lax.optimization_barrier(live - (column & tiles.LANE_BITS))
    return jnp.where(column & ~tiles.LANE_BITS < in_lane, tile, 0.0)


def _run_columns(
    states: Ref,
    sources: Ref,
    targets: Ref,
    counts: Ref,
    v: Ref,
    prepared: Ref,
    decays: Ref,
    outputs: Ref,
    stages: Parts,
    loaded: Ref | None,
) -> None:
    row, head = lax.axis_index("state_row"), lax.axis_index("state_head")
    mine = pl.ds(lax.axis_index("state_columns") * SIDE, SIDE)
    source, target, count = sources[row], targets[row], jnp.clip(counts[row], 0, v.shape[1])
    chunks, all_chunks = tiles.divide_up(count, CHUNK), v.shape[1] // CHUNK
    pieces = [pl.ds(top, SIDE) for top in range(0, states.shape[2], SIDE)]
    order = Order(len(pieces))

    def locate(step: jax.Array) -> list[Window]:
        return [Window(prepared, (row, head, step, part)) for part in range(2)]

    ring = Ring(stages, loaded, chunks * order.tiles, locate)
    ring.start()

    def of_chunk(array: Ref, chunk: jax.Array) -> Ref:
        return array.at[row, pl.ds(chunk * CHUNK, CHUNK), head, mine]

    def add_chunk(chunk: jax.Array, carry: tuple[list[jax.Array], jax.Array]) -> tuple[list[jax.Array], Ref]:
        def times(left: Parts, place: Index, onto: jax.Array | None = None) -> jax.Array:
            # Or an address for each place would be kept through the loop, and spilled.
            step = lax.optimization_barrier(chunk * order.tiles + place)
            product = split_tiles.times_transposed(left, Parts(*ring.wait(step)), onto=onto)
            ring.release(step)
            return product

        state, values = carry
        live = count - chunk * CHUNK
        errors = _live_columns(plgpu.layout_cast(values, WGMMA), live)
        output = None
        for piece, parts in enumerate(map(split, state)):
            output = times(parts, order.queries(piece), onto=output)
            errors = times(parts, order.reading_keys(piece), onto=errors)
        updates = split(times(split(errors), order.inverse))
        output = times(updates, order.query_scores, onto=output)
        tiles.store_transposed(of_chunk(outputs, chunk), _live_columns(output, live))

        values = tiles.load_transposed(of_chunk(v, jnp.minimum(chunk + 1, all_chunks - 1)))
        updated = []
        for piece, (channels, held) in enumerate(zip(pieces, state, strict=True)):
            decay = plgpu.load(decays.at[row, head, chunk, channels], layout=WGMMA.reduce(0), optimized=False)
            # Added outside the tensor cores, which would truncate the state.
            written = times(updates, order.writing_keys(piece))
            updated.append(held * tiles.spread(decay, held, 1) + written)
        return updated, values

    state = delta_operands.load_or(
        [tiles.filled(SHAPE, 0)] * len(pieces),
        states,
        source,
        lambda: [_load_transposed(states.at[source, head, channels, mine]) for channels in pieces],
    )
    state, _ = lax.fori_loop(0, chunks, add_chunk, (state, tiles.load_transposed(of_chunk(v, jnp.int32(0)))))

    @delta_operands.when_in_pool(states, target)
    def _store_state() -> None:
        for channels, held in zip(pieces, state, strict=True):
            tiles.store_transposed(states.at[target, head, channels, mine], held)

    @pl.loop(chunks, all_chunks)
    def _clear_padding(chunk: jax.Array) -> None:
        tiles.store_transposed(of_chunk(outputs, chunk), tiles.filled(SHAPE, 0))
