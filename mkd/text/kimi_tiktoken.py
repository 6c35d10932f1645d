"""The codec of Kimi's tiktoken.model."""

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mkd.errors import CheckpointError
from mkd.text.codecs import Added

_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


class KimiTiktoken:
    """A codec on `tiktoken`. The file holds only ranks, so the split pattern and limits here are Kimi's."""

    PATTERN = "|".join(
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
        self.added = {
            name: Added(token, reserved[token].get("special", True)) for name, token in names.items()
        }
        self.opening: list[int] = []
        self.prefixes_a_space = False
        self.fingerprint = hashlib.sha256(path.read_bytes() + repr(self.added).encode()).hexdigest()
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=self.PATTERN, mergeable_ranks=ranks, special_tokens=names
        )

    def encode(self, text: str, *, is_start: bool) -> list[int]:
        return self._encode(text, set(self.added))

    def encode_guarded(self, parts: Sequence[str], guarded: frozenset[str], *, is_start: bool) -> list[int]:
        allowed, ids = self.added.keys() - guarded, []
        for index, part in enumerate(parts):
            ids += [self.added[part].id] if index % 2 else self._encode(part, allowed)
        return ids

    def _encode(self, text: str, allowed: set[str]) -> list[int]:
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
