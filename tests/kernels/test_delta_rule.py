"""Both kernels of the gated delta rule, against its recurrence in float64."""

from tests.kernels.harness import emulated_and_on_gpu, everywhere, run_emulated, runs  # isort: skip

from typing import NamedTuple

import jax
import numpy as np
import pytest

from mkd import backends
from mkd.backends import self_check
from mkd.backends.cases import DeltaCase, obstacle
from pallas_kernels import Unsupported, chunked_delta_rule, delta_rule
from tests.emulator import KernelFault
from tests.kernels.compiling import compile_for, on_every_card

slow, slowest = pytest.mark.slow, pytest.mark.slowest
by_channel_and_by_head = pytest.mark.parametrize("by_head", [False, True], ids=["by-channel", "by-head"])

# Of the largest value in a head's state, or in its outputs. Operands in bfloat16 would give about 2^-8.
TOLERANCES = {delta_rule: 2.0**-19, chunked_delta_rule: 2.0**-14}


class Operands(NamedTuple):
    states: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    counts: np.ndarray
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    log_decay: np.ndarray
    beta: np.ndarray


def draw(rows, length, *, by_head=False, heads=1, widths=(128, 128), slots=4, seed=0):
    """Each row is a source, a target and a count. Whatever should not be read is NaN.

    Decays are Kimi Linear's, `-rate * softplus(f)`: from nearly none to e^-100 in one token.
    """
    rng, (key_width, value_width) = np.random.default_rng(seed), widths
    sources, targets, counts = np.array(rows, np.int32).T
    each = len(rows), length, heads
    q, k = (unit(rng.normal(0.3, 1, (*each, key_width))) for _ in range(2))
    if by_head:
        gates = np.where(rng.random((*each, 1)) < 0.03, 6.0, rng.normal(-7, 1, (*each, 1)))
    else:
        gates = rng.normal(np.linspace(-14, 2, key_width)[rng.permutation(key_width)], 3, k.shape)
    tokens = [q * key_width**-0.5, k, rng.normal(size=(*each, value_width))]
    tokens += [-16 * np.logaddexp(0, gates), 1 / (1 + np.exp(rng.normal(0, 3, each)))]
    for array in tokens:
        array[np.arange(length) >= counts[:, None]] = np.nan
    states = rng.normal(0, 0.3, (slots, heads, *widths))
    states[~np.isin(np.arange(slots), sources)] = np.nan
    return Operands(states.astype("f4"), sources, targets, counts, *(array.astype("f4") for array in tokens))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def in_float64(operands):
    states, sources, targets, counts, *tokens = operands
    outputs, written = np.zeros(operands.v.shape), states.astype(float)
    for row, (source, target, count) in enumerate(zip(sources, targets, counts, strict=True)):
        state = np.zeros(states.shape[1:]) if source < 0 else states[source].astype(float)
        for token in range(min(count, outputs.shape[1])):
            q, k, v, log_decay, beta = (array[row, token].astype(float) for array in tokens)
            state = np.exp(log_decay)[..., None] * state
            error = v - np.einsum("hkv,hk->hv", state, k)
            state = state + np.einsum("h,hk,hv->hkv", beta, k, error)
            outputs[row, token] = np.einsum("hkv,hk->hv", state, q)
        if 0 <= target < len(states):
            written[target] = state
    return outputs, written


def assert_close(result, expected, axes, tolerance):
    errors = np.abs(result - expected).max(axes)
    np.testing.assert_array_less(errors, tolerance * np.abs(expected).max(axes) + 1e-300, strict=True)
    assert np.isfinite(errors).all()


def check(run, kernel, operands, **options):
    outputs, states = map(np.asarray, run(kernel, *operands, **options))
    expected_outputs, expected_states = in_float64(operands)
    is_written = np.isin(np.arange(len(states)), operands.targets)
    tolerance = TOLERANCES[kernel] * (2 if run.is_on_gpu else 1)  # whose exponentials and sums are less exact
    assert_close(outputs, expected_outputs, (1, 3), tolerance)
    assert_close(states[is_written], expected_states[is_written], (2, 3), tolerance)
    np.testing.assert_array_equal(states[~is_written], operands.states[~is_written])
    assert not outputs[np.arange(outputs.shape[1]) >= operands.counts[:, None]].any()


