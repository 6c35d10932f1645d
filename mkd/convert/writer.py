"""An export's tensors, written a module at a time in a scheme that vLLM and SGLang take."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import safetensors.numpy

from mkd.checkpoint.families import FAMILIES
from mkd.checkpoint.files import SINGLE_WEIGHT_FILE, WEIGHT_INDEX
from mkd.checkpoint.names import module_of
from mkd.checkpoint.source import Source, convert
from mkd.checkpoint.staging import as_os_error
from mkd.config import Precision
from mkd.convert import engines
from mkd.convert.compressed import Scheme, compress, global_scale, has_one_scale_a_row, scheme_of
from mkd.errors import OptionError
from mkd.formats import Matrix, quantize
from mkd.formats.weights import Float, Fp8, Int8, Mxfp4, Nvfp4
from mkd.model.inventory import Tensor

_NARROW_FLOATS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
_FOR_A_QUANTISED_CACHE = ("key_centre", "key_balance")  # without one, they change no score

Matrices = Mapping[Tensor, Matrix]
SHARD_BYTES = 1 << 30  # which bounds memory


class Writer:
    """Writes an export's tensors.

    No weight changes its value. A matrix that the engines cannot take in its format is dequantised.
    """

    def __init__(self, source: Source, precision: Precision, config: Mapping[str, Any], folder: Path) -> None:
        self._source = source
        self._precision = precision
        self._files = _SafetensorsFiles(folder)
        self._naming = FAMILIES[config["model_type"]].naming
        self._dtype = _NARROW_FLOATS.get(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
        self._names_by_note: dict[str, dict[str, None]] = defaultdict(dict)
        self.schemes: dict[str, Scheme] = {}
        self.wide: list[str] = []

    @property
    def notes(self) -> list[str]:
        return [f"{', '.join(names)}: {note}" for note, names in self._names_by_note.items()]

    def write(self, module: engines.Module) -> None:
        first = module[0][0]
        if first.name in _FOR_A_QUANTISED_CACHE:
            return
        reason = engines.why_only_wide(first, first.format(self._source.config, self._precision))
        matrices = {
            tensor: matrix
            for joined in module
            for tensor, matrix in zip(joined, self._read(joined, is_joined=not reason), strict=True)
        }
        if all(isinstance(matrix.weight_format, Float) for matrix in matrices.values()):
            self._write_wide(matrices)
            return
        scheme = {} if reason else self._scheme(module, list(matrices.values()))
        if reason := reason or engines.why_no_kernel(module, scheme):
            self._note(list(matrices), f"dequantised to the same values, since {reason}")
            self._write_wide(matrices)
            return
        for joined in module:
            _require_one_global_scale(joined, matrices)
        if scheme["input_activations"]:
            self._note(list(matrices), "the engines round their inputs to FP8")
        if isinstance(matrices[first].weight_format, Mxfp4):
            self._note(list(matrices), "in MXFP4, for which the engines' loading rules were not checked")
        for tensor, matrix in matrices.items():
            self.schemes |= dict.fromkeys(self._targets(tensor), scheme)
            for suffix, array in compress(tensor.path, matrix, scheme).items():
                self._add(self._naming.as_linear(tensor) + suffix, array)

    def finish(self, has_fp8_cache: bool) -> None:
        if has_fp8_cache:
            self._write_kv_scales()
        self._files.finish()

    def _read(self, joined: engines.Fused, is_joined: bool) -> list[Matrix]:
        formats = [tensor.format(self._source.config, self._precision) for tensor in joined]
        stored = [self._source.read(one, [format])[0] for one, format in zip(joined, formats, strict=True)]
        are_rounded_here = all(
            isinstance(format, Nvfp4) and not format.can_adopt(one.weight_format)
            for format, one in zip(formats, stored, strict=True)
        )
        if is_joined and len(joined) > 1 and are_rounded_here:
            self._note(joined, "rounded with one NVFP4 scale for the matrices that the engines join")
            return _in_nvfp4_together(stored)
        return [jax.device_get(convert(*each)) for each in zip(joined, stored, formats, strict=True)]

    def _scheme(self, module: engines.Module, matrices: Sequence[Matrix]) -> Scheme:
        format = matrices[0].weight_format
        may_round = self._precision.activations == "auto"
        if isinstance(format, Fp8):
            keeps_blocks = format.rows > 1 and may_round and engines.fills_blocks(module, format.block)
            could_be_by_row = not keeps_blocks
        else:
            could_be_by_row = isinstance(format, Int8)
        by_row = could_be_by_row and all(map(has_one_scale_a_row, matrices))
        return scheme_of(matrices, by_row, may_round)

    def _write_wide(self, matrices: Matrices) -> None:
        """Tensors that share a name are halves of one."""
        by_name = defaultdict(list)
        for tensor in matrices:
            by_name[self._naming.candidates(tensor)[0]].append(tensor)
            if tensor.is_multiplied:
                self.wide += self._targets(tensor)
        for name, tensors in by_name.items():
            parts = [_values(matrices[tensor]) for tensor in tensors]
            if tensors[0].name == "k_up":  # each head's keys, and then its values
                values = np.concatenate([parts[0].swapaxes(1, 2), parts[1]], axis=1)
                values = values.reshape(-1, values.shape[2])
            else:
                values = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
            self._add(name, self._narrowed(values))

    def _narrowed(self, values: np.ndarray) -> np.ndarray:
        """In the model's own dtype, if that holds it exactly."""
        with np.errstate(over="ignore"):
            narrow = values.astype(self._dtype or values.dtype, copy=False)
        return narrow if narrow is values or np.array_equal(narrow.astype(np.float32), values) else values

    def _write_kv_scales(self) -> None:
        config, scales = self._source.config, self._source.kv_scales
        for layer in range(config.layers):
            for letter, name in {"k": "keys", "v": "values"}.items():
                parts = [name] if name in config.cached(layer) else ["latents", "rotary"]
                scale = max(
                    (scales[key] for part in parts if (key := f"{layer}.{part}") in scales), default=1
                )
                for ending in engines.kv_scale_names(config, letter):
                    self._add(f"model.layers.{layer}.self_attn.{ending}", np.array([scale], np.float32))

    def _targets(self, tensor: Tensor) -> list[str]:
        if tensor.name == "v_up":  # which is in k_up's module
            return []
        return list(engines.looked_up_as(module_of(self._naming.as_linear(tensor))))

    def _note(self, tensors: Sequence[Tensor], note: str) -> None:
        self._names_by_note[note] |= dict.fromkeys(tensor.name for tensor in tensors)

    def _add(self, name: str, array: np.ndarray) -> None:
        if "{}" not in name:
            self._files.add(name, array)
            return
        for expert, one in enumerate(array):
            self._files.add(name.format(expert), one)


