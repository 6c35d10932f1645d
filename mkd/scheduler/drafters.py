"""The drafters that need no model: lookup, and a function of the user's."""

import bisect
import itertools
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from mkd.errors import first_line
from mkd.scheduler.acceptance import CERTAIN, Draft
from mkd.scheduler.drafting import MODEL_PRIOR, Wanted
from mkd.scheduler.request import Request

DraftFunction = Callable[[list[int], int], Iterable[int]]

# By how many tokens before it match: the chance that a token which lookup finds is right.
_MATCHES, _PRIORS = (1, 2, 3, 4, 6, 10, 16), (0.2, 0.3, 0.45, 0.55, 0.7, 0.85, 0.95)
_LONGEST_MATCH = 32
_REMEMBERED_TOKENS, _REMEMBERED_SALTS = 1 << 16, 256
# Tokens are held as characters, which makes the search one call into C.
_BETWEEN_REPLIES = chr(sys.maxunicode)
LARGEST_VOCABULARY = sys.maxunicode


class Lookup:
    """Drafts what followed the longest earlier match of a request's latest tokens.

    It looks in the request itself, and in the latest replies to requests with the same `cache_salt`.
    """

    prior = CERTAIN  # so that it is always asked, since looking is nearly free

    def __init__(self) -> None:
        self._texts: weakref.WeakKeyDictionary[Request, str] = weakref.WeakKeyDictionary()
        self._replies: OrderedDict[str, str] = OrderedDict()  # by salt, the least recently added to first

    def draft(self, wanted: Sequence[Wanted]) -> list[Draft]:
        return [self._draft(*one) for one in wanted]

    def note_ended(self, request: Request) -> None:
        self._texts.pop(request, None)
        if request.faults or len(request.token_ids) <= max(len(request.forced), 1):
            return
        start = max(request.unspoken - _LONGEST_MATCH, 0)  # with what led up to the reply
        before = [*request.prompt_token_ids[-_LONGEST_MATCH:], *request.token_ids[start : request.unspoken]]
        reply = _as_text([*before[-_LONGEST_MATCH:], *request.token_ids[request.unspoken :]])
        salt = request.settings.cache_salt
        self._replies[salt] = (self._replies.pop(salt, "") + reply + _BETWEEN_REPLIES)[-_REMEMBERED_TOKENS:]
        if len(self._replies) > _REMEMBERED_SALTS:
            self._replies.popitem(last=False)

    def reset(self) -> None:
        pass

    def _draft(self, request: Request, forced: Sequence[int], most: int) -> Draft:
        text = self._texts.get(request) or _as_text(request.prompt_token_ids)
        text += _as_text(request.token_ids[len(text) - len(request.prompt_token_ids) :])
        self._texts[request] = text
        text += _as_text(forced)
        length, end = _longest_match(text, text, len(text) - 1)
        following = "".join(itertools.islice(itertools.cycle(text[end : end + most]), most))  # it may loop
        replies = self._replies.get(request.settings.cache_salt, "")
        other_length, end = _longest_match(text, replies, len(replies) - 2)
        if other_length > length:
            length, following = other_length, replies[end : end + most].partition(_BETWEEN_REPLIES)[0]
        if not length:
            return Draft()
        priors = [_PRIORS[bisect.bisect_right(_MATCHES, length + at) - 1] for at in range(len(following))]
        return Draft(list(map(ord, following)), priors)


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def _longest_match(text: str, source: str, end: int) -> tuple[int, int]:
    """The length of the longest suffix of `text` within `source[:end]`, and where it last ends there."""
    for length in range(min(len(text), _LONGEST_MATCH)):
        # A longer match is also a shorter one, so it cannot end later.
        if (found := source.rfind(text[-length - 1 :], 0, end)) < 0:
            return length, end
        end = found + length + 1
    return length + 1, end


class FunctionDrafter:
    """Whatever goes wrong in the function costs only that draft."""

    prior = MODEL_PRIOR

    def __init__(self, function: DraftFunction, vocab: int) -> None:
        self.failure: str | None = None  # the first
        self._function, self._vocab = function, vocab

    def draft(self, wanted: Sequence[Wanted]) -> list[Draft]:
        return [self._draft(*one) for one in wanted]

    def note_ended(self, request: Request) -> None:
        pass

    def reset(self) -> None:
        pass

    def _draft(self, request: Request, forced: Sequence[int], most: int) -> Draft:
        try:
            given = self._function([*request.prompt_token_ids, *request.token_ids, *forced], most)
            tokens = list(map(operator.index, itertools.islice(given, most)))
            if outside := [token for token in tokens if not 0 <= token < self._vocab]:
                raise ValueError(f"{outside[0]} is not among the model's {self._vocab} token ids")
        except Exception as error:
            self.failure = self.failure or f"{type(error).__name__}: {first_line(error)}"
            return Draft()
        return Draft(tokens, [MODEL_PRIOR] * len(tokens))
