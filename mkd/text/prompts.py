"""What users pass as a prompt, as checked token ids, with what it asks of the reply."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mkd.base import validate
from mkd.errors import ContextError, RequestError
from mkd.text.chat.messages import Conversation, Messages, is_message
from mkd.text.chat.plain_data import bounded_copy
from mkd.text.chat.reply import ReplyForm
from mkd.text.chat.tools import Wishes
from mkd.text.constraint import Constraint, Constraints, parameters_of
from mkd.text.tokenizer import Tokenizer

# Tokenising is the slow part, so text that could hardly fit is refused before it.
_CHARACTERS_PER_TOKEN = 64
PROMPT_OPTIONS = (
    "template",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "hold_tool_calls",
)


@dataclass(frozen=True)
class ReadPrompt:
    """A prompt that is tokenised and compiled. Any number of requests can be made from one."""

    token_ids: list[int]
    reply_form: ReplyForm | None = None  # None where the reply is plain text
    constraint: Constraint | None = None
    conversation: Conversation | None = field(default=None, compare=False, repr=False)


Prompt = str | Sequence[int] | np.ndarray | Messages | ReadPrompt


class PromptReader:
    """Tokenises and checks prompts for one engine, and compiles their tools and schemas."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        end_tokens: frozenset[int],
        vocab: int,
        max_context: int,
        keeps_conversations: bool = False,
    ) -> None:
        self._keeps_conversations = keeps_conversations
        self._tokenizer, self._vocab, self._max_context = tokenizer, vocab, max_context
        self._room = max_context * _CHARACTERS_PER_TOKEN
        self._constraints = Constraints(tokenizer, end_tokens, vocab) if tokenizer else None

    def read(self, prompt: Any, template: Any = None, **asked: Any) -> ReadPrompt:
        """With `template` or tools, a string is a user's message."""
        if isinstance(prompt, ReadPrompt):
            if template or any(value is not None for value in asked.values()):
                raise RequestError(
                    f"this prompt is already read, so it takes none of {', '.join(PROMPT_OPTIONS)}"
                )
            return prompt
        prompt, wishes = as_lists(prompt), Wishes.parse(self._room, **asked)
        if template is not None or wishes.tools or is_messages(prompt):
            return self._read_chat(as_chat(prompt) if isinstance(prompt, str) else prompt, template, wishes)
        ids = self.tokens(prompt)
        return ReadPrompt(ids, None, None if wishes.schema is None else self._constraint(wishes, None))

    def tokens(self, prompt: Any, what: str = "prompt") -> list[int]:
        prompt = as_lists(prompt)
        if is_messages(prompt):
            return self.read(prompt).token_ids
        if isinstance(prompt, str):
            tokenizer = self._required_tokenizer()
            if len(prompt) > self._room:
                limit = f"max_context of {self._max_context} tokens"
                raise ContextError(f"the {what} has {len(prompt)} characters, far over {limit}")
            prompt = tokenizer.encode(prompt, continuation=what == "continuation") if prompt else []
        elif not isinstance(prompt, list | tuple | range):
            raise RequestError(f"a {what} is text, token ids or chat messages, not {type(prompt).__name__}")
        if not prompt:
            raise RequestError(f"the {what} is empty")
        if len(prompt) > self._max_context:
            raise ContextError(f"the {what} has {len(prompt)} tokens, but max_context is {self._max_context}")
        if all(type(token) is int for token in prompt) and min(prompt) >= 0 and max(prompt) < self._vocab:
            return list(prompt)
        return [validate.integer("a token id", token, 0, self._vocab - 1, RequestError) for token in prompt]

    def next_turn(self, conversation: Conversation, reply: dict[str, Any]) -> list[int]:
        """The tokens with which any next prompt will start. A template may show a past reply differently."""
        tokenizer, prompts = self._required_tokenizer(), []
        for text in ("a", "1"):
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": text}
                for call in reply.get("tool_calls", ())
            ]
            messages = [*conversation.messages, reply, *(results or as_chat(text))]
            prompts.append(
                tokenizer.encode_rendered(tokenizer.render(messages, conversation.variables, self._room))
            )
        pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*prompts, strict=False))
        return [token for token, _ in pairs]

    def _read_chat(self, messages: Any, template: Any, wishes: Wishes) -> ReadPrompt:
        if not isinstance(template, Mapping | None):
            raise RequestError(f"template must be a dictionary of the template's variables, not {template!r}")
        tokenizer, variables = self._required_tokenizer(), dict(template or {})
        if wishes.tools:
            if variables.get("tools") is not None:
                raise RequestError("tools are given twice, once among the template's variables")
            variables["tools"] = [tool.given for tool in wishes.tools.values()]
        rendered = tokenizer.render(messages, variables, self._room)
        ids = self.tokens(tokenizer.encode_rendered(rendered))
        tools = parameters_of(wishes, rendered.dialect)
        form = ReplyForm.of(rendered, wishes, tools, tokenizer.added, tokenizer.prefixes_a_space)
        conversation = None
        if self._keeps_conversations and not rendered.is_continued:
            conversation = Conversation(*bounded_copy([messages, variables], self._room, "the messages"))
        return ReadPrompt(ids, None if form.is_plain else form, self._constraint(wishes, form), conversation)

    def _constraint(self, wishes: Wishes, form: ReplyForm | None) -> Constraint | None:
        self._required_tokenizer()
        assert self._constraints
        return self._constraints.of(wishes, form)

    def _required_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                "this model has no tokenizer.json or tiktoken.model, so prompts must be token ids"
            )
        return self._tokenizer


def as_chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def as_lists(value: Any) -> Any:
    """NumPy and JAX arrays as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and is_message(prompt[0])


def is_many(prompts: Any) -> bool:
    """Whether this is a list of prompts, and not one prompt that is itself a list."""
    if not isinstance(prompts, list | tuple) or not prompts:
        return False
    return isinstance(as_lists(prompts[0]), str | list | tuple | range | ReadPrompt)
