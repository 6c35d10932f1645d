"""Parses one kernel's PTX into statements, with its labels and scoped registers resolved."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.emulator.errors import NotEmulated

_TOKEN = re.compile(r"\s*([{}]|[\w$]+:(?!:)|\.loc\s[^\n]*|[^;]+;)")
_NAME = re.compile(r"[%\w$]+")


class Address(NamedTuple):
    """`[base+offset]`, or for a tensor copy `[tensor map, {coordinates}]`."""

    base: str
    offset: int = 0
    coordinates: tuple[str, ...] = ()


# A register or a number; several, written `{a, b}` or `a|b`; or an address.
Operand = str | tuple[str, ...] | Address


class Statement(NamedTuple):
    guard: str | None  # the predicate after "@"
    opcode: str  # with all its modifiers
    operands: tuple[Operand, ...]
    text: str
    source: str  # the line of Python that it came from


@dataclass
class Program:
    name: str
    parameters: list[str]
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[str, str] = field(default_factory=dict)  # each one's type
    shared_symbols: list[str] = field(default_factory=list)  # names for the start of shared memory


def parse(ptx: str) -> Program:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    ptx = re.sub(r"//.*", "", ptx)
    entry = re.search(r"\.entry (\w+)\((.*?)\).*?(?=\{)", ptx, re.DOTALL)
    if not entry or ptx.count(".entry") > 1:
        raise NotEmulated("the PTX must hold exactly one kernel")
    program = Program(entry[1], re.findall(r"\.param .* (\w+)(?:\[\d+\])?,?$", entry[2], re.MULTILINE))
    program.shared_symbols = re.findall(r"\.shared \.align \d+ \.b8 ([\w$]+)(?:\[\])?;", ptx)

    source = "an unknown line"
    for token, scopes in _scoped_tokens(ptx[entry.end() :]):
        if token.split()[0] == ".loc":
            _, file, line = token.split()[:3]
            source = source if line == "0" else f"{files.get(file)}:{line}"
        elif token.endswith(":"):
            program.labels[_renamed(token[:-1], scopes)] = len(program.statements)
        elif token.startswith(".reg"):
            type, names = _declared(token)
            program.registers |= {_renamed(name, scopes): type for name in names}
        elif not token.startswith("."):
            program.statements.append(_statement(token, scopes, source))
        elif not re.fullmatch(r"\.pragma .*|\.shared \.align \d+ \.b8 [\w$]+;", token):
            raise NotEmulated(f"the directive `{token}` is not emulated")
    return program


def _scoped_tokens(body: str) -> list[tuple[str, list[dict[str, str]]]]:
    """Each token with the scopes around it, innermost first. A scope maps its own names to unique ones.

    Inline assembly declares the same few names again and again, each time inside its own braces.
    """
    tokens: list[tuple[str, list[dict[str, str]]]] = []
    scopes: list[dict[str, str]] = []
    for match in _TOKEN.finditer(body):
        token = match[1]
        if token == "{":
            scopes = [{}, *scopes]
        elif token == "}":
            scopes = scopes[1:]
            if not scopes:
                break
        else:
            if len(scopes) > 1 and token.startswith(".reg"):
                scopes[0] |= {name: f"{name}${len(tokens)}" for name in _declared(token)[1]}
            elif len(scopes) > 1 and token.endswith(":"):
                scopes[0][token[:-1]] = f"{token[:-1]}${len(tokens)}"
            tokens.append((token, scopes))
    return tokens


def _renamed(text: str, scopes: list[dict[str, str]]) -> str:
    if len(scopes) == 1:
        return text
    return _NAME.sub(lambda name: next((s[name[0]] for s in scopes if name[0] in s), name[0]), text)


def _declared(directive: str) -> tuple[str, list[str]]:
    """The type and names of `.reg .b32 a, b;`, where `%r<2>` stands for `%r0, %r1`."""
    _, type, listed = directive.rstrip(";").split(None, 2)
    names = []
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", listed):
        names += [f"{name}{index}" for index in range(int(count))] if count else [name]
    return type.removeprefix("."), names


def _statement(token: str, scopes: list[dict[str, str]], source: str) -> Statement:
    text = " ".join(token.split())
    match = re.fullmatch(r"(?:@(\S+) )?([\w.:]+) ?(.*);", text)
    if not match:
        raise NotEmulated(f"`{text}` cannot be parsed")
    guard, opcode, operands = match.groups()
    parsed = tuple(map(_operand, split_at_commas(_renamed(operands, scopes))))
    return Statement(guard and _renamed(guard, scopes), opcode, parsed, text, source)


def _operand(text: str) -> Operand:
    if text.startswith("["):
        place, *coordinates = split_at_commas(text[1:-1])
        base, _, offset = place.partition("+")
        return Address(base.strip(), int(offset or "0", 0), _names(coordinates[0]) if coordinates else ())
    return _names(text) if text.startswith("{") or re.fullmatch(r"[%\w$]+ ?\| ?[%\w$]+", text) else text


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in re.split(r"[,|]", text.strip("{}")))


def split_at_commas(text: str) -> list[str]:
    """But not at those inside brackets."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[][{}(),]", text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "[{(" else -1
        elif not depth:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text.strip() else []
