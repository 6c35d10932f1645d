"""MTP layers and EAGLE-3 checkpoints, each as a model of one layer that follows its target's recipe."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mkd.base import validate
from mkd.base.interning import interned
from mkd.checkpoint import store
from mkd.checkpoint.families import FAMILIES, Family, parse_as, parse_config, text_section
from mkd.checkpoint.fields import Fields
from mkd.checkpoint.files import Location, read_json
from mkd.checkpoint.huggingface import HuggingFaceSource
from mkd.checkpoint.published import Published, read_quantization, with_variants
from mkd.checkpoint.random import RandomSource
from mkd.checkpoint.source import IdentifiedSource
from mkd.config import Eagle3, LatentAttention, ModelConfig, Mtp, Precision
from mkd.errors import CheckpointError
from mkd.model.inventory import inventory
from mkd.overrides import Choice, Overrides, matches
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import fold_mesh, token_ways

MTP_FOLDER, EAGLE3_FOLDER = "mtp", "eagle3"  # within a checkpoint that `mkd quantize` wrote


class DrafterCheckpoint(NamedTuple):
    """A drafter whose config has been read and checked."""

    config: ModelConfig
    open_source: Callable[[], IdentifiedSource]  # may download


def mtp_layers(raw: Mapping[str, Any]) -> int:
    text = Fields(text_section(raw))
    return text.integer("num_nextn_predict_layers", text.get("num_mtp_layers", 0), low=0)


def mtp_config(raw: Mapping[str, Any]) -> ModelConfig:
    """From its target's config.json. Of several such layers, the first makes every draft."""
    target = parse_config(raw)
    if target.recurrent_layers:
        raise CheckpointError(f"mkd runs no MTP layer of a {target.family} model; try draft='lookup'")
    if not names_mtp(raw):
        raise CheckpointError(
            f"this {target.family} model has no MTP layer; try 'lookup', or an EAGLE-3 checkpoint"
        )
    layer = target.layer_configs[-1]
    layer = dataclasses.replace(layer, feed_forward=target.experts or layer.feed_forward)
    if isinstance(layer.attention, LatentAttention):
        layer = dataclasses.replace(
            layer, attention=dataclasses.replace(layer.attention, reuses_selection=False)
        )
    shape = Mtp(target.layers, Fields(text_section(raw)).flag("index_share_for_mtp_iteration"))
    return dataclasses.replace(target, layer_configs=(layer,), tied_head=False, drafter=shape)


def random_mtp(raw: Mapping[str, Any], seed: int) -> DrafterCheckpoint:
    config = mtp_config(raw)
    return DrafterCheckpoint(config, lambda: RandomSource(config, seed + 1))


def has_mtp(location: Location) -> bool:
    """Many checkpoints keep the layer in config.json, and leave out its weights."""
    raw = read_json(location.folder / "config.json")
    if not names_mtp(raw):
        return False
    if store.is_store(location.folder):
        return (location.folder / MTP_FOLDER).exists()
    names = location.contents()
    if names is None:  # a repository of one file has no index
        location.weight_files()
        names = location.contents()
    return any(".eh_proj." in name for name in names or ())


def open_mtp(location: Location) -> DrafterCheckpoint:
    raw = read_json(location.folder / "config.json")
    config = mtp_config(raw)
    if not has_mtp(location):
        raise CheckpointError(f"{location.name} was saved without the MTP layer that its config.json names")
    if store.is_store(location.folder):
        return _stored(store.StoredSource(location.folder / MTP_FOLDER, config))
    return _published(config, raw, location)


def find_mtp(raw: Mapping[str, Any], location: Location) -> DrafterCheckpoint | None:
    """No file is read unless `raw`, its config.json, names such a layer."""
    return open_mtp(location) if names_mtp(raw) and has_mtp(location) else None


def is_eagle3(location: Location) -> bool:
    """Its `model_type` may be its target's, so only the architecture tells."""
    raw = read_json(location.folder / "config.json")
    names = [*Fields(raw).texts("architectures"), str(raw.get("speculators_model_type"))]
    return any("eagle3" in name.lower() for name in names)


