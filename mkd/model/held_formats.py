"""The formats that weights really have, and a precision that says so. An edit may bring any format."""

import dataclasses
from collections.abc import Iterable, Mapping

from mkd.config import ModelConfig, Precision
from mkd.formats import Simulated, WeightFormat
from mkd.formats.simulated import SimulatedWeights
from mkd.formats.weights import F32, INT4_GROUPS, WEIGHT_FORMATS, BuiltIn, FourBit
from mkd.model.inventory import Tensor
from mkd.model.weights import Weights
from mkd.overrides import Choice, Overrides, matches

Formats = Mapping[Tensor, WeightFormat]


def held_formats(weights: Weights) -> Formats:
    """Of each matrix. One that is held as loading would hold it has the format that was asked for."""
    setup, formats = weights.setup, {}
    for tensor, matrix in weights.matrices():
        asked, held = tensor.format(setup.config, setup.precision), matrix.weight_format
        is_kept_wide = tensor.keeps_stored_width(asked) and held == F32
        is_as_loaded = is_kept_wide or held == tensor.held_format(*setup.placement).stored_as
        formats[tensor] = asked if is_as_loaded else held
    return formats


def held_precision(weights: Weights) -> Precision:
    return precision_with(weights.setup.precision, weights.setup.config, held_formats(weights))


def precision_with(base: Precision, config: ModelConfig, formats: Formats) -> Precision:
    """`base`, with the fields and overrides that give each matrix its format. The rest is unchanged."""

    def shared_choice(tensors: Iterable[Tensor]) -> Choice | None:
        choices = {_choice(formats[tensor], base.group) for tensor in tensors}
        return choices.pop() if len(choices) == 1 else None

    def differing() -> list[Tensor]:
        return [tensor for tensor, format in formats.items() if tensor.format(config, base) != format]

    for role in {tensor.role for tensor in differing() if tensor.is_quantised}:
        choice = shared_choice(tensor for tensor in formats if tensor.role == role)
        if choice in WEIGHT_FORMATS or isinstance(choice, WeightFormat):
            base = dataclasses.replace(base, **{role: choice})  # type: ignore[arg-type]
    added: dict[str, Choice] = {}
    changed = differing()
    for name in dict.fromkeys(tensor.name for tensor in changed):
        namesakes = [tensor for tensor in formats if tensor.name == name]
        if len(namesakes) > 1 and (choice := shared_choice(namesakes)):
            added[f"layers.*.{name}"] = choice
        else:
            added |= {one.path: _choice(formats[one], base.group) for one in changed if one.name == name}
    kept = [rule for rule in base.overrides.items() if rule[0] not in added]
    return _with_rules(base, [*added.items(), *kept]) if added else base


def without_own_formats(precision: Precision, config: ModelConfig) -> Precision:
    """With built-in formats of weights alone, as a base for `precision_with`. The cache is unchanged."""
    choices = {"weights": precision.weights, "rest": precision.rest}
    named = {field: _named_or_wide(choice) for field, choice in choices.items()}
    rules = [
        rule
        for rule in precision.overrides.items()
        if isinstance(rule[1], str) or _reaches_a_cache(rule, precision, config)
    ]
    return _with_rules(dataclasses.replace(precision, **named), rules)  # type: ignore[arg-type]


def with_weights_of(own: Precision, other: Precision, config: ModelConfig, formats: Formats) -> Precision:
    """`own`'s cache and activations, for matrices in `formats`, which `other` describes."""
    for_cache = {rule[0]: rule[1] for rule in own.overrides.items() if _reaches_a_cache(rule, own, config)}
    for_weights = [
        rule
        for rule in other.overrides.items()
        if rule[0] not in for_cache and not _reaches_a_cache(rule, other, config)
    ]
    base = dataclasses.replace(own, weights=other.weights, rest=other.rest, group=other.group)
    return precision_with(_with_rules(base, [*for_weights, *for_cache.items()]), config, formats)


def _choice(format: WeightFormat, group: int) -> Choice:
    """As a precision with this group spells it."""
    if isinstance(format, FourBit) and format.group != group:
        return f"{format}-{format.group}" if format.group in INT4_GROUPS else format
    return format.name if isinstance(format, BuiltIn) else format


def _named_or_wide(choice: Choice | None) -> str:
    if isinstance(choice, SimulatedWeights):
        return choice.wide.name
    return choice if isinstance(choice, str) else F32.name


def _with_rules(precision: Precision, rules: Iterable[tuple[str, Choice]]) -> Precision:
    overrides = dict(rules)
    has_simulated = any(isinstance(choice, Simulated) for choice in overrides.values())
    wide = precision.rules.wide if has_simulated else F32.name
    return dataclasses.replace(precision, overrides=Overrides(overrides.items(), wide))


def _reaches_a_cache(rule: tuple[str, Choice], precision: Precision, config: ModelConfig) -> bool:
    pattern, choice = rule
    paths = (f"layers.{layer}.{name}" for layer in range(config.layers) for name in config.cached(layer))
    return bool(precision.rules.as_kv_format(choice)) and any(matches(pattern, path) for path in paths)
