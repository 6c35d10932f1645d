"""The two tokenizer file formats behind one small interface. Neither runs a checkpoint's code."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from mkd.errors import CheckpointError


class Codec(Protocol):
    control_ids: dict[str, int]  # tokens that mark structure, and are not shown as text

    def encode(self, text: str, *, controls: bool, framed: bool) -> list[int]:
        """Without `controls` their names are plain text. `framed` adds whatever starts a sequence."""
        ...

    def token_bytes(self, token: int) -> bytes: ...


class TokenizerJson:
    def __init__(self, description: dict[str, Any]) -> None:
        # A tokenizer saved during training may carry these, and would cut prompts short without a word.
        description = description | {"truncation": None, "padding": None}
        try:
            self._tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
            self._is_compiled = hasattr(self._tokenizer, "compile")  # from tokenizers 1.0
            if self._is_compiled:
                self._tokenizer = self._tokenizer.compile()
        except Exception as error:  # older versions raise the bare base class
            raise CheckpointError(f"tokenizer.json cannot be loaded: {error}") from None
        added = description.get("added_tokens") or []
        self.control_ids = {token["content"]: token["id"] for token in added if token["special"]}
        self._added = {token["id"]: token["content"].encode() for token in added}
        self._piece_bytes = _piece_decoder(description.get("decoder") or {})

    def encode(self, text: str, *, controls: bool, framed: bool) -> list[int]:
        if self._is_compiled:
            return list(
                self._tokenizer.encode(
                    text, add_special_tokens=framed, encode_special_tokens=not controls
                ).ids
            )
        self._tokenizer.encode_special_tokens = not controls
        return self._tokenizer.encode(text, add_special_tokens=framed).ids

    def token_bytes(self, token: int) -> bytes:
        # Models often have more rows than the tokenizer has tokens; those spell nothing.
        return self._added.get(token) or self._piece_bytes(self._tokenizer.id_to_token(token) or "")


def _piece_decoder(decoder: Mapping[str, Any]) -> Callable[[str], bytes]:
    kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if kinds == {"ByteLevel"}:
        # Printable bytes stand for themselves, and the rest for the code points from 256 on.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        to_latin1 = {256 + index: byte for index, byte in enumerate(others)}
        return lambda piece: piece.translate(to_latin1).encode("latin-1", "replace")
    if kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        is_byte = re.compile("<0x[0-9A-F]{2}>").fullmatch
        return lambda piece: bytes.fromhex(piece[3:5]) if is_byte(piece) else piece.replace("▁", " ").encode()
    raise CheckpointError(f"tokenizer.json's decoder ({', '.join(map(str, kinds))}) is not supported")


_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


class KimiTiktoken:
    """A `tiktoken.model` holds only ranks. The split pattern and the limits here are Kimi's."""

    _PATTERN = "|".join(
        [
            r"[\p{Han}]+",
            _WORD % f"{_UPPER}*{_LOWER}+",
            _WORD % f"{_UPPER}+{_LOWER}*",
            r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ]
    )
    _RESERVED_IDS, _LONGEST_TEXT, _LONGEST_RUN = 256, 400_000, 25_000

    def __init__(self, path: Path, added: Mapping[str, Any]) -> None:
        try:
            import tiktoken
        except ImportError:
            raise CheckpointError(
                "this model's tokenizer needs tiktoken; install mkd's `tiktoken` extra"
            ) from None
        try:
            lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        except ValueError as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None
        reserved = {
            token: added.get(str(token), {"content": f"<|reserved_token_{token}|>"})
            for token in range(len(ranks), len(ranks) + self._RESERVED_IDS)
        }
        names = {about["content"]: token for token, about in reserved.items()}
        self.control_ids = {
            name: token for name, token in names.items() if reserved[token].get("special", True)
        }
        self._ordinary_names = names.keys() - self.control_ids
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=self._PATTERN, mergeable_ranks=ranks, special_tokens=names
        )

    def encode(self, text: str, *, controls: bool, framed: bool) -> list[int]:
        allowed = self._encoding.special_tokens_set if controls else self._ordinary_names
        return [
            token
            for part in self._parts(text)
            for token in self._encoding.encode(part, allowed_special=allowed, disallowed_special=())
        ]

    def _parts(self, text: str) -> Iterator[str]:
        for offset in range(0, len(text), self._LONGEST_TEXT):
            part, start = text[offset : offset + self._LONGEST_TEXT], 0
            for run in re.finditer(r"\s+|\S+", part):
                for cut in range(run.start() + self._LONGEST_RUN, run.end(), self._LONGEST_RUN):
                    yield part[start:cut]
                    start = cut
            yield part[start:]

    def token_bytes(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token) if token < self._encoding.n_vocab else b""
