"""What two processes must agree on before pages may pass between them."""

from collections.abc import Mapping

from mkd.cache.kv_cache import abstract_cache
from mkd.model.identity import Identity
from mkd.phase.phase_setup import Setup

_PROTOCOL = "6"

Terms = dict[str, str]


def terms_of(identity: Identity, decode: Setup, page_size: int, integrity: str, drafter: str) -> Terms:
    """Prompts travel as token ids, so no tokenizer is involved. Nor are decode's weights."""
    layout = dict.fromkeys(
        f"{name} as {array.dtype}{' transposed' * pages.transposed}"
        for layer in abstract_cache(decode, 1, page_size, {}).layers
        for name, pages in layer.items()
        for array in pages.arrays.values()
    )
    return {
        "protocol": _PROTOCOL,
        "model": identity.checkpoint,
        "prefill recipe": identity.prefill_recipe,
        "decode recipe": identity.decode_recipe,
        "definition of prefill's formats": identity.prefill_formats,
        "set of edits to prefill's weights": identity.prefill_edits,
        "definition of the KV formats": identity.kv_formats,
        "set of KV scales": identity.kv_scales,
        "drafter": drafter,  # its pages travel too
        "page size": str(page_size),
        "integrity level": integrity,  # stamps travel with the pages, and hold only what that level keeps
        "page layout": ", ".join(layout),
    }


def disagreement(ours: Terms, theirs: Mapping[str, str]) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"it has another {name}: {theirs.get(name)}, where this process has {value}"
    return None
