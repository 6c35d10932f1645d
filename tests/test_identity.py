"""A model's identity changes with all that decides its output, and with nothing else."""

import gc
import json
import os
import resource
import shutil
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import mkd
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.formats import Simulated
from mkd.model.inventory import inventory
from mkd.remote.terms import disagreement
from tests.models import PAGE, REFERENCE, TEMPLATE, TINY, edit_json, edit_tensors


def differences(first, second):
    return {name for name, part in first.identity._asdict().items() if part != getattr(second.identity, name)}


def refusal(first, second):
    return disagreement(first.terms(PAGE, "full"), second.terms(PAGE, "full"))


def source_of(folder):
    return open_checkpoint(Location(folder)).open_source()


def flip_a_bit(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)


@pytest.mark.parametrize("family", ["granitemoe", "kimi_k25", "glm_moe_dsa"])
def test_the_lowest_bit_of_a_tensors_last_value_counts(family, tmp_path):
    """A dozen tensors each of fused experts, packed INT4 and block FP8."""
    folder = shutil.copytree(TINY / family, tmp_path / family)
    source = source_of(folder)
    entries = [entry for name, entry in source._files.taken().items() if not name.endswith("_shape")]
    whole = source.fingerprint()
    for entry in entries[:: max(len(entries) // 12, 1)]:
        values = entry.read()
        last = entry.offset + values.nbytes - values.itemsize
        flip_a_bit(entry.path, last)
        assert source_of(folder).fingerprint() != whole, entry
        flip_a_bit(entry.path, last)
    assert source_of(folder).fingerprint() == whole


def test_where_the_weights_lie_and_which_phase_is_loaded_do_not_count(model_copy):
    folder = model_copy()
    model, tensors = mkd.Model.load(folder), safetensors.numpy.load_file(folder / "model.safetensors")
    moved = folder.rename(folder.with_name("moved"))
    (moved / "model.safetensors").unlink()
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.numpy.save_file({n: tensors[n] for n in tensors if files[n] == file}, moved / file)
    (moved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    edit_json(moved / "config.json", transformers_version="0.1", _name_or_path="elsewhere")
    for options in ({"role": "prefill"}, {"role": "decode"}, {"mesh": 2}):
        assert not differences(model, mkd.Model.load(moved, **options))


def test_a_stored_checkpoint_is_one_model_to_both_phases():
    prefill, decode = (mkd.Model.load(REFERENCE / "format-3", role=role) for role in ("prefill", "decode"))
    assert not differences(prefill, decode)


def negate_the_last_expert(tensors):
    stack = next(tensor for tensor in tensors.values() if tensor.ndim == 3)
    stack[-1] = -stack[-1]


@pytest.mark.parametrize(
    ("part", "edit"),
    [
        ("checkpoint", lambda folder: edit_tensors(folder, negate_the_last_expert)),
        ("checkpoint", lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.01)),
        ("tokenizer", lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})),
        ("tokenizer", lambda folder: edit_json(folder / "generation_config.json", eos_token_id=7)),
        ("chat_template", lambda folder: (folder / "chat_template.jinja").write_text(TEMPLATE + " ")),
        ("chat_template", lambda folder: edit_json(folder / "tokenizer_config.json", bos_token="<|user|>")),
    ],
)
def test_a_changed_file_changes_the_next_model_and_not_the_one_that_is_loaded(model_copy, part, edit):
    folder = model_copy()
    before = mkd.Model.load(folder)
    edit(folder)
    after = mkd.Model.load(folder)
    assert differences(before, after) == {part}
    # Prompts go to a prefill process as ids.
    assert "another model" in refusal(before, after) if part == "checkpoint" else not refusal(before, after)


def test_edits_are_known_by_their_values():
    model = mkd.Model.load(TINY / "granitemoe")
    weights = model.prefill_weights

    def edited(factor, phase="prefill"):
        own = getattr(model, f"{phase}_weights")
        return model.with_weights(**{phase: own.with_tensors({"norm": own.outer["norm"] * factor})})

    assert differences(edited(2), model) == differences(edited(2), edited(3)) == {"prefill_edits"}
    assert "edits to prefill's weights" in refusal(edited(2), edited(3))
    assert not differences(edited(2), edited(2))
    assert not differences(edited(2).with_weights(prefill=jax.tree.map(lambda array: array, weights)), model)
    assert differences(edited(2, "decode"), model) == {"decode_edits"}
    assert not refusal(edited(2, "decode"), model)
    coarser = weights.with_tensors({"head": weights.outer["head"].replace(activations="fp8")})
    assert differences(model.with_weights(prefill=coarser), model) == {"prefill_edits"}


