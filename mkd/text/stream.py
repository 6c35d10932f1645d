"""Text from a growing run of tokens. What it has released is final: whole characters, and no stop string."""

import codecs
import collections
from collections.abc import Sequence

from mkd.text import marks
from mkd.text.chat.reply import Field, Reply, Segment
from mkd.text.chat.tools import ToolCall


class TextStream:
    """Detokenises one request's output, and holds back whatever may start a stop string."""

    def __init__(self, stops: Sequence[str] = (), reply: Reply | None = None, first_token: int = 0) -> None:
        """With `reply`, the text is sorted by that, and stop strings are for its answer alone."""
        self.pieces: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[ToolCall] = []
        # Each token that has been released, by its index from `first_token` on, with where it went.
        self.token_fields: list[tuple[int, Field]] = []
        self.has_stopped = False
        self._stops, self._reply = stops, reply
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = Segment("content", 0, "")  # may yet turn out to start a stop string
        self._next_token, self._characters = first_token, 0
        self._spans: collections.deque[tuple[int, int, int]] = collections.deque()  # index, start and end

    def add(self, spelling: bytes | str) -> None:
        """A token's bytes, or an added token's marked name. A stop string can match either."""
        if self.has_stopped:
            return
        index, self._next_token = self._next_token, self._next_token + 1
        text = self._decoder.decode(spelling) if isinstance(spelling, bytes) else self._rest() + spelling
        if isinstance(spelling, bytes) and not self._stops and not self._reply:  # the usual case
            if text:
                self.pieces.append(text)
            if spelling:
                self.token_fields.append((index, "content"))
            return
        start, self._characters = self._characters, self._characters + len(text)
        if spelling if isinstance(spelling, bytes) else marks.shown(spelling):
            begun = 1 if self._decoder.getstate()[0] else 0  # a character that later tokens will complete
            self._spans.append((index, start, self._characters + begun))
        self._take(self._reply.add(text) if self._reply else [Segment("content", start, text)])

    def close(self, end: bytes | str | None = None) -> None:
        """`end` spells the token that ended the text. With none, the text was cut short."""
        if self.has_stopped:
            return
        text, reply = self._rest(), self._reply
        self._take(
            reply.add(text) + reply.close(is_cut=end is None)
            if reply
            else [Segment("content", self._characters, text)]
        )
        if isinstance(end, str):  # it shows nothing, but a stop string may run into its name
            self._take(
                [Segment("content", self._characters, marks.marked(marks.spelled(end), is_control=True))]
            )
        self._release_held()

    def _rest(self) -> str:
        """For the bytes of a character that will never be whole."""
        return self._decoder.decode(b"", final=True)

    def _take(self, segments: list[Segment]) -> None:
        for segment in segments:
            if self.has_stopped:
                return
            if segment.field == "content" and self._stops:
                self._release(self._before_any_stop(segment))
            else:
                self._release_held()
                self._release(segment)
        self.has_stopped |= bool(self._reply and self._reply.is_complete)

    def _release_held(self) -> None:
        self._release(self._held)
        self._held = self._held._replace(text="")

    def _release(self, segment: Segment) -> None:
        if segment.call:
            self.calls.append(segment.call)
        elif text := marks.shown(segment.text):
            (self.pieces if segment.field == "content" else self.reasoning).append(text)
        while segment.text and self._spans and self._spans[0][1] < segment.start + len(segment.text):
            index, _, end = self._spans.popleft()
            if end > segment.start:  # or it was a tag, or spaces beside one
                self.token_fields.append((index, segment.field))

    def _before_any_stop(self, segment: Segment) -> Segment:
        start, text = segment.start - len(self._held.text), self._held.text + segment.text
        plain = marks.spelled(text)
        # The stop string that is complete first wins, so that the cut does not depend on token borders.
        if found := [(at + len(stop), at) for stop in self._stops if (at := plain.find(stop)) >= 0]:
            self.has_stopped = True
            self._held = Segment("content", 0, "")
            return Segment("content", start, marks.start_of(text, min(found)[1], may_cut_a_token=True))
        released = marks.start_of(text, self._earliest_possible_stop(plain), may_cut_a_token=False)
        self._held = Segment("content", start + len(released), text[len(released) :])
        return Segment("content", start, released)

    def _earliest_possible_stop(self, text: str) -> int:
        nearest = range(max(len(text) - max(map(len, self._stops)), 0), len(text))
        return next(
            (at for at in nearest if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
