"""The GPU runner's script and benchmark, rehearsed in the interpreter."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.kernels.harness import jax

# isort: split
from mkd.bench.kernels import cases, runner, workloads
from mkd.bench.kernels.process import READY
from mkd.bench.kernels.timing import Timer, in_turn
from mkd.bench.launches.target import lowering_for
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL
from mkd.errors import OptionError
from mkd.memory.gpus import GPUS
from mkd.phase.phase_setup import Setup
from pallas_kernels import delta_rule, matmul
from tests.kernels.compiling import compile_for
from tests.kernels.matmul_cases import abstract_operands

CUDA_BYTES = 2**30  # what a process takes before it allocates anything
ROOT = Path(__file__).parents[2]
CARD = {"device": "fake", "jax": "0", "copy_bytes_per_second": 100, "bf16_flops_per_second": 1000}
KERNEL_CASES = {
    name: case
    for part in cases.PARTS.values()
    for name, case in part.items()
    if not isinstance(case, cases.Steps)
}


def run_script(root, folder, *arguments, **environment):
    environment = (
        os.environ | {"PYTHON": sys.executable, "MKD_CACHE_DIR": str(folder / "cache")} | environment
    )
    return subprocess.run([root / ".ci/gpu.sh", *arguments], cwd=folder, env=environment).returncode


@pytest.mark.slow
def test_the_script_rehearses_from_any_folder_and_keeps_its_cache(tmp_path):
    assert run_script(ROOT, tmp_path, "--rehearse", "out", "tiny-dense-int4") == 0
    report = json.loads((tmp_path / "out/tiny-dense-int4.json").read_text())
    result = report["cases"]["tiny-dense-int4"]
    assert report["rehearsal"].startswith("Rehearsal")
    assert 0 < result["error"] < 0.01
    assert result["flops"] == 2 * 2 * 64 * 128
    assert result["share_of_limit"] > 0
    assert all(
        entry["seconds"] > 0
        for entry in (result["xla"], result["older_cards"]["sm_89"], *result["sweep"].values())
    )
    assert list(tmp_path.glob("cache/xla/*-cache"))


def test_with_no_parts_named_the_script_proves_and_then_times_within_9_minutes(tmp_path):
    """A stand-in for `timeout` notes each limit, and lets that much of bash's clock go by at once."""
    (tmp_path / "clock.sh").write_text(
        f'timeout() {{ echo "${{@:4}}" >>{tmp_path}/limits; SECONDS=$((SECONDS + $4 + $5)); }}\n'
        f"trap 'echo $SECONDS >{tmp_path}/seconds' DEBUG"
    )
    run_script(ROOT, tmp_path, "out", PYTHON="true", BASH_ENV=str(tmp_path / "clock.sh"))
    tests, older, overview = (tmp_path / "limits").read_text().splitlines()
    assert "pytest tests/kernels -m gpu" in tests and "bench_kernels overview" in overview
    assert "-m gpu -k gpu-as --first-cases" in older
    assert 480 < int((tmp_path / "seconds").read_text()) <= 540


PLANTED_TESTS = """
import time
import jax, pytest

pytestmark = pytest.mark.gpu

def device_fault(*arguments):
    raise jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

def test_faults():
    jax.device_put = device_fault
    jax.device_put(0)

@pytest.mark.timeout(1)
def test_hangs():
    time.sleep(60)

@pytest.mark.parametrize("turn", range(6))
def test_sound(turn, request):
    assert jax.device_put(turn) == turn and 0 < request.config.getoption("timeout") <= 120
"""


@pytest.mark.slow
def test_the_script_goes_on_after_a_device_fault_and_a_hang(tmp_path):
    for name in (".ci/gpu.sh", "tests/kernels/conftest.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "tests/kernels/test_planted.py").write_text(PLANTED_TESTS)
    assert run_script(
        tmp_path, tmp_path, "out", "tests", PYTHONPATH=str(ROOT), PYTEST_XDIST_AUTO_NUM_WORKERS="1"
    )
    report = json.loads((tmp_path / "out/tests.json").read_text())
    failures = {
        name.rpartition("::")[2]: text for kind in ("error", "failure") for name, text in report[kind].items()
    }
    assert len(report["passed"]) == 6 and failures.keys() == {"test_faults", "test_hangs"}
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in failures["test_faults"]


def test_the_overview_is_the_engine_and_then_every_kernel_in_one_wave_on_an_h100():
    names = cases.OVERVIEW[False]
    assert list(runner.waves(names, False, 16, 0.75 * GPUS["h100"].memory)) == [list(names)]
    assert isinstance(cases.find(names[0], False), cases.Steps)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "name",
    [
        name if name.endswith(("-16384", "x128k")) else pytest.param(name, marks=pytest.mark.slowest)
        for name in KERNEL_CASES
    ],
)
def test_a_reference_fits_in_the_memory_that_its_case_is_allowed(name):
    case = KERNEL_CASES[name]

    def references():
        work = workloads.of(case, False)
        return work.expected, work.plain(*work.plain_operands), work.operands

    compiled = compile_for("h100", references)
    needed = compiled.temporary_bytes + compiled.new_output_bytes
    assert needed < cases.memory_allowance(case) - CUDA_BYTES < 0.75 * GPUS["h100"].memory


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_full_size_cases_are_shapes_that_the_kernels_take(name):
    case = KERNEL_CASES[name]

    def both():
        work = workloads.of(case, False)
        return work.result(), work.expected

    result, expected = jax.eval_shape(both)
    assert result == expected


