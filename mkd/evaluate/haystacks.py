"""Long prompts with codes hidden in them, and the question that asks for each."""

import itertools
import math
import os
import random
from collections.abc import Sequence
from typing import NamedTuple

from mkd.errors import OptionError, RequestError
from mkd.text.prompt_rows import read_documents
from mkd.text.tokenizer import Tokenizer

_COLOURS = "red blue green black white yellow brown grey pink purple orange silver golden pale dark bright"
_ANIMALS = "fox owl bear wolf horse duck frog goat lion mouse snake tiger whale sheep crab eagle"
MOST_NEEDLES = len(_COLOURS.split()) * len(_ANIMALS.split())
_DIGITS = 6
_BARE_TOKENS = 256  # at the end, where a cache may keep recent tokens in a wider format

_SENTENCE_PARTS = (
    ("In the morning", "After lunch", "On most days", "Last winter", "Before the rain", "Late at night"),
    ("the baker", "a tired clerk", "our neighbour", "the ferry pilot", "an old teacher", "the gardener"),
    ("carried", "painted", "repaired", "counted", "borrowed", "looked for", "sold", "forgot"),
    ("a wooden ladder", "some empty jars", "the heavy maps", "a broken clock", "two baskets", "the chairs"),
    ("near the harbour", "behind the school", "at the market", "by the river", "in the square", "upstairs"),
)


class Needle(NamedTuple):
    """A question, and its answer, whose only copy starts at `position` in the haystack."""

    key: str
    position: int
    question: list[int]
    answer: list[int]


class Haystack(NamedTuple):
    """Each of its needles is a distractor for the others."""

    tokens: list[int]
    needles: list[Needle]  # in order


def read_filler(file: str | os.PathLike[str], tokenizer: Tokenizer) -> list[int]:
    documents = read_documents(file)
    texts = [document for document in documents if isinstance(document, str)]
    if len(texts) < len(documents):
        raise RequestError(f"a haystack is made of text, and {file} holds conversations")
    return tokenizer.encode("\n\n".join(texts), continuation=True)


def make_haystack(
    tokenizer: Tokenizer, length: int, count: int, text: Sequence[int] | None, rng: random.Random
) -> Haystack:
    """Exactly `length` tokens: `count` needles, evenly spread through `text` or through made-up sentences."""

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, continuation=True)

    keys = _keys(count, rng)
    leads = [encode(f"\nThe secret code of the {key} is") for key in keys]
    answers = [encode(f" {code}") for code in rng.sample(range(10 ** (_DIGITS - 1), 10**_DIGITS), count)]
    ending, line_break = encode(".\n"), encode("\n")
    taken = len(tokenizer.opening) + sum(map(len, leads + answers)) + count * len(ending)
    bare = min(_BARE_TOKENS, length // 4)
    if taken + bare > length:
        raise OptionError(
            f"{count} needles take {taken} tokens, and a context of {length} has room for {length - bare}; "
            "use fewer needles or a longer context"
        )
    filler = _filler(tokenizer, length - taken, text, rng)
    spacing = (len(filler) - bare) / count
    tokens, needles, used = list(tokenizer.opening), [], 0
    for index, (key, lead, answer) in enumerate(zip(keys, leads, answers, strict=True)):
        cut = _sentence_end(tokenizer, filler, int(index * spacing), int((index + 1) * spacing))
        tokens += [*filler[used:cut], *lead]
        needles.append(Needle(key, len(tokens), line_break + lead, answer))
        tokens += answer + ending
        used = cut
    return Haystack([*tokens, *filler[used:]], needles)


def _keys(count: int, rng: random.Random) -> list[str]:
    """From as few words as will do, so that neither word of a key finds its needle alone."""
    side = math.ceil(math.sqrt(count))
    words = rng.sample(_COLOURS.split(), side), rng.sample(_ANIMALS.split(), side)
    return rng.sample([" ".join(pair) for pair in itertools.product(*words)], count)


def _filler(tokenizer: Tokenizer, size: int, text: Sequence[int] | None, rng: random.Random) -> Sequence[int]:
    if text is None:
        tokens: list[int] = []
        while len(tokens) < size:
            sentence = " ".join(map(rng.choice, _SENTENCE_PARTS))
            tokens += tokenizer.encode(f" {sentence}.", continuation=True)
        return tokens[:size]
    if len(text) < size:
        raise RequestError(
            f"the text has {len(text)} tokens, and a haystack needs {size}; use a longer text, or none"
        )
    first = rng.randrange(len(text) - size + 1)
    return text[first : first + size]


def _sentence_end(tokenizer: Tokenizer, tokens: Sequence[int], low: int, high: int) -> int:
    """The one nearest the middle of these bounds, or that middle if there is none."""
    middle = (low + high) // 2
    ends = (at + 1 for at in range(low, high) if tokenizer.token_bytes(tokens[at]).endswith((b".", b"\n")))
    return min(ends, key=lambda end: abs(end - middle), default=middle)
