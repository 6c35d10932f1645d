"""An assistant's reply, sorted as it arrives into reasoning, answer and tool calls.

What is released is final, and does not depend on where tokens break. Text that only looked like a call
stays in the answer.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mkd.errors import RequestError
from mkd.text import marks
from mkd.text.chat.call_parser import CallParser
from mkd.text.chat.dialects import END_THINK, THINK
from mkd.text.chat.renderer import Reasoning, Rendered
from mkd.text.chat.tools import ToolCall, Wishes
from mkd.text.codecs import Added


@dataclass(frozen=True)
class ReplyForm:
    reasoning: Reasoning
    think_tags: tuple[str, str]  # as they appear in marked text
    parser: CallParser | None
    wishes: Wishes
    trims: bool  # the spaces around reasoning and calls
    drops_a_space: bool  # the first, which is the tokenizer's own

    @classmethod
    def of(
        cls, rendered: Rendered, wishes: Wishes, added: Mapping[str, Added], prefixes_a_space: bool
    ) -> "ReplyForm":
        def as_marked(tag: str) -> str:
            return marks.marked(tag, added[tag].is_control) if tag in added and tag.startswith("<") else tag

        dialect = rendered.dialect
        if wishes.tools and not dialect:
            raise RequestError("mkd cannot read this model's tool calls, so it takes no tools")
        return cls(
            rendered.reasoning,
            (as_marked(THINK), as_marked(END_THINK)),
            CallParser(dialect, wishes.tools, as_marked) if dialect and wishes.tools else None,
            wishes,
            trims=not dialect or dialect.template_adds_spaces,
            drops_a_space=prefixes_a_space and not rendered.is_continued,
        )

    @property
    def is_plain(self) -> bool:
        return self.reasoning == "never" and not self.parser and not self.drops_a_space


class Reply:
    """Each state takes what it can of the held text, and returns the next state, or None to wait."""

    def __init__(self, form: ReplyForm, prompt: Sequence[int]) -> None:
        self.reasoning: list[str] = []
        self.answer: list[str] = []
        self.calls: list[ToolCall] = []
        self.is_complete = False  # it has made the only call that it may
        self._form, self._prompt = form, prompt
        self._held, self._is_last = "", False
        self._opening = ""  # the spaces and the tag before a call that is still being read
        self._has_reasoned = form.reasoning in ("open", "closed")
        self._state: Callable[[], object] = self._at_start

    def add(self, text: str, is_last: bool) -> None:
        self._held, self._is_last = self._held + text, is_last
        while not self.is_complete and callable(state := self._state()):
            self._state = state

    def _at_start(self) -> object:
        if not self._held:
            return None
        if self._form.drops_a_space:
            self._held = self._held.removeprefix(" ")
        states = {"open": self._in_reasoning, "may": self._before_reasoning}
        return states.get(self._form.reasoning, self._before_answer)

    def _before_reasoning(self) -> object:
        tag, text = self._form.think_tags[0], self._held.lstrip()
        if text.startswith(tag):
            self._held, self._has_reasoned = text.removeprefix(tag), True
            return self._in_reasoning
        return None if tag.startswith(text) and not self._is_last else self._before_answer

    def _in_reasoning(self) -> object:
        if self._form.trims and not self.reasoning:
            self._held = self._held.lstrip()
        return self._release_up_to([self._form.think_tags[1]], self.reasoning) and self._before_answer

    def _before_answer(self) -> object:
        parser, text, self._opening = self._form.parser, self._held.lstrip(), ""
        if self._form.trims and (self._has_reasoned or self.calls):
            self._held = text
            if not text:
                return None
        # Under a grammar, a bare list would be an answer, or a call that nothing has checked.
        if (
            parser
            and "" in parser.dialect.other_openers
            and not (self._form.wishes.needs_a_grammar or self.calls)
        ):
            start = "".join(text[:64].split())[:2]
            if start == "[{":
                return self._in_first_call
            if "[{".startswith(start) and len(text) < 64 and not self._is_last:
                return None
        return self._in_answer

    def _in_answer(self) -> object:
        parser = self._form.parser
        return self._release_up_to(parser.openers if parser else [], self.answer) and self._in_first_call

    def _in_first_call(self) -> object:
        assert self._form.parser
        if self._take_call(is_first=True):
            return self._among_calls if self._form.parser.dialect.after else self._between_calls
        return self._give_up()

    def _among_calls(self) -> object:
        assert self._form.parser
        if self._take_call(is_first=False):
            return self._among_calls
        if closer := self._form.parser.closer.match(self._held):
            self._held = self._held[closer.end() :]
            return self._between_calls
        return self._give_up()

    def _between_calls(self) -> object:
        return self._before_answer if self._held.strip() else None

    def _give_up(self) -> object:
        """Only the end shows that a call will never be whole."""
        if not self._is_last:
            return None
        _release(self._opening, self.answer)
        return self._in_answer

    def _take_call(self, is_first: bool) -> bool:
        assert self._form.parser
        call = self._form.parser.parse(self._held, is_first)
        if not call or (is_first and not self._opening and call.name not in self._form.wishes.tools):
            return False
        # Not random, so that a request gives the same result whenever it is run.
        digest = hashlib.sha256(ascii([self._prompt, len(self.calls), call.name, call.arguments]).encode())
        self.calls.append(ToolCall(call.id or f"call_{digest.hexdigest()[:24]}", call.name, call.arguments))
        self._held, self._opening = self._held[call.end :], ""
        self.is_complete = not self._form.wishes.allows_many_calls
        return True

    def _release_up_to(self, tags: Sequence[str], pieces: list[str]) -> bool:
        """True if a tag was reached, and taken. Whatever may yet lead up to one is held."""
        text = self._held
        found = [(at, at + len(tag)) for tag in tags if (at := text.find(tag)) >= 0]
        if found:
            start, end = min(found)
        elif self._is_last or not tags:
            start = end = len(text)
        else:
            nearest = range(max(len(text) - max(map(len, tags)), 0), len(text) + 1)
            start = end = next(at for at in nearest if any(tag.startswith(text[at:]) for tag in tags))
        if self._form.trims and tags and (found or not self._is_last):
            start = len(text[:start].rstrip())
        _release(text[:start], pieces)
        self._opening, self._held = (text[start:end], text[end:]) if found else ("", text[start:])
        return bool(found)


def _release(text: str, pieces: list[str]) -> None:
    if text := marks.shown(text):
        pieces.append(text)
