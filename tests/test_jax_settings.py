"""mkd gives the same results under any of the user's JAX settings, and leaves them as they were."""

import contextlib
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mkd
from tests.models import PAGE, TINY, random_prompt, tiny

SAMPLING = {"max_tokens": 6, "ignore_eos": True, "temperature": 1.0, "top_p": 0.9, "top_k": 20, "seed": 1}


@contextlib.contextmanager
def unusual_settings():
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("bfloat16"),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.disable_jit(True),
        jax.set_mesh(jax.make_mesh((2,), ("theirs",), devices=jax.devices()[-2:])),
        jax.default_device(jax.devices()[-1]),
        jax.transfer_guard("disallow_explicit"),
    ):
        yield


def use_an_engine():
    llm = tiny(pages=12)
    victim = llm.submit(random_prompt(1, 5), max_tokens=6, ignore_eos=True)
    llm.step()
    mkd.faults.inject(llm, victim, "nan_contents")
    return llm.pages(), repr(llm), llm.generate(random_prompt(0, 12), **SAMPLING), llm.wait(victim)


@pytest.mark.slow
def test_an_engine_gives_the_same_under_unusual_settings_and_changes_none():
    usual = use_an_engine()
    with unusual_settings():
        before = dict(jax.config.values)
        assert use_an_engine() == usual
        assert jax.config.values == before


def test_the_pure_layer_runs_inside_a_users_64_bit_jit():
    weights = tiny().decode_weights

    def one_step():
        table = mkd.PageTable(
            jnp.arange(2)[None],
            jnp.ones((1, 2), int),
            jnp.zeros((1, 2), int),
            jnp.zeros(1, int),
            jnp.ones(1, int),
        )
        sampler = mkd.Sampler(
            jnp.ones(1), jnp.full(1, 0.9), jnp.full(1, 20), jnp.ones((1, 2), int), jnp.full(1, -1)
        )
        _, out = jax.jit(mkd.decode_step)(
            weights, mkd.new_cache(weights, 2, PAGE), table, jnp.array([7]), sampler
        )
        return np.asarray(out.tokens), np.asarray(out.logits)

    usual = one_step()
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        wide = one_step()
    assert usual[0][0] >= 0
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), wide, usual)


PROGRAM = """
import json, os, sys, jax
before, environment = dict(jax.config.values), dict(os.environ)
import mkd
out = mkd.Engine.load(sys.argv[1], max_context=16).generate([1, 2, 3], max_tokens=3, temperature=1.0, seed=0)
changed = [name for name, value in before.items() if jax.config.values[name] != value]
changed += [name for name in os.environ if name.startswith(("XLA", "JAX")) and name not in environment]
jax.config.update("jax_compilation_cache_dir", sys.argv[2])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
print(json.dumps([out.token_ids, changed]))
"""


@pytest.mark.slow
def test_a_process_with_x64_keeps_its_settings_and_can_still_choose_its_own_compilation_cache(
    tmp_path, monkeypatch
):
    wanted = tiny("llama").generate([1, 2, 3], max_tokens=3, temperature=1.0, seed=0).token_ids
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, TINY / "llama", tmp_path])
    assert json.loads(printed) == [wanted, []] and list(tmp_path.glob("*lambda*"))