def every_kind_of_row(length):
    """For seven slots: in place, from zeros, a shared source, a bare copy, and two that write nothing."""
    return [(0, 0, length), (-1, 1, length - 1), (2, 3, 1), (2, 4, 0), (2, 7, length + 5), (-1, -1, 0)]


@runs(interpreted=[slow])
@by_channel_and_by_head
def test_decode_reads_and_writes_only_its_rows_slots(run, by_head):
    check(run, delta_rule, draw(every_kind_of_row(3), 3, by_head=by_head, widths=(32, 32), slots=7))


@emulated_and_on_gpu
@pytest.mark.parametrize(
    ("length", "columns"), [(1, 32), pytest.param(8, 16, marks=slowest), pytest.param(64, 8, marks=slowest)]
)
def test_decode_at_real_widths(run, length, columns):
    check(run, delta_rule, draw([(1, 2, length)], length, heads=2), columns=columns)


@runs(interpreted=[slow])
@pytest.mark.parametrize("by_head", [False, pytest.param(True, marks=slowest)], ids=["by-channel", "by-head"])
def test_prefill_over_a_chunk_and_a_part(run, by_head):
    check(run, chunked_delta_rule, draw([(1, 1, 100)], 130, by_head=by_head, widths=(128, 64)))


@slowest
@everywhere
@by_channel_and_by_head
def test_prefill_reads_and_writes_only_its_rows_slots(run, by_head):
    operands = draw(every_kind_of_row(65), 65, by_head=by_head, heads=2, widths=(64, 128), slots=7)
    check(run, chunked_delta_rule, operands)


def repeated_keys(operands, rng):
    k = unit(operands.k[:, :1] + 0.02 * operands.k)
    return {"k": k, "beta": 1 - operands.beta * 1e-3, "log_decay": np.zeros_like(operands.log_decay)}


def two_keys_in_turn(operands, rng):
    k = operands.k[:, rng.integers(0, 2, operands.k.shape[1])]
    return {"k": k, "beta": np.ones_like(operands.beta), "log_decay": operands.log_decay * 1e-5}


def strongest_decay_and_then_the_weakest(operands, rng):
    """A difference of running sums would lose the weak decays."""
    log_decay = np.full_like(operands.log_decay, -0.01)
    log_decay[:, :20] = -3000
    log_decay[:, 7] = -np.inf
    return {"log_decay": log_decay}


def bounded_decay(operands, rng):
    return {"log_decay": np.full_like(operands.log_decay, -5)}


def values_beyond_float16(operands, rng):
    return {"v": operands.v * 1e9, "states": operands.states * 1e9}


@slowest
@emulated_and_on_gpu
@by_channel_and_by_head
@pytest.mark.parametrize("kernel", TOLERANCES, ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "change",
    [
        repeated_keys,
        two_keys_in_turn,
        strongest_decay_and_then_the_weakest,
        bounded_decay,
        values_beyond_float16,
    ],
)
def test_hard_inputs(run, change, kernel, by_head):
    operands = draw([(0, 1, 128)], 128, by_head=by_head, widths=(128, 64))
    check(run, kernel, operands._replace(**change(operands, np.random.default_rng(1))))


@slowest
@emulated_and_on_gpu
def test_the_error_does_not_grow_as_a_state_is_carried_over_calls(run):
    """With hardly any decay. A card has time for a longer run, to show its tensor cores' rounding."""
    length = 8192 if run.is_on_gpu else 512
    expected = states = np.zeros((1, 1, 128, 64), np.float32)
    for call, kernel in enumerate([chunked_delta_rule] * 3 + [delta_rule]):
        tokens = 8 if kernel is delta_rule else length
        operands = draw([(0, 0, tokens - call)], tokens, widths=(128, 64), seed=call)
        operands = operands._replace(log_decay=operands.log_decay * 1e-6, beta=operands.beta * 0.1)
        outputs, states = run(kernel, *operands._replace(states=states))
        expected_outputs, expected = in_float64(operands._replace(states=expected))
        assert_close(np.asarray(outputs), expected_outputs, (1, 3), TOLERANCES[chunked_delta_rule])
        assert_close(np.asarray(states), expected, (2, 3), TOLERANCES[chunked_delta_rule])


