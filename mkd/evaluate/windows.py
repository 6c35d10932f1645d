"""Choosing which tokens of a file to score, and what comes before them."""

from collections.abc import Sequence
from typing import NamedTuple

from mkd.errors import RequestError
from mkd.text.corpus import Document
from mkd.text.tokenizer import Tokenizer


class Window(NamedTuple):
    prompt: list[int]
    scored: list[int]


def cut_windows(
    documents: Sequence[Document],
    tokenizer: Tokenizer,
    count: int,
    positions: Sequence[int],
    length: int,
    stride: int | None,
) -> list[Window]:
    """`count` places, spread over the file. Text is scored for `length` tokens at each of `positions`.

    In conversations a place is an assistant's turn, of which the first `length` tokens are scored.
    """
    texts = [document for document in documents if isinstance(document, str)]
    if not texts:
        return _turns(documents, tokenizer, count, length)
    if len(texts) < len(documents):
        raise RequestError("the file mixes text and conversations; evaluate them apart")
    opening = tokenizer.encode("")  # a start-of-sequence token, if the model has one
    tokens = tokenizer.encode("\n\n".join(texts), continuation=True)
    span = max(positions) + length
    stride = stride or max((len(tokens) - span) // max(count - 1, 1), span)
    if (needed := (count - 1) * stride + span) > len(tokens):
        raise RequestError(
            f"the text has {len(tokens)} tokens, and {count} windows need {needed}; "
            "use a longer text, or fewer or shorter windows"
        )
    return [
        Window(opening + tokens[first : first + position], tokens[first + position :][:length])
        for first in range(0, count * stride, stride)
        for position in positions
    ]


def _turns(conversations: Sequence, tokenizer: Tokenizer, count: int, length: int) -> list[Window]:
    turns = [
        (messages, index)
        for messages in conversations
        for index, message in enumerate(messages)
        if index and message.get("role") == "assistant" and message.get("content")
    ]
    if len(turns) < count:
        raise RequestError(
            f"the file has {len(turns)} assistant turns, fewer than the {count} windows asked for"
        )
    chosen = (turns[n * len(turns) // count] for n in range(count))
    return [
        Window(tokenizer.encode_chat(messages[:index]), tokenizer.encode_content(messages[index])[:length])
        for messages, index in chosen
    ]
