"""Prints what the importable mkd offers its users. released.json is this, from commit 11bbd44."""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import typer

import mkd

MODULES = ("mkd", "mkd.evaluate", "mkd.faults")
NAMED_IN_THE_DOCS = (
    "mkd.quant.Matrix",
    "mkd.engine.Engine",
    "mkd.bench.shapes.GLM_5_2",
    "mkd.bench.shapes.KIMI_K2_6",
)
# Made only by mkd, so their constructors are no part of the interface, and nor is what a scheduler uses.
READ_ONLY = {"Engine": None, "Request": ("text",)}


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def parameters(function):
    """Each as its name, its kind and its default."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def callables():
    import pallas_kernels

    paths = [f"{name}.{one}" for name in MODULES for one in importlib.import_module(name).__all__]
    paths += [*NAMED_IN_THE_DOCS, *(f"pallas_kernels.{name}" for name in pallas_kernels.__all__)]
    found = {}
    for path in paths:
        value = find(path)
        is_plain_class = inspect.isclass(value) and (
            value.__name__ in READ_ONLY or issubclass(value, BaseException)
        )
        found[path] = parameters(value) if callable(value) and not is_plain_class else None
        if inspect.isclass(value):
            for name in READ_ONLY.get(value.__name__) or [name for name in vars(value) if name[0] != "_"]:
                member = getattr(value, name)
                found[f"{path}:{name}"] = parameters(member) if inspect.isroutine(member) else None
    return found


def flags(command, prefix="mkd"):
    found = {prefix: {"/".join(one.opts + one.secondary_opts): repr(one.default) for one in command.params}}
    for name, child in getattr(command, "commands", {}).items():
        found |= flags(child, f"{prefix} {name}")
    return found


def routes():
    source = Path(mkd.__file__).with_name("server").joinpath("app.py").read_text()
    return [f"{method.upper()} {path}" for method, path in re.findall(r'@\w+\.(get|post)\("(.*)"\)', source)]


def commands():
    from mkd.cli import app

    return flags(typer.main.get_command(app))


def fields(cls):
    return {field.name: repr(field.default) for field in dataclasses.fields(cls)}


if __name__ == "__main__":
    from mkd.options import Options
    from mkd.runtime.request import Sampling

    constants = {
        f"mkd.faults.{name}": getattr(mkd.faults, name) for name in mkd.faults.__all__ if name.isupper()
    }
    released = {
        "names": callables(),
        "constants": constants | {"mkd.FAULT_KINDS": mkd.FAULT_KINDS},
        "options": fields(Options),
        "settings": fields(Sampling),
        "commands": commands(),
        "routes": routes(),
    }
    print(json.dumps(released, sort_keys=True))
