"""Faults planted in handwritten PTX and launches. tests/kernels/ plants those that Pallas can express."""

import dataclasses

import numpy as np
import pytest

from tests.emulator import KernelFault, NotEmulated
from tests.emulator.host import TensorMap
from tests.handwritten_ptx import run_ptx

FIRST_THREAD = "setp.eq.u32 %p0, %thread, 0;"
# Each thread has a word of shared memory at %r0, and %r1 is that of its twin in the other warp.
TWINS = "mad.lo.u32 %r0, %thread, 4, %shared; xor.b32 %r1, %r0, 128;"
MBARRIER = f"{FIRST_THREAD} @%p0 mbarrier.init.shared.b64 [%shared], 1;"
COPY = "@%p0 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
OWN_CHUNK = "mad.lo.u32 %r0, %thread, 16, %shared; cp.async.cg.shared.global [%r0], [%own_in], 16;"
COMMIT = "cp.async.commit_group;"
AWAIT = f"{COMMIT} cp.async.wait_group 0;"


def load_of(announced, size=32, offset=16):
    return f"""{MBARRIER} bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%shared], {announced};
        {COPY} [%shared+{offset}], [%in], {size}, [%shared];
        mbarrier.try_wait.parity.shared.b64 %p1, [%shared], 0;"""


@pytest.mark.parametrize(
    ("template", "sound", "planted", "message"),
    [
        ("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%own_in+?];", "16", "8", "misaligned access of 16"),
        (OWN_CHUNK + "? ld.shared.b32 %r1, [%r0];", AWAIT, "", "has not been awaited"),
        (OWN_CHUNK + COMMIT + "cp.async.wait_group ?;", "0", "1", "ends before a copy into"),
        (OWN_CHUNK + "? cp.async.wait_group 0;", COMMIT, "", "ends before a copy into"),
        (
            OWN_CHUNK + AWAIT + "xor.b32 %r1, %r0, 512; ? ld.shared.b32 %r1, [%r1];",
            "bar.sync 0;",
            "",
            "no barrier",
        ),
        (
            "setp.ge.u32 %p0, %thread, ?; mad.lo.u32 %r0, %thread, 16, %shared;"
            f"cp.async.cg.shared.global [%r0], [%own_in+32], 16, %p0; {AWAIT}",
            "63",
            "64",
            "out of bounds",
        ),
        ("st.shared.b32 [%shared+?], 1;", "4", "2", "misaligned access of 4"),
        ("st.shared.b32 [%shared+?], 1;", "1020", "1024", "out of bounds: bytes 1024 to 1028 of shared"),
        ("ld.shared.b32 %r0, [%shared+?];", "0", "-4", "out of bounds: bytes -4 to 0 of shared"),
        ("mov.b64 %d0, ?; ld.global.b32 %r0, [%d0];", "%in", "0", "no buffer is near"),
        ("st.global.b32 [?], 1;", "%own_out", "%own_in", "buffer 0 is an input, and is written"),
        (
            TWINS + "st.shared.b32 [%r0], %thread; ? ld.shared.b32 %r2, [%r1];",
            "bar.sync 0;",
            "",
            "no barrier follows warp .'s load",
        ),
        (
            TWINS + "st.shared.b32 [%r0], %thread; ? st.shared.b32 [%r1], %thread;",
            "bar.sync 0;",
            "",
            "no barrier follows warp .'s store",
        ),
        # Each warp waits at a barrier of its own, which orders nothing between them.
        (
            TWINS + "st.shared.b32 [%r0], 7; shr.u32 %r3, %thread, 5; bar.sync ?; ld.shared.b32 %r2, [%r1];",
            "1, 64",
            "%r3, 32",
            "no barrier follows",
        ),
        ("bar.sync 1, ?;", "64", "96", "a deadlock"),
        ("bar.sync ?;", "15", "16", "not one of the 16"),
        (
            "setp.lt.u32 %p0, %thread, ?; @%p0 bra END; bar.sync 1, 32; END:",
            "32",
            "16",
            "only some of its lanes",
        ),
        (
            MBARRIER + "? mbarrier.try_wait.parity.shared.b64 %p1, [%shared], 1;",
            "bar.sync 0;",
            "",
            "mbarrier.init",
        ),
        (
            MBARRIER + "bar.sync 0; @%p0 mbarrier.arrive.shared.b64 _, [%shared+?];",
            "0",
            "8",
            "before it is init",
        ),
        (
            MBARRIER + "bar.sync 0; @%p0 mbarrier.arrive.shared.b64 _, [%shared], ?;",
            "1",
            "2",
            "more than its 1",
        ),
        (load_of("?"), "32", "48", "a deadlock"),
        (load_of("?"), "32", "16", "a deadlock"),
        (load_of(32, offset="?"), "16", "24", "misaligned bulk copy"),
        (load_of(32, offset="?"), "992", "1008", "out of bounds: bytes 1008 to 1040 of shared"),
        ("setp.eq.u32 %p0, %thread, ?; @%p0 trap;", "64", "63", "the kernel traps"),
    ],
)
def test_a_planted_fault_is_caught_and_its_sound_twin_is_not(template, sound, planted, message):
    run_ptx(template.replace("?", sound), threads=64)
    with pytest.raises(KernelFault, match=message):
        run_ptx(template.replace("?", planted), threads=64)


def test_what_was_never_written_reads_as_nan():
    result = run_ptx("ld.shared.b32 %r0, [%shared]; st.global.v2.b32 [%own_out], {%r0, %r7};")
    assert np.isnan(result.view(np.float32)).all()


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"blocks": 65536}, "a grid of"),
        ({"threads": 1056}, "1056 threads"),
        ({"shared_bytes": 227 * 1024 + 1}, "232449 shared bytes"),
    ],
)
def test_a_launch_that_the_driver_would_refuse(launch, message):
    with pytest.raises(KernelFault, match=message):
        run_ptx("", **launch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"box": (257, 128)}, "sides of 1 to 256"),
        ({"sizes": (2**32 + 1, 128)}, "1 to 2.32 elements"),
        ({"strides": (136, 1)}, "multiples of 16 bytes"),
        ({"strides": (2**40, 1)}, "strides below"),
        ({"strides": (256, 2)}, "a contiguous last axis"),
        ({"address": 8}, "multiples of 16 bytes"),
        ({"swizzle": 64}, "no wider than the swizzle"),
    ],
)
def test_a_tensor_map_that_the_driver_would_refuse(change, message):
    sound = TensorMap(256, element_bytes=2, sizes=(300, 128), strides=(128, 1), box=(256, 128), swizzle=128)
    with pytest.raises(KernelFault, match=message):
        dataclasses.replace(sound, **change)


@pytest.mark.parametrize(
    "statement",
    [
        "atom.global.add.u32 %r0, [%out], 1;",
        "add.sat.s32 %r0, %r0, 1;",
        "cvt.rn.relu.f16.f32 %h0, %r0;",
        "ld.local.b32 %r0, [%d0];",
        ".local .align 4 .b8 spilled[4];",
    ],
)
def test_an_unknown_instruction_or_modifier_is_an_error_even_if_it_never_runs(statement):
    with pytest.raises(NotEmulated, match=statement.split()[0]):
        run_ptx(f"ret; {statement}")


def test_clusters_are_refused():
    with pytest.raises(NotEmulated, match="clusters"):
        run_ptx("", cluster=2)
