"""A tool's parameters: which calls, and which single arguments, fit them."""

import functools
from collections.abc import Mapping
from typing import Any

from mkd.text.schemas.json_grammar import JsonGrammar, canonical, require_exclusive_choices
from mkd.text.schemas.lark import Compiled, Rules, one_of
from mkd.text.schemas.schema import Branch, Schema, Unenforceable, named_keys, nodes_of_key, types_of


class Parameters:
    """A tool's schema, compiled before a request runs, so that reading a call never waits for that."""

    def __init__(
        self, given: Mapping[str, Any], is_strict: bool, has_bare_values: bool, started: float
    ) -> None:
        self.schema = Schema(given, is_strict)
        try:
            branches = self.schema.branches([self.schema.root])
        except Unenforceable:
            if is_strict:
                raise
            branches = [[]]
        self.branches: list[Branch] = [one for one in branches if "object" in types_of(one)]
        self.keys = {key for branch in self.branches for key in named_keys(branch)}
        self.types = functools.lru_cache(256)(self._types)
        self._check: Compiled | None = None
        if is_strict:
            require_exclusive_choices(self.schema)
            self._check = self._compile(started, has_bare_values)
        elif has_bare_values and any(self._is_ambiguous(key) for key in [*self.keys, None]):
            try:
                self._check = self._compile(started, has_bare_values)
            except Unenforceable:
                self._check = None  # a value's type alone then decides

    def fit(self, arguments: dict[str, Any]) -> bool:
        """Only for a strict tool."""
        assert self._check
        return self._check.accepts(canonical(arguments))

    def allow(self, key: str, value: Any) -> bool:
        """Whether one argument may have this value, which is of one of its `types`."""
        return not self._check or self._check.accepts(canonical({key: value})[1:-1])

    def _types(self, key: str | None) -> frozenset[str]:
        """Empty where the schema says nothing that can be used."""
        try:
            values = [
                one for branch in self.branches for one in self.schema.branches(nodes_of_key(branch, key))
            ]
        except Unenforceable:
            return frozenset()
        return frozenset(kind for value in values for kind in types_of(value))

    def _is_ambiguous(self, key: str | None) -> bool:
        is_described = any(nodes_of_key(branch, key) for branch in self.branches)
        return is_described and "string" in self.types(key) and len(self.types(key)) > 1

    def _compile(self, started: float, has_bare_values: bool) -> Compiled:
        """It takes whole arguments if the tool is strict, and single pairs if values are bare."""
        values = JsonGrammar(Rules(), self.schema, started)
        choices = []
        for branch in self.branches:
            if self.schema.is_strict:
                choices += values.choices(branch, ["object"])
            if has_bare_values:
                choices += filter(None, (values.pair(branch, key) for key in [*named_keys(branch), None]))
        if not choices:
            raise Unenforceable("no arguments fit it")
        check = Compiled(values.rules.grammar(one_of(choices)))
        if check.error:
            raise Unenforceable(check.error)
        return check
