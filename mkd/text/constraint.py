"""What a request's tools and schema allow, compiled for one model's tokens."""

import functools
import json
import time
from dataclasses import dataclass

import llguidance

from mkd.errors import RequestError
from mkd.text.chat.dialects import Dialect
from mkd.text.chat.grammar import Grammar
from mkd.text.chat.parameters import Parameters
from mkd.text.chat.reply import ReplyForm
from mkd.text.chat.tools import Wishes
from mkd.text.schemas.lark import Compiled
from mkd.text.schemas.schema import Schema, Unenforceable
from mkd.text.tokenizer import Tokenizer

# Arguments that come before the name may be any tool's, and llguidance follows only so many choices at once.
_MOST_KEYS_AT_ONCE = 400


@dataclass(frozen=True)
class Constraint:
    """The grammars for one prompt's reply. They never change, and each request has its own `Cursor`."""

    reply: Compiled | None  # all of it, where it must be JSON or calls
    calls: Compiled | None  # from wherever the model opens one, after the dialect's first tag
    form: ReplyForm | None
    tokenizer: Tokenizer
    vocabulary: llguidance.LLTokenizer
    vocab: int


class Constraints:
    """Compiles grammars for one model, on any thread."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int], vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._end_tokens = sorted(token for token in end_tokens if 0 <= token < vocab)
        self._compiled = functools.lru_cache(8)(lambda grammar: Compiled(grammar, self._vocabulary))

    def of(self, wishes: Wishes, form: ReplyForm | None) -> Constraint | None:
        if not wishes.constrains_the_reply and not wishes.holds_calls:
            return None
        if wishes.constrains_the_reply and not self._end_tokens:
            raise RequestError("this model has no end token, so nothing could end a constrained reply")
        try:
            return self._constraint(wishes, form, enforces_loose_tools=wishes.holds_loose_tools)
        except Unenforceable:
            if not wishes.holds_loose_tools or not wishes.tools:
                raise
        # Together the schemas pass a limit. Loose tools are never refused, so they may take any arguments.
        return self._constraint(wishes, form, enforces_loose_tools=False)

    def _constraint(self, wishes: Wishes, form: ReplyForm | None, enforces_loose_tools: bool) -> Constraint:
        tokenizer = self._tokenizer
        grammar = Grammar({name: tokenizer.added[name].id for name in tokenizer.guarded}, time.monotonic())
        opener, opened, every, reply = "", None, None, None
        if form and form.call_tags:
            dialect = form.call_tags.dialect
            arguments = {
                name: _arguments(grammar, dialect, name, form.tools[name], enforces_loose_tools)
                for name in wishes.allowed
            }
            may_name_last = sum(1 + len(form.tools[name].keys) for name in arguments) <= _MOST_KEYS_AT_ONCE
            opened, every = grammar.calls(dialect, arguments, wishes.allows_many_calls, may_name_last)
            opener = dialect.tags[0]
        if wishes.constrains_the_reply:
            answer = None if wishes.schema is None or wishes.requires_a_call else Schema(wishes.schema, True)
            reasoning, trims = (form.reasoning, form.trims) if form else ("never", False)
            reply = self._compile(grammar, grammar.reply(reasoning, trims, answer, opener, every))
        calls = self._compile(grammar, opened) if opened else None
        return Constraint(reply, calls, form, tokenizer, self._vocabulary, self._vocab)

    def _compile(self, grammar: Grammar, start: str) -> Compiled:
        compiled = self._compiled(grammar.rules.grammar(start))
        if compiled.error:
            raise Unenforceable(compiled.error)
        return compiled

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        ends = self._end_tokens or [self._vocab]  # llguidance needs one, though a call does not
        words = _GuidanceTokenizer(self._tokenizer, ends, self._vocab)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(words), eos_token=ends)


def parameters_of(wishes: Wishes, dialect: Dialect | None) -> dict[str, Parameters]:
    """Of each tool."""
    if not wishes.tools:
        return {}
    if not dialect:
        raise RequestError("mkd cannot read this model's tool calls, so it takes no tools")
    tools = [[name, tool.parameters, tool.is_strict] for name, tool in wishes.tools.items()]
    return _parameters(json.dumps(tools, default=str), bool(dialect.argument))


@functools.lru_cache(8)
def _parameters(tools: str, has_bare_values: bool) -> dict[str, Parameters]:
    """An agent sends the same tools at every turn."""
    found, started = {}, time.monotonic()
    for name, schema, is_strict in json.loads(tools):
        try:
            found[name] = Parameters(schema, is_strict, has_bare_values, started)
        except Unenforceable as error:
            raise _refusal(name, error) from None
    return found


def _arguments(
    grammar: Grammar, dialect: Dialect, name: str, tool: Parameters, enforces_loose_tools: bool
) -> str:
    if tool.schema.is_strict or enforces_loose_tools:
        try:
            return grammar.arguments(dialect, tool)
        except Unenforceable as error:
            if tool.schema.is_strict:
                raise _refusal(name, error) from None
    return grammar.any_arguments(dialect)


def _refusal(name: str, error: Unenforceable) -> RequestError:
    return RequestError(f"the schema of the strict tool {name} cannot be enforced: {error.reason}")


class _GuidanceTokenizer:
    """A tokenizer, as llguidance reads one. Its special tokens never match text in a grammar."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: list[int], vocab: int) -> None:
        self._encode = tokenizer.encode_plain
        self.eos_token_id, self.bos_token_id = end_tokens[0], None
        count = max(vocab, end_tokens[-1] + 1)
        self.tokens = [tokenizer.token_bytes(token) for token in range(count)]
        special = {tokenizer.added[name].id for name in tokenizer.guarded} | set(end_tokens)
        self.special_token_ids = sorted(token for token in special if token < count)
        for token in self.special_token_ids:
            self.tokens[token] = f"<{token}>".encode()
        self._of_bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """A tokenizer may normalise a text, but a grammar's must be written exactly."""
        tokens = self._encode(text.decode())
        is_exact = b"".join(self.tokens[token] for token in tokens if token < len(self.tokens)) == text
        if is_exact or not self._of_bytes.keys() >= set(text):
            return tokens
        return [self._of_bytes[byte] for byte in text]
