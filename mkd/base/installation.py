"""The code that is installed, for naming results that a change to it could alter."""

import functools
import hashlib
import json
import os
from importlib import metadata
from pathlib import Path

_LIBRARIES = ("jax", "jaxlib", "numpy", "tokenizers")
_ENVIRONMENT = ("XLA_FLAGS", "MKD_NATIVE_FLAGS", "CXX")


def installation_hash() -> str:
    """Of mkd's source, its libraries' versions, and the variables that change what they compile."""
    facts = [_source_hash(), list(map(metadata.version, _LIBRARIES)), list(map(os.environ.get, _ENVIRONMENT))]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


@functools.cache
def _source_hash() -> str:
    digest, installed = hashlib.sha256(), Path(__file__).parents[2]
    for package in ("mkd", "pallas_kernels"):
        for path in sorted((installed / package).rglob("*")):
            if path.suffix in (".py", ".cc", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
