"""A recipe is a precision for each phase, or a folder that `mkd quantize` wrote."""

import gc
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mkd.checkpoint import ModelName, open_checkpoint
from mkd.checkpoint.files import Location
from mkd.config import Precision
from mkd.engine import Engine
from mkd.engine.options import Options, parse_precision
from mkd.errors import OptionError
from mkd.memory import byte_counts

Recipes = Mapping[str, Any] | Sequence[Any]


@dataclass(frozen=True)
class Recipe:
    model: ModelName
    prefill: Precision | None = None
    decode: Precision | None = None

    def load(self, options: Mapping[str, Any]) -> Engine:
        gc.collect()  # the last recipe's weights go before this one's come
        return Engine.load(self.model, prefill=self.prefill, decode=self.decode, **options)


def parse_recipes(model: ModelName, given: Recipes, options: Mapping[str, Any]) -> dict[str, Recipe]:
    """Each is "PREFILL/DECODE", one precision for both phases, a pair of them, or a folder."""
    Options.parse(options)
    for phase in {"prefill", "decode"} & options.keys():
        raise OptionError(f"{phase} is set by each recipe; give it in a recipe such as fp8/int4,kv=fp8")
    if isinstance(given, str | os.PathLike | Precision):
        given = [given]
    named = given if isinstance(given, Mapping) else {str(spec): spec for spec in given}
    if not named:
        raise OptionError("give at least one recipe")
    return {str(name): _parse(model, spec) for name, spec in named.items()}


def _parse(model: ModelName, spec: Any) -> Recipe:
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and Path(spec, "config.json").exists()):
        if open_checkpoint(Location(spec)).config != open_checkpoint(Location(model)).config:
            raise OptionError(f"recipe {spec} is another model than {model}")
        return Recipe(spec)
    phases = spec.split("/") if isinstance(spec, str) else spec if isinstance(spec, list | tuple) else [spec]
    try:
        if len(phases) not in (1, 2):
            raise OptionError("it must have one or two phases")
        return Recipe(model, parse_precision("prefill", phases[0]), parse_precision("decode", phases[-1]))
    except OptionError as error:
        raise OptionError(f"recipe {spec!r} is neither a checkpoint nor PREFILL/DECODE: {error}") from None


def describe(llm: Engine) -> dict[str, Any]:
    """What a recipe ran on, and what it saves in decode."""
    setup = llm.decode_weights.setup
    return {
        "weight_bytes": byte_counts.weight_bytes(setup.config, [setup.precision]),
        "kv_tokens_per_gib": 2**30 // byte_counts.kv_bytes_per_token(setup.config, setup.precision.kv),
        "saturated_values": llm.stats().saturated_values,
        "engine": llm.describe(),
    }
