"""`mkd.export`: the decode weights as a compressed-tensors folder, for other engines to load."""

import dataclasses
import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from mkd.base import jax_settings, validate
from mkd.base.progress import tracker
from mkd.checkpoint import ModelName, open_checkpoint
from mkd.checkpoint.families import FAMILIES, text_section
from mkd.checkpoint.files import Location, copy_metadata, pinned, read_json
from mkd.checkpoint.names import module_of
from mkd.checkpoint.source import Source, convert
from mkd.checkpoint.staging import folder_bytes, require_new, staged
from mkd.config import ModelConfig, Precision, parse_precision
from mkd.convert.compressed import compress, quantization_config
from mkd.convert.shards import Shards
from mkd.errors import MkdWarning, OptionError
from mkd.formats import Matrix
from mkd.formats.kv import FP8_KV, FloatKv
from mkd.formats.weights import BuiltIn, Float, OrderedUint4
from mkd.model.inventory import Tensor, check_overrides, inventory

_NARROW_FLOATS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
_FOR_AN_INTEGER_CACHE = ("key_centre", "key_balance")  # without one, they change no score


@dataclass(frozen=True)
class Exported:
    """What was written. It can stand wherever a path can."""

    path: Path
    bytes: int
    decode: Precision

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


@jax_settings.standalone
def export(
    model: ModelName,
    out: str | os.PathLike[str],
    *,
    decode: Precision | str | None = None,
    kv: str | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> Exported:
    """Write the decode weights, KV scales and tokenizer to the new folder `out`. Nothing there is replaced.

    `model` may be what `mkd.quantize` wrote, with its calibration. `kv` replaces the precision's cache alone.
    """
    out = Path(out).expanduser()
    require_new(out)
    location = Location(pinned(model, revision), validate.flag("progress", progress))
    checkpoint = open_checkpoint(location)
    precision = checkpoint.default_precisions[1] if decode is None else parse_precision("decode", decode)
    if kv is not None:
        precision = _with_kv(precision, kv, checkpoint.config)
    _require_exportable(checkpoint.config, precision)
    checkpoint.open_tokenizer()  # refuse a bad one before the slow part
    source, config = checkpoint.open_source(), _plain_config(read_json(location.folder / "config.json"))
    has_fp8_cache = FP8_KV in source.config.cached_formats(precision)
    with staged(out) as folder:
        writer = _Writer(source, precision, config, Shards(folder))
        for tensor in tracker("Exporting", progress)(inventory(source.config)):
            writer.write(tensor)
        writer.finish(has_fp8_cache)
        copy_metadata(location.folder, folder)
        (folder / "hf_quant_config.json").unlink(missing_ok=True)
        if writer.schemes or has_fp8_cache:
            config["quantization_config"] = quantization_config(writer.schemes, writer.wide, has_fp8_cache)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return Exported(out, folder_bytes(out), precision)


def _with_kv(precision: Precision, kv: str, config: ModelConfig) -> Precision:
    cached = {f"*.{name}": kv for layer in range(config.layers) for name in config.cached(layer)}
    others = {pattern: one for pattern, one in precision.overrides.items() if pattern not in cached}
    plain = dataclasses.replace(precision, kv=kv)
    is_enough = config.cached_formats(plain) == {plain.kv_format}
    return plain if is_enough else dataclasses.replace(plain, overrides=cached | others)


def _require_exportable(config: ModelConfig, precision: Precision) -> None:
    def refuse(what: str) -> OptionError:
        return OptionError(f"compressed-tensors cannot hold {what}")

    check_overrides(config, precision)
    for tensor in inventory(config):
        format = tensor.held_format(config, precision, 1)
        if not isinstance(format, BuiltIn):
            raise refuse(f"the format {format}, which {tensor.path} has")
        if isinstance(format, OrderedUint4):
            raise refuse(f"the activation order of {tensor.path}")
        if not tensor.is_quantised and not isinstance(format, Float):
            raise refuse(f"{tensor.path} in {format}, since it is no linear module of its own")
    caches = config.cached_formats(precision)
    if caches != {FP8_KV} and not all(isinstance(format, FloatKv) for format in caches):
        raise refuse(f"a cache in {' and '.join(sorted(map(str, caches)))}; choose kv fp8 or bf16")
    if caches == {FP8_KV} and config.has_key_balance:
        raise refuse("the centred keys to which these KV scales were fitted; choose kv bf16")
    if precision.activations not in ("auto", "f32", "bf16"):
        raise refuse(f"mkd's {precision.activations} activations; leave them to the engine that loads it")


def _plain_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """For what is written: the language model alone, with its own head, and with no code of its own."""
    config = dict(text_section(raw))
    if raw["model_type"] == "kimi_k25":
        config["model_type"] = "kimi_k2"
    for name in ("quantization_config", "compression_config", "auto_map", "transformers_weights"):
        config.pop(name, None)
    config |= {name: 0 for name in ("num_nextn_predict_layers", "num_mtp_layers") if name in config}
    return config | {"tie_word_embeddings": False}


class _Writer:
    """Takes tensors in the inventory's order."""

    def __init__(
        self, source: Source, precision: Precision, config: Mapping[str, Any], shards: Shards
    ) -> None:
        self._source, self._precision, self._shards = source, precision, shards
        self._naming = FAMILIES[config["model_type"]].naming
        self._dtype = _NARROW_FLOATS.get(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
        self._first_half = np.empty(0)  # of a tensor that mkd holds as two
        self.schemes: dict[str, dict[str, Any]] = {}
        self.wide: list[str] = []

    def write(self, tensor: Tensor) -> None:
        if tensor.name in _FOR_AN_INTEGER_CACHE:
            return
        config = self._source.config
        format = tensor.format(config, self._precision)
        matrix: Matrix = jax.device_get(convert(tensor, self._source.read(tensor, [format])[0], format))
        is_all_wide = all(isinstance(one.format(config, self._precision), Float) for one in tensor.siblings)
        name = self._naming.candidates(tensor)[0] if is_all_wide else self._naming.as_linear(tensor)
        if not isinstance(format, Float):
            self.schemes[module_of(name)], arrays = compress(tensor.path, matrix)
            for suffix, array in arrays.items():
                self._add(name + suffix, array)
            return
        values = np.asarray(matrix.codes)
        is_fused = tensor.is_expert and "{}" not in name
        if tensor.name == "k_up" or (is_fused and tensor.name == "expert_gate"):
            self._first_half = values
            return
        if tensor.name == "v_up":
            values = np.concatenate([self._first_half.swapaxes(1, 2), values], axis=1).reshape(
                -1, values.shape[2]
            )
        elif is_fused and tensor.name == "expert_up":
            values = np.concatenate([self._first_half, values], axis=1)
        if tensor.is_multiplied:
            self.wide.append(module_of(name))
        self._add(name, self._narrowed(values))

    def finish(self, has_fp8_cache: bool) -> None:
        if has_fp8_cache:
            self._write_kv_scales()
        self._shards.finish()

    def _write_kv_scales(self) -> None:
        scales, were_merged = self._source.kv_scales, False
        for layer in range(self._source.config.layers):
            own = {name: scales.get(f"{layer}.{name}", 1.0) for name in self._source.config.cached(layer)}
            if "latents" in own:
                parts = {own["latents"], scales.get(f"{layer}.rotary", own["latents"])}
                own, were_merged = (
                    dict.fromkeys(("keys", "values"), max(parts)),
                    were_merged or len(parts) > 1,
                )
            for name in ("keys", "values"):
                self._add(
                    f"model.layers.{layer}.self_attn.{name[0]}_scale", np.array([own[name]], np.float32)
                )
        if were_merged:
            warnings.warn(
                "compressed-tensors has one scale for a latent and its rotary part, so it has the larger; "
                "export with kv bf16 if the latents are much smaller",
                MkdWarning,
                stacklevel=2,
            )

    def _add(self, name: str, array: np.ndarray) -> None:
        if "{}" not in name:
            self._shards.add(name, array)
            return
        for expert, one in enumerate(array):
            self._shards.add(name.format(expert), one)

    def _narrowed(self, values: np.ndarray) -> np.ndarray:
        """In the model's own dtype, if that holds it exactly."""
        with np.errstate(over="ignore"):
            narrow = values.astype(self._dtype or values.dtype, copy=False)
        return narrow if narrow is values or np.array_equal(narrow.astype(np.float32), values) else values
