"""Text from a growing run of tokens. What it has released is final: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.pieces: list[str] = []
        self.has_stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # may yet turn out to start a stop string

    def add(self, data: bytes, is_last: bool = False) -> None:
        if self.has_stopped:
            return
        text = self._held + self._decoder.decode(data, final=is_last)
        if not self._stops:  # the usual case, and this runs for every token
            self.pieces += [text] if text else []
            return
        # The stop string that is complete first wins, so that the cut does not depend on token borders.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.has_stopped, cut = True, min(found)[1]
        else:
            cut = len(text) if is_last else self._earliest_possible_stop(text)
        self._held = text[cut:]
        if cut:
            self.pieces.append(text[:cut])

    def _earliest_possible_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
