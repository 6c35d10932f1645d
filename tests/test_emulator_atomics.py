"""Atomic additions to shared memory, in handwritten PTX: their sums, and the races that remain."""

import numpy as np
import pytest

from tests.emulator import KernelFault, NotEmulated
from tests.handwritten_ptx import run_ptx


def tally(inputs, after_clearing="bar.sync 0;", after_adding="bar.sync 0;", last_step=""):
    """Each of two warps' threads clears a word, adds its second input to the word that its first names,
    unless that is negative, and reads its own word."""
    body = f"""
        ld.global.v2.b32 {{%r0, %r1}}, [%own_in];
        mad.lo.u32 %r2, %thread, 4, %shared;
        mad.lo.u32 %r3, %r0, 4, %shared;
        setp.ge.s32 %p0, %r0, 0;
        st.shared.b32 [%r2], 0;
        {after_clearing}
        @%p0 red.shared.add.u32 [%r3], %r1;
        {after_adding}
        ld.shared.b32 %r4, [%r2];
        st.global.b32 [%own_out], %r4;
        {last_step}"""
    return run_ptx(body, inputs, threads=64).view(np.int32)[:, 0]


def inputs_for(words):
    inputs = np.zeros((64, 8), np.int32)
    inputs[:, 0] = words
    inputs[:, 1] = np.arange(64) - 20
    return inputs


def test_lanes_and_warps_that_add_to_one_word_all_count():
    inputs = inputs_for(np.random.default_rng(0).choice([-1, 0, 5, 40, 63], 64))
    expected = [inputs[inputs[:, 0] == word, 1].sum() for word in range(64)]
    assert tally(inputs).tolist() == expected


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        ({"after_adding": ""}, "no barrier follows warp .'s (addition|load)"),
        (
            {"after_adding": "st.shared.b32 [%r2], 1; bar.sync 0;"},
            "no barrier follows warp .'s (addition|store)",
        ),
        ({"after_clearing": ""}, "no barrier follows warp .'s (store|addition)"),
        ({"last_step": "@%p0 red.shared.add.u32 [%r3], 1;"}, "no barrier follows warp .'s (load|addition)"),
        ({"last_step": "red.shared.add.u32 [%shared+1024], 1;"}, "out of bounds"),
        ({"last_step": "red.shared.add.u32 [%shared+514], 1;"}, "misaligned"),
    ],
)
@pytest.mark.parametrize("adding_warp", [0, 1])
def test_a_planted_fault_is_found_whichever_warp_runs_first(planted, message, adding_warp):
    threads = np.arange(64)
    inputs = inputs_for(np.where(threads // 32 == adding_warp, threads ^ 32, -1))
    tally(inputs)
    with pytest.raises(KernelFault, match=message):
        tally(inputs, **planted)


def test_atomics_in_global_memory_are_refused():
    with pytest.raises(NotEmulated, match=r"red\.global"):
        run_ptx("red.global.add.u32 [%out], 1;")
