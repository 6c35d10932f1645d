"""Reading a dialect's tool calls from marked text. A tag that is a token counts only as that token.

Models leave out openers, closers and prefixes, so each part of a layout may be missing. But a call is taken
only where what follows shows that it is whole, and a strict tool's only if it fits the schema.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from mkd.text import marks
from mkd.text.chat import arguments
from mkd.text.chat.dialects import TAG, Dialect
from mkd.text.chat.parameters import Parameters
from mkd.text.chat.scanner import Reading, Scanner
from mkd.text.chat.tools import NAME

_NAME, _INDEX = re.compile(r"[\w.-]*"), re.compile(r"\d*")
_KEY = re.compile(rf"[^<>\n{marks.ALL}]*")
_OUTSIDE_STRINGS, _WITHIN_A_STRING = re.compile(rf'[^"{{}}\[\]<{marks.ALL}]*'), re.compile(r'[^"\\]*')
_EXTRA_BRACES = re.compile(r"[\s}]*")


class Parsed(NamedTuple):
    """A tool call as the model wrote it, before it has an id."""

    name: str
    arguments: str
    number: str  # in its id, or "" if the model wrote none


class CallTags:
    """A dialect's layout in parts, as they appear in marked text."""

    def __init__(self, dialect: Dialect, as_marked: Callable[[str], str]) -> None:
        def parts(layout: str) -> list[str]:
            return [as_marked(part) for part in re.findall(rf"{TAG}|\$[a-z]+|<?[^\s<$]+", layout)]

        head, ending = re.split(r"\$json|\$arguments", dialect.call)
        self.dialect = dialect
        self.head = parts(dialect.before + head)
        self.closers = parts(ending)  # of one call
        self.after = parts(dialect.after)  # all the calls
        self.after += map(as_marked, dialect.other_closers)
        # Each opener, with what a regular call has between its first tag and what follows that opener.
        self.openers = {as_marked(one): dialect.skipped_by(one) for one in dialect.openers}
        self.own_openers = tuple(as_marked(one) for one in dialect.openers if one in dialect.tags)
        if dialect.argument:
            around_key, around_value = dialect.argument.split("$value")
            self.key_opener, _, self.key_closer, *self.value_openers = parts(around_key)
            (self.value_closer,) = parts(around_value)
            self.value_margin = "\n" if around_key.endswith("\n") else ""


