"""The tiny models that tests share, and ways to edit copies of them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

import mkd
from mkd.config import DEFAULT_DECODE, parse_precision

REFERENCE = Path(__file__).with_name("reference")
TINY, DRAFTERS = REFERENCE / "tiny", REFERENCE / "drafters"
WINDOWED = ["mistral_window", "qwen2_mixed"]  # the window is on every layer, and on two of three
WINDOW = 13
HYBRIDS = ["glm5_next", "kimi_k3", "kimi_linear", "qwen3_5", "qwen3_5_moe"]  # those with recurrent layers
FAMILIES = sorted(path.name for path in TINY.iterdir() if path.name not in WINDOWED)
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

F32 = mkd.Precision("f32", kv="f32")
EXACT = {"prefill": F32, "decode": F32}
PAGE = 8
SMALL = {"page_size": PAGE, "max_context": 96, "max_batch": 8, "prefill_chunk": 16}
END, USER, ASSISTANT = 256, 257, 258
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tiny(model="granitemoe", *, pages=None, **options):
    """An engine with small pages and chunks. Equal shapes share compilations, so tests keep to a few."""
    path = TINY / model if isinstance(model, str) else model
    options = SMALL | options
    if pages:
        decode = parse_precision("decode", options.get("decode", DEFAULT_DECODE))
        draft = None if isinstance(options.get("draft"), mkd.Model) else options.get("draft")
        plan = mkd.plan(path, kv=decode.kv, state=decode.state, draft=draft)
        slots = min(options["max_batch"] or pages, pages)  # a pool never has more slots than pages
        options["kv_memory"] = pages * options["page_size"] * plan.kv_bytes_per_token
        options["kv_memory"] += slots * plan.state_bytes_per_request
    return mkd.Engine.load(path, **options)


def state_of(llm, request):
    """The scheduler's side of an unfinished request."""
    return llm._stages.state_of(request)


def expected(family):
    with np.load(TINY / family / "expected.npz") as saved:
        return saved["tokens"].tolist(), saved["logits"]


def digest(values):
    """As reference/make_packed.py takes it."""
    return hashlib.sha256((np.asarray(values) + np.float32(0)).tobytes()).hexdigest()


def random_prompt(seed, length):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def same_output(first, second):
    return (first.token_ids, first.logprobs) == (second.token_ids, second.logprobs)


def copy_with_tokenizer(family, folder):
    """Token n is byte n, and three control tokens follow."""
    shutil.copytree(TINY / family, folder)
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(byte): byte for byte in shown} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    controls = {END: "<|end|>", USER: "<|user|>", ASSISTANT: "<|assistant|>"}
    edit_json(
        folder / "tokenizer.json",
        version="1.0",
        model={"type": "BPE", "vocab": vocab, "merges": []},
        pre_tokenizer=byte_level,
        decoder=byte_level,
        added_tokens=[{"id": id, "content": text, **flags} for id, text in controls.items()],
    )
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|end|>", "chat_template": TEMPLATE})
    )
    return folder


def with_drafter(name, parent):
    """A target's folder, and the `draft` that runs this drafter for it. An MTP layer joins a copy."""
    if name.startswith("eagle3"):
        return TINY / (DRAFTERS / name / "target.txt").read_text().strip(), DRAFTERS / name
    folder = copy_with_tokenizer(name.removeprefix("mtp_"), parent / name)
    layer = safetensors.numpy.load_file(DRAFTERS / name / "layer.safetensors")
    edit_tensors(folder, lambda tensors: tensors.update(layer))
    edit_json(folder / "config.json", **json.loads((DRAFTERS / name / "config.json").read_text()))
    return folder, "mtp"


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: array.copy() for name, array in safetensors.numpy.load_file(path).items()}
    edit(tensors)
    safetensors.numpy.save_file(tensors, path)
