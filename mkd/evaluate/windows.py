"""Choosing which tokens of a file to score, and what comes before them."""

import bisect
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from mkd.base import validate
from mkd.checkpoint import Checkpoint
from mkd.errors import OptionError, RequestError
from mkd.text.prompt_rows import read_documents
from mkd.text.tokenizer import Tokenizer

_PLACES = 8  # by default, and at most as many as the file holds
_TOKENS = 256  # by default, both a prompt's length and what is scored after it


class Window(NamedTuple):
    """A prompt, and the tokens after it whose predictions are scored."""

    prompt: list[int]
    scored: list[int]


class Cut(NamedTuple):
    """The windows that were chosen from a file."""

    windows: list[Window]
    positions: list[int]  # the one that each window stands for; empty if conversations were given none


def read_windows(
    file: str | os.PathLike[str],
    checkpoint: Checkpoint,
    count: int | None,
    positions: Sequence[int] | None,
    length: int | None,
    stride: int | None,
) -> Cut:
    """`count` places, spread over the file. Text is scored for `length` tokens after each of `positions`.

    In conversations a place is an assistant's turn, of which the first `length` tokens are scored.
    With `positions` it is a conversation, whose turns from each position on give `length` tokens.
    A setting that is None is fitted to the file. One that is given is kept or refused.
    """
    if positions is not None:
        if not isinstance(positions, list | tuple | range) or not positions:
            raise OptionError(f"positions must be a list of prompt lengths, not {positions!r}")
        positions = sorted({validate.integer("a position", position, 2) for position in positions})
    count = None if count is None else validate.integer("windows", count, 1)
    length = None if length is None else validate.integer("length", length, 1)
    stride = None if stride is None else validate.integer("stride", stride, 1)
    documents = read_documents(file)
    if not (tokenizer := checkpoint.open_tokenizer()[0]):
        raise RequestError(f"{checkpoint.name} has no tokenizer, so it cannot read text")
    texts = [document for document in documents if isinstance(document, str)]
    if not texts:
        if stride:
            raise OptionError("stride applies to text; a conversation's prompt is its earlier turns")
        if positions:
            return _turns_at(documents, tokenizer, count, positions, length or _TOKENS)
        return Cut(_turns(documents, tokenizer, count, length or _TOKENS), [])
    if len(texts) < len(documents):
        raise RequestError("the file mixes text and conversations; evaluate them apart")

    opening = tokenizer.opening
    tokens = tokenizer.encode("\n\n".join(texts))[len(opening) :]
    # Only a file that cannot hold one window gets shorter ones. A given count is of whole windows.
    room = len(tokens) if count is None else sys.maxsize
    positions = positions or [max(min(_TOKENS, room - (length or room // 2)), 2)]
    length = length or max(min(_TOKENS, room - max(positions)), 1)
    span = max(positions) + length
    count = count or max(min(_PLACES, (len(tokens) - span) // (stride or span) + 1), 1)
    stride = stride or max((len(tokens) - span) // max(count - 1, 1), span)
    if (needed := (count - 1) * stride + span) > len(tokens):
        raise RequestError(
            f"the text has {len(tokens)} tokens, and {count} windows need {needed}; "
            "use a longer text, or fewer or shorter windows"
        )
    windows = [
        Window(opening + tokens[first : first + position], tokens[first + position :][:length])
        for first in range(0, count * stride, stride)
        for position in positions
    ]
    return Cut(windows, list(positions) * count)


def _turns(conversations: Sequence, tokenizer: Tokenizer, count: int | None, length: int) -> list[Window]:
    turns = [(messages, index) for messages in conversations for index in _assistant_turns(messages)]
    count = count or max(min(_PLACES, len(turns)), 1)
    if len(turns) < count:
        raise RequestError(
            f"the file has {len(turns)} assistant turns, fewer than the {count} windows asked for"
        )
    chosen = (turns[n * len(turns) // count] for n in range(count))
    return [_turn(messages, index, tokenizer, length) for messages, index in chosen]


def _turns_at(
    conversations: Sequence, tokenizer: Tokenizer, count: int | None, positions: Sequence[int], length: int
) -> Cut:
    """From the first conversations that are long enough."""
    cut, found = Cut([], []), 0
    for messages in conversations:
        by_position = {position: _turns_from(messages, tokenizer, position, length) for position in positions}
        if not all(by_position.values()):
            continue
        for position, windows in by_position.items():
            cut.windows.extend(windows)
            cut.positions.extend([position] * len(windows))
        found += 1
        if found == (count or _PLACES):
            break
    if found < (count or 1):
        raise RequestError(
            f"the file has {found} conversations with an assistant's turn after {max(positions)} tokens, "
            f"and needs {count or 1}; use longer ones, or no positions"
        )
    return cut


def _turns_from(messages: Sequence, tokenizer: Tokenizer, position: int, length: int) -> list[Window]:
    """Those whose prompts have at least `position` tokens, until `length` are scored or the turns run out."""
    turns, windows = _assistant_turns(messages), []
    first = bisect.bisect_left(turns, position, key=lambda at: len(tokenizer.encode_chat(messages[:at])))
    for index in turns[first:]:
        windows.append(_turn(messages, index, tokenizer, length))
        length -= len(windows[-1].scored)
        if not length:
            break
    return windows


def _assistant_turns(messages: Sequence) -> list[int]:
    return [
        index
        for index, message in enumerate(messages)
        if index and message.get("role") == "assistant" and message.get("content")
    ]


def _turn(messages: Sequence, index: int, tokenizer: Tokenizer, length: int) -> Window:
    earlier = messages[:index]
    return Window(tokenizer.encode_chat(earlier), tokenizer.encode_content(messages[index], earlier)[:length])
