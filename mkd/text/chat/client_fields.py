"""What the clients of OpenAI, Moonshot and Z.ai send beside a chat's messages."""

from collections.abc import Mapping
from typing import Any

from mkd.base import validate
from mkd.errors import RequestError

FOR_THE_TEMPLATE = ("reasoning_effort", "verbosity", "enable_thinking", "thinking")
# Records, and hints about caching and delivery. None of them changes a reply.
WITHOUT_EFFECT = {"user", "user_id", "request_id", "metadata", "store", "service_tier", "safety_identifier"}
WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
WITHOUT_EFFECT |= {"prediction", "tool_stream"}


def template_variables(fields: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, the template's variables as the client named them, with those that these fields stand for."""
    variables = dict(given)

    def add(field: str, name: str, value: Any) -> None:
        if value is not None and variables.setdefault(name, value) != value:
            raise RequestError(f"{field} and the other settings for the chat template disagree about {name}")

    for name, value in fields.items():
        if name != "thinking":
            add(name, name, value)
    if (thinking := fields.get("thinking")) is not None:
        if not isinstance(thinking, Mapping):
            raise RequestError(f'thinking must be an object such as {{"type": "disabled"}}, not {thinking!r}')
        validate.known_names("field in thinking", thinking, ["type", "keep", "clear_thinking"], RequestError)
        kind, keep = thinking.get("type"), thinking.get("keep")
        if kind not in (None, "enabled", "disabled") or keep not in (None, "all"):
            raise RequestError('in thinking, type must be "enabled" or "disabled", and keep "all" or null')
        add("thinking", "enable_thinking", kind and kind == "enabled")
        # Kimi's templates have one name for keeping earlier turns' reasoning, and GLM's the other.
        add("thinking", "clear_thinking", False if keep else thinking.get("clear_thinking"))
        if "clear_thinking" in variables:
            variables.setdefault("preserve_thinking", not variables["clear_thinking"])
    return variables
