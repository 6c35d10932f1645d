"""What mkd needs of a tokenizer's file format. No codec runs a checkpoint's code."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Added(NamedTuple):
    """A token that is matched by its name, before the rest of a text is split."""

    id: int
    is_control: bool  # it marks structure, and is not shown as text


class Codec(Protocol):
    """Turns text into token ids, and a token into bytes, for one format of tokenizer file."""

    added: dict[str, Added]
    opening: list[int]  # what starts a sequence
    prefixes_a_space: bool  # to a text's first word, as SentencePiece does
    fingerprint: str

    def encode(self, text: str, *, is_start: bool) -> list[int]:
        """With no opening. Unless it `is_start`, the text follows other text, and gets no space before it."""
        ...

    def encode_guarded(self, parts: Sequence[str], guarded: frozenset[str], *, is_start: bool) -> list[int]:
        """Texts and names of added tokens, by turns. Within a text, a `guarded` name is plain characters."""
        ...

    def token_bytes(self, token: int) -> bytes: ...
