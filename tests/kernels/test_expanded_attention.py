"""Long chunks of latent attention run over expanded keys and values, and only where that is allowed."""

import dataclasses

import numpy as np
import pytest

from tests.kernels.harness import emulated_and_on_gpu, jax, runs

# isort: split
import jax.numpy as jnp

import mkd
from mkd.backends import self_check, xla
from mkd.backends.cases import ExpansionCase
from mkd.bench.shapes import TINY
from mkd.cache.kv_cache import abstract_cache
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.engine.model import _cases
from mkd.formats import Pages, Rows, kv_format, quantize
from mkd.phase.phase_setup import Setup
from tests.kernels.attention_cases import BF16, FP8, indices, random_cache, random_queries
from tests.kernels.emulation import emulating

slowest = pytest.mark.slowest

# Expansion is repaid past 128 tokens.
LATENT = TINY["latent"] | {
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 512,
}
PALLAS = mkd.backends.get("pallas")

# Only the kernel differs between cards, and CI runs its own tests on them all.
on_any_card = pytest.mark.parametrize(
    "run",
    [
        one._replace(marks=[*one.marks, slowest]) if one.id.startswith("emulated-") else one
        for one in emulated_and_on_gpu.args[1]
    ],
)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr("mkd.backends.pallas.expanded._BLOCK_PAGES", 2)


def expand(q, latents, k_up, v_up, table, starts, counts, factors):
    backend = mkd.backends.get("pallas")
    pages = Pages({"codes": latents}, kv_format("fp8" if latents.dtype == FP8 else "bf16"), scale=0.7)
    matrices = map(backend.arrange, (k_up, v_up))
    return backend.attend_expanded(q, pages, factors, *matrices, Rows(table, starts, counts), 0.07)


def operands(dtype, format, starts, counts):
    rng = np.random.default_rng(2)
    cache = random_cache(starts + counts, dtype, width=192, value_width=128)
    k_up, v_up = (quantize(rng.normal(size=(2, 128, 128)) / 12, format) for _ in range(2))
    q = random_queries(len(starts), 32, 2, 192)
    q[np.arange(32) >= counts[:, None]] = np.nan
    factors = rng.uniform(0.5, 2, (1, 192)).astype(np.float32)
    return cache, (q, cache.keys, k_up, v_up, cache.table, starts, counts, factors)


@on_any_card
@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        pytest.param(FP8, "int4", id="fp8-int4"),
        pytest.param(BF16, "bf16", id="bf16-bf16", marks=slowest),
        *(
            pytest.param(BF16, one, id=f"bf16-{one}", marks=slowest)
            for one in ("uint4", "int8", "fp8", "nvfp4")
        ),
    ],
)
def test_matches_the_absorbed_form_in_float64(run, dtype, format, short_blocks):
    # The first row's chunk lies across two blocks.
    starts, counts = indices(110, 70, 0), indices(32, 0, 9)
    cache, arguments = operands(dtype, format, starts, counts)
    actual = np.asarray(run(expand, *arguments))

    q, _, k_up, v_up, *_, factors = arguments
    cache.keys = cache.keys.astype(float) * 0.7 * factors
    cache.values = cache.keys[..., :128]
    moved = np.einsum("rthd,hcd->rthc", q[..., :128], np.asarray(k_up.dequantize(), float))
    mixed = cache.prefill(np.concatenate([moved, q[..., 128:]], -1), starts, counts, 0.07)
    expected = np.einsum("rthc,hdc->rthd", mixed, np.asarray(v_up.dequantize(), float))
    # Latents, up-projections, keys and values are rounded too, so this is twice the kernel's own bound.
    assert (np.abs(actual - expected).max(-1) <= 2.0**-6 * np.abs(expected).max(-1)).all()


@pytest.mark.emulated
def test_work_follows_each_rows_length_and_not_the_tables_width(short_blocks):
    _, (q, latents, k_up, v_up, table, *others) = operands(BF16, "bf16", indices(128, 300), indices(1, 0))
    with emulating() as launches:
        jax.block_until_ready(
            jax.jit(expand)(q, latents, k_up, v_up, np.pad(table, ((0, 0), (0, 30))), *others)
        )
    assert launches == {"prefill_attention": 2}


