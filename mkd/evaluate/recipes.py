"""A recipe is a precision for each phase, a checkpoint's folder as it is stored, an engine or a model."""

import functools
import gc
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mkd.base.validate import read_toml
from mkd.checkpoint import ModelName, open_checkpoint
from mkd.checkpoint.files import Location
from mkd.config import ModelConfig, Precision, parse_precision
from mkd.engine import Engine, Model, sizing
from mkd.engine.model import setups_for
from mkd.engine.options import ENGINE_OPTIONS, Options
from mkd.engine.reports import Stats
from mkd.errors import ContextError, OptionError
from mkd.evaluate.intervals import mean_with_interval
from mkd.evaluate.reports import TaskReport
from mkd.formats import Simulated, WeightFormat
from mkd.formats.activations import activation_bits
from mkd.formats.kv import F32_KV
from mkd.memory import byte_counts
from mkd.model.inventory import check_overrides
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup

Recipes = Mapping[str, Any] | Sequence[Any]
Scores = dict[tuple[str, str], np.ndarray]  # by task and metric, each item's

TASK_RECIPES = ("fp8", "fp8/fp8,kv=fp8", "fp8/int4,kv=fp8")  # by default


@dataclass(frozen=True)
class Recipe:
    """A model to evaluate, with the precisions to load it in unless it is already loaded."""

    model: ModelName | Model | Engine
    prefill: Precision | None = None
    decode: Precision | None = None
    temporary_store: Mapping[str, Any] = field(default_factory=dict)  # as an engine's options

    def run(self, options: Mapping[str, Any], work: Callable[[Engine], None]) -> dict[str, Any]:
        """Calls `work` with an engine, and returns what that ran on."""
        llm = self._load({**options, **self.temporary_store})
        before = llm.stats()
        try:
            work(llm)
        finally:
            if self.temporary_store:  # before the next recipe reads it, or it is removed
                llm.flush()
        about = _describe(llm, before)
        if self.temporary_store:
            about["engine"]["kv_store"] = "temporary"
        return about

    def setups(self, options: Mapping[str, Any]) -> tuple[Setup, Setup]:
        """Prefill's and decode's. No weight is read."""
        if isinstance(self.model, Engine | Model):
            return self.model.prefill_weights.setup, self.model.decode_weights.setup
        parsed = Options.parse({**options, "prefill": self.prefill, "decode": self.decode})
        return setups_for(open_checkpoint(Location(self.model)), parsed.for_an_engine(parsed.role))

    def require_room(self, name: str, prompt: int, tokens: int, options: Mapping[str, Any]) -> None:
        """For a request of so many `tokens`, its `prompt` included, before any recipe has taken its time."""
        setups = self.setups(options)
        if tokens > (positions := setups[1].config.max_positions):
            raise ContextError(f"a request needs {tokens} tokens, but the model has {positions} positions")
        if isinstance(self.model, Engine):
            sizes = self.model.sizes
        else:
            parsed, is_loaded = Options.parse(options), isinstance(self.model, Model)
            sizes = sizing.fit(*setups, parsed.for_an_engine(parsed.role), weights_are_loaded=is_loaded).sizes
        limits = {
            "max_context": (tokens, sizes.max_context),
            "kv_memory": (tokens, sizes.longest_in("decode")),
            "prefill_kv_memory": (prompt, sizes.longest_in("prefill")),
        }
        for option, (needed, room) in limits.items():
            if 0 < room < needed:  # a pool in another process has none here
                raise ContextError(
                    f"a request needs {needed} tokens, and recipe {name} has room for {room}; raise {option}"
                )

    def _load(self, options: Mapping[str, Any]) -> Engine:
        """An engine is used as it is, and a model takes only the options that concern its pools."""
        if isinstance(self.model, Engine):
            return self.model
        gc.collect()  # the last recipe's weights and pools go before this one's come
        if isinstance(self.model, Model):
            return Engine.from_model(self.model, **{name: options.get(name) for name in ENGINE_OPTIONS})
        return Engine.load(self.model, prefill=self.prefill, decode=self.decode, **options)


def parse_recipes(model: ModelName, given: Recipes, options: Mapping[str, Any]) -> dict[str, Recipe]:
    """Each is "PREFILL/DECODE", one precision or two, a TOML file, a folder, an engine or a model."""
    Options.parse(options)
    if phases := {"prefill", "decode"} & options.keys():
        raise OptionError(f"{min(phases)} is set by each recipe; give it in a recipe such as fp8/int4,kv=fp8")
    if isinstance(given, str | os.PathLike | Precision | Engine | Model | WeightFormat | Simulated):
        given = [given]
    named = given if isinstance(given, Mapping) else _named(given)
    if not named:
        raise OptionError("give at least one recipe")
    recipes = {str(name): _parse(model, spec) for name, spec in named.items()}
    for precision in (one for recipe in recipes.values() for one in (recipe.prefill, recipe.decode)):
        if precision and precision.overrides:  # before any other recipe has taken its time
            check_overrides(_architecture(model), precision)
        if precision and precision.state != F32_KV.name and not _architecture(model).recurrent_layers:
            raise OptionError(f"state={precision.state} would change nothing: {model} has no recurrent layer")
    return recipes


def shows_progress(options: Mapping[str, Any]) -> bool:
    return Options.parse(options).progress


def _named(specs: Sequence[Any]) -> dict[str, Any]:
    """Different recipes can read alike, as two formats of one name do. The later ones are numbered."""
    named: dict[str, Any] = {}
    for spec in specs:
        name = label = _label(spec)
        for number in itertools.count(2):
            if named.setdefault(name, spec) == spec:
                break
            name = f"{label} ({number})"
    return named


