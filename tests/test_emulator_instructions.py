"""Single instructions against the PTX manual: values worked out by hand, and definitions in plain Python."""

import struct

import ml_dtypes
import numpy as np
import pytest

from tests.handwritten_ptx import run_ptx


def word_of(number):
    return struct.unpack("I", struct.pack("f", number))[0] if isinstance(number, float) else number % 2**32


def execute(body, *operands):
    """Each lane's %r0, after `body` has run with the operands in %r1 to %r3."""
    inputs = np.zeros((32, 8), np.uint32)
    for register, operand in enumerate(operands, start=1):
        inputs[:, register] = operand
    load, store = "ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%own_in];", "st.global.b32 [%own_out], %r0;"
    return run_ptx(f"{load} {body}; {store}", inputs).view(np.uint32)[:, 0].tolist()


def compared(test):
    return f"setp.{test} %p0, %r1, %r2; selp.b32 %r0, 1, 0, %p0"


NAN, INF, ULP = float("nan"), float("inf"), 2.0**-23


@pytest.mark.parametrize(
    ("body", "operands", "expected"),
    [
        ("div.s32 %r0, %r1, %r2", (-7, 2), -3),
        ("rem.s32 %r0, %r1, %r2", (-7, 2), -1),
        ("div.u32 %r0, %r1, %r2", (-7, 2), 0x7FFFFFFC),
        ("mul.hi.s32 %r0, %r1, %r2", (-(2**30), 8), -2),
        ("mul.wide.s32 %d0, %r1, %r2; mov.b64 {%r4, %r0}, %d0", (-(2**30), 8), -2),
        ("mul.wide.u32 %d0, %r1, %r2; mov.b64 {%r4, %r0}, %d0", (-(2**30), 8), 6),
        ("max.u32 %r0, %r1, %r2", (-1, 5), -1),
        ("max.s32 %r0, %r1, %r2", (-1, 5), 5),
        ("shr.s32 %r0, %r1, %r2", (-8, 300), -1),
        ("shr.u32 %r0, %r1, %r2", (-8, 32), 0),
        ("shl.b32 %r0, %r1, %r2", (3, 31), 2**31),
        ("shf.l.wrap.b32 %r0, %r1, %r2, %r3", (0xAB000000, 0x12, 40), 0x12AB),
        ("shf.r.clamp.b32 %r0, %r1, %r2, %r3", (1, 2, 40), 2),
        ("bfe.s32 %r0, %r1, 4, 4", (0x1A5,), -6),
        ("bfe.u32 %r0, %r1, 4, 4", (0x1A5,), 10),
        ("bfi.b32 %r0, %r1, %r2, 8, 4", (0xF5, 0xAAAA), 0xA5AA),
        ("brev.b32 %r0, %r1", (0x1A5,), 0xA5800000),
        ("prmt.b32 %r0, %r1, %r2, 0xF7B0", (0x44332211, 0x88776655), 0xFF880011),
        ("cvt.s32.s8 %r0, %r1", (0x180,), -128),
        ("ld.global.s8 %r0, [%own_in+4]", (0x80,), -128),
        ("ld.global.u8 %r0, [%own_in+4]", (0x180,), 128),
        ("fma.rn.f32 %r0, %r1, %r1, %r2", (1 + 2.0**-12, -1.0), 2.0**-11 + 2.0**-24),
        ("add.rn.f32 %r0, %r1, %r2", (1.0, 0.75 * ULP), 1 + ULP),
        ("add.rm.f32 %r0, %r1, %r2", (1.0, 0.75 * ULP), 1.0),
        ("add.rp.f32 %r0, %r1, %r2", (1.0, 0.25 * ULP), 1 + ULP),
        ("add.rz.f32 %r0, %r1, %r2", (-1.0, -0.75 * ULP), -1.0),
        ("ex2.approx.f32 %r0, %r1", (-130.0,), 2.0**-130),
        ("ex2.approx.ftz.f32 %r0, %r1", (-130.0,), 0.0),
        ("max.f32 %r0, %r1, %r2", (NAN, 2.0), 2.0),
        ("max.NaN.f32 %r4, %r1, %r2; setp.nan.f32 %p0, %r4, %r4; selp.b32 %r0, 1, 0, %p0", (NAN, 2.0), 1),
        ("copysign.f32 %r0, %r1, %r2", (-1.0, 3.0), -3.0),
        ("sub.bf16x2 %r0, %r1, %r2", (0x40404080, 0x3F803F80), 0x40004040),  # (3, 4) - (1, 1)
        ("cvt.rn.bf16x2.f32 %r0, %r1, %r2", (1 + 2.0**-8, 1 + 3 * 2.0**-8), 0x3F803F82),  # ties go to even
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, %r1, %r2; cvt.u32.u16 %r0, %h0", (INF, -1.0), 0x7EB8),
        ("cvt.u16.u32 %h0, %r1; cvt.rn.f16x2.e4m3x2 %r0, %h0", (0x7EB8,), 0x5F00BC00),
        ("cvt.sat.f32.f32 %r0, %r1", (NAN,), 0.0),
        ("cvt.rmi.f32.f32 %r0, %r1", (-1.5,), -2.0),
        ("cvt.rzi.s32.f32 %r0, %r1", (-1.5,), -1),
        ("cvt.rzi.s32.f32 %r0, %r1", (1e20,), 2**31 - 1),
        ("cvt.rn.f32.u32 %r0, %r1", (-1,), 2.0**32),
        (compared("lt.s32"), (-1, 0), 1),
        (compared("lo.u32"), (-1, 0), 0),
        (compared("ne.f32"), (NAN, 0.0), 0),
        (compared("neu.f32"), (NAN, 0.0), 1),
        (compared("num.f32"), (INF, 0.0), 1),
        ("setp.gt.bf16x2 %p0|%p1, %r1, %r2; setp.eq.and.b32 %p2, 0, 0, !%p0; and.pred %p2, %p2, %p1; "
         "selp.b32 %r0, 1, 0, %p2", (0x40000000, 0x3F803F80), 1),
        ("{ .reg .b32 t; mov.b32 t, 1; { .reg .b32 t; mov.b32 t, 2; } mov.b32 %r0, t; } "
         "mov.b32 %r1, 0", (), 1),
    ],
)  # fmt: skip
def test_a_value_worked_out_by_hand(body, operands, expected):
    assert execute(body, *map(word_of, operands)) == [word_of(expected)] * 32


