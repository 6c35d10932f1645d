"""The budgets of a decode step, held on a few layers of each model."""

import tests.kernels.harness  # noqa: F401  # isort: skip

import functools

import pytest

import mkd
from mkd.bench import shapes
from mkd.bench.launches import count
from mkd.bench.launches.target import compiling_for
from mkd.bench.launches.thunks import IN_LOOPS, LAUNCHES, MOSAIC, SORT, STEERED
from mkd.checkpoint.drafters import mtp_config
from mkd.checkpoint.families import parse_config
from mkd.config import DEFAULT_DECODE
from mkd.errors import OptionError
from tests.kernels.card_processes import in_process_of
from tests.kernels.compiling import devices_of

pytestmark = pytest.mark.hopper


def slowest(*values):
    return pytest.param(*values, marks=pytest.mark.slowest)


def deployment(model, kv="fp8", **changes):
    devices_of("h100")  # skips the test without the extra
    gpus, precision = shapes.SERVED_ON.get(model, (1, DEFAULT_DECODE))
    precision = mkd.Precision(precision.weights, rest=precision.rest, kv=kv)
    return count.Deployment(parse_config(shapes.MODELS[model]), precision, gpus, **changes)


@functools.cache
def launches(model, rows, context, **changes):
    planned = deployment(model, context=context, **changes)
    return in_process_of(planned.device, count.launches, planned, [rows], False, print)["rows"][0]


@pytest.mark.parametrize(
    ("model", "rows", "context"),
    [
        slowest("granite", 32, 8192),
        slowest("glm-5.2", 1, 2**17),
        slowest("granite", 1, 8192),
        slowest("kimi-k2.6", 1, 8192),
        ("kimi-k2.6", 32, 8192),
        slowest("glm-5.2", 32, 2**20),
    ],
)
def test_a_layer_keeps_to_its_budget(model, rows, context):
    counts = launches(model, rows, context)
    assert 0 < counts["layer"][MOSAIC] < counts["layer"][LAUNCHES] <= (20 if model == "granite" else 28)
    if model == "glm-5.2":
        assert 0 < counts["indexer"][LAUNCHES] <= 8
    assert not any(counts["step"].get(kind) for kind in (STEERED, IN_LOOPS, SORT))
    assert counts["layer"].get("AllReduce bf16", 0) == (0 if model == "granite" else 2)


@pytest.mark.parametrize(
    ("device", "rows"), [("l4", 1), slowest("l4", 32), slowest("a100", 1), slowest("a100", 32)]
)
def test_qwen3_keeps_to_its_budget_on_older_cards(device, rows):
    counts = launches("qwen3-30b", rows, 8192, device=device)
    assert 0 < counts["layer"][MOSAIC] < counts["layer"][LAUNCHES] <= 24
    assert not any(counts["step"].get(kind) for kind in (STEERED, IN_LOOPS, SORT))


@pytest.mark.slowest
@pytest.mark.parametrize(("model", "kv_sharding"), [("granite", "heads"), ("kimi-k2.6", "tokens")])
@pytest.mark.filterwarnings("error::mkd.MkdWarning")
def test_an_integer_cache_adds_under_three_launches_a_layer(model, kv_sharding):
    fp8, int4 = (launches(model, 32, 8192, kv_sharding=kv_sharding, kv=kv) for kv in ("fp8", "int4"))
    assert int4["layer"][LAUNCHES] - fp8["layer"][LAUNCHES] < 3
    assert not any(int4["step"].get(kind) for kind in (STEERED, IN_LOOPS, SORT))


def test_a_process_compiles_for_one_architecture():
    with compiling_for("h100"), pytest.raises(OptionError, match="l4 needs a new process"):
        deployment("granite", device="l4").program(1)


@pytest.mark.parametrize("rows", [slowest(1), 32])
def test_splitting_kimis_cache_adds_at_most_six_launches_a_layer(rows):
    whole, split = launches("kimi-k2.6", rows, 8192), launches("kimi-k2.6", rows, 8192, kv_sharding="tokens")
    assert split["layer"][LAUNCHES] - whole["layer"][LAUNCHES] <= 6
    assert (split["layer"]["AllGather f32"], split["layer"]["AllToAll f32"]) == (1, 1)
    assert not any(split["step"].get(kind) for kind in (STEERED, IN_LOOPS, SORT))


@pytest.mark.slowest
@pytest.mark.parametrize(
    ("model", "kv_sharding"),
    [("granite", "heads"), ("kimi-k2.6", "heads"), ("glm-5.2", "heads"), ("glm-5.2", "tokens")],
)
@pytest.mark.filterwarnings("error::mkd.MkdWarning")
def test_a_row_of_several_tokens_stays_on_the_kernels(model, kv_sharding):
    one_layer = deployment(model, kv_sharding=kv_sharding).cut(1)
    rows, tokens = one_layer.steps().shapes[-1]
    counts = one_layer.program(rows, tokens).counts
    assert tokens > 1 and counts[MOSAIC] and not any(counts[kind] for kind in (STEERED, IN_LOOPS, SORT))


@pytest.mark.parametrize(("rows", "kv_sharding"), [slowest(2, "heads"), slowest(32, "tokens")])
@pytest.mark.filterwarnings("error::mkd.MkdWarning")
def test_glms_step_with_three_mtp_drafts_has_nothing_that_the_host_steers(rows, kv_sharding):
    drafter = mtp_config(shapes.MODELS["glm-5.2"])
    one_layer = deployment("glm-5.2", kv_sharding=kv_sharding, drafter=drafter, drafts=3).cut(1)
    for counts in (one_layer.program(rows).counts, one_layer.drafter_program(rows).counts):
        assert counts[MOSAIC] and not any(counts[kind] for kind in (STEERED, IN_LOOPS, SORT)), counts


def test_a_tiny_mtp_layer_compiles_with_nothing_that_the_host_steers():
    devices_of("h100")
    raw = shapes.TINY["sparse"] | {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True}
    tiny = count.Deployment(
        parse_config(raw), DEFAULT_DECODE, 1, context=128, drafter=mtp_config(raw), drafts=3
    )
    counts = tiny.drafter_program(2).counts
    assert counts[MOSAIC] and not any(counts[kind] for kind in (STEERED, IN_LOOPS, SORT)), counts


def test_kimi_is_passed_in_few_arrays():
    assert 61 < deployment("kimi-k2.6").steps().arrays_passed <= 800


@pytest.mark.parametrize(("model", "rows"), [("glm-5.2", 32), slowest("glm-5.2", 1), slowest("kimi-k2.6", 1)])
def test_plain_jax_never_waits_for_the_host_or_widens_a_stack_or_a_pool(model, rows):
    plain = deployment(model, backend="xla").cut(1)
    program, experts = plain.program(rows), plain.config.experts
    assert program.counts[IN_LOOPS] and not program.counts[STEERED]
    # In bfloat16, on one device. A layer's pool has more values than this.
    one_stack = 2 * experts.count * experts.width * plain.config.hidden // plain.gpus
    assert program.temporary_bytes < one_stack / 2, (program.temporary_bytes, one_stack)


def test_a_loop_outside_a_graph_is_counted_as_steered(monkeypatch):
    monkeypatch.setattr("mkd.worker.compiled._IN_GRAPHS", "FUSION")
    devices_of("h100")
    # A context of its own, so that no other test is given this step.
    tiny = count.Deployment(parse_config(shapes.TINY["grouped"]), DEFAULT_DECODE, 1, "xla", context=65)
    counts = tiny.program(1).counts
    assert counts[STEERED] >= 2 and counts[SORT]