def test_an_identity_keeps_no_replaced_weight_alive():
    model = mkd.Model.load(TINY / "granitemoe", role="prefill")
    old = weakref.ref(model.prefill_weights.outer["norm"])
    model = model.with_weights(prefill=model.prefill_weights.with_tensors({"norm": old() * 2}))
    gc.collect()
    assert old() is None and model.identity.prefill_edits != "none"


def test_a_users_format_is_known_by_what_it_does():
    model, levels = mkd.Model.load(TINY / "granitemoe"), np.linspace(-4, 4, 4096, dtype=np.float32)

    def with_table(table):
        nearest = Simulated("mine", lambda x: jnp.asarray(table)[jnp.searchsorted(levels, x)], bits=12)
        return model.with_kv(decode=nearest)

    one_level_moved = levels + (np.arange(4096) == 2000)
    assert not differences(with_table(levels.copy()), with_table(levels.copy()))
    assert "definition of the KV formats" in refusal(with_table(levels.copy()), with_table(one_level_moved))

    def in_a_branch(table):
        rounded = jax.jit(
            lambda x: jax.lax.cond(x.sum() > 0, lambda: x, lambda: x * jnp.asarray(table)[x.astype(int)])
        )
        return model.with_kv(decode=Simulated("mine", rounded, bits=12))

    assert differences(in_a_branch(levels), in_a_branch(one_level_moved)) == {"kv_formats"}

    def dithered(seed):
        key = jax.random.key(seed)
        return model.with_kv(decode=Simulated("mine", lambda x: x + jax.random.uniform(key), bits=12))

    assert not differences(dithered(0), dithered(0))
    assert differences(dithered(0), dithered(1)) == {"kv_formats"}

    def through_the_host(function):
        called = Simulated(
            "mine", lambda x: jax.pure_callback(function, x, x, vmap_method="expand_dims"), bits=4
        )
        return model.with_kv(decode=called)

    assert differences(through_the_host(np.floor), through_the_host(np.ceil)) == {"kv_formats"}


def test_a_users_weight_format_is_known_as_it_was_when_it_was_loaded():
    models = []
    for steps in (4, 8):
        rounded = Simulated("mine", lambda x: jnp.round(x * steps) / steps, bits=4)  # noqa: B023
        models.append(mkd.Model.load(TINY / "granitemoe", role="decode", prefill=rounded))
    assert differences(*models) == {"prefill_formats"}
    assert "definition of prefill's formats" in refusal(*models)


def test_experts_of_different_types_are_stacked_with_no_rounding(tmp_path):
    folder = shutil.copytree(TINY / "qwen3_moe", tmp_path / "mixed")

    def widen_one(tensors):
        for name in [name for name in tensors if ".experts.1." in name]:
            tensors[name] = np.full(tensors[name].shape, 1 + 2**-20, np.float32)

    edit_tensors(folder, widen_one)
    source = source_of(folder)
    tensor = next(tensor for tensor in inventory(source.config) if tensor.is_expert)
    (mixed,), (original,) = (one.read(tensor, [None]) for one in (source, source_of(TINY / "qwen3_moe")))
    assert (mixed.codes[1] == np.float32(1 + 2**-20)).all() and original.format == "bf16"
    assert np.array_equal(np.delete(mixed.codes, 1, 0), np.delete(original.codes, 1, 0).astype(np.float32))


def test_a_stack_of_experts_is_read_with_a_few_file_descriptors(tmp_path):
    folder, count = shutil.copytree(TINY / "qwen3_moe", tmp_path / "wide"), 64

    def add_experts(tensors):
        for name in list(tensors):
            if ".experts.0." in name:
                tensors |= {
                    name.replace("experts.0.", f"experts.{n}."): np.full_like(tensors[name], n)
                    for n in range(count)
                }
            elif name.endswith("mlp.gate.weight"):
                tensors[name] = np.resize(tensors[name], (count, tensors[name].shape[1]))

    edit_tensors(folder, add_experts)
    edit_json(folder / "config.json", num_experts=count, num_local_experts=count)
    source, limits = source_of(folder), resource.getrlimit(resource.RLIMIT_NOFILE)
    tensor = next(tensor for tensor in inventory(source.config) if tensor.is_expert)
    spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(8)]  # the lowest numbers that are free
    for descriptor in spare:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(spare) + 1, limits[1]))
    try:
        (stack,) = source.read(tensor, [None])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (stack.codes == np.arange(count)[:, None, None]).all()