def test_lop3_gives_back_every_table_from_the_manuals_three_masks():
    for table in range(256):
        assert execute(f"lop3.b32 %r0, %r1, %r2, %r3, {table}", 0xF0, 0xCC, 0xAA)[0] & 0xFF == table


@pytest.mark.parametrize(
    ("body", "of_lane"),
    [
        ("shfl.sync.bfly.b32 %r0, %thread, 5, 31, -1", lambda lane: lane ^ 5),
        ("shfl.sync.idx.b32 %r0, %thread, 3, 0x181f, -1", lambda lane: lane // 8 * 8 + 3),
        ("shfl.sync.up.b32 %r0, %thread, 2, 0, -1", lambda lane: lane - 2 if lane >= 2 else lane),
        (
            "shfl.sync.down.b32 %r0|%p0, %thread, 2, 31, -1; @!%p0 mov.b32 %r0, 99",
            lambda n: n + 2 if n < 30 else 99,
        ),
        ("redux.sync.add.s32 %r0, %thread, -1", lambda lane: sum(range(32))),
        (
            "and.b32 %r4, %thread, 28; shl.b32 %r4, 15, %r4; redux.sync.max.u32 %r0, %thread, %r4",
            lambda lane: lane | 3,
        ),
        # Each lane leaves the loop at its own turn, and they meet again for the shuffle.
        (
            "mov.b32 %r4, 0; LOOP: add.s32 %r4, %r4, 3; setp.le.u32 %p0, %r4, %thread; @%p0 bra LOOP; "
            "shfl.sync.bfly.b32 %r0, %r4, 31, 31, -1",
            lambda lane: (31 - lane) // 3 * 3 + 3,
        ),
        # The compiler may put a branch's body after the place where the lanes meet.
        (
            "mov.b32 %r4, 1; setp.lt.u32 %p0, %thread, 4; @%p0 bra AWAY; "
            "BACK: redux.sync.add.s32 %r0, %r4, -1; bra END; "
            "AWAY: mov.b32 %r4, 2; bra BACK; END: mov.b32 %r1, 0",
            lambda lane: 36,
        ),
    ],
)
def test_lanes(body, of_lane):
    assert execute(body) == [of_lane(lane) for lane in range(32)]


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_a_lane_holds_two_neighbours_of_one_row_of_each_matrix(transposed):
    inputs = np.arange(32 * 16, dtype=np.uint16).reshape(32, 16)
    registers, matrices = "{%r0, %r1, %r2, %r3}", f"sync.aligned.m8n8.x4{transposed}.shared.b16"
    result = run_ptx(
        f"""ld.global.v4.b32 {registers}, [%own_in]; mad.lo.u32 %r4, %thread, 16, %shared;
        st.shared.v4.b32 [%r4], {registers};
        ldmatrix.{matrices} {registers}, [%r4]; st.global.v4.b32 [%own_out], {registers};
        stmatrix.{matrices} [%r4+512], {registers};
        ld.shared.v4.b32 {registers}, [%r4+512]; st.global.v4.b32 [%own_out+16], {registers};""",
        inputs,
    ).view(np.uint16)
    for lane, matrix, half in np.ndindex(32, 4, 2):
        row, column = lane // 4, lane % 4 * 2 + half
        row, column = (column, row) if transposed else (row, column)
        assert result[lane, 2 * matrix + half] == inputs[8 * matrix + row, column]
    np.testing.assert_array_equal(result[:, 8:], inputs[:, :8])


@pytest.mark.parametrize(
    ("type", "dtype", "k"), [("f16", np.float16, 16), ("e4m3", ml_dtypes.float8_e4m3fn, 32)]
)
def test_mma_takes_and_gives_the_manuals_fragments(type, dtype, k):
    rng, each = np.random.default_rng(0), k // 8
    a, b = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((16, k), (k, 8)))
    inputs = np.zeros((32, 8, each), dtype)
    for lane, element in np.ndindex(32, each):
        group, column = lane // 4, lane % 4 * each + element
        inputs[lane, :4, element] = [a[group + 8 * (i % 2), column + k // 2 * (i // 2)] for i in range(4)]
        inputs[lane, 4:6, element] = b[column, group], b[column + k // 2, group]
    left, sums = "{%r0, %r1, %r2, %r3}", "{%r6, %r6, %r6, %r6}"
    result = run_ptx(
        f"""ld.global.v4.b32 {left}, [%own_in]; ld.global.v2.b32 {{%r4, %r5}}, [%own_in+16];
        mov.b32 %r6, 0f3F000000;
        mma.sync.aligned.m16n8k{k}.row.col.f32.{type}.{type}.f32 {left}, {left}, {{%r4, %r5}}, {sums};
        st.global.v4.b32 [%own_out], {left};""",
        inputs,
    ).view(np.float32)
    expected = a.astype(float) @ b.astype(float) + 0.5
    for lane, i in np.ndindex(32, 4):
        assert result[lane, i] == expected[lane // 4 + 8 * (i // 2), lane % 4 * 2 + i % 2]


def test_cp_async_gives_zeros_where_it_is_told_to():
    copy = "mad.lo.u32 %r4, %thread, 16, %shared; cp.async.cg.shared.global [%r4], [%own_in], 16, %p0"
    wait = "cp.async.commit_group; cp.async.wait_group 0; ld.shared.b32 %r0, [%r4+4]"
    assert execute(f"setp.ge.u32 %p0, %thread, 5; {copy}; {wait}", 7) == [7] * 5 + [0] * 27
