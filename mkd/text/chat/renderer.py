"""A conversation as a prompt's text. Templates are chosen and called as transformers does."""

import functools
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from mkd.base import validate
from mkd.errors import CheckpointError, ContextError, RequestError
from mkd.text.chat import typescript
from mkd.text.chat.dialects import END_THINK, THINK, Dialect
from mkd.text.chat.history import History
from mkd.text.chat.messages import REASONING_FIELDS, ROLES, Message, checked
from mkd.text.chat.plain_data import bounded_copy, map_strings, with_sorted_keys
from mkd.text.chat.template import Template
from mkd.text.codecs import Added

# transformers takes these itself. Each is accepted only with the value that mkd has anyway.
_RESERVED = {"tokenize": True, "sanitize_control_tokens": True, "return_dict": False}
_RESERVED |= dict.fromkeys(["padding", "truncation", "return_assistant_tokens_mask"], False)
_NEVER_VARIABLES = ("messages", "conversation", "max_length", "return_tensors", "tokenizer_kwargs")
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # OpenAI's, beside "none"
_SWITCHES = {"enable_thinking", "thinking"}  # of reasoning
_KIMI_K3_TAGS = {"<|open|>", "<|sep|>", "<|close|>"}

# Where a prompt leaves the model: unable to reason, free to, in the middle of it, or just after it.
Reasoning = Literal["never", "may", "open", "closed"]


class Rendered(NamedTuple):
    """A conversation as text, and the state in which that leaves the model."""

    parts: list[str]  # one text; or if a guarded name was typed, texts and the template's own names by turns
    has_typed_names: bool
    dialect: Dialect | None
    reasoning: Reasoning
    is_continued: bool  # the reply goes on from the last message


class _Form(NamedTuple):
    """A compiled template, with its dialect and the form in which it takes messages."""

    template: Template
    dialect: Dialect | None
    history: History


class Renderer:
    """Renders conversations with one model's templates. A control token typed in a message stays text."""

    def __init__(
        self,
        sources: Mapping[str, str],
        named_tokens: Mapping[str, str],
        added: Mapping[str, Added],
        dialects: Sequence[Dialect],
    ) -> None:
        self._sources = sources
        self._named_tokens = named_tokens
        self._added = added
        self._dialects = dialects
        self._form = functools.cache(self._compile)

    @property
    def obstacle(self) -> str | None:
        """Why this model cannot chat, if it cannot."""
        if self._added.keys() >= _KIMI_K3_TAGS:  # with someone's template too, replies would be misread
            return (
                "Kimi K3's chat format is Python code and not a template, and mkd neither writes it nor "
                "parses its replies"
            )
        return None if self._sources else "this model has no chat template"

    @functools.cached_property
    def guarded(self) -> frozenset[str]:
        """Control tokens, and added tokens that a template writes. A fine-tune's new words are neither."""
        written = "".join(self._sources.values()) + "".join(map(self._sample_output, self._sources))
        written += THINK + END_THINK + "".join(tag for one in self._dialects for tag in one.tags)
        return frozenset(
            name
            for name, token in self._added.items()
            if token.is_control or (name in written and re.search(r"[^\w\s]", name))
        )

    @functools.cached_property
    def guarded_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.guarded, key=len, reverse=True)
        return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def render(self, messages: Any, variables: Mapping[str, Any], room: int) -> Rendered:
        messages, variables = bounded_copy([messages, variables], room, "the messages and their variables")
        messages = checked(messages)
        form = self._form(self._choose(variables.pop("chat_template", None), variables.get("tools")))
        continued = _continued_field(variables, messages[-1])
        variables = _checked_variables(variables, form)
        refusals = []
        for version in form.history.versions(messages):
            try:
                return self._rendered(form, version, variables, continued, room)
            except ContextError:
                raise
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _rendered(
        self,
        form: _Form,
        messages: list[Message],
        variables: dict[str, Any],
        continued: str | None,
        room: int,
    ) -> Rendered:
        disguise = _Disguise(self.guarded_pattern)
        finished = messages[:-1] if continued else messages
        messages = [*map(form.history.with_reasoning_apart, finished), *messages[len(finished) :]]
        is_open = continued in REASONING_FIELDS or (continued and _is_unclosed(messages[-1]["content"]))
        messages = [self._disguised(message, disguise, form.dialect) for message in messages]
        messages = form.history.adapted(messages, disguise.hide)
        end = f"{disguise.secret}end "
        for field in REASONING_FIELDS[:2] if continued in REASONING_FIELDS else filter(None, [continued]):
            messages[-1][field] += end
        text = form.template.render({"messages": messages, **disguise.hide(variables)}, room)
        if continued:
            text = _cut_at(end, text)
        parts = (
            [disguise.restore(part) for part in self.guarded_pattern.split(text)]
            if disguise.names
            else [text]
        )
        reasoning = "open" if is_open else self._reasoning_after(text, form, bool(continued))
        return Rendered(parts, bool(disguise.names), form.dialect, reasoning, bool(continued))

    def _choose(self, asked: Any, tools: Any) -> str:
        if self.obstacle:
            raise RequestError(f"{self.obstacle}; give it plain text (on the command line, generate --raw)")
        name = asked or ("tool_use" if tools is not None and "tool_use" in self._sources else "default")
        if not isinstance(name, str) or name not in self._sources:
            raise RequestError(f"chat_template must name one of the model's own: {', '.join(self._sources)}")
        return name

    def _compile(self, name: str) -> _Form:
        template = Template(self._sources[name], self._named_tokens)
        dialect = next((one for one in self._dialects if one.sign in template.source), None)
        return _Form(template, dialect, History(template, dialect))

    def _sample_output(self, name: str) -> str:
        """A template may put a marker together from a role's name."""
        try:
            template = self._form(name).template
        except CheckpointError:  # reported if it is ever used
            return ""
        turns = [{"role": role, "content": "?"} for role in ROLES]
        return "".join(template.probe(*turns[first:end]) or "" for first in (0, 1) for end in (2, 3, 4))

    def _disguised(self, message: Message, disguise: "_Disguise", dialect: Dialect | None) -> Message:
        """The assistant's own words keep the visible tags that it writes, which some templates look for."""
        own = [THINK, END_THINK, *(dialect.tags if dialect else [])] if message["role"] == "assistant" else []
        own = [tag for tag in own if tag in self._added and not self._added[tag].is_control]
        return {
            disguise.hide(key): value if key == "tool_calls" else disguise.hide(value, own)
            for key, value in message.items()
        }

    def _reasoning_after(self, text: str, form: _Form, is_continued: bool) -> Reasoning:
        if is_continued or (END_THINK not in form.template.source and END_THINK not in self._added):
            return "never"
        ending = text[-64:].rstrip()
        return "open" if ending.endswith(THINK) else "closed" if ending.endswith(END_THINK) else "may"


