"""Every name, argument, flag and route of commit 11bbd44 is still there, with the same default."""

import dataclasses
import json
import pickle

import jax
import numpy as np
import pytest

import mkd
from mkd.engine.options import Options
from mkd.memory.gpus import GPUS
from mkd.scheduler.settings import Settings
from tests.models import REFERENCE, tiny
from tests.reference import make_released as current

RELEASED = json.loads((REFERENCE / "released.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("package", ["mkd", "pallas_kernels"])
def test_every_name_takes_the_arguments_that_it_took(package):
    if package == "pallas_kernels":
        pytest.importorskip("jax", minversion="0.11.2")
    for path, before in RELEASED["names"].items():
        if path.startswith(package):
            owner, _, member = path.partition(":")
            value = getattr(current.find(owner), member) if member else current.find(owner)
            if before is not None:
                now = current.parameters(value)
                positional = [one for one in before if one[1] in POSITIONAL]
                assert now[: len(positional)] == positional and all(one in now for one in before), path
                assert all(default or "VAR" in kind for _, kind, default in now[len(before) :]), path


def test_lists_of_kinds_only_grow_at_their_ends():
    for path, before in RELEASED["constants"].items():
        assert list(current.find(path)[: len(before)]) == before


def test_options_and_settings_keep_their_defaults():
    assert RELEASED["options"].items() <= current.fields(Options).items()
    assert RELEASED["settings"].items() <= current.fields(Settings).items()


def test_every_command_keeps_its_flags_and_the_server_its_routes():
    now = current.commands()
    for command, flags in RELEASED["commands"].items():
        assert flags.items() <= now[command].items(), command
    assert len(RELEASED["routes"]) == 6 and set(RELEASED["routes"]) <= set(current.routes())


def test_formats_and_backends_still_read_as_their_names():
    from mkd.quant import Matrix, dequantize, quantize

    llm = tiny()
    matrix = llm.decode_weights.layers[0]["expert_up"]
    assert isinstance(matrix, Matrix) and (matrix.format, matrix.block, matrix.backend) == (
        "int4",
        (1, 32),
        "native",
    )
    assert json.dumps(vars(mkd.Precision("INT4"))) == (
        '{"weights": "int4", "kv": "bf16", "rest": "fp8", "group": 32, "activations": "auto"}'
    )
    made = quantize(np.ones((2, 32)), "int4")
    assert (dequantize(Matrix(made.codes, made.scales, "int4", (1, 32))) == 1).all()
    assert jax.tree.map(np.shape, llm.decode_weights).layers[0]["mlp_norm"] == (64,)
    request = llm.submit([1], max_tokens=2)
    for name in ("id", "prompt_token_ids", "token_ids", "logprobs", "text", "faults", "finish_reason"):
        assert hasattr(request, name)
    assert (llm.max_context, llm.tokenizer) == (96, None) and "granitemoe" in llm.name


def test_results_pickled_by_the_release_open():
    """The file was written once, by commit 11bbd44."""
    stored = pickle.loads((REFERENCE / "released-results.pickle").read_bytes())
    completion, score, stats, plan, precision, pages = stored
    assert isinstance(completion, mkd.Completion) and completion.faults[0].kind == "generation"
    assert isinstance(score, mkd.Score) and isinstance(stats, mkd.Stats) and "ok" in repr(pages)
    h200 = dataclasses.replace(GPUS["h200"], memory=int(140.4 * 2**30))  # as that commit had it
    then, now = (
        plan.to_dict(),
        mkd.plan(current.find("mkd.bench.shapes.KIMI_K2_6"), gpus=8, device=h200).to_dict(),
    )
    assert all(then[name] == now[name] for name in vars(plan).keys() - {"assumptions"})
    assert len(vars(plan)) == 14 and f"{plan.kv_tokens:,}" in repr(plan)
    assert precision == mkd.Precision("int4", kv="fp8")
