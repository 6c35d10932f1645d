"""Text from a growing run of tokens. What it has released is final: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence

from mkd.text import marks
from mkd.text.chat.reply import Reply


class TextStream:
    def __init__(self, stops: Sequence[str] = (), reply: Reply | None = None) -> None:
        """With `reply`, the text goes through that, and only its answer is among the `pieces`."""
        self.pieces: list[str] = reply.answer if reply else []
        self.has_stopped = False
        self._stops, self._reply = stops, reply
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # may yet turn out to start a stop string

    def add(self, spelling: bytes | str, is_last: bool = False) -> None:
        """A token's bytes, or an added token's marked name. A stop string can match either."""
        if self.has_stopped:
            return
        is_bytes = isinstance(spelling, bytes)
        text = self._decoder.decode(spelling if isinstance(spelling, bytes) else b"", final=is_last)
        if is_bytes and not self._stops and not self._reply:  # the usual case, and this runs for every token
            self.pieces += [text] if text else []
            return
        text = self._before_any_stop(self._held + text + ("" if is_bytes else str(spelling)), is_last)
        if self._reply:
            self._reply.add(text, is_last or self.has_stopped)
            self.has_stopped |= self._reply.is_complete
        elif text := marks.shown(text):
            self.pieces.append(text)

    def _before_any_stop(self, text: str, is_last: bool) -> str:
        if not self._stops:
            return text
        plain = marks.spelled(text)
        # The stop string that is complete first wins, so that the cut does not depend on token borders.
        if found := [(at + len(stop), at) for stop in self._stops if (at := plain.find(stop)) >= 0]:
            self.has_stopped = True
            return marks.start_of(text, min(found)[1], may_cut_a_token=True)
        cut = len(plain) if is_last else self._earliest_possible_stop(plain)
        released = marks.start_of(text, cut, may_cut_a_token=False)
        self._held = text[len(released) :]
        return released

    def _earliest_possible_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
