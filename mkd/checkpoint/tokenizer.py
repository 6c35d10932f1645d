"""The tokenizer, chat templates and end tokens in a model's folder, as transformers reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mkd.checkpoint.families import FAMILIES, text_section
from mkd.checkpoint.files import MORE_TEMPLATES, read_json
from mkd.errors import CheckpointError
from mkd.text.codecs import Codec
from mkd.text.kimi_tiktoken import KimiTiktoken
from mkd.text.tokenizer import Tokenizer
from mkd.text.tokenizer_json import TokenizerJson

Json = dict[str, Any]
_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)


def load_tokenizer(folder: Path, raw_config: Mapping[str, Any]) -> tuple[Tokenizer | None, frozenset[int]]:
    """The tokenizer, if there is one, and the end tokens from every source: each file may list others."""
    ends = end_tokens(raw_config) | end_tokens(read_json(folder / "generation_config.json", required=False))
    settings = read_json(folder / "tokenizer_config.json", required=False)
    older = read_json(folder / "special_tokens_map.json", required=False)
    # The older file wins only over a tokenizer_config.json of its own time.
    sources = (older, settings) if "added_tokens_decoder" in settings else (settings, older)
    named, unnamed = _special_tokens(sources)
    codec: Codec
    if (folder / "tokenizer.json").exists():
        if "model" not in (saved := read_json(folder / "tokenizer.json")):
            raise CheckpointError(f"{folder / 'tokenizer.json'} describes no tokenizer: it has no model")
        description = _as_its_class_builds_it(saved, settings)
        try:
            added = _added_tokens(folder, description, settings, [*named.values(), *unnamed])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"the added tokens in {folder} are malformed ({error!r})") from None
        codec = TokenizerJson(description | {"added_tokens": added})
    elif (folder / "tiktoken.model").exists():
        codec = KimiTiktoken(folder / "tiktoken.model", settings.get("added_tokens_decoder") or {})
    else:
        return None, ends
    end_names = {_name(source.get("eos_token")) for source in sources}
    ends |= {token.id for name, token in codec.added.items() if name in end_names}
    family = FAMILIES.get(str(raw_config.get("model_type")))
    return Tokenizer(codec, _chat_templates(folder, settings), named, family.dialects if family else ()), ends


def end_tokens(raw: Mapping[str, Any]) -> frozenset[int]:
    tokens = []
    for listed in (raw.get("eos_token_id"), text_section(raw).get("eos_token_id")):
        if listed is not None:
            tokens += listed if isinstance(listed, list) else [listed]
    if not all(isinstance(token, int) for token in tokens):
        raise CheckpointError(f"eos_token_id must hold integers, not {tokens!r}")
    return frozenset(tokens)


def _name(token: Any) -> str:
    name = token.get("content") if isinstance(token, dict) else token
    return name if isinstance(name, str) else ""


def _special_tokens(sources: tuple[Json, Json]) -> tuple[dict[str, str], list[str]]:
    """Those that templates know by a name, such as eos_token, and the others."""
    named, unnamed = dict[str, str](), list[str]()
    for source in sources:
        named |= {
            key: _name(token) for key, token in source.items() if key.endswith("_token") and _name(token)
        }
        for more in (source.get("additional_special_tokens"), source.get("extra_special_tokens")):
            if isinstance(more, dict):
                named |= {key: _name(token) for key, token in more.items() if _name(token)}
            elif isinstance(more, list):
                unnamed += filter(None, map(_name, more))
    return named, unnamed


def _added_tokens(folder: Path, description: Json, settings: Json, special: list[str]) -> list[Json]:
    """From all four files that can declare one. The library gives each its id, in this order."""
    tokens = {token["content"]: token for token in description.get("added_tokens") or []}
    if "added_tokens_decoder" in settings:
        for id, token in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
            flags = _FLAGS | {"normalized": not token.get("special")}
            flags |= {name: token[name] for name in _FLAGS if name in token}
            tokens[token["content"]] = {"id": int(id), "content": token["content"], **flags}
    else:
        listed = read_json(folder / "added_tokens.json", required=False)
        for name in sorted(listed.keys() - tokens.keys(), key=listed.__getitem__):
            flags = _FLAGS | {"special": name in special, "normalized": name not in special}
            tokens[name] = {"id": listed[name], "content": name, **flags}
    vocab = description["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {piece: id for id, (piece, _) in enumerate(vocab)}
    for name in special:
        unused = max([len(ids), *(token["id"] + 1 for token in tokens.values())])
        tokens.setdefault(name, {"id": ids.get(name, unused), "content": name, **_FLAGS, "special": True})
    return list(tokens.values())


def _as_its_class_builds_it(description: Json, settings: Json) -> Json:
    """For Llama's SentencePiece tokenizers, tokenizer_config.json says where a space is put."""
    is_llama = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llama or not (description.get("model") or {}).get("byte_fallback"):
        return description
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return description | {"normalizer": None, "pre_tokenizer": spaces}


def _chat_templates(folder: Path, settings: Json) -> dict[str, str]:
    """By name. Files of their own come first, and a processor's chat_template.json last."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {path.stem: path for path in folder.glob(MORE_TEMPLATES)}
    try:
        found = {name: path.read_text(encoding="utf-8-sig") for name, path in files.items() if path.exists()}
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read a chat template in {folder}: {error}") from None
    if found:
        return found
    given = settings.get("chat_template")
    given = given or read_json(folder / "chat_template.json", required=False).get("chat_template")
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {entry.get("name"): entry.get("template") for entry in given}
    templates = given if isinstance(given, dict) else {"default": given} if given else {}
    if not all(isinstance(one, str) for pair in templates.items() for one in pair):
        raise CheckpointError(f"the chat_template in {folder} must be text, or a list of names and templates")
    return templates
