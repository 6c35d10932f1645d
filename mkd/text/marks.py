"""Generated text in which an added token is still told apart from the same characters spelled out.

The marks are lone surrogates, which decoded UTF-8 never holds.
"""

import re

_CONTROL, _VISIBLE, _END = "\ud800", "\ud801", "\ud802"
ALL = _CONTROL + _VISIBLE + _END
_MARKS = dict.fromkeys(map(ord, ALL))
_CONTROL_TOKEN = re.compile(f"{_CONTROL}[^{_END}]*{_END}")
_TOKEN = re.compile(f"[{_CONTROL}{_VISIBLE}][^{_END}]*{_END}")


def marked(name: str, is_control: bool) -> str:
    return f"{_CONTROL if is_control else _VISIBLE}{name}{_END}"


def spelled(text: str) -> str:
    """With every token's name."""
    return text.translate(_MARKS)


def shown(text: str) -> str:
    """Without control tokens."""
    return spelled(_CONTROL_TOKEN.sub("", text))


def start_of(text: str, characters: int, *, may_cut_a_token: bool) -> str:
    """The part that spells so many characters, or fewer to keep a token whole."""
    end = characters
    for token in _TOKEN.finditer(text):
        if end <= token.start():
            break
        if end + 2 < token.end():
            return text[: end + 1] + _END if may_cut_a_token else text[: token.start()]
        end += 2
    return text[:end]