@pytest.fixture
def fake_cases(tmp_path, monkeypatch):
    """Each case's process is a script that logs its stages. `planted` is shell that runs before each."""

    def install(planted):
        worker = tmp_path / "worker"
        worker.write_text(
            f"""#!/bin/sh
            [ $3 = card ] && echo '{json.dumps(CARD | {"fp8_flops_per_second": 1})}' && exit
            name=$3; stage() {{ stage=$1; {planted}; echo "$stage $name" >>{tmp_path}/log; }}
            stage compiled; echo '{READY}'; cat; stage timing
            echo 'noise'; echo '{{"seconds": 2, "error": 0, "bytes": 100, "flops": 10, "cores": "bf16"}}'
            stage timed
            """
        )
        worker.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(worker))
        monkeypatch.setattr(os, "cpu_count", lambda: 2)
        return tmp_path / "log"

    return install


def test_a_crash_loses_neither_its_own_figures_nor_other_cases(fake_cases):
    fake_cases('[ "$stage $name" != "timed dense-int4-1" ] || kill -KILL $$')
    *_, report = runner.run(["dense-int4-1", "dense-int4-16"], False, None)
    crashed, sound = report["cases"].values()
    assert "exit -9" in crashed["failure"] and "failure" not in sound
    assert crashed["share_of_limit"] == sound["share_of_limit"] == 0.5
    assert runner.has_failures(report) and "50% of the memory limit" in runner.as_text(report)

    *_, report = runner.run(["dense-int4-1"], False, 0)
    assert report["cases"] == {"dense-int4-1": {"failure": "not started"}}


def test_cases_compile_side_by_side_and_are_timed_alone(fake_cases, tmp_path):
    # The first cannot finish compiling until the second has.
    log = fake_cases(f"[ $name != dense-int4-1 ] || until [ -s {tmp_path}/log ]; do sleep 0.01; done")
    first, second, third = names = ["dense-int4-1", "dense-int4-16", "dense-fp8-16"]
    list(runner.run(names, False, 60))
    assert log.read_text().splitlines() == [
        *(f"compiled {second}", f"compiled {first}"),
        *(f"{stage} {name}" for name in (first, second) for stage in ("timing", "timed")),
        *(f"{stage} {third}" for stage in ("compiled", "timing", "timed")),
    ]


def test_a_case_that_never_compiles_leaves_time_for_the_others(fake_cases):
    fake_cases("[ $name != dense-int4-1 ] || exec sleep 600")
    *_, report = runner.run(["dense-int4-1", "dense-int4-16"], False, 10)
    hung, sound = report["cases"].values()
    assert hung["failure"] == "ran out of time while compiling and checking" and sound["seconds"] == 2


def test_a_failure_of_an_older_cards_kernel_fails_the_run(fake_cases):
    older = {"sm_89": {"seconds": 3e-6}, "sm_80": {"failure": "wrong"}}
    fake_cases(f"echo '{json.dumps({'older_cards': older})}'")
    *_, report = runner.run(["dense-int4-1"], False, None)
    assert runner.has_failures(report)
    assert "as sm_89: 3.0 us\n  as sm_80: FAILED: wrong" in runner.as_text(report)


@pytest.mark.hopper
def test_an_older_cards_kernel_compiles_for_an_h100(monkeypatch):
    monkeypatch.setattr("tests.kernels.compiling.lowering_for", lambda _: lowering_for("a100"))
    (report,) = compile_for("h100", matmul, *abstract_operands("fp8-128", 8, (128, 1024))).kernels
    assert "sm_90a" in report.machine_code and report.opcodes["HMMA"] and report.opcodes["LDGSTS"]
    assert not report.opcodes["HGMMA"] + report.opcodes["UTMALDG"]


def test_an_unknown_case_is_refused():
    with pytest.raises(OptionError, match="decode-matmul"):
        next(runner.run(["decode-matmuls"], False, None))


def test_timing_rotates_past_the_cache_and_skips_no_call():
    timer, calls = Timer(rehearse=False), []
    for size in (1 << 20, 30 << 20, 1 << 30):
        assert math.prod(timer.rotation(size)) * size >= 200 << 20

    def sleep(x):
        calls.append(int(x))
        time.sleep(0.002)
        return x

    seconds = timer.rotated(lambda x: jax.pure_callback(sleep, x, x), (jax.numpy.int32(7),), 1 << 30)
    assert seconds >= 0.002 and set(calls) == {7} and len(calls) % 4 == 0


def test_timing_in_place_gives_each_call_what_the_last_one_left():
    seen = []

    def count(x):
        jax.debug.callback(lambda x: seen.append(int(x)), x)
        return x * 2, x + 1

    first = jax.numpy.int32(0)
    assert Timer(rehearse=False).compile_in_place(count, (first,), 1 << 30)() > 0
    jax.effects_barrier()
    assert sorted(seen) == sorted(list(range(len(seen) // 4)) * 4) and max(seen) > 1 and first == 0


@pytest.mark.hopper
def test_timing_in_place_copies_no_state():
    case = cases.find("kimi-linear-delta-32", False)
    first, *others = jax.eval_shape(lambda: workloads.of(case, False).operands)

    def twice(firsts):
        return in_turn(delta_rule, [(one, *jax.tree.map(jax.numpy.ones_like, others)) for one in firsts])

    compiled = compile_for("h100", twice, [first] * 2, donate_argnums=0)
    assert compiled.aliased_bytes == 8 * first.size and compiled.temporary_bytes < first.size


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.PARTS["large-steps"])
def test_the_kernels_take_the_cut_down_models(name):
    config = parse_config(cases.find(name, False).shape)
    for phase, precision in (("prefill", DEFAULT_PREFILL), ("decode", DEFAULT_DECODE)):
        setup = Setup.create(config, phase, precision, None, "interpret")
        assert {str(matrix.backend) for _, matrix in abstract_weights(setup).matrices()} == {"interpret"}
        assert setup.attention_backend(64).name == "interpret"
