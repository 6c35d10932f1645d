import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np

import mkd
from mkd.backends.native.arena import LINE, Arena, ArenaSlice
from mkd.scheduler.work import Row, Step, page_table
from tests.models import PAGE, tiny


def test_kept_arrays_are_the_arenas_own_bytes_and_one_too_many_stays_outside():
    arrays = [jnp.arange(300, dtype=jnp.bfloat16), jnp.ones((3, 5), jnp.uint8), jnp.arange(4.0)]
    arena = Arena([array.nbytes for array in arrays[:2]])
    kept = []
    for array in arrays[:2]:
        room = arena.reserve(array.nbytes).view(array.dtype).reshape(array.shape)
        room[...] = array
        kept.append(arena.on_device(room, array.sharding))
    assert not len(arena.reserve(arrays[2].nbytes))
    kept.append(arena.on_device(np.array(arrays[2]), arrays[2].sharding))
    packed = arena.pack(list(map(mkd.formats.Matrix, kept)), arrays[0].sharding, lambda matrix: True)
    *slices, outside = (matrix.codes for matrix in packed.unpack())
    assert outside is kept[2]
    for array, one, part in zip(arrays[:2], kept[:2], slices, strict=True):
        np.testing.assert_array_equal(one, array, strict=True)
        start = part.memory.unsafe_buffer_pointer() + int(part.line) * LINE
        assert (one.unsafe_buffer_pointer(), one.shape, one.dtype) == (start, part.shape, part.dtype)


def test_the_engine_passes_its_experts_as_slices_and_gets_the_same_bits():
    llm = tiny()
    worker = llm._workers.decode
    assert isinstance(worker.packed.unpack().layers[1]["expert_up"].scales, ArenaSlice)
    table = page_table([], 1, 1, llm.sizes.table_width).of_group(0)
    table.generations[0, 0] = table.counts[0] = 1
    cache, tokens = mkd.new_cache(llm.decode_weights, 2, PAGE), np.int32([7])
    _, plain = jax.jit(mkd.decode_step)(llm.decode_weights, cache, table, tokens)
    assert plain.tokens[0] >= 0
    row = Row((table.pages[0].tobytes(),), (table.generations[0].tobytes(),), b"", 0, (7,), wants_logits=True)
    (prediction,) = worker.outcomes(worker.launch(Step("decode", (row,))))
    np.testing.assert_array_equal(prediction.logits, plain.logits)


def test_the_arena_lasts_as_long_as_a_weight_and_no_longer():
    llm = tiny()
    llm.generate([1, 2, 3], max_tokens=2)
    memory, codes = (
        weakref.ref(llm.model._arena._memory.base),
        llm.decode_weights.layers[0]["expert_up"].codes,
    )
    before = np.array(codes)
    del llm
    gc.collect()
    assert memory() is not None
    np.testing.assert_array_equal(codes, before)
    del codes
    jnp.zeros(1).block_until_ready()  # JAX lets go of host memory at its next call
    gc.collect()
    assert memory() is None
