"""Names for the parts of a step, as a profile shows them. They act only while a step is traced."""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar

import jax

_LAYER = re.compile(r"layer_(\d+)")
_outermost: ContextVar[str | None] = ContextVar("operation", default=None)


@contextlib.contextmanager
def operation(name: str) -> Iterator[None]:
    """A scope in the metadata of what is traced inside. It is a decorator too."""
    token = _outermost.set(_outermost.get() or name)
    try:
        with jax.named_scope(name):
            yield
    finally:
        _outermost.reset(token)


def instruction(default: str) -> contextlib.AbstractContextManager[None]:
    """Name an instruction after the outermost operation, since a CPU's trace shows no metadata.

    XLA takes the name from the last part of the scopes' path. That would be the primitive, such as
    `ffi_call`, but XLA ends the path at an "@".
    """
    return jax.named_scope(f"{_outermost.get() or default}@")


def layer(index: int) -> contextlib.AbstractContextManager[None]:
    """Layers share one trace, so this reaches an instruction's metadata and not its name."""
    return jax.named_scope(f"layer_{index}")


def layer_and_operation(path: str) -> tuple[int | None, str]:
    """From an instruction's `op_name`. What lies in no operation goes by its primitive."""
    index = None
    for part in re.sub("[^/]*;", "", path).split("/"):  # XLA joins the paths of merged instructions with ";"
        if found := _LAYER.fullmatch(part):
            index = int(found[1])
        elif part and not part.startswith(("jit(", "shard_map")):
            return index, part
    return index, "other"
