"""The GPU runner's script and benchmark, rehearsed in the interpreter."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.kernels.harness import jax

# isort: split
from mkd.bench.kernels import cases, runner, workloads
from mkd.bench.kernels.timing import Timer
from mkd.checkpoint.families import parse_config
from mkd.checkpoint.loader import abstract_weights
from mkd.config import DEFAULT_DECODE, DEFAULT_PREFILL
from mkd.errors import OptionError
from mkd.phase.phase_setup import Setup

CARD = {"device": "fake", "jax": "0", "copy_bytes_per_second": 100, "bf16_flops_per_second": 1000}
KERNEL_CASES = {
    name: case
    for part in cases.PARTS.values()
    for name, case in part.items()
    if not isinstance(case, cases.Steps)
}


@pytest.mark.slow
def test_the_script_rehearses_from_any_folder(tmp_path):
    script = Path(__file__).parents[2] / ".ci/gpu.sh"
    command = [script, "--rehearse", "out", "tiny-dense-int4"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, check=True)
    report = json.loads((tmp_path / "out/tiny-dense-int4.json").read_text())
    result = report["cases"]["tiny-dense-int4"]
    assert report["rehearsal"].startswith("Rehearsal")
    assert 0 < result["error"] < 0.01
    assert result["flops"] == 2 * 2 * 64 * 128
    assert result["share_of_limit"] > 0
    assert all(entry["seconds"] > 0 for entry in (result["xla"], *result["sweep"].values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_full_size_cases_are_shapes_that_the_kernels_take(name):
    case = KERNEL_CASES[name]

    def both():
        work = workloads.of(case, False)
        return work.kernel(*work.operands), work.expected

    result, expected = jax.eval_shape(both)
    assert result == expected


def test_a_crash_loses_neither_its_own_figures_nor_other_cases(tmp_path, monkeypatch):
    worker = tmp_path / "worker"
    worker.write_text(
        f"""#!/bin/sh
        [ $3 = card ] && echo '{json.dumps(CARD | {"fp8_flops_per_second": 1})}' && exit
        echo 'noise'; echo '{{"seconds": 2, "error": 0, "bytes": 100, "flops": 10, "cores": "bf16"}}'
        [ $3 != dense-int4-1 ] || kill -KILL $$
        """
    )
    worker.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(worker))
    *_, report = runner.run(["dense-int4-1", "dense-int4-16"], False, None)
    crashed, sound = report["cases"].values()
    assert "exit -9" in crashed["failure"] and "failure" not in sound
    assert crashed["share_of_limit"] == sound["share_of_limit"] == 0.5
    assert runner.has_failures(report) and "50% of the memory limit" in runner.as_text(report)

    *_, report = runner.run(["dense-int4-1"], False, 0)
    assert report["cases"] == {"dense-int4-1": {"failure": "not started"}}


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


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.PARTS["large-steps"])
def test_the_kernels_take_the_cut_down_models(name):
    config = parse_config(cases.find(name, False).shape)
    for phase, precision in (("prefill", DEFAULT_PREFILL), ("decode", DEFAULT_DECODE)):
        setup = Setup.create(config, phase, precision, None, "interpret")
        assert {matrix.backend for _, matrix in abstract_weights(setup).matrices()} == {"interpret"}
        assert setup.attention_backend(64).name == "interpret"