class _Disguise:
    """Stands in for guarded names in a caller's strings while the template runs."""

    def __init__(self, guarded: re.Pattern[str]) -> None:
        self.secret, self.names, self._guarded = f"x{secrets.token_hex(6)}", list[str](), guarded

    def hide(self, value: Any, but: Collection[str] = ()) -> Any:
        def stand_in(match: re.Match[str]) -> str:
            if match[0] in but:
                return match[0]
            if match[0] not in self.names:
                self.names.append(match[0])
            return f"{self.secret}{self.names.index(match[0])}x"

        return map_strings(value, lambda string: self._guarded.sub(stand_in, string))

    def restore(self, text: str) -> str:
        return re.sub(rf"(?i){self.secret}(\d+)x", lambda match: self.names[int(match[1])], text)


def _continued_field(variables: dict[str, Any], last: Message) -> str | None:
    """Takes `continue_final_message` out of the variables."""
    is_partial = last["role"] == "assistant" and last.get("partial") is True  # as Moonshot's clients ask
    if not (asked := variables.pop("continue_final_message", None) or is_partial):
        return None
    field = "content" if asked is True else asked
    if field not in ("content", *REASONING_FIELDS) or not isinstance(last.get(field), str):
        raise RequestError(
            f"continue_final_message is set, but the last message has no {field!r} to continue"
        )
    if variables.setdefault("add_generation_prompt", False):
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    return field


def _checked_variables(variables: dict[str, Any], form: _Form) -> dict[str, Any]:
    for name, value in variables.items():
        is_refused = name in _NEVER_VARIABLES or _RESERVED.get(name, value) != value
        if is_refused and value is not None:
            raise RequestError(f"{name} is an argument of transformers' that mkd's templates do not take")
    for name in ("tools", "documents"):
        if not isinstance(variables.get(name), list | None):
            raise RequestError(f"{name} must be a list")
    if isinstance(variables.get("add_generation_prompt"), str):  # "false" would count as true
        validate.flag("add_generation_prompt", variables["add_generation_prompt"], RequestError)
    if form.dialect and form.dialect.sorts_tools and variables.get("tools"):
        variables["tools"] = with_sorted_keys(variables["tools"])
    if (
        variables.get("tools")
        and "tools_ts_str" in form.template.variables
        and "tools_ts_str" not in variables
    ):
        variables["tools_ts_str"] = typescript.declarations(variables["tools"])
    effort = variables.pop("reasoning_effort", None)
    is_switched_off = any(variables.get(name) is False for name in _SWITCHES)
    if effort is None and is_switched_off and not _SWITCHES & form.template.variables:
        effort = "none"
    if effort is not None:
        variables = _for_an_effort(effort, form.template, "thinking" in variables) | variables
    # Qwen and GLM have one name for this switch, and Kimi and DeepSeek the other.
    for given, read in (("enable_thinking", "thinking"), ("thinking", "enable_thinking")):
        if given in variables and given not in form.template.variables:
            variables.setdefault(read, variables[given])
    return {name: value for name, value in variables.items() if name not in _NEVER_VARIABLES}


def _for_an_effort(effort: Any, template: Template, has_a_switch: bool) -> dict[str, Any]:
    """A template that has no levels reasons or does not. One that lacks this level gets the next above it."""
    levels = ("none", *_EFFORTS)
    named = [level for level in levels if re.search(f"['\"]{level}['\"]", template.source)]
    has_levels = "reasoning_effort" in template.variables
    if effort not in levels:
        if not has_levels:
            raise RequestError(f"reasoning_effort must be none, {', '.join(_EFFORTS)}, not {effort!r}")
        return {"reasoning_effort": effort}
    variables: dict[str, Any] = {} if has_a_switch else {"enable_thinking": effort != "none"}
    if has_levels and (effort != "none" or effort in named or not _SWITCHES & template.variables):
        above = levels[levels.index(effort) :]
        variables["reasoning_effort"] = next((level for level in above if level in named), effort)
    return variables


def _is_unclosed(content: str) -> bool:
    return content.lstrip().startswith(THINK) and END_THINK not in content


def _cut_at(end: str, text: str) -> str:
    """`end` has a space last. A template that trims that would have trimmed the message's own."""
    if (at := text.rfind(end.strip())) < 0:
        raise RequestError("continue_final_message is set, but the chat template leaves that text out")
    return text[:at] if text.startswith(end, at) else text[:at].rstrip()
