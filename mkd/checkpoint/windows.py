"""Each layer's sliding window from config.json, whose keys transformers reads differently for each family."""

from collections.abc import Sequence
from typing import Literal

from mkd.checkpoint.fields import Fields
from mkd.checkpoint.recurrent import LINEAR
from mkd.checkpoint.rope import has_rope_by_layer_type, stretched_positions
from mkd.errors import CheckpointError, warn_once

# Which layers have the window. "listed" is those that `layer_types` names, if it is there. If it is not,
# they are all layers, or those from `max_window_layers` on.
WindowedLayers = Literal["none", "all", "listed or all", "listed or upper"]

_SLIDING = "sliding_attention"
_FULL = ("full_attention", "attention")
_SPARSE = ("indexed_attention", "deepseek_sparse_attention")


def positions_and_windows(
    config: Fields, rotation: Fields, rule: WindowedLayers, has_switch: bool, is_sparse: bool, is_hybrid: bool
) -> tuple[int, list[int | None]]:
    """The longest context, and each layer's window. One that spans that context never slides, and is None.

    `has_switch` says whether transformers reads `use_sliding_window` for this family.
    """
    known = (_SLIDING, *_FULL, *(_SPARSE if is_sparse else ()), *([LINEAR] if is_hybrid else ()))
    if unknown := [kind for kind in config.texts("layer_types") if kind not in known]:
        raise CheckpointError(f"config.json's layer_types has {unknown[0]}, which mkd does not support")
    layers, stated = config.integer("num_hidden_layers"), config.integer("max_position_embeddings")
    positions = max(stated, stretched_positions(rotation))
    window = _window(config, rule, has_switch, positions)
    if window is None and _SLIDING in config.texts("layer_types"):
        cause = "sliding_window is not set"
        if not config.flag("use_sliding_window", not has_switch):
            cause = "use_sliding_window is false"
        raise CheckpointError(f"config.json's layer_types has {_SLIDING}, but {cause}")
    if window is None or window >= positions:
        return positions, [None] * layers
    if window >= stated and not has_switch:  # it was not meant to slide, so YaRN stretches only that far
        return window, [None] * layers
    sliding = _sliding_layers(config, rule, layers)
    if sliding and has_rope_by_layer_type(config) and not config.texts("layer_types"):
        raise CheckpointError("config.json has a sliding_window and a RoPE by layer type, but no layer_types")
    return positions, [window if layer in sliding else None for layer in range(layers)]


def _window(config: Fields, rule: WindowedLayers, has_switch: bool, positions: int) -> int | None:
    window = config.get("sliding_window")
    if window is None:
        return None
    if config.flag("use_sliding_window", not has_switch):
        return config.integer("sliding_window")
    if rule != "none" and not has_switch and isinstance(window, int) and window < positions:
        warn_once(
            f"config.json turns its sliding_window of {window} off with use_sliding_window, which mkd obeys "
            f"and transformers ignores for {config.get('model_type')}; remove one of the two keys"
        )
    return None


def _sliding_layers(config: Fields, rule: WindowedLayers, layers: int) -> Sequence[int]:
    # Where transformers' masks ignore one of these keys, its cache still obeys it, so it has no one answer.
    family, kinds = config.get("model_type"), config.texts("layer_types")
    if rule == "none":
        raise CheckpointError(
            f"config.json has a sliding_window of {config.get('sliding_window')}, but {family} models have "
            "no window; remove the key to attend to every token"
        )
    if not kinds:
        return range(config.integer("max_window_layers", low=0) if rule == "listed or upper" else 0, layers)
    if len(kinds) != layers:
        raise CheckpointError(f"config.json's layer_types has {len(kinds)} entries for {layers} layers")
    if rule == "all" and set(kinds) != {_SLIDING}:
        raise CheckpointError(
            f"config.json's layer_types has layers with no window, but every layer of a {family} model "
            "has its sliding_window; remove the key that is wrong"
        )
    return [layer for layer, kind in enumerate(kinds) if kind == _SLIDING]
