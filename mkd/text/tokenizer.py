"""A model's tokenizer and chat templates."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mkd.errors import RequestError
from mkd.text import marks
from mkd.text.chat.dialects import Dialect
from mkd.text.chat.messages import Messages, checked
from mkd.text.chat.renderer import Rendered, Renderer
from mkd.text.codecs import Codec


class Tokenizer:
    """Turns a model's text and conversations into token ids, and its tokens back into text."""

    def __init__(
        self,
        codec: Codec,
        templates: Mapping[str, str],
        named_tokens: Mapping[str, str],
        dialects: Sequence[Dialect] = (),
    ) -> None:
        """`named_tokens` are bos_token, eos_token and the like. A template may write one of `dialects`."""
        self.added, self.prefixes_a_space = codec.added, codec.prefixes_a_space
        self.opening, self.fingerprint = codec.opening, codec.fingerprint
        self.template_inputs = dict(templates), dict(named_tokens)  # for the model's identity
        self._codec, self._named_tokens = codec, named_tokens
        self._renderer = Renderer(templates, named_tokens, codec.added, dialects)
        self.chat_obstacle = self._renderer.obstacle  # why it cannot chat, or None
        self._control_names = {token.id: name for name, token in codec.added.items() if token.is_control}
        self._marked = {token.id: self._marked_name(name) for name, token in codec.added.items()}

    def encode(self, text: str, *, continuation: bool = False) -> list[int]:
        """Raw text, in which control tokens are honoured. No end token is added.

        A continuation follows other text, so it gets no start-of-sequence token and no space before it.
        """
        ids = self._codec.encode(_valid_unicode(text), is_start=not continuation)
        return ids if continuation else self.opening + ids

    def encode_plain(self, text: str) -> list[int]:
        """A continuation in which the name of a control token or a template's marker is only text."""
        guarded = self.guarded
        if self._renderer.guarded_pattern.search(text):
            return self._codec.encode_guarded([_valid_unicode(text)], guarded, is_start=False)
        return self.encode(text, continuation=True)

    def decode(self, tokens: Sequence[int]) -> str:
        """A whole text, without control tokens. Bytes that are not UTF-8 become U+FFFD."""
        text = b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.prefixes_a_space else text

    def token_bytes(self, token: int) -> bytes:
        return b"" if token in self._control_names else self._codec.token_bytes(token)

    def spelling(self, token: int) -> bytes | str:
        """Its bytes, or an added token's marked name."""
        return self._marked.get(token) or self._codec.token_bytes(token)

    def token_name(self, token: int) -> str:
        """How a token is shown alone: a control token by name, and part of a character as OpenAI does."""
        if token in self._control_names:
            return self._control_names[token]
        try:
            return self.token_bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes(token))

    @property
    def guarded(self) -> frozenset[str]:
        """The added tokens that only a template can make: control tokens, and those that it writes."""
        return self._renderer.guarded

    @functools.cached_property
    def token_before_any_text(self) -> int | None:
        """The start token, or failing that the end token."""
        names = (self._named_tokens.get(kind) for kind in ("bos_token", "eos_token"))
        return next((self.added[name].id for name in names if name in self.added), None)

    def encode_chat(self, messages: Messages, /, **variables: Any) -> list[int]:
        """The prompt for the assistant's next turn. `variables`, such as `tools`, go to the template.

        Only the template can make control tokens and role markers: one typed in a message stays text.
        """
        return self.encode_rendered(self.render(messages, variables))

    def render(self, messages: Messages, variables: Mapping[str, Any], room: int = sys.maxsize) -> Rendered:
        """Neither what goes in nor what comes out may have more than `room` characters."""
        return self._renderer.render(messages, variables, room)

    def encode_rendered(self, rendered: Rendered) -> list[int]:
        text = _valid_unicode("".join(rendered.parts))
        if len(rendered.parts) == 1 and not rendered.has_typed_names:
            return self._codec.encode(text, is_start=True)
        return self._codec.encode_guarded(rendered.parts, self.guarded, is_start=True)

    def encode_content(self, message: Mapping[str, Any], earlier: Messages = ()) -> list[int]:
        """One message's text alone, as the model would generate it after the `earlier` ones."""
        if earlier and self.prefixes_a_space:  # then the template decides whether a space comes first
            prompt = self.encode_chat(earlier)
            whole = self.encode_chat([*earlier, message], continue_final_message=True)
            if whole[: len(prompt)] == prompt:
                return whole[len(prompt) :]
        return self.encode_plain(checked([message])[0]["content"])

    def _marked_name(self, name: str) -> str:
        """A token that is matched after normalising may have taken a space with it."""
        token = self.added[name]
        space = " " if self.token_bytes(token.id) == f" {name}".encode() else ""
        return space + marks.marked(name, token.is_control)


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode at character {error.start}") from None
    return text
