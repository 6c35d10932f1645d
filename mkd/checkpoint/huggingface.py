"""Checkpoints as Hugging Face publishes them.

Every tensor in the files is accounted for before any is read: used, skipped by name, or refused.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from mkd.checkpoint import pieces
from mkd.checkpoint.families import naming_of
from mkd.checkpoint.packings import Reader
from mkd.checkpoint.pieces import Piece
from mkd.checkpoint.published import Published
from mkd.checkpoint.quantization import Quantization
from mkd.checkpoint.source import derived_scales
from mkd.checkpoint.stacks import Stack, widened
from mkd.checkpoint.tensor_files import FLOATS, TensorFiles
from mkd.config import LatentAttention, ModelConfig, Mtp
from mkd.errors import CheckpointError
from mkd.formats import Matrix, WeightFormat
from mkd.model.identity import matrix_hash
from mkd.model.inventory import Tensor, inventory

_SAMPLED_VALUES = 1024
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")
# Vision, Qwen3.5's MTP layer, the reverse of EAGLE-3's d2t, frequencies that config.json already gives, and
# scales for activations, which mkd works out itself.
_SKIPPED = re.compile(
    r"(model\.)?(vision_tower|visual|mm_projector|mtp)\.|t2d$"
    r"|.*[._](rotary_emb\.inv_freq|q_scale|prob_scale|input_(scale|global_scale|zero_point))$"
)
_COPIES_IN_MTP = re.compile(r"\.(embed_tokens|shared_head\.head)\.")  # of its target's
# GPTQ gives every matrix a bias, and compressed-tensors may give KV scales a zero point.
_HARMLESS_IF_ZERO = re.compile(r".*\.(bias|[qkv]_zero_point)$")


class HuggingFaceSource:
    """A model's tensors, read from its safetensors files in whatever packing they have."""

    def __init__(
        self, paths: Iterable[Path], config: ModelConfig, quantization: Quantization, mtp_layers: int = 0
    ) -> None:
        """So many layers after the last are skipped. They are a model of their own."""
        self.config = config
        self._files = TensorFiles(paths)
        if isinstance(config.drafter, Mtp):
            bodies = naming_of(config).bodies
            for name in self._files.left():
                if not name.startswith(bodies) or _COPIES_IN_MTP.search(name):
                    self._files.skip(name)
        self._published = Published(config, quantization, self._files.dtypes())
        self._readers = {tensor: self._reader(tensor) for tensor in inventory(config)}
        self._hashes: dict[str, str] = {}  # by path, of the tensors that have been read
        stored_scales = self._kv_scales()
        self._refuse_leftovers(mtp_layers)
        self.kv_scales = derived_scales(config, stored_scales, lambda tensor: self._readers[tensor]())

    def fingerprint(self) -> bytes:
        for tensor in self._readers:
            if tensor.path not in self._hashes:
                self.read(tensor, [])
        return json.dumps(self._hashes, sort_keys=True).encode()

    def names_taken(self) -> list[str]:
        """Of the stored tensors that the model is made from."""
        return list(self._files.taken())

    def sample(self) -> bytes:
        """The start of each tensor and of each layer's first expert, by which older results name a model."""
        entries = sorted(one for one in self._files.taken().items() if not _LATER_EXPERT.search(one[0]))
        return b"".join(entry.read().ravel()[:_SAMPLED_VALUES].tobytes() for _, entry in entries)

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        matrix = self._readers[tensor]()
        if tensor.path not in self._hashes:
            self._hashes[tensor.path] = matrix_hash(matrix)
        return [matrix] * len(formats)

    def is_stored_by_expert(self, tensor: Tensor) -> bool:
        return isinstance(self._readers[tensor], Stack)

    def read_experts(self, tensor: Tensor, count: int) -> Iterator[Matrix]:
        stack = self._readers[tensor]
        assert isinstance(stack, Stack)
        self._hashes[tensor.path] = yield from stack.in_batches(count)

    def _reader(self, tensor: Tensor) -> Reader:
        name = self._published.name_of(tensor)
        if tensor.role == "vector":
            return pieces.vector(self._files, name, tensor, self._piece(tensor, name), self.config)
        if tensor.role == "absorbed":
            return self._absorbed(name, tensor)
        if "{}" in name:
            experts = [self._matrix(name.format(index), tensor.shape[1:]) for index in range(tensor.shape[0])]
            return Stack(experts)
        if (piece := self._piece(tensor, name)).whole > tensor.shape[-2]:
            whole = self._matrix(name, (*tensor.shape[:-2], piece.whole, tensor.shape[-1]))
            return pieces.rows_of(name, whole, piece)
        read = self._matrix(name, tensor.shape)
        is_held_wide = not tensor.is_quantised and self._published.packing_of(name)
        return (lambda: widened(read())) if is_held_wide else read

    def _piece(self, tensor: Tensor, name: str) -> Piece:
        names = next((names for names in pieces.JOINED if tensor.name in names), None)
        if not names:
            return Piece.of(tensor, [tensor])
        others = (one for one in inventory(self.config) if one.layer == tensor.layer and one.name in names)
        return Piece.of(tensor, [one for one in others if self._published.name_of(one) == name])

    def _absorbed(self, name: str, tensor: Tensor) -> Reader:
        """One half of the KV up-projection, by head. Scale blocks straddle heads, so it is dequantised."""
        shape = self.config.layer_configs[tensor.layer or 0].attention
        assert isinstance(shape, LatentAttention)
        read = self._matrix(name, (self.config.heads * (shape.nope_dim + shape.value_dim), shape.kv_rank))

        def cut() -> Matrix:
            stored = read()
            whole = stored.codes if stored.format in ("f32", "bf16") else stored.dequantize()
            heads = np.asarray(whole).reshape(self.config.heads, -1, shape.kv_rank)
            keys, values = np.split(heads, [shape.nope_dim], axis=1)
            half = keys.swapaxes(1, 2) if tensor.name == "k_up" else values
            return _unquantised(np.ascontiguousarray(half).astype(np.float32))

        return cut

    def _matrix(self, name: str, shape: tuple[int, ...]) -> Reader:
        if packing := self._published.packing_of(name):
            return packing.reader(self._files, name, shape)
        entry = self._files.take(name, shape, FLOATS)
        return lambda: _unquantised(entry.read())

    def _kv_scales(self) -> dict[str, float]:
        stored = re.compile(r".*layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale")
        # A latent is both key and value, so it has one scale: the key's.
        names = {"k": ("keys", "latents"), "v": ("values",), "kv": ("keys", "values", "latents")}
        scales: dict[str, float] = {}
        first = self.config.drafter.target_layers if isinstance(self.config.drafter, Mtp) else 0
        for name in self._files.left():
            if (match := stored.fullmatch(name)) and (layer := int(match[1]) - first) < self.config.layers:
                scale = float(self._files.take(name, (1,), FLOATS, ignoring_unit_axes=True).read().item())
                if not 0 < scale < np.inf:
                    raise CheckpointError(f"tensor {name} is {scale}, but a KV scale must be positive")
                cached = self.config.cached(layer)
                scales |= {f"{layer}.{one}": scale for one in names[match[2]] if one in cached}
        return scales

    def _refuse_leftovers(self, mtp_layers: int) -> None:
        layers = range(self.config.layers, self.config.layers + mtp_layers)
        bodies = naming_of(self.config).bodies
        skipped = tuple(f"{body}layers.{layer}." for body in bodies for layer in layers)
        for name in self._files.left():
            if name.startswith(skipped) or _SKIPPED.match(name):
                continue
            if not (_HARMLESS_IF_ZERO.match(name) and self._files.take_if_zero(name)):
                raise CheckpointError(f"tensor {name} has no place in the model that config.json describes")


def _unquantised(values: np.ndarray) -> Matrix:
    if values.dtype == ml_dtypes.bfloat16:
        return Matrix(values, format="bf16")  # type: ignore[arg-type]
    return Matrix(values.astype(np.float32, copy=False))  # type: ignore[arg-type]
