"""Grammars in llguidance's Lark syntax: writing them, and compiling them without risk to the process."""

import functools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance

ANY_TEXT = "/(?s:.*)/"
# llguidance recurses through a schema's references, and a stack overflow would kill the process.
# This holds the deepest schema that `MOST_SUBSCHEMAS` allows. Only what is used takes memory.
_STACK_BYTES = 512 << 20
_sizing_the_stack = threading.Lock()


class Rules:
    """A grammar that is being written."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}  # by the rule's head
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self.characters = 0

    def new_name(self, stem: str = "rule") -> str:
        self._count += 1
        return f"{stem}_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._bodies[head] = body
        self.characters += len(body)

    def rule(self, body: str, options: str = "") -> str:
        """Equal bodies share a name."""
        return self._shared("rule", body, options)

    def terminal(self, body: str) -> str:
        """One lexeme, within which `&` and `~` may be used."""
        return self._shared("TERMINAL", body, "")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{head}: {body}" for head, body in self._bodies.items())])

    def _shared(self, stem: str, body: str, options: str) -> str:
        if (stem + options, body) not in self._names:
            name = self._names[stem + options, body] = self.new_name(stem)
            self.define(name + options, body)
        return self._names[stem + options, body]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(choices: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


class Compiled:
    """A compiled grammar. It never changes, and any thread may take a matcher of its own."""

    def __init__(self, grammar: str, vocabulary: llguidance.LLTokenizer | None = None) -> None:
        """With no vocabulary, the tokens are bytes."""
        if vocabulary is None:  # looking ahead for bytes that are forced can take much memory
            grammar = '%llguidance {"no_forcing": true}\n' + grammar
        with ThreadPoolExecutor(1) as thread:
            with _sizing_the_stack:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiling = thread.submit(_new_matcher, grammar, vocabulary or _bytes())
                finally:
                    threading.stack_size(usual)
            self._matcher = compiling.result()
        self._copying = threading.Lock()
        self.error = error_of(self._matcher)

    def matcher(self) -> Any:
        with self._copying:
            return self._matcher.deep_copy()

    def accepts(self, text: str) -> bool:
        matcher = self.matcher()
        data = text.encode(errors="surrogatepass")
        return bool(matcher.consume_tokens(list(data)) and matcher.is_accepting())


def error_of(matcher: Any) -> str:
    line = matcher.get_error().strip().partition("\n")[0][:300]
    return re.sub(r"^at \d+\(\d+\): ", "", line)  # a place in our grammar, and not in the caller's schema


def _new_matcher(grammar: str, vocabulary: llguidance.LLTokenizer) -> Any:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults show only now
    return matcher


@functools.cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
