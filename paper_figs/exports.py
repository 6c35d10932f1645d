"""Exports, loaded by transformers and read back by mkd: python exports.py ORACLE CALIBRATED TEXT."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from packed import mean_kl

import mkd
from mkd.bench import machine
from mkd.checkpoint.files import DEFAULT_MODEL

HALF = 256
# A quantised head is exported dequantised, and then its sums are taken in another order.
GRANITE_RECIPES = ("int4,head=bf16", "uint4,rest=int8,layers.0.expert_*=int8,head=bf16")
IN_TRANSFORMERS = """
import json, sys, numpy, torch, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
model, found = load(sys.argv[1], dtype=torch.float32, output_loading_info=True)
assert not found["missing_keys"] and not found["unexpected_keys"], found
with torch.no_grad():
    numpy.save(sys.argv[2], model(torch.tensor([json.loads(sys.argv[3])])).logits[0].numpy())
"""


def scored(
    model: str | Path, precision: mkd.Precision | str, text: str, backend: str = "native"
) -> tuple[list[int], np.ndarray]:
    phases = dict.fromkeys(("prefill", "decode"), precision)
    llm = mkd.Engine.load(model, **phases, backend=backend, max_context=2 * HALF, max_batch=1)
    tokens = llm.tokenizer.encode(text)[: 2 * HALF]
    return tokens, llm.score(tokens[:HALF], tokens[HALF:], logits=True).logits


def main(oracle: str, calibrated: str, file: str) -> None:
    text, kl, between_backends, is_identical = Path(file).read_text()[:10_000], {}, {}, {}
    for kv in ("f32", "fp8"):
        with tempfile.TemporaryDirectory() as folder:
            stored = mkd.plan(calibrated).precision
            precision = dataclasses.replace(stored, kv=kv, activations="f32")
            out = mkd.export(calibrated, Path(folder, "out"), decode=precision)
            saved = Path(folder, "logits.npy")
            tokens, ours = scored(calibrated, precision, text)
            # Sums in another order flip some of an FP8 cache's roundings, so no two programs agree exactly.
            between_backends[kv] = mean_kl(ours, scored(calibrated, precision, text, "xla")[1])
            command = [oracle, "-c", IN_TRANSFORMERS, out.path, saved, json.dumps(tokens)]
            subprocess.run(command, check=True, stdout=sys.stderr)
            kl[kv] = mean_kl(ours, np.load(saved)[HALF - 1 : -1])
    for recipe in GRANITE_RECIPES:
        with tempfile.TemporaryDirectory() as folder:
            out = mkd.export(DEFAULT_MODEL, Path(folder, "out"), decode=recipe)
            _, again = scored(out.path, dataclasses.replace(mkd.plan(out.path).precision, kv="bf16"), text)
            is_identical[recipe] = np.array_equal(scored(DEFAULT_MODEL, recipe, text)[1], again)
    found = {"kl": kl, "kl_between_backends": between_backends, "is_identical": is_identical}
    print(json.dumps(found | {"machine": machine.describe()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
