"""The choice of kernels by card, and what only the older cards do for themselves."""

from tests.kernels.harness import emulated_and_on_gpu  # isort: skip

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import mkd
from mkd.bench.launches.target import TARGETS, lowering_for
from pallas_kernels import Unsupported, cards, matmul, tiles
from pallas_kernels.launch import kernel, store_uncoalesced
from pallas_kernels.widening import widen_bytes
from tests.kernels.matmul_cases import abstract_operands


def device(name):
    target = TARGETS[name]
    return SimpleNamespace(
        platform="gpu",
        device_kind=target.kind,
        compute_capability="{}.{}".format(*target.capability),
        core_count=target.multiprocessors,
    )


@pytest.fixture
def default_device(monkeypatch):
    """Jit's cache does not know of this, as a process's real devices never change."""
    yield lambda name: monkeypatch.setattr(cards, "get_default_device", lambda: device(name))
    matmul.clear_cache()


@pytest.mark.parametrize(
    ("name", "kernels", "prefill_activations"),
    [
        ("a100", "mma and cp.async for sm_80", "bf16"),
        ("l4", "mma and cp.async for sm_89", "fp8"),
        ("h200", "wgmma and TMA for sm_90", "fp8"),
        ("b200", "mma and cp.async for sm_100", "bf16"),
        ("rtx5090", "mma and cp.async for sm_120", "fp8"),
    ],
)
def test_auto_and_the_public_functions_follow_the_default_device(
    name, kernels, prefill_activations, default_device
):
    default_device(name)
    backend = mkd.backends.resolve("auto", [device(name)])
    assert backend.traits.needs_self_check and mkd.backends.kernels_in_words(backend) == kernels
    assert (
        backend.fastest_activations(mkd.formats.weight_format("fp8"), "prefill", "gpu") == prefill_activations
    )
    assert cards.current().shared_bytes == TARGETS[name].shared_kib * 1024
    traced = str(jax.make_jaxpr(lambda *operands: matmul(*operands))(*abstract_operands("bf16", 1, (64, 64))))
    assert ("wgmma_wait" in traced, "= mma " in traced) == (name == "h200", name != "h200")


def test_a_t4_gets_plain_jax_or_an_error(default_device, monkeypatch):
    default_device("t4")
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())
    with pytest.warns(mkd.MkdWarning, match="need an Ampere GPU.*Tesla T4"):
        assert mkd.backends.resolve("auto", [device("t4")]).name == "xla"
    with pytest.raises(Unsupported, match="need an Ampere GPU"):
        jax.eval_shape(matmul, *abstract_operands("bf16", 3, (64, 64)))


def test_a_gpu_that_is_unlike_the_default_one_is_refused(default_device):
    default_device("h100")
    with pytest.raises(mkd.OptionError, match="NVIDIA L4 is of another kind"):
        mkd.backends.resolve("pallas", [device("l4")])


def test_one_card_is_never_served_anothers_trace():
    operands = abstract_operands("bf16", 2, (64, 64))
    for name in "h100", "l4", "h100":
        with lowering_for(name):
            assert ("wgmma_wait" in str(jax.make_jaxpr(matmul)(*operands))) == (name == "h100")


@emulated_and_on_gpu
def test_every_byte_is_widened_exactly_and_nan_stays_nan(run):
    def widen(codes):
        def body(codes, result, staged):
            staged[...] = plgpu.load(codes, layout=tiles.WGMMA, optimized=False)
            store_uncoalesced(result, widen_bytes(staged).astype(jnp.float32))

        result = jax.ShapeDtypeStruct(codes.shape, jnp.float32)
        return kernel(body, out_type=result, scratch_types=[tiles.swizzled(codes.shape, codes.dtype)])(codes)

    # Each code has a place in both halves of a pair, and the NaNs have many neighbours.
    every_code = np.random.default_rng(0).permutation(np.arange(64 * 64)).astype(np.uint8).reshape(64, 64)
    for codes in every_code.view(jnp.float8_e4m3fn), every_code.view(np.int8):
        np.testing.assert_array_equal(run(widen, codes), codes.astype(np.float32))