class CallParser:
    """Reads one reply's tool calls as its text arrives."""

    def __init__(
        self, tags: CallTags, tools: Mapping[str, Parameters], is_single: bool, text: Scanner
    ) -> None:
        """If the reply `is_single`, it ends with its first call, so nothing after that is awaited."""
        self._tags, self._tools, self._is_single, self._text = tags, tools, is_single, text
        self._honours_quoted_tags = True

    def calls(self, take: Callable[[Parsed], None]) -> Reading[bool]:
        """Reads from an opener on, and at least that. False if it stopped in what is no call."""
        tags, text = self._tags, self._text
        opener = yield from text.take(*tags.openers)
        is_regular = bool(opener) and not tags.openers[opener]
        head = tags.head[tags.head.index(opener) + 1 if opener in tags.head else 1 :]
        if "$json" in tags.dialect.call:
            is_whole = yield from self._listed_calls(bool(opener), take)
        elif call := self._checked((yield from self._named_call(head, is_regular))):
            take(call)
            is_whole = True
        else:
            is_whole = False
        if is_whole and not self._is_single:
            for closer in tags.after:
                yield from text.take(closer)
        return is_whole

    def _checked(self, call: Parsed | None) -> Parsed | None:
        tool = self._tools.get(call.name) if call else None
        is_unfit = call and tool and tool.schema.is_strict and not tool.fit(json.loads(call.arguments))
        return None if is_unfit else call

    def _known_name(self, name: str, is_regular: bool) -> str | None:
        """A call that is irregular too, to a tool that does not exist, is likelier to be plain text."""
        for spelling in (name, name.removeprefix("functions.")):
            if spelling in self._tools:
                return spelling
        return name if is_regular and re.fullmatch(NAME, name) else None

    def _is_at_a_border(self) -> Reading[bool]:
        """At the reply's end, or at whatever may follow a call."""
        tags, text = self._tags, self._text
        mark = text.mark()
        follower = yield from text.peek(*tags.closers, *tags.after, *tags.openers)
        is_at_end = not text.unread(1)
        text.rewind(mark)
        return bool(follower) or is_at_end

    def _take_closers(self) -> Reading[None]:
        for part in self._tags.closers:
            yield from self._text.take(part)

    # Calls that are JSON objects with a name.

    def _listed_calls(self, is_regular: bool, take: Callable[[Parsed], None]) -> Reading[bool]:
        """One or more, with or without a list's brackets and commas."""
        text = self._text
        yield from text.take("[")
        while True:
            written, is_closed = yield from self._json()
            if not is_closed and (yield from text.peek(*self._tags.closers, "]")):
                written += "}"  # the call's own, after its arguments
            found = arguments.of_a_named_call(written, self._tools)
            if not found or not (name := self._known_name(found[0], is_regular)):
                return False
            yield from text.run(_EXTRA_BRACES)
            yield from text.take(",")
            has_another = (yield from text.peek("{", "]")) == "{"
            if (
                not has_another
                and not (yield from text.take("]"))
                and not (yield from self._is_at_a_border())
            ):
                return False
            if not (call := self._checked(Parsed(name, found[1], ""))):
                return False
            if not has_another:
                yield from self._take_closers()
            take(call)
            if not has_another or self._is_single:
                return True

    def _json(self) -> Reading[tuple[str, bool]]:
        """An object's text, and whether it was closed. It stops before whatever cannot belong to it."""
        text = self._text
        if not (yield from text.peek("{")):
            return "", True
        start, closers = text.mark(), list[str]()
        while True:
            yield from text.run(_OUTSIDE_STRINGS)
            sign = text.unread(1)
            if sign == '"':
                text.advance(1)
                yield from self._rest_of_a_string()
            elif sign in ("{", "["):
                closers.append("}" if text.advance(1) == "{" else "]")
            elif sign == closers[-1]:
                text.advance(len(closers.pop()))
                if not closers:
                    return marks.spelled(text.since(start)), True
            else:
                return marks.spelled(text.since(start)), False

    def _rest_of_a_string(self) -> Reading[None]:
        while True:
            yield from self._text.run(_WITHIN_A_STRING)
            if self._text.advance(1) != "\\":
                return
            yield from self._text.character()

    # Calls whose name comes before their arguments.

    def _named_call(self, head: list[str], is_regular: bool) -> Reading[Parsed | None]:
        text, fields = self._text, {"$name": "", "$index": ""}
        for part in head:
            if part in fields:
                yield from text.peek()
                fields[part] = yield from text.run(_NAME if part == "$name" else _INDEX)
            elif not (yield from text.take(part)):
                is_regular = False
        if not (name := self._known_name(fields["$name"], is_regular)):
            return None
        if self._tags.dialect.argument:
            written = yield from self._tagged_arguments(name)
        else:
            written = yield from self._json_arguments()
        return None if written is None else Parsed(name, written, fields["$index"])

    def _json_arguments(self) -> Reading[str | None]:
        written, _ = yield from self._json()
        if written:
            yield from self._text.run(_EXTRA_BRACES)
        if not (yield from self._is_at_a_border()) or (not written and (yield from self._is_cut_here())):
            return None
        yield from self._take_closers()
        return arguments.as_an_object(written or "{}")

    def _is_cut_here(self) -> Reading[bool]:
        return (yield from self._text.has_only_spaces_left()) and self._text.is_cut

    def _tagged_arguments(self, name: str) -> Reading[str | None]:
        """Tags that a value quotes are taken to come in pairs. If no call comes of that, it is reread."""
        text, start = self._text, self._text.mark()
        bare = yield from self._bare_values(self._tools.get(name))
        if bare is None and self._honours_quoted_tags and not text.unread(1) and not text.is_cut:
            self._honours_quoted_tags = False  # for good, so that no text is read a third time
            text.rewind(start)
            bare = yield from self._bare_values(self._tools.get(name))
        if bare is None or (not bare and name not in self._tools and not text.since(start).strip()):
            return None
        return arguments.of_bare_values(bare, self._tools.get(name))

    def _bare_values(self, tool: Parameters | None) -> Reading[list[tuple[str, str]] | None]:
        tags, text = self._tags, self._text
        pairs: list[tuple[str, str]] = []
        awaited = set(tool.keys if tool else ())
        if not (yield from text.peek(tags.key_opener)):
            if not (yield from self._is_at_a_border()) or (yield from self._is_cut_here()):
                return None
            yield from self._take_closers()
            return pairs
        while key := (yield from self._key()):
            awaited.discard(key)
            for opener in tags.value_openers:
                yield from text.take(opener)
            if not (found := (yield from self._value(awaited))):
                return None
            value, is_last = found
            pairs.append(
                (key, marks.spelled(value.removeprefix(tags.value_margin).removesuffix(tags.value_margin)))
            )
            if is_last:
                return pairs
        return None

    def _key(self) -> Reading[str]:
        yield from self._text.take(self._tags.key_opener)
        key = yield from self._text.run(_KEY)
        return key.strip() if (yield from self._text.take(self._tags.key_closer)) else ""

    def _value(self, awaited: set[str]) -> Reading[tuple[str, bool] | None]:
        """Its text, and whether it ended the call. Another argument is otherwise next."""
        tags, text = self._tags, self._text
        start, open_values, quotes_tags = text.mark(), 0, False
        while tag := (
            yield from text.until(tags.value_closer, tags.key_opener, *tags.openers, tags.closers[0])
        ):
            here = text.mark()
            if tag == tags.key_opener:
                starts_a_line = text.since(here - 1).endswith(tags.value_margin)
                key = yield from self._key()
                if not key or (tags.value_openers and not (yield from text.peek(*tags.value_openers))):
                    continue
                if key in awaited and starts_a_line and not quotes_tags:
                    text.rewind(here)  # the closer was left out
                    return text.since(start), False
                if starts_a_line and not self._honours_quoted_tags:
                    return None  # it may be quoted, or an argument that the tool lacks
                quotes_tags = True
                if self._honours_quoted_tags:
                    open_values += 1
                continue
            if tag in tags.openers:
                quotes_tags = True
                text.advance(len(tag))
                continue
            is_closer = tag == tags.value_closer
            if is_closer and open_values:
                open_values -= 1
            elif is_closer or not self._honours_quoted_tags:
                if is_closer:
                    text.advance(len(tag))
                has_another = is_closer and bool((yield from text.peek(tags.key_opener)))
                if has_another or (yield from self._ends_the_call()):
                    value, rest = text.since(start), text.since(here)
                    return value[: len(value) - len(rest)], not has_another
                text.rewind(here)
            text.advance(len(tag))
        return None

    def _ends_the_call(self) -> Reading[bool]:
        """Not if a value's closer comes before any other call, for then the value quoted all this."""
        tags, text = self._tags, self._text
        if not (yield from self._is_at_a_border()) or (yield from self._is_cut_here()):
            return False
        yield from self._take_closers()
        if self._is_single:
            return True
        end = text.mark()
        follower = yield from text.until(tags.value_closer, *tags.openers)
        text.rewind(end)
        return follower != tags.value_closer
