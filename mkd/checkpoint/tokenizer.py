"""The tokenizer, chat template and end tokens that a model's folder describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mkd.checkpoint.families import text_section
from mkd.checkpoint.files import read_json
from mkd.errors import CheckpointError
from mkd.text.codecs import Codec, KimiTiktoken, TokenizerJson
from mkd.text.tokenizer import Tokenizer


def load_tokenizer(folder: Path, raw_config: Mapping[str, Any]) -> tuple[Tokenizer | None, frozenset[int]]:
    """The tokenizer, if there is one, and the end tokens from every source: each file may list others."""
    ends = end_tokens(raw_config) | end_tokens(read_json(folder / "generation_config.json", required=False))
    settings = read_json(folder / "tokenizer_config.json", required=False)
    codec: Codec
    if (folder / "tokenizer.json").exists():
        codec = TokenizerJson(read_json(folder / "tokenizer.json"))
    elif (folder / "tiktoken.model").exists():
        codec = KimiTiktoken(folder / "tiktoken.model", settings.get("added_tokens_decoder") or {})
    else:
        return None, ends
    named = {}
    for source in (read_json(folder / "special_tokens_map.json", required=False), settings):
        for name, token in source.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                named[name] = text
                if name == "eos_token" and len(ids := codec.encode(text, controls=True, framed=False)) == 1:
                    ends |= set(ids)
    return Tokenizer(codec, _chat_template(folder, settings), named), ends


def end_tokens(raw: Mapping[str, Any]) -> frozenset[int]:
    tokens = []
    for listed in (raw.get("eos_token_id"), text_section(raw).get("eos_token_id")):
        tokens += [] if listed is None else listed if isinstance(listed, list) else [listed]
    if not all(isinstance(token, int) for token in tokens):
        raise CheckpointError(f"eos_token_id must hold integers, not {tokens!r}")
    return frozenset(tokens)


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    template = (read_json(folder / "chat_template.json", required=False) or settings).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry.get("name") == "default"), None)
    return template
