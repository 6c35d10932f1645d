"""An assistant's reply, sorted as it arrives into reasoning, answer and tool calls.

What is released is final, and does not depend on where tokens break. Text that only looked like a call
stays where it was written.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mkd.text import marks
from mkd.text.chat.call_parser import CallParser, CallTags, Parsed
from mkd.text.chat.dialects import END_THINK, THINK
from mkd.text.chat.parameters import Parameters
from mkd.text.chat.renderer import Reasoning, Rendered
from mkd.text.chat.scanner import Reading, Scanner
from mkd.text.chat.tools import ToolCall, Wishes
from mkd.text.codecs import Added

Field = Literal["content", "reasoning_content", "tool_calls"]  # of the assistant's message
_LONGEST_TOKEN = 1024  # characters


@dataclass(frozen=True)
class ReplyForm:
    """What a reply to one prompt may hold, and the tags that mark its reasoning and calls."""

    reasoning: Reasoning
    think_tags: tuple[str, str]  # as they appear in marked text
    call_tags: CallTags | None
    tools: Mapping[str, Parameters]
    wishes: Wishes
    trims: bool  # the spaces around reasoning and calls
    drops_a_space: bool  # the first, which is the tokenizer's own

    @classmethod
    def of(
        cls,
        rendered: Rendered,
        wishes: Wishes,
        tools: Mapping[str, Parameters],
        added: Mapping[str, Added],
        prefixes_a_space: bool,
    ) -> "ReplyForm":
        def as_marked(tag: str) -> str:
            return marks.marked(tag, added[tag].is_control) if tag in added and tag.startswith("<") else tag

        dialect = rendered.dialect
        return cls(
            rendered.reasoning,
            (as_marked(THINK), as_marked(END_THINK)),
            CallTags(dialect, as_marked) if dialect and tools else None,
            tools,
            wishes,
            trims=not dialect or dialect.template_adds_spaces,
            drops_a_space=prefixes_a_space and not rendered.is_continued,
        )

    @property
    def is_plain(self) -> bool:
        return self.reasoning == "never" and not self.call_tags and not self.drops_a_space


class Segment(NamedTuple):
    """A stretch of a reply, and the field of the message that it belongs to."""

    field: Field
    start: int  # in the reply's marked text
    text: str  # marked
    call: ToolCall | None = None


class Opening(NamedTuple):
    """The start of a call."""

    written: str  # after the dialect's first tag, with any parts that the model left out
    is_sure: bool  # or it may be plain text until it has named a tool


class Reply:
    """Sorts one reply's text into segments as it arrives."""

    def __init__(self, form: ReplyForm, prompt: Sequence[int]) -> None:
        self.opening: Opening | None = None  # the latest
        self.awaited: tuple[str, ...] | None = None  # if nothing but one of these tags can open a call
        self.is_complete = False  # it has made the only call that it may
        self._form, self._prompt = form, prompt
        self._text = Scanner()
        tags, is_single = form.call_tags, not form.wishes.allows_many_calls
        self._parser = CallParser(tags, form.tools, is_single, self._text) if tags else None
        self._segments: list[Segment] = []
        self._spaces: list[str] = []  # that have been read, and are dropped if a tag follows
        self._last_character, self._calls = "", 0
        self._id_source = hashlib.sha256()
        self._reading = self._read()

    def add(self, text: str) -> list[Segment]:
        self._text.add(text)
        if not self.is_complete:
            next(self._reading, None)
        segments, self._segments = self._segments, []
        return segments

    def close(self, is_cut: bool) -> list[Segment]:
        """A reply `is_cut` unless the model ended it, and then a call that lacks its closer may lack more."""
        self._text.is_over, self._text.is_cut = True, is_cut
        return self.add("")

    def _read(self) -> Reading[None]:
        form, text = self._form, self._text
        if form.drops_a_space and (yield from text.character()) != " ":
            text.rewind(0)
        text.flush()
        has_opened = form.reasoning == "may" and bool((yield from text.take(form.think_tags[0])))
        if has_opened or form.reasoning == "open":
            yield from self._drop_spaces()
            yield from self._reasoning()
        if has_opened or form.reasoning in ("open", "closed"):
            yield from self._drop_spaces()
        yield from self._answer()

    def _reasoning(self) -> Reading[None]:
        """It ends at its closer, or where the calls that end the reply begin."""
        closer, tags = self._form.think_tags[1], self._form.call_tags
        while tag := (
            yield from self._release_until("reasoning_content", closer, *(tags.own_openers if tags else ()))
        ):
            if tag == closer:
                self._text.advance(len(closer))
                break
            if (yield from self._are_calls_meant()):
                self._text.rewind(0)
                break
            self._release("reasoning_content")
        self._spaces.clear()

    def _are_calls_meant(self) -> Reading[bool]:
        """A model may draft a call as it reasons. It then writes more, and closes its reasoning."""
        assert self._form.call_tags
        text, closer, openers = self._text, self._form.think_tags[1], self._form.call_tags.own_openers
        calls: list[Parsed] = []
        yield from self._calls_from_here(calls.append)
        if not calls or not self._form.wishes.allows_many_calls:
            return bool(calls)
        end_of_calls = text.mark()
        while (tag := (yield from text.until(closer, *openers))) in openers:
            yield from self._calls_from_here(calls.append)
            end_of_calls = text.mark()
        if not tag:
            return True
        at_closer, has_reasoned_on = text.mark(), bool(text.since(end_of_calls).strip())
        text.advance(len(closer))
        is_meant = not has_reasoned_on and (yield from text.has_only_spaces_left())
        text.rewind(at_closer)
        return is_meant

    def _answer(self) -> Reading[None]:
        tags, text = self._form.call_tags, self._text
        openers = tuple(tags.openers) if tags else ()
        if self._form.wishes.schema is not None:  # JSON may hold any text, so a call can only replace it
            if not (yield from text.peek(*openers)):
                openers = ()
            text.rewind(0)
        elif tags and tags.dialect.may_lack_an_opener and (yield from self._is_at_a_list_of_objects()):
            yield from self._take_calls()
        while not self.is_complete and (yield from self._release_until("content", *openers)):
            yield from self._take_calls()

    def _is_at_a_list_of_objects(self) -> Reading[bool]:
        is_one = (yield from self._text.take("[")) and (yield from self._text.take("{"))
        self._text.rewind(0)
        return bool(is_one)

    def _take_calls(self) -> Reading[None]:
        if not (yield from self._calls_from_here(self._take_call)):
            self._release("content")
        elif not self.is_complete:
            if self._form.reasoning != "never":
                yield from self._text.take(self._form.think_tags[1])
            self._text.flush()
            if self._form.trims or (yield from self._text.has_only_spaces_left()):
                yield from self._drop_spaces(always=True)

    def _calls_from_here(self, take: Callable[[Parsed], None]) -> Reading[bool]:
        tags = self._form.call_tags
        assert tags and self._parser
        ahead = self._text.unread(_LONGEST_TOKEN)
        opener = next((one for one in tags.openers if ahead.startswith(one)), "")
        skipped = tags.openers.get(opener, "")
        is_sure = bool(opener) and (not skipped or opener in tags.own_openers)
        self.opening = Opening(skipped + marks.spelled(ahead.removeprefix(opener)), is_sure)
        return (yield from self._parser.calls(take))

    def _take_call(self, call: Parsed) -> None:
        assert self._form.call_tags
        if layout := self._form.call_tags.dialect.id:
            id = layout.replace("$index", call.number or str(self._calls)).replace("$name", call.name)
        else:  # not random, so that a request gives the same result whenever it is run
            self._id_source.update(ascii([() if self._calls else self._prompt, call]).encode())
            id = f"call_{self._id_source.hexdigest()[:24]}"
        self._segments.append(
            Segment("tool_calls", *self._text.flush(), ToolCall(id, call.name, call.arguments))
        )
        self._spaces.clear()
        self._last_character = ""
        self._calls += 1
        self.is_complete = not self._form.wishes.allows_many_calls

    def _release_until(self, field: Field, *tags: str) -> Reading[str]:
        """Gives the tag that is next, or "" at the end. An opener just after a backtick is only mentioned."""
        while True:
            tag = self._text.seek(tags)
            self._release(
                field, holds_spaces=self._form.trims and bool(tag or (tags and not self._text.is_over))
            )
            is_quoted = self._last_character == "`" and not self._form.wishes.constrains_the_reply
            if tag and is_quoted and tag != self._form.think_tags[1]:
                self._text.advance(len(tag))
            elif tag or self._text.is_over:
                return tag
            else:
                self.awaited = tags
                yield
                self.awaited = None

    def _release(self, field: Field, holds_spaces: bool = False) -> None:
        start, text = self._text.flush()
        self._last_character = text[-1:] or self._last_character
        words = text.rstrip() if holds_spaces else text
        if words or (self._spaces and not holds_spaces):
            spaces = "".join(self._spaces)
            self._segments.append(Segment(field, start - len(spaces), spaces + words))
            self._spaces.clear()
        if len(words) < len(text):
            self._spaces.append(text[len(words) :])

    def _drop_spaces(self, always: bool = False) -> Reading[None]:
        if always or self._form.trims:
            yield from self._text.peek()
        self._text.flush()