def logits_of_two_chunks(backend, kv, mesh):
    precision = mkd.Precision("bf16", kv=kv, activations="bf16")
    weights = mkd.Model.random(
        LATENT, prefill=precision, decode=precision, backend=backend, mesh=mesh, progress=False
    ).prefill_weights
    if kv == "fp8":  # they differ, so the columns have factors
        weights = weights.replace(kv_scales=(("0.latents", 0.3), ("0.rotary", 1.1)))
    sequences = mkd.Sequences(cache := mkd.new_cache(weights, 5))
    sequence, logits = sequences.new(), []
    step = jax.jit(lambda *operands: mkd.prefill_step(*operands, every_position=True))
    for chunk in np.split(np.random.default_rng(0).integers(100, size=220), [144]):
        cache, output = step(weights, cache, *sequences.for_prefill({sequence: chunk.tolist()}, 144))
        logits.append(output.logits[0, : len(chunk)])
    return np.concatenate(logits)


@on_any_card
@pytest.mark.parametrize(
    ("kv", "mesh"), [("fp8", 1), pytest.param("bf16", 2, marks=slowest)], ids=["fp8", "bf16-on-two-devices"]
)
def test_a_long_prompt_agrees_with_plain_jax(run, kv, mesh, monkeypatch, short_blocks):
    if mesh > jax.device_count():
        pytest.skip("needs two devices")
    monkeypatch.setattr(  # as calibration leaves a model, with a centre taken from its latents
        "mkd.checkpoint.parse_config",
        lambda raw: dataclasses.replace(parse_config(raw), has_key_balance=True),
    )
    with run.kernels(), monkeypatch.context() as patch:
        patch.setattr("mkd.model.attention._attend_absorbed", None)
        actual = logits_of_two_chunks("pallas", kv, mesh)
    expected = logits_of_two_chunks("xla", kv, mesh)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01 * np.abs(expected).max())


@runs(interpreted=None, emulated=[slowest])
def test_it_passes_the_self_check_with_room_to_spare(run):
    case = ExpansionCase(kv_format("fp8"), 1, parse_config(LATENT).layer_configs[0].attention, 64, queries=64)
    with run.kernels():
        assert self_check.relative_error(case, mkd.backends.get("pallas")) < self_check.tolerance(case) / 2


def setup_of(backend=PALLAS, shape=LATENT, **precision):
    anywhere = dataclasses.replace(backend, require=lambda devices: None)
    return Setup.create(
        parse_config(shape), "prefill", mkd.Precision("bf16", kv="bf16", **precision), 1, anywhere
    )


def is_expanded(setup, chunk=256):
    entries, lengths = jnp.zeros((1, 8), jnp.uint32), jnp.zeros(1, jnp.int32)
    table = mkd.PageTable(entries.astype(jnp.int32), entries, entries, lengths, lengths)
    operands = (
        abstract_weights(setup),
        abstract_cache(setup, 8, 64, {}),
        table,
        jnp.zeros((1, chunk), jnp.int32),
    )
    return "name=prefill_attention" in str(jax.make_jaxpr(mkd.prefill_step)(*operands))


@pytest.mark.slow
def test_only_a_chunk_that_repays_it_is_expanded():
    assert is_expanded(setup_of(), 129) and not is_expanded(setup_of(), 128)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["attend", "matmul"])
def test_a_users_function_still_gets_the_absorbed_form(part):
    shapes = []

    def own(x, *others):
        shapes.append(x.shape)
        return getattr(xla, part)(x, *others)

    assert not is_expanded(setup_of(PALLAS.replace(**{part: own})))
    assert {"attend": (1, 256, 2, 192), "matmul": (2, 256, 128)}[part] in shapes


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"overrides": {"*.k_up": "f32"}}, id="float32-weights"),
        pytest.param({"activations": "f32"}, id="float32-activations", marks=slowest),
        pytest.param({"shape": LATENT | {"v_head_dim": 32}}, id="no-kernel-for-the-width"),
    ],
)
def test_what_it_cannot_take_stays_absorbed(changes):
    assert not is_expanded(setup_of(**changes))


@pytest.mark.slow
def test_it_is_self_checked_and_a_failure_leaves_the_absorbed_form(monkeypatch):
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())
    setup = setup_of()
    [case] = [case for case in _cases(setup) if isinstance(case, ExpansionCase)]
    with pytest.warns(
        mkd.MkdWarning, match="in the latent space.*bf16 expanded latent attention: it was wrong"
    ):
        assert not is_expanded(setup.distrusting({case: "it was wrong"}))
