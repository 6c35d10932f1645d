"""mkd against transformers on what tests/reference/make_packed.py wrote: python packed.py FOLDER..."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import mkd
from mkd.bench import machine


def kl_from_transformers(folder: Path) -> float:
    as_published = mkd.plan(folder).precision
    exact = dataclasses.replace(as_published, kv="f32", activations="f32")
    with np.load(folder / "expected.npz") as saved:
        tokens, logits = saved["tokens"].tolist(), saved["logits"]
    half = len(tokens) // 2
    llm = mkd.Engine.load(folder, prefill=exact, decode=exact, max_context=len(tokens), max_batch=1)
    ours = llm.score(tokens[:half], tokens[half:], logits=True).logits
    return mean_kl(logits[half - 1 : -1], ours)


def mean_kl(reference: np.ndarray, logits: np.ndarray) -> float:
    wanted, found = (log_softmax(one.astype(np.float64), axis=-1) for one in (reference, logits))
    return float(np.mean(np.sum(np.exp(wanted) * (wanted - found), axis=-1)))


if __name__ == "__main__":
    kl = {Path(folder).name: kl_from_transformers(Path(folder)) for folder in sys.argv[1:]}
    print(json.dumps({"kl": kl, "machine": machine.describe()}))
