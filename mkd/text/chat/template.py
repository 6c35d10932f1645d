"""One Jinja chat template, in a sandbox that bounds its work."""

import contextvars
import datetime
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.meta
import jinja2.runtime
import jinja2.sandbox

from mkd.errors import CheckpointError, ContextError, RequestError

_SPARE_STEPS, _PROBE_ROOM = 100_000, 1_000_000
_steps_left: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("steps_left")


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Counts lookups, since a loop over a caller's data need not print anything."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _take_a_step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _take_a_step()
        return super().getitem(obj, argument)


def _take_a_step() -> None:
    if next(_steps_left.get(iter([0])), None) is None:
        raise ContextError("the chat template takes too many steps over these messages for max_context")


class Template:
    """A compiled chat template."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        # Whitespace rules and helpers are those that templates are written for, in transformers.
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _reject
        sandbox.globals["strftime_now"] = _format_now
        # These tags mark the assistant's turns for training, and print nothing.
        plain = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        plain = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", plain)
        try:
            self._compiled = sandbox.from_string(plain)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template is invalid at line {error.lineno}: {error.message}"
            ) from None
        self.source = source
        self.variables = jinja2.meta.find_undeclared_variables(sandbox.parse(plain))
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **named_tokens}

    def render(self, inputs: Mapping[str, Any], room: int) -> str:
        """At most `room` characters, in about as many steps."""
        pieces, length = [], 0
        counting = _steps_left.set(iter(range(room + _SPARE_STEPS)))
        try:
            for piece in self._compiled.generate(self._defaults | dict(inputs)):
                pieces.append(piece)
                if (length := length + len(piece)) > room:
                    raise ContextError(f"the rendered chat has over {room} characters, far over max_context")
        except jinja2.sandbox.SecurityError as error:
            raise CheckpointError(f"the chat template tried something unsafe: {error}") from None
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the model's chat template rejected these messages: {error}") from None
        finally:
            _steps_left.reset(counting)
        return "".join(pieces)

    def probe(self, *messages: Mapping[str, Any]) -> str | None:
        """What it makes of a small conversation. None if it rejects that."""
        try:
            return self.render({"messages": list(messages)}, _PROBE_ROOM)
        except (RequestError, CheckpointError):
            return None


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@jinja2.pass_context
def _format_now(context: jinja2.runtime.Context, format: str) -> str:
    """The variable `now` fixes the date, so that a prompt is the same on any day."""
    now = context.get("now")
    return (datetime.datetime.fromisoformat(str(now)) if now else datetime.datetime.now()).strftime(format)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
