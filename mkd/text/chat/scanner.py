"""Reading a text that is still arriving, once from left to right.

A method that may need more text is a generator, which yields until it has enough. So a parser is written as
if the text were whole, and what it finds does not depend on where tokens break.
"""

import functools
import re
from collections.abc import Generator
from typing import TypeVar

_Found = TypeVar("_Found")
Reading = Generator[None, None, _Found]
_SPACES = re.compile(r"\s*")


class Scanner:
    """A position in a growing text, which can go back to any mark since the last flush."""

    def __init__(self) -> None:
        self.is_over = False  # no more text will come
        self.is_cut = False  # and the model had not finished
        self._text, self._at = "", 0
        self._read: list[str] = []  # since the last flush
        self._flushed = 0

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def unread(self, most: int) -> str:
        return self._text[self._at : self._at + most]

    def flush(self) -> tuple[int, str]:
        """What has been read since the last flush, and its place in the whole text. It ends every mark."""
        start, text = self._flushed, "".join(self._read)
        self._read, self._flushed = [], start + len(text)
        return start, text

    def mark(self) -> int:
        return len(self._read)

    def since(self, mark: int) -> str:
        return "".join(self._read[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._read[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def advance(self, characters: int) -> str:
        text = self.unread(characters)
        self._at += len(text)
        if text:
            self._read.append(text)
        return text

    def seek(self, tags: tuple[str, ...]) -> str:
        """Reads up to the first of these tags, and gives it. Failing that, up to what may yet become one."""
        any_tag, start_of_a_tag, longest = _patterns(tags)
        if found := any_tag.search(self._text, self._at):
            self.advance(found.start() - self._at)
            return found[0]
        begun = start_of_a_tag.search(self._text, max(self._at, len(self._text) - longest))
        self.advance((begun.start() if begun and not self.is_over else len(self._text)) - self._at)
        return ""

    def until(self, *tags: str) -> Reading[str]:
        """Reads up to the first of these tags, and gives it. At the end of the text, gives ""."""
        while not (tag := self.seek(tags)) and not self.is_over:
            yield
        return tag

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads any number of one class of characters."""
        mark = self.mark()
        while True:
            found = pattern.match(self._text, self._at)
            self.advance(found.end() - self._at if found else 0)
            if self._at < len(self._text) or self.is_over:
                return self.since(mark)
            yield

    def character(self) -> Reading[str]:
        while self._at == len(self._text) and not self.is_over:
            yield
        return self.advance(1)

    def peek(self, *tags: str) -> Reading[str]:
        """Reads spaces, and gives whichever of these tags is next, or ""."""
        yield from self.run(_SPACES)
        while True:
            ahead = self.unread(max(map(len, tags), default=0))
            if tag := next((tag for tag in tags if ahead.startswith(tag)), ""):
                return tag
            if self.is_over or not any(tag.startswith(ahead) for tag in tags):
                return ""
            yield

    def take(self, *tags: str) -> Reading[str]:
        """Reads spaces and one of these tags, or nothing at all."""
        mark = self.mark()
        if not (tag := (yield from self.peek(*tags))):
            self.rewind(mark)
        return self.advance(len(tag))

    def has_only_spaces_left(self) -> Reading[bool]:
        mark = self.mark()
        yield from self.run(_SPACES)
        is_at_end = not self.unread(1)
        self.rewind(mark)
        return is_at_end


@functools.lru_cache(256)
def _patterns(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    starts = {tag[:end] for tag in tags for end in range(1, len(tag))}
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (tags, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, tags), default=0)
