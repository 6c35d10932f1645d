"""Where an engine's answers to tasks are kept. The file's name covers everything that could change them."""

import contextlib
import hashlib
import json
import os
import sqlite3
import warnings
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

import mkd
from mkd import backends
from mkd.base import jax_settings
from mkd.base.home import cache_dir
from mkd.engine import Engine
from mkd.errors import MkdWarning
from mkd.memory import byte_counts
from mkd.model.weights import Weights

_LIBRARIES = ("jax", "jaxlib", "numpy", "tokenizers")
_ENVIRONMENT = ("XLA_FLAGS", "MKD_NATIVE_FLAGS", "CXX")


def answers_file(llm: Engine) -> Path | None:
    """None where part of the model cannot be seen: a user's own code, or weights in another process."""
    if llm.model.role != "both" or not all(map(_is_built_in, (llm.prefill_weights, llm.decode_weights))):
        return None
    path = cache_dir("answers") / f"{_fingerprint(llm)}.db"
    try:
        with contextlib.closing(sqlite3.connect(path)) as answers:
            is_sound = answers.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.OperationalError:  # locked by another run, or unreadable: no sign of damage
        return path
    except sqlite3.DatabaseError:
        is_sound = False
    if not is_sound:
        warnings.warn(
            f"the answers kept in {path} were damaged, and are computed again", MkdWarning, stacklevel=2
        )
        path.unlink()
    return path


def _is_built_in(weights: Weights) -> bool:
    setup = weights.setup
    formats = [
        *byte_counts.matrix_formats(setup.config, setup.precision),
        *setup.config.cached_formats(setup.precision),
        *(matrix.weight_format for _, matrix in weights.matrices()),
    ]
    is_ours = all(type(one).__module__.startswith("mkd.") and not one.is_nominal for one in formats)
    return is_ours and isinstance(backends.label(setup.backend), str)


@jax_settings.reading
def _fingerprint(llm: Engine) -> str:
    tokenizer, sizes = llm.tokenizer, llm.sizes
    facts = [
        {name: value for name, value in llm.describe().items() if name != "pool_limit"},
        repr(llm.model.config),
        [sizes.page_size, sizes.prefill_chunk, sizes.max_batch, sizes.has_few_shapes],
        [tokenizer.fingerprint, tokenizer.token_before_any_text] if tokenizer else None,
        sorted(llm.model.end_tokens),
        [llm.prefill_weights.kv_scales, llm.decode_weights.kv_scales],
        [metadata.version(name) for name in _LIBRARIES],
        [os.environ.get(name) for name in _ENVIRONMENT],
        llm.score(list(range(1, 9)), list(range(9, 17))).logprobs,  # for whatever else this machine changes
    ]
    digest = hashlib.sha256(json.dumps(facts).encode())
    installed = Path(mkd.__file__).parents[1]
    for package in ("mkd", "pallas_kernels"):
        for path in sorted((installed / package).rglob("*")):
            if path.suffix in (".py", ".cc", ".h"):
                digest.update(path.read_bytes())
    for array in jax.tree.leaves((llm.prefill_weights, llm.decode_weights)):
        for shard in array.addressable_shards:
            digest.update(np.asarray(shard.data).tobytes())
    return digest.hexdigest()[:24]