@slowest
@emulated_and_on_gpu
@pytest.mark.parametrize("kernel", TOLERANCES, ids=["decode", "prefill"])
@pytest.mark.parametrize("name", ["k", "v", "log_decay", "beta"])
def test_a_nan_in_a_live_token_is_not_hidden(run, kernel, name):
    operands = draw([(0, 0, 5)], 64, widths=(64, 64))
    getattr(operands, name)[0, 2].flat[0] = np.nan
    outputs, states = run(kernel, *operands)
    assert np.isnan(outputs[0, 4]).any() and np.isnan(states[0]).any()


@pytest.mark.emulated
@pytest.mark.parametrize("rows", [[(0, 1, 1), (1, 2, 1)], [(1, 2, 1), (0, 1, 1)], [(1, 2, 1), (1, 1, 1)]])
def test_the_emulator_finds_a_target_that_is_another_rows_source(rows):
    with pytest.raises(KernelFault, match="uses the same bytes of an output"):
        run_emulated(delta_rule, *draw(rows, 1, widths=(16, 8)))


@pytest.mark.parametrize(
    ("kernel", "widths", "change", "message"),
    [
        (delta_rule, (24, 32), {}, "multiple of 16 up to 128, .* got 24 and 32"),
        (delta_rule, (256, 32), {}, "got 256 and 32"),
        (chunked_delta_rule, (64, 32), {}, "value width that is a multiple of 64"),
        (delta_rule, (16, 8), {"states": np.zeros((4, 1, 16, 8), "f2")}, "states must be float32"),
        (delta_rule, (16, 8), {"log_decay": np.zeros((1, 1, 1), "f4")}, "log_decay must be float32"),
        (delta_rule, (16, 8), {"targets": np.zeros(2, "i4")}, "targets must be .* 1 rows"),
    ],
)
def test_other_shapes_and_types_are_refused(kernel, widths, change, message):
    with pytest.raises(Unsupported, match=message):
        kernel(*draw([(0, 0, 1)], 1, widths=widths)._replace(**change))


@pytest.mark.parametrize(
    ("length", "width", "expected"),
    [(64, 128, "delta_rule"), (65, 128, "chunked_delta_rule"), (65, 32, "delta_rule")],
)
def test_the_backend_chooses_by_length_and_width(length, width, expected):
    operands = draw([(0, 0, length)], length, widths=(width, width))
    (call,) = jax.make_jaxpr(backends.get("pallas").delta_rule)(*operands).eqns
    assert call.params["name"] == expected


def test_the_backend_declines_a_width_that_neither_kernel_takes():
    assert "got 24 and 32" in obstacle(DeltaCase(2, 24, 32, 256), backends.get("pallas"))


@slowest
@emulated_and_on_gpu
def test_the_self_checks_samples_agree_with_plain_jax(run):
    with run.kernels():
        for sample in DeltaCase(1, 128, 128, 128).samples():
            assert self_check.relative_error(sample, backends.get(run.backend)) < 2.0**-13


@pytest.mark.hopper
@on_every_card
@pytest.mark.parametrize(
    ("kernel", "rows", "length", "heads", "decays"),
    [
        (chunked_delta_rule, 1, 2048, 32, 128),
        (delta_rule, 32, 1, 32, 128),
        pytest.param(chunked_delta_rule, 4, 8192, 96, 1, marks=slowest),
        pytest.param(delta_rule, 1, 64, 4, 1, marks=slowest),
    ],
)
def test_real_shapes_compile_with_no_copy_of_the_pool(card, kernel, rows, length, heads, decays):
    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, np.float32)

    each, pool = (rows, length, heads), floats(4096, heads, 128, 128)
    tokens = *[floats(*each, 128)] * 3, floats(*each, decays), floats(*each)
    compiled = compile_for(card, kernel, pool, *[np.zeros(rows, np.int32)] * 3, *tokens, donate_argnums=0)
    assert compiled.aliased_bytes == 4 * pool.size
    assert compiled.temporary_bytes <= 2100 * np.prod(each)
    assert len(compiled.kernels) == (1 if kernel is delta_rule else 2)
    most_spilled = 0 if kernel is delta_rule else 32 if card == "h100" else 160  # addresses
    for report in compiled.kernels:
        assert report.spill_bytes <= most_spilled and not report.wgmma_serialized
        assert bool(report.products) == (kernel is chunked_delta_rule)
