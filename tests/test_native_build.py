import os
import platform
import subprocess
import sys

import pytest

import mkd
from mkd.backends.native import build
from tests.models import tiny


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(build, "_load_once", build._load_once.__wrapped__)
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())


def test_without_a_compiler_auto_warns_once_and_uses_plain_jax(no_compiler):
    with pytest.warns(mkd.MkdWarning, match="no C.. compiler") as caught:
        engines = [tiny(), tiny()]
    assert len(caught) == 1
    assert "(xla)" in repr(engines[0]) and "native" not in repr(engines[0])


def test_a_backend_asked_for_by_name_never_falls_back(no_compiler):
    with pytest.raises(mkd.OptionError, match="no-such-compiler"):
        tiny(backend="native")
    with pytest.raises(mkd.OptionError, match=r"Ampere GPU|JAX 0\.11\.2"):
        tiny(backend="pallas")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("-march=x86-64", "portable"),
        ("-march=haswell", "AVX2"),
        pytest.param("-march=skylake-avx512", "AVX-512 but no VNNI", marks=pytest.mark.slowest),
    ],
)
def test_other_instruction_sets_build_in_two_processes_at_once_and_pass(tmp_path, flags, name):
    if build.load().instruction_set == name:
        pytest.skip("every other test runs on this one")
    if "AVX-512" in name and "AVX-512" not in build.load().instruction_set:
        pytest.skip("this CPU cannot run it")
    environment = os.environ | {"MKD_CACHE_DIR": str(tmp_path), "MKD_NATIVE_FLAGS": flags}
    program = "from mkd.backends.native import build; print(build.load().instruction_set)"
    racers = [
        subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    assert [racer.communicate()[0].strip() for racer in racers] == [name, name]
    assert len(list(tmp_path.rglob("*.so"))) == 1
    files = "tests/test_ops.py", "tests/test_native_attention.py", "tests/test_native_loading.py"
    tests = [sys.executable, "-m", "pytest", "-q", *files, "-k", "native or fp8_codes"]
    subprocess.run(tests, env=environment, check=True)
