"""What two processes must agree on before pages may pass between them."""

import hashlib
import json
from collections.abc import Mapping

from mkd.cache.kv_cache import abstract_cache
from mkd.model.weights import Weights

_PROTOCOL = "2"

Terms = dict[str, str]


def terms_of(fingerprint: str, prefill: Weights, decode: Weights, page_size: int, integrity: str) -> Terms:
    layout = dict.fromkeys(
        f"{name} as {array.dtype}{' transposed' * pages.transposed}"
        for layer in abstract_cache(decode.setup, 1, page_size, {}).layers
        for name, pages in layer.items()
        for array in pages.arrays.values()
    )
    return {
        "protocol": _PROTOCOL,
        "model": fingerprint,
        "prefill recipe": prefill.setup.precision.as_text(),
        "decode recipe": decode.setup.precision.as_text(),
        "page size": str(page_size),
        "integrity level": integrity,  # stamps travel with the pages, and hold only what that level keeps
        "set of KV scales": hashlib.sha256(json.dumps(decode.kv_scales).encode()).hexdigest()[:16],
        "page layout": ", ".join(layout),
    }


def disagreement(ours: Terms, theirs: Mapping[str, str]) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"it has another {name}: {theirs.get(name)}, where this process has {value}"
    return None
