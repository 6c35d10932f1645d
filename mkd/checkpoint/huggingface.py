"""Checkpoints as Hugging Face publishes them: unquantised, block FP8, or compressed-tensors INT4.

Every tensor in the files is accounted for before any is read: used, skipped by name, or refused.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

from mkd.checkpoint.quantization import Quantization
from mkd.checkpoint.tensor_files import Entry, index_tensors
from mkd.config import LatentAttention, ModelConfig
from mkd.errors import CheckpointError
from mkd.formats import Matrix, WeightFormat
from mkd.formats.weights import Fp8, Int4
from mkd.model.inventory import Tensor, inventory

Reader = Callable[[], Matrix]

_FINGERPRINT_VALUES = 1024
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
_FLOATS = ("BF16", "F16", "F32")
_PROJECTIONS = ("gate", "up", "down")
_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "norm": "model.norm.weight",
    "head": "lm_head.weight",
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    **{name: f"self_attn.{name}_proj.weight" for name in "qkvo"},
    **{f"{name}_bias": f"self_attn.{name}_proj.bias" for name in "qkvo"},
    "q_norm": "self_attn.q_norm.weight",
    "k_norm": "self_attn.k_norm.weight",
    "q_down": "self_attn.q_a_proj.weight",
    "q_down_norm": "self_attn.q_a_layernorm.weight",
    "q_up": "self_attn.q_b_proj.weight",
    "kv_down": "self_attn.kv_a_proj_with_mqa.weight",
    "kv_down_norm": "self_attn.kv_a_layernorm.weight",
    "k_up": "self_attn.kv_b_proj.weight",
    "v_up": "self_attn.kv_b_proj.weight",
    "index_q": "self_attn.indexer.wq_b.weight",
    "index_k": "self_attn.indexer.wk.weight",
    "index_k_norm": "self_attn.indexer.k_norm.weight",
    "index_k_bias": "self_attn.indexer.k_norm.bias",
    "index_heads": "self_attn.indexer.weights_proj.weight",
    "router": "mlp.gate.weight",
    "router_bias": "mlp.gate.e_score_correction_bias",
    **{name: f"mlp.{name}_proj.weight" for name in _PROJECTIONS},
    **{f"shared_{name}": f"mlp.shared_experts.{name}_proj.weight" for name in _PROJECTIONS},
    **{f"expert_{name}": f"mlp.experts.{{}}.{name}_proj.weight" for name in _PROJECTIONS},
}
_GRANITE_NAMES = _NAMES | {
    "router": "block_sparse_moe.router.layer.weight",
    "expert_gate": "block_sparse_moe.input_linear.weight",
    "expert_up": "block_sparse_moe.input_linear.weight",
    "expert_down": "block_sparse_moe.output_linear.weight",
}
# Vision, frequencies that config.json already gives, and scales for queries that mkd does not quantise.
_SKIPPED = re.compile(
    r"(model\.)?(vision_tower|mm_projector)\.|.*\.(rotary_emb\.inv_freq|q_scale|prob_scale)$"
)


class HuggingFaceSource:
    def __init__(
        self, paths: Iterable[Path], config: ModelConfig, quantization: Quantization, mtp_layers: int
    ) -> None:
        self.config = config
        self._quantization = quantization
        self._entries = index_tensors(paths)
        self._prefix = "language_model." if config.family == "kimi_k25" else ""
        self._used: set[str] = set()
        self._readers = {tensor: self._reader(tensor) for tensor in inventory(config)}
        self.kv_scales = self._kv_scales()
        self._refuse_leftovers(mtp_layers)

    def fingerprint(self) -> bytes:
        """The start of each tensor, with the first expert standing for its layer's."""
        names = sorted(name for name in self._used & self._entries.keys() if not _LATER_EXPERT.search(name))
        return b"".join(self._entries[name].read().ravel()[:_FINGERPRINT_VALUES].tobytes() for name in names)

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        return [self._readers[tensor]()] * len(formats)

    def _reader(self, tensor: Tensor) -> Reader:
        is_granite = self.config.family == "granitemoe"
        part = "embedding" if tensor.name == "head" and self.config.tied_head else tensor.name
        layer = "" if tensor.layer is None else f"model.layers.{tensor.layer}."
        name = self._prefix + layer + (_GRANITE_NAMES if is_granite else _NAMES)[part]
        if tensor.role == "vector":
            entry = self._entry(name, tensor.shape, _FLOATS)
            return lambda: Matrix(entry.read().astype(np.float32))  # type: ignore[arg-type]
        if tensor.role == "absorbed":
            return self._absorbed(name, tensor.name)
        if is_granite and tensor.name in ("expert_gate", "expert_up"):
            count, width, hidden = tensor.shape
            fused = self._entry(name, (count, 2 * width, hidden), _FLOATS)
            half = slice(width) if tensor.name == "expert_gate" else slice(width, None)
            return lambda: _unquantised(fused.read()[:, half])
        if "{}" not in name:
            return self._matrix(name, tensor.shape)
        experts = [self._matrix(name.format(index), tensor.shape[1:]) for index in range(tensor.shape[0])]
        return lambda: _stack(name, [read() for read in experts])

    def _absorbed(self, name: str, part: str) -> Reader:
        """One half of the KV up-projection, by head. Scale blocks straddle heads, so it is dequantised."""
        shape = self.config.attention
        assert isinstance(shape, LatentAttention)
        read = self._matrix(name, (self.config.heads * (shape.nope_dim + shape.value_dim), shape.kv_rank))

        def cut() -> Matrix:
            heads = np.asarray(read().dequantize()).reshape(self.config.heads, -1, shape.kv_rank)
            keys, values = np.split(heads, [shape.nope_dim], axis=1)
            return _unquantised(keys.swapaxes(1, 2) if part == "k_up" else values)

        return cut

    def _matrix(self, name: str, shape: tuple[int, ...]) -> Reader:
        *leading, rows, columns = shape
        if self._quantization.format == "int4" and f"{name}_packed" in self._entries:
            group = self._quantization.group
            if columns % group:
                raise CheckpointError(f"tensor {name} has {columns} columns, which is no multiple of {group}")
            packed = self._entry(f"{name}_packed", (*leading, rows, columns // 8), ("I32",))
            scales = self._entry(f"{name}_scale", (*leading, rows, columns // group), _FLOATS)
            self._used.add(f"{name}_shape")
            return lambda: _int4(packed.read(), scales.read(), group)
        entry = self._entry(
            name, shape, (*_FLOATS, "F8_E4M3") if self._quantization.format == "fp8" else _FLOATS
        )
        if entry.dtype != "F8_E4M3":
            return lambda: _unquantised(entry.read())
        # Despite its name, this scale multiplies.
        scales = self._entry(f"{name}_scale_inv", Fp8().arrays["scales"].shape(shape), (*_FLOATS, "F8_E8M0"))
        return lambda: Matrix.of(Fp8(), {"codes": entry.read(), "scales": scales.read().astype(np.float32)})

    def _entry(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> Entry:
        entry = self._entries.get(name)
        if entry is None:
            raise CheckpointError(f"the checkpoint has no tensor {name}")
        if entry.shape != shape:
            raise CheckpointError(f"tensor {name} has shape {entry.shape}, but config.json implies {shape}")
        if entry.dtype not in dtypes:
            raise CheckpointError(f"tensor {name} has type {entry.dtype}, not {' or '.join(dtypes)}")
        self._used.add(name)
        return entry

    def _kv_scales(self) -> dict[str, float]:
        stored = re.compile(r".*layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale")
        # A latent is both key and value, so it has one scale: the key's.
        names = {"k": ("keys", "latents"), "v": ("values",), "kv": ("keys", "values", "latents")}
        scales: dict[str, float] = {}
        for name, entry in self._entries.items():
            if (match := stored.fullmatch(name)) and int(match[1]) < self.config.layers:
                scale = float(self._entry(name, (1,) if entry.shape else (), _FLOATS).read().item())
                if not 0 < scale < np.inf:
                    raise CheckpointError(f"tensor {name} is {scale}, but a KV scale must be positive")
                cached = self.config.cached(int(match[1]))
                scales |= {f"{match[1]}.{one}": scale for one in names[match[2]] if one in cached}
        return scales

    def _refuse_leftovers(self, mtp_layers: int) -> None:
        layers = range(self.config.layers, self.config.layers + mtp_layers)
        skipped = [f"{self._prefix}model.layers.{layer}." for layer in layers]
        if self.config.tied_head:
            skipped.append(self._prefix + _NAMES["head"])
        for name in self._entries:
            if name not in self._used and not name.startswith(tuple(skipped)) and not _SKIPPED.match(name):
                raise CheckpointError(f"tensor {name} has no place in the model that config.json describes")


def _unquantised(values: np.ndarray) -> Matrix:
    if values.dtype == ml_dtypes.bfloat16:
        return Matrix(values, format="bf16")  # type: ignore[arg-type]
    return Matrix(values.astype(np.float32, copy=False))  # type: ignore[arg-type]


def _int4(words: np.ndarray, scales: np.ndarray, group: int) -> Matrix:
    return Matrix.of(Int4(group), {"codes": words.view(np.uint8), "scales": _unquantised(scales).codes})


def _stack(name: str, experts: list[Matrix]) -> Matrix:
    if len({expert.format for expert in experts}) > 1:
        raise CheckpointError(f"the experts {name.format('*')} are not all stored in one format")
    return jax.tree.map(lambda *arrays: np.stack(arrays), *experts)
