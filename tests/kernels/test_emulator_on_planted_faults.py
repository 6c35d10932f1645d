"""Mistakes that a kernel's author makes, each planted in a Pallas kernel that is otherwise sound.

What Pallas cannot be made to get wrong is planted in PTX, in tests/test_emulator_faults.py.
"""

from tests.kernels.harness import run_emulated  # isort: skip

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import LANE_PARAMS, store_uncoalesced, swizzle_transforms
from tests.emulator import KernelFault

pytestmark = pytest.mark.emulated

TILE = 64, 64
X = np.random.default_rng(0).integers(-3, 4, (2, *TILE)).astype(jnp.bfloat16)


def test_an_array_that_is_updated_in_place_keeps_the_rest_and_belongs_to_one_block():
    def double_first(x, blocks):
        held = jax.new_ref(x)

        def body():
            store_uncoalesced(
                held.at[0], 2 * plgpu.load(held.at[0], layout=plgpu.Layout.WGMMA, optimized=False)
            )

        plgpu.kernel(body, out_type=(), grid=(blocks,), grid_names=("block",), compiler_params=LANE_PARAMS)()
        return jax.freeze(held)

    np.testing.assert_array_equal(run_emulated(double_first, X, blocks=1), np.stack([2 * X[0], X[1]]))
    with pytest.raises(KernelFault, match="a race"):
        run_emulated(double_first, X, blocks=2)


def squares(x, planted):
    """For each tile t of `x`, (2 t) @ (2 t). Tiles come and go by TMA, and every buffer is used again."""

    def unless(fault, step, *arguments):
        if planted != fault:
            step(*arguments)

    def body(x, result, arrived, doubled, leaving, loaded):
        for index in range(len(x)):
            plgpu.copy_gmem_to_smem(x.at[index], arrived, loaded)
            unless("no wait for the load", plgpu.barrier_wait, loaded)
            doubled[...] = 2 * plgpu.load(arrived, layout=plgpu.Layout.WGMMA)
            unless("no fence before the wgmma", plgpu.commit_smem)

            def multiply(accumulator):
                plgpu.wgmma(accumulator, doubled, doubled)
                if planted == "an operand is overwritten":
                    doubled[...] = plgpu.load(arrived, layout=plgpu.Layout.WGMMA)
                if planted == "an accumulator is read early":
                    return plgpu.wgmma_accumulator_load(accumulator, wait_n=None)
                return accumulator[...]

            product = pl.run_scoped(multiply, plgpu.ACC(TILE, jnp.float32))
            unless("no wait for the earlier store", plgpu.wait_smem_to_gmem, 0)
            leaving[...] = product
            unless("no fence before the store", plgpu.commit_smem)
            if planted == "no fence before the refill":
                product += plgpu.load(arrived, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
                store_uncoalesced(result.at[index], product)
            plgpu.copy_smem_to_gmem(leaving, result.at[index])
        unless("no wait for the last store", plgpu.wait_smem_to_gmem, 0)
        if planted == "a load that nobody awaits":
            plgpu.copy_gmem_to_smem(x.at[0], arrived, loaded)

    def tile(dtype):
        return plgpu.SMEM(TILE, dtype, transforms=swizzle_transforms(dtype, TILE[1]))

    arrivals = 2 if planted == "an arrival too many is expected" else 1
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(x.shape, jnp.float32),
        scratch_types=[tile(x.dtype), tile(x.dtype), tile(jnp.float32), plgpu.Barrier(num_arrivals=arrivals)],
        compiler_params=LANE_PARAMS,
    )(x)


def test_the_kernel_is_sound_with_nothing_planted():
    doubled = 2 * X.astype(float)
    np.testing.assert_array_equal(run_emulated(squares, X, planted=None), doubled @ doubled)


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        ("no wait for the load", "a copy into this shared memory has not been awaited"),
        ("no fence before the wgmma", "no proxy fence follows warp .'s store"),
        ("no fence before the store", "no proxy fence follows warp .'s store"),
        ("no fence before the refill", "no proxy fence follows warp .'s load"),
        ("an operand is overwritten", "a wgmma or a copy may still be reading"),
        ("an accumulator is read early", "an accumulator is used before its wgmma has been awaited"),
        ("no wait for the earlier store", "a wgmma or a copy may still be reading"),
        ("no wait for the last store", "ends before a copy from its shared memory has been awaited"),
        ("a load that nobody awaits", "ends before a copy into its shared memory has been awaited"),
        ("an arrival too many is expected", "a deadlock"),
    ],
)
def test_a_missing_wait_or_fence(planted, message):
    with pytest.raises(KernelFault, match=message):
        run_emulated(squares, X, planted=planted)


def hand_over(x, *, writer, waits):
    """One warpgroup passes `x` to the other through shared memory."""

    def body(x, result, passed, written):
        @pl.when(lax.axis_index("warpgroup") == writer)
        def _():
            passed[...] = x[...]
            plgpu.barrier_arrive(written)

        @pl.when(lax.axis_index("warpgroup") != writer)
        def _():
            if waits:
                plgpu.barrier_wait(written)
            result[...] = passed[...]

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        scratch_types=[plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()],
        num_threads=2,
        thread_name="warpgroup",
        compiler_params=LANE_PARAMS,
    )(x)


@pytest.mark.parametrize("writer", [0, 1])
def test_a_race_between_warpgroups_is_found_whichever_runs_first_and_names_its_line(writer):
    x = np.arange(128, dtype=np.float32)
    np.testing.assert_array_equal(run_emulated(hand_over, x, writer=writer, waits=True), x)
    with pytest.raises(KernelFault, match=r"(?s)no barrier follows.*planted_faults\.py:\d+"):
        run_emulated(hand_over, x, writer=writer, waits=False)


def copy_rows(x, sources, destinations):
    def body(x, sources, destinations, result):
        block = lax.axis_index("block")
        result[destinations[block]] = x[sources[block]]

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(sources),),
        grid_names=("block",),
        compiler_params=LANE_PARAMS,
    )(x, sources, destinations)


def test_global_memory_is_bounded_and_starts_as_nan():
    x = np.arange(3 * 128, dtype=np.float32).reshape(3, 128)
    copy = functools.partial(run_emulated, copy_rows, x)
    result = copy(np.int32([2, 0]), np.int32([0, 1]))
    assert (result[:2] == x[[2, 0], :]).all() and np.isnan(result[2]).all()
    for sources, destinations, message in [
        ([0, 3], [0, 1], "out of bounds: .* of buffer 0"),
        ([0, 1], [0, -1], "out of bounds: .* of buffer 3"),
        ([0, 1], [2, 2], "block 0 uses the same bytes of an output"),
    ]:
        with pytest.raises(KernelFault, match=message):
            copy(np.int32(sources), np.int32(destinations))


def test_stages_of_64_bytes_are_misaligned_for_tma():
    def second_stage(x):
        def body(x, result, stages, loaded):
            plgpu.copy_gmem_to_smem(x.at[:1, :64], stages.at[1], loaded)
            plgpu.barrier_wait(loaded)
            result[0] = stages[1, 0, 0]

        scratch_types = [plgpu.SMEM((2, 1, 64), x.dtype), plgpu.Barrier()]
        return plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((1,), x.dtype), scratch_types=scratch_types)(
            x
        )

    with pytest.raises(KernelFault, match="TMA needs a multiple of 128 in shared memory"):
        run_emulated(second_stage, np.zeros((2, 128), np.int8))
