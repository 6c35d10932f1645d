"""Tensors that a checkpoint holds in another shape: joined to others, padded, or with more axes."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mkd.checkpoint.families import naming_of
from mkd.checkpoint.packings import Reader
from mkd.checkpoint.tensor_files import FLOATS, TensorFiles
from mkd.config import DeltaAttention, ModelConfig
from mkd.errors import CheckpointError
from mkd.formats import Matrix
from mkd.model.inventory import Tensor

# Those that may be one stored tensor, in the order of its rows.
JOINED = (("expert_gate", "expert_up"), ("delta_q", "delta_k", "delta_v"), ("q_conv", "k_conv", "v_conv"))
_ONE_ROW = ("_blocks_query", "shared_output_gate")  # of a linear module


class Piece(NamedTuple):
    """Where a tensor lies in the stored one: along a matrix's rows, or along a vector."""

    first: int
    end: int
    whole: int

    @classmethod
    def of(cls, tensor: Tensor, joined: Sequence[Tensor]) -> "Piece":
        sizes = [one.shape[0 if one.role == "vector" else -2] for one in joined]
        index = joined.index(tensor)
        return cls(sum(sizes[:index]), sum(sizes[: index + 1]), sum(sizes))


def rows_of(name: str, read: Reader, piece: Piece) -> Reader:
    """Of a matrix or of each in a stack, with the codes and scales as they are."""

    def cut() -> Matrix:
        whole, arrays = read(), {}
        for field, stored in whole.weight_format.arrays.items():
            rows = slice(None)
            if stored.rows and (piece.first % stored.rows or piece.end % stored.rows):
                raise CheckpointError(f"tensor {name} has scales that span the rows of two of its matrices")
            if stored.rows:
                rows = slice(piece.first // stored.rows, piece.end // stored.rows)
            arrays[field] = whole.arrays[field][..., rows, :]
        return Matrix.of(whole.weight_format, arrays)

    return cut


def vector(files: TensorFiles, name: str, tensor: Tensor, piece: Piece, config: ModelConfig) -> Reader:
    """Flat, and in float32."""
    layer = config.layer_configs[tensor.layer or 0]
    shape = layer.attention
    stored_shape: tuple[int, ...] = (piece.whole,)
    if isinstance(shape, DeltaAttention) and tensor.name == "decay_log_rate":
        return _rates(files, name, shape)
    if isinstance(shape, DeltaAttention) and tensor.name.endswith("_conv"):
        stored_shape = (piece.whole // shape.conv_width, 1, shape.conv_width)
    elif layer.indexer and tensor.name == "index_pool_bias":
        stored_shape = (layer.indexer.pool, layer.indexer.head_dim)
    elif tensor.name.endswith(_ONE_ROW):
        stored_shape = (1, piece.whole)
    entry = files.take(name, stored_shape, ("I64", "I32") if tensor.name == "head_offsets" else FLOATS)
    is_gain = tensor.name.endswith("norm") and tensor.name != "delta_norm"
    is_offset = is_gain and naming_of(config).offsets_norms

    def read() -> Matrix:
        values = entry.read().ravel()[piece.first : piece.end].astype(np.float32)
        return Matrix(values + 1 if is_offset else values)  # type: ignore[arg-type]

    return read


def _rates(files: TensorFiles, name: str, shape: DeltaAttention) -> Reader:
    """One for each head. Kimi K3 pads them with zeros to a head's width."""
    entry = None
    if shape.key_dim > shape.heads:
        with contextlib.suppress(CheckpointError):
            entry = files.take(name, (shape.key_dim,), FLOATS)
    entry = entry or files.take(name, (shape.heads,), FLOATS, ignoring_unit_axes=True)

    def read() -> Matrix:
        rates, padding = np.split(entry.read().ravel().astype(np.float32), [shape.heads])
        if padding.any():
            raise CheckpointError(f"tensor {name} has more rates than the {shape.heads} heads of config.json")
        return Matrix(rates)  # type: ignore[arg-type]

    return read