def _values(matrix: Matrix) -> np.ndarray:
    return np.asarray(matrix.codes if isinstance(matrix.weight_format, Float) else matrix.dequantize())


def _in_nvfp4_together(stored: Sequence[Matrix]) -> list[Matrix]:
    """Rounded as one matrix, or as one for each expert, and then parted again."""
    if len(stored[0].shape) == 3:
        experts = [
            _in_nvfp4_together(jax.tree.map(lambda array, expert=expert: array[expert], stored))
            for expert in range(stored[0].shape[0])
        ]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *experts)
    whole = jax.device_get(quantize(jnp.concatenate([one.dequantize() for one in stored]), Nvfp4()))
    cuts = np.cumsum([one.shape[0] for one in stored[:-1]])
    parts = zip(np.split(whole.codes, cuts), np.split(whole.scales, cuts), strict=True)
    return [whole.replace(codes=codes, scales=scales) for codes, scales in parts]


def _require_one_global_scale(joined: engines.Fused, matrices: Matrices) -> None:
    first, *others = joined
    if not isinstance(matrices[first].weight_format, Nvfp4):
        return
    for other in others:
        if not np.array_equal(global_scale(matrices[first]), global_scale(matrices[other])):
            raise OptionError(
                f"vLLM and SGLang take one NVFP4 global scale for {first.path} and {other.path}, and this "
                "checkpoint has two; export the unquantised model, which is then rounded with one"
            )


class _SafetensorsFiles:
    """Writes tensors to files of a bounded size, named and indexed as transformers does it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, np.ndarray] = {}
        self._written: list[list[str]] = []
        self._pending_bytes = self._total_bytes = 0

    def add(self, name: str, array: np.ndarray) -> None:
        if self._pending and self._pending_bytes + array.nbytes > SHARD_BYTES:
            self._flush()
        self._pending[name] = np.ascontiguousarray(array)  # the library writes memory as it lies
        self._pending_bytes += array.nbytes

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        owners: dict[str, str] = {}
        for index, names in enumerate(self._written):
            file = SINGLE_WEIGHT_FILE if count == 1 else f"model-{index + 1:05d}-of-{count:05d}.safetensors"
            self._unnamed(index).rename(self._folder / file)
            owners |= dict.fromkeys(names, file)
        if count > 1:
            index_file = {"metadata": {"total_size": self._total_bytes}, "weight_map": owners}
            (self._folder / WEIGHT_INDEX).write_text(json.dumps(index_file, indent=2))

    def _unnamed(self, index: int) -> Path:
        return self._folder / f"{index}.shard"

    def _flush(self) -> None:
        path = self._unnamed(len(self._written))
        path.touch()
        mode = path.stat().st_mode  # the umask's; the library's own file could be read by its owner alone
        try:
            safetensors.numpy.save_file(self._pending, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise as_os_error(error) from None
        path.chmod(mode)
        self._written.append(list(self._pending))
        self._total_bytes += self._pending_bytes
        self._pending, self._pending_bytes = {}, 0