def _label(spec: Any) -> str:
    if isinstance(spec, Engine):
        return spec.model.recipe
    return spec.recipe if isinstance(spec, Model) else str(spec)


def _architecture(model: ModelName) -> ModelConfig:
    return open_checkpoint(Location(model)).config.architecture


def precisions_in(config: str | os.PathLike[str]) -> tuple[Precision | None, Precision | None]:
    """A config file as a recipe: its two phases, and nothing else of it."""
    settings = read_toml(config)
    options = Options.parse({phase: settings.get(phase) for phase in ("prefill", "decode")})
    if not options.prefill and not options.decode:
        raise OptionError(f"{config} is no recipe: it has no [prefill] or [decode]")
    return options.prefill, options.decode


def _parse(model: ModelName, spec: Any) -> Recipe:
    if isinstance(spec, Engine | Model):
        if spec.decode_weights.setup.config.architecture != _architecture(model):
            raise OptionError(f"recipe {_label(spec)} is of {spec.name}, another model than {model}")
        return Recipe(spec)
    if isinstance(spec, str | os.PathLike) and os.fspath(spec).lower().endswith(".toml"):
        return Recipe(model, *precisions_in(spec))
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and Path(spec, "config.json").exists()):
        if _architecture(spec) != _architecture(model):
            raise OptionError(f"recipe {spec} is another model than {model}")
        return Recipe(spec, *open_checkpoint(Location(spec)).as_stored())
    if isinstance(spec, str):
        phases = spec.split("/")
    else:
        phases = list(spec) if isinstance(spec, list | tuple) else [spec]
    try:
        if len(phases) not in (1, 2):
            raise OptionError("it must have one or two phases")
        return Recipe(model, parse_precision("prefill", phases[0]), parse_precision("decode", phases[-1]))
    except OptionError as error:
        raise OptionError(f"recipe {spec!r} is neither a checkpoint nor PREFILL/DECODE: {error}") from None


def compare(
    model: ModelName,
    recipes: Mapping[str, Recipe],
    options: Mapping[str, Any],
    score: Callable[[Engine, str], Scores],
) -> TaskReport:
    """Calls `score` with each recipe's engine and name, one engine at a time, and pairs the items."""
    scores: dict[str, Scores] = {}

    def keep_scores(name: str, llm: Engine) -> None:
        scores[name] = score(llm, name)

    about = {name: one.run(options, functools.partial(keep_scores, name)) for name, one in recipes.items()}
    first = next(iter(recipes))
    rows = []
    for (task, metric), baseline in scores[first].items():
        for name in recipes:
            values = scores[name][task, metric]
            row = {"task": task, "metric": metric, "recipe": name, "items": len(values)}
            difference = None if name == first else mean_with_interval(values - baseline)
            rows.append(row | {"score": mean_with_interval(values), "difference": difference})
    return TaskReport(os.fspath(model), about, rows)


def _token_bytes(llm: Engine) -> float:
    """Of decode's cache. A request of `max_context` tokens spreads any wide copies over them all."""
    setup, sizes = llm.decode_weights.setup, llm.sizes
    by_group = byte_counts.group_bytes_per_token(setup.config, setup.precision, nominal=True)
    return sum(
        size * min(most * sizes.page_size / sizes.max_context, 1) if group.copy else size
        for group, size, most in zip(
            setup.cache_groups, by_group, sizes.most_pages_held("decode"), strict=False
        )
    )


def _bits(weights: Weights, token_bytes: float) -> dict[str, float]:
    """For a value, on average. Activations count by the size of the matrices that they multiply."""
    config, precision = weights.setup.config, weights.setup.precision
    values, of_weights, of_activations = 0, 0.0, 0.0
    for tensor, matrix in weights.matrices():
        if tensor.is_quantised:
            values += (count := math.prod(tensor.shape))
            of_weights += 8 * tensor.format(config, precision).nominal_bytes(tensor.shape)
            of_activations += count * activation_bits(matrix.activations)
    cached = sum(math.prod(shape) for layer in config.layer_configs for shape in layer.cached.values())
    bits = {
        "weights": of_weights / values,
        "kv": 8 * token_bytes / cached,
        "activations": of_activations / values,
    }
    if config.recurrent_layers:
        of_state = sum(
            8 * precision.state_format(index, "state").nominal_bytes(layer.state["state"])
            for index, layer in enumerate(config.layer_configs)
            if layer.state
        )
        bits["state"] = of_state / byte_counts.state_values(config)
    return bits


def _describe(llm: Engine, before: Stats) -> dict[str, Any]:
    """What a recipe ran on, and what it saves in decode. An engine may have had other work `before`."""
    config, precision = llm.model.config, llm.decode_weights.setup.precision
    token_bytes = _token_bytes(llm)
    return {
        "bits": _bits(llm.decode_weights, token_bytes),
        "weight_bytes": byte_counts.weight_bytes(config, [precision], nominal=True),
        "kv_tokens_per_gib": int(2**30 / token_bytes),
        "state_bytes_per_request": byte_counts.slot_bytes(config, precision, nominal=True),
        "weight_bytes_are_nominal": any(f.is_nominal for f in byte_counts.matrix_formats(config, precision)),
        "kv_bytes_are_nominal": any(f.is_nominal for f in config.cached_formats(precision)),
        "state_bytes_are_nominal": any(f.is_nominal for f in byte_counts.state_formats(config, precision)),
        "saturated_values": llm.stats().saturated_values - before.saturated_values,
        "prefilled_tokens": llm.stats().prompt_tokens - before.prompt_tokens,
        "engine": llm.describe(),
    }
