"""The codec of a tokenizer.json."""

import hashlib
import json
import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers

from mkd.errors import CheckpointError
from mkd.text.codecs import Added

_PARTS_THAT_PREFIX = ("normalizer", "pre_tokenizer")
# In a byte-level vocabulary printable bytes stand for themselves, and the rest are code points from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_LEVEL_LETTERS = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


class TokenizerJson:
    """A codec on the `tokenizers` library.

    A fragment or a guarded text goes through a variant of the tokenizer, which is built when first needed.
    So the library always sees a whole text, and applies its own rules for the spaces around added tokens.
    """

    def __init__(self, description: dict[str, Any]) -> None:
        # A tokenizer saved during training may carry these, and would cut prompts short without a word.
        description = description | {"truncation": None, "padding": None}
        self._json = json.dumps(description)
        self._tokenizer = _built(self._json)
        self.fingerprint = hashlib.sha256(self._json.encode()).hexdigest()
        ids, declared = _added_ids(self._tokenizer), description.get("added_tokens") or []
        self.added = {token["content"]: Added(ids[token["content"]], token["special"]) for token in declared}
        self._choosy = {token["content"] for token in declared if token["normalized"] or token["single_word"]}
        parts = [description.get(name) for name in _PARTS_THAT_PREFIX]
        self.prefixes_a_space = _without_prefix(parts) != parts
        self.opening = self._opening()
        self._added_names = {token.id: name for name, token in self.added.items()}
        self._piece_bytes = _piece_decoder(description.get("decoder") or {})
        self._variants: dict[tuple[frozenset[str], bool], Any] = {(frozenset(), True): self._tokenizer}
        self._building = threading.Lock()
        secret = secrets.token_hex(8)
        self._aliases = {name: f"<{secret}:{token.id}>" for name, token in self.added.items()}

    def encode(self, text: str, *, is_start: bool) -> list[int]:
        ids = _ids(self._tokenizer, text)
        if is_start or not self.prefixes_a_space:
            return ids
        # Only the start differs: text after an added token may get a space of its own.
        unprefixed = _ids(self._variant(frozenset(), False), text)
        return unprefixed[: self._first_added(unprefixed)] + ids[self._first_added(ids) :]

    def encode_guarded(self, parts: Sequence[str], guarded: frozenset[str], *, is_start: bool) -> list[int]:
        variant = self._variant(guarded, is_start or not self.prefixes_a_space)
        text = "".join(
            self._aliases[part] if index % 2 and self._is_matched(*parts[index - 1 : index + 2]) else part
            for index, part in enumerate(parts)
        )
        ids = _added_ids(variant)
        real_ids = {
            ids[self._aliases[name] if name in guarded else name]: token.id
            for name, token in self.added.items()
        }
        return [real_ids.get(token, token) for token in _ids(variant, text)]

    def token_bytes(self, token: int) -> bytes:
        # Models often have more rows than the tokenizer has tokens; those spell nothing.
        piece = self._tokenizer.id_to_token(token) or ""
        return piece.encode() if piece == self._added_names.get(token) else self._piece_bytes(piece)

    def _is_matched(self, before: str, name: str, after: str) -> bool:
        """Some added tokens are taken only beside a space, and are otherwise spelled out."""
        return name not in self._choosy or self.added[name].id in _ids(
            self._tokenizer, before[-1:] + name + after[:1]
        )

    def _opening(self) -> list[int]:
        """What the tokenizer puts after a text, such as an end token, is no part of a prompt."""
        bare, framed = _ids(self._tokenizer, "a"), list(self._tokenizer.encode("a").ids)
        return next(framed[:at] for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)

    def _first_added(self, ids: list[int]) -> int:
        return next((at for at, token in enumerate(ids) if token in self._added_names), len(ids))

    def _variant(self, renamed: frozenset[str], is_prefixed: bool) -> Any:
        with self._building:
            if (renamed, is_prefixed) not in self._variants:
                description = json.loads(self._json)
                for token in description.get("added_tokens") or []:
                    if token["content"] in renamed:
                        token["content"] = self._aliases[token["content"]]
                if not is_prefixed:
                    description |= {
                        name: _without_prefix(description.get(name)) for name in _PARTS_THAT_PREFIX
                    }
                self._variants[renamed, is_prefixed] = _built(json.dumps(description))
            return self._variants[renamed, is_prefixed]


def _built(description: str) -> Any:
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(description)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0
    except Exception as error:  # older versions raise the bare base class
        raise CheckpointError(f"tokenizer.json cannot be loaded: {error}") from None


def _added_ids(tokenizer: Any) -> dict[str, int]:
    is_new = hasattr(tokenizer, "added_tokens")
    by_id = tokenizer.added_tokens if is_new else tokenizer.get_added_tokens_decoder()
    return {token.content: id for id, token in by_id.items()}


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def _without_prefix(part: Any) -> Any:
    """A normalizer or a pre-tokenizer, less whatever puts a space before a text."""
    if isinstance(part, list):
        return [_without_prefix(step) for step in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if part.get("type") == "Metaspace":
        part = part | {"prepend_scheme": "never"}
    return {key: False if key == "add_prefix_space" else _without_prefix(one) for key, one in part.items()}


def _piece_decoder(decoder: Mapping[str, Any]) -> Callable[[str], bytes]:
    kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if kinds == {"ByteLevel"}:
        to_latin1 = {letter: byte for byte, letter in BYTE_LEVEL_LETTERS.items()}
        return lambda piece: piece.translate(to_latin1).encode("latin-1", "replace")
    if kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        is_byte = re.compile("<0x[0-9A-F]{2}>").fullmatch
        return lambda piece: bytes.fromhex(piece[3:5]) if is_byte(piece) else piece.replace("▁", " ").encode()
    raise CheckpointError(f"tokenizer.json's decoder ({', '.join(map(str, kinds))}) is not supported")
