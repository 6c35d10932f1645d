"""The check that kernels pass before `backend="auto"` trusts them. Planted kernels stand in for bad ones."""

import dataclasses
import os
import signal

import numpy as np
import pytest

from tests.kernels.harness import jax

# isort: split
import mkd
from mkd.backends import self_check, xla
from mkd.backends.backend import Traits
from mkd.backends.cases import AttentionCase, MatrixCase, obstacle
from mkd.bench import shapes
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import matrix_uses
from mkd.formats import kv_format
from mkd.phase.phase_setup import Setup
from pallas_kernels.matmul_fp8_tiling import choose_fp8_tiling
from pallas_kernels.matmul_weight_only import choose_tiling

FP8, BF16 = (AttentionCase(kv_format(name), 2, 1, 64, None, 64, 1, False) for name in ("fp8", "bf16"))
CPU = jax.devices("cpu")[0]


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "cache_dir", lambda name: tmp_path)
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())
    return lambda: sorted(tmp_path.glob("*.json"))


def planted_attention(q, keys, values, rows, scale):
    """Sound for BF16 pages. For FP8 ones it does what the environment says, unless it is only traced."""
    fault = (
        os.environ.get("PLANTED")
        if keys.format == FP8.format and not isinstance(q, jax.core.Tracer)
        else None
    )
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "no memory":
        raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")
    result = xla.attend(q, keys, values, rows.replace(starts=rows.starts - (fault == "wrong")), scale)
    return result * np.nan if fault == "nan" else result


PLANTED = dataclasses.replace(
    xla.BACKEND, name="planted", attend=planted_attention, traits=Traits(needs_self_check=True)
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("crash", "status -9"), pytest.param("no memory", "out of memory", marks=pytest.mark.slowest)],
)
def test_a_failure_to_finish_harms_no_other_case_and_is_not_remembered(fault, reason, monkeypatch, records):
    monkeypatch.setenv("PLANTED", fault)
    failures = self_check.failures([FP8, BF16], PLANTED, CPU)
    assert list(failures) == [FP8] and reason in failures[FP8] and len(records()) == 1
    monkeypatch.delenv("PLANTED")
    assert self_check.failures([FP8, BF16], PLANTED, CPU) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [("wrong", "differed"), ("nan", "nan")])
def test_passes_and_mismatches_are_remembered_and_a_cut_record_is_not(fault, reason, monkeypatch, records):
    monkeypatch.setenv("PLANTED", fault)
    assert reason in self_check.failures([FP8, BF16], PLANTED, CPU)[FP8]
    monkeypatch.setattr("sys.executable", "/no/such/python")
    remembered = self_check.failures([FP8, BF16], PLANTED, CPU)
    assert list(remembered) == [FP8] and "to try again" in remembered[FP8]
    for record in records():
        record.write_text(record.read_text()[:3])
    assert ["could not start" in one for one in self_check.failures([FP8, BF16], PLANTED, CPU).values()] == [
        True
    ] * 2


@pytest.mark.slow
def test_an_engine_survives_a_kernel_that_crashes_and_uses_plain_jax_for_it_alone(monkeypatch):
    monkeypatch.setenv("PLANTED", "crash")
    monkeypatch.setattr(mkd.backends, "resolve", lambda choice, devices: PLANTED)
    monkeypatch.setattr(MatrixCase, "samples", lambda case: ())  # to keep it short
    with pytest.warns(mkd.MkdWarning, match=r"plain JAX.*fp8 grouped decode attention.*status -9"):
        llm = mkd.Engine.random(shapes.TINY["grouped"], max_batch=1)
    backends = [
        how.split()[-1]
        for phase in ("prefill", "decode")
        for how in llm.describe()[phase]["operations"].values()
    ]
    assert backends == ["(planted)"] * 3 + ["(xla)"] + ["(planted)"] * 2
    assert llm.generate([1, 2], max_tokens=2, ignore_eos=True).finish_reason == "length"


def tiling(case, routes_per_token):
    """The kernel, and the sides of the tile that it chooses."""
    codes = jax.eval_shape(
        lambda: (
            mkd.backends.get("interpret")
            .arrange(mkd.formats.quantize(jax.numpy.zeros(case.shape), case.format))
            .codes
        )
    )
    choose = choose_fp8_tiling if case.activations == "fp8" else choose_tiling
    chosen = choose(case.tokens * (routes_per_token if case.is_experts else 1), codes)
    return str(case), chosen.tile_m, chosen.tile_n


@pytest.mark.parametrize("model", shapes.MODELS)
def test_the_samples_reach_every_tile_that_a_real_model_uses(model):
    config, interpret = parse_config(shapes.cut(shapes.MODELS[model], 2)), mkd.backends.get("interpret")
    recipes = {"prefill": ["fp8", "int4,rest=int4"], "decode": ["int4"]}
    for phase, token_counts in {"prefill": 16 << np.arange(8), "decode": 1 << np.arange(7)}.items():
        for recipe in recipes[phase]:
            precision = mkd.Precision(recipe.split(",")[0], rest="int4" if "rest" in recipe else None)
            setup = Setup.create(config, phase, precision, None, interpret)
            for use in matrix_uses(setup):
                case = setup.matrix_case(use, interpret)
                if case.format.name in ("fp8", "int4"):
                    used = {
                        tiling(dataclasses.replace(case, tokens=int(n)), config.experts.top_k)
                        for n in token_counts
                    }
                    assert used <= {tiling(sample, 2) for sample in case.samples()}


@pytest.mark.slow
@pytest.mark.parametrize("is_experts", [False, True])
@pytest.mark.parametrize(("format", "activations"), [("int4", "bf16"), ("fp8", "fp8")])
def test_the_kernels_take_every_sample(format, activations, is_experts):
    case = MatrixCase(
        mkd.formats.weight_format(format), activations, (4, 64, 64)[not is_experts :], is_experts
    )
    assert not any(obstacle(sample, mkd.backends.get("interpret")) for sample in case.samples())
