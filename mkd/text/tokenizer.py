"""A model's tokenizer and chat template."""

import datetime
import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from mkd.errors import CheckpointError, RequestError
from mkd.text.codecs import Codec

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    def __init__(self, codec: Codec, template: str | None, named_tokens: Mapping[str, str]) -> None:
        self._codec = codec
        self._template_source = template
        self._named_tokens = named_tokens  # bos_token, eos_token and the like, which templates use
        self._control_ids = {token: name for name, token in codec.control_ids.items()}
        longest_first = sorted(codec.control_ids, key=len, reverse=True)
        self._control_names = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    def encode(self, text: str, *, continuation: bool = False) -> list[int]:
        """Raw text, in which control tokens are honoured. A continuation gets no start-of-sequence token."""
        return self._codec.encode(_valid_unicode(text), controls=True, framed=not continuation)

    def decode(self, tokens: Sequence[int]) -> str:
        """Text without control tokens. Bytes that are not UTF-8 become U+FFFD."""
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        return b"" if token in self._control_ids else self._codec.token_bytes(token)

    def token_name(self, token: int) -> str:
        """How a token is shown alone: a control token by name, and part of a character as OpenAI does."""
        if token in self._control_ids:
            return self._control_ids[token]
        try:
            return self.token_bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes(token))

    def encode_chat(self, messages: Messages, /, **variables: Any) -> list[int]:
        """The prompt for the assistant's next turn. `variables`, such as `tools`, go to the template.

        Only the template can make control tokens: one typed in a message stays text.
        """
        marker, typed = f"x{secrets.token_hex(8)}", []

        def hide(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"{marker}{len(typed) - 1}x"

        inputs = {"messages": _checked(messages), **variables}
        text = self._render(_map_strings(inputs, lambda string: self._control_names.sub(hide, string)))
        if not typed:
            return self._codec.encode(text, controls=True, framed=False)
        tokens = []
        for index, part in enumerate(self._control_names.split(text)):
            restored = re.sub(rf"{marker}(\d+)x", lambda match: typed[int(match[1])], part)
            tokens += self._codec.encode(restored, controls=index % 2 == 1, framed=False)
        return tokens

    def encode_content(self, message: Mapping[str, Any]) -> list[int]:
        """One message's text alone, as the model would generate it."""
        return self._codec.encode(
            _valid_unicode(_checked([message])[0]["content"]), controls=False, framed=False
        )

    def _render(self, inputs: Mapping[str, Any]) -> str:
        template = self._template
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self._named_tokens}
        try:
            return _valid_unicode(template.render(defaults | dict(inputs)))
        except jinja2.sandbox.SecurityError as error:
            raise CheckpointError(f"the chat template tried something unsafe: {error}") from None
        except (jinja2.TemplateError, TypeError, LookupError, ArithmeticError) as error:
            raise RequestError(f"the model's chat template rejected these messages: {error}") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if self._template_source is None:
            raise RequestError(
                "this model has no chat template; give it plain text (on the command line, --raw)"
            )
        # Whitespace rules and helpers are those that templates are written for, in transformers.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        sandbox.globals["raise_exception"] = _reject
        sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
        # These tags mark the assistant's turns for training, and print nothing.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", self._template_source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        try:
            return sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template is invalid at line {error.lineno}: {error.message}"
            ) from None


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode at character {error.start}") from None
    return text


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def _checked(messages: Messages) -> list[dict[str, Any]]:
    """Messages whose content is a string, since templates print a list or None literally."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a non-empty list of objects with a role and content")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"message {index} must be an object with a role and content")
        content = message.get("content")
        if content is None and ("content" in message or "tool_calls" in message):
            content = ""
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise RequestError(f"the content of message {index} must be a string or a list of text parts")
        checked.append({**message, "content": content})
    return checked


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
