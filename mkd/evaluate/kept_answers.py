"""Where an engine's answers to tasks are kept. The file's name covers everything that could change them."""

import contextlib
import hashlib
import json
import sqlite3
import warnings
from pathlib import Path

from mkd.base import jax_settings
from mkd.base.cache_folder import cache_dir
from mkd.base.installation import installation_hash
from mkd.engine import Engine
from mkd.errors import MkdWarning
from mkd.formats import Simulated
from mkd.memory import byte_counts
from mkd.model.identity import has_built_in_backends, is_built_in
from mkd.model.weights import Weights

_DECIDE_NOTHING = ("model", "revision", "pool_limit", "host_kv_tokens", "kv_store")  # of `Engine.describe`


def answers_file(llm: Engine) -> Path | None:
    """None where a user's own code runs, or a process whose code and machine cannot be seen."""
    phases = llm.prefill_weights, llm.decode_weights
    if llm.describe()["role"] != "both" or not all(map(_is_built_in, phases)):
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
    is_simulated = any(isinstance(matrix.activations, Simulated) for _, matrix in weights.matrices())
    return not is_simulated and all(map(is_built_in, formats)) and has_built_in_backends(weights)


@jax_settings.reading
def _fingerprint(llm: Engine) -> str:
    sizes = llm.sizes
    facts = [
        llm.model.identity,
        {name: value for name, value in llm.describe().items() if name not in _DECIDE_NOTHING},
        [sizes.page_size, sizes.prefill_chunk, sizes.max_batch, sizes.has_few_shapes],
        installation_hash(),
        llm.score(list(range(1, 9)), list(range(9, 17))).logprobs,  # for whatever else this machine changes
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]