def eagle3_config(location: Location, target: ModelConfig) -> ModelConfig:
    """It downloads no weights. Until they are here, it is taken to borrow what its config.json allows."""
    raw = read_json(location.folder / "config.json")
    layer = Fields(raw).section("transformer_layer_config") or raw
    is_speculators, nested = layer is not raw, Fields(Fields(raw).section("eagle_config"))
    settings = Fields({**Fields(raw).section("eagle_config"), **raw})
    Fields(layer).only("num_hidden_layers", 1)
    for name in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
        nested.only(name, True)
    nested.only("use_mtp_layernorm", False)
    if any("Deepseek" in name for name in Fields(raw).texts("architectures")):
        family = Family("latent", "none")
    else:
        family = FAMILIES["qwen3" if layer.get("model_type") == "qwen3" else "llama"]
    config = parse_as(family, "eagle3", layer)
    target_hidden = settings.integer("target_hidden_size", config.hidden)
    if (config.vocab, target_hidden) != (target.vocab, target.hidden):
        raise CheckpointError(
            f"{location.name} drafts for a model with {config.vocab} tokens and a width of {target_hidden}, "
            f"but this one has {target.vocab} and {target.hidden}"
        )
    head_rows = settings.integer("draft_vocab_size", config.vocab)
    names = _tensor_names(location)
    has_own = {
        "embedding": config.hidden != target.hidden or any("embed" in name for name in names),
        "head": head_rows != config.vocab or not names or any("head" in name for name in names),
    }
    if settings.flag("norm_before_fc") and settings.flag("fc_norm"):
        raise CheckpointError("config.json sets both norm_before_fc and fc_norm, which mkd does not support")
    shape = Eagle3(
        target.layers,
        target_hidden,
        _taps(raw, target.layers),
        head_rows,
        borrowed=tuple(name for name, is_own in has_own.items() if not is_own),
        norms_taps="together"
        if settings.flag("norm_before_fc")
        else "each"
        if settings.flag("fc_norm")
        else "no",
        norms_residual=settings.flag("norm_before_residual", is_speculators),
        feeds_back_normed=settings.flag("norm_output"),
    )
    return dataclasses.replace(config, tied_head=False, drafter=shape)


def open_eagle3(location: Location, target: ModelConfig) -> DrafterCheckpoint:
    config = eagle3_config(location, target)  # a drafter that does not fit is refused before it is fetched
    if store.is_store(location.folder):
        return _stored(store.StoredSource(location.folder, config))
    location.weight_files()
    return _published(eagle3_config(location, target), read_json(location.folder / "config.json"), location)


def drafter_precision(config: ModelConfig, target: ModelConfig, precision: Precision) -> Precision:
    """The target's, in which the drafter counts as the layer after the last."""
    rules, after_the_last = precision.rules, f"layers.{target.layers}"
    chosen: dict[str, Choice] = {}
    for pattern, choice in rules.items():
        for tensor in inventory(config):
            path = "head" if tensor.name == "head" else f"{after_the_last}.{tensor.name}"
            is_taken = tensor.is_multiplied and rules.as_weight_format(choice, precision.group)
            if is_taken and matches(pattern, path, only_by_name=not tensor.is_quantised):
                chosen.setdefault(tensor.path, choice)
        for name in config.cached(0):
            if rules.as_kv_format(choice) and matches(pattern, f"{after_the_last}.{name}"):
                chosen.setdefault(f"layers.0.{name}", choice)
    weights = precision.rest if target.experts and not config.experts else precision.weights
    assert weights is not None
    return dataclasses.replace(precision, weights=weights, overrides=Overrides(chosen.items(), rules.wide))


def drafter_ways(config: ModelConfig, devices: int, target_ways: int) -> int:
    """Its cache is split by tokens if its target's is, and its pages then divide as evenly."""
    ways = token_ways(config, devices, "tokens")
    return ways if target_ways % ways == 0 else 1


def drafter_setup(config: ModelConfig, target: Setup) -> Setup:
    """On the same devices, folded for its own KV heads."""
    return interned(
        Setup(
            config,
            target.phase,
            drafter_precision(config, target.config, target.precision),
            fold_mesh(list(target.mesh.devices.flat), config),
            target.backend,
            target.may_fall_back,
            token_ways=drafter_ways(config, target.mesh.size, target.token_ways),
        )
    )


def names_mtp(raw: Mapping[str, Any]) -> bool:
    """One that mkd runs."""
    if not mtp_layers(raw):
        return False
    family = FAMILIES[parse_config(raw).family]
    return family.router == "deepseek" and family.recurrence == "none"


def _taps(raw: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    name = "eagle_aux_hidden_state_layer_ids"
    ids = raw.get(name) or Fields(raw).section("eagle_config").get(name) or [2, layers // 2, layers - 3]
    if not isinstance(ids, list):
        raise CheckpointError(f"config.json's {name} must be a list of layers, not {ids!r}")
    taps = [validate.integer(f"each of {name}", one, 0, layers, CheckpointError) for one in ids]
    # Some trainers list, under eagle_config, the layers whose outputs are read. Those lists start at 1.
    counts_outputs = not raw.get(name) and taps[0] == 1 and max(taps) < layers
    return tuple(tap + counts_outputs for tap in taps)


def _tensor_names(location: Location) -> list[str]:
    """Empty, if they are not known yet."""
    if store.is_store(location.folder):
        return list(Fields(read_json(location.folder / store.MANIFEST)).section("tensors"))
    return list(location.contents() or ())


def _stored(source: store.StoredSource) -> DrafterCheckpoint:
    return DrafterCheckpoint(source.config, source.with_kv_scales)


def _published(config: ModelConfig, raw: Mapping[str, Any], location: Location) -> DrafterCheckpoint:
    quantization = read_quantization(raw, location)
    if quantization.packs_weights:
        config = with_variants(config, Published(config, quantization, location.contents()).formats())
    return DrafterCheckpoint(config, lambda: HuggingFaceSource(location.weight_files(), config, quantization))
