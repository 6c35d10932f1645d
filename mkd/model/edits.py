"""Checking the tensors that a user puts in place of a model's own. Kernels trust what they are given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mkd.errors import OptionError, first_line
from mkd.formats import Matrix, Simulated
from mkd.formats.activations import ROUNDINGS
from mkd.model.inventory import Tensor
from mkd.model.layer import Joined, Layer
from mkd.phase.phase_setup import Setup

_part = jax.jit(Joined.part, static_argnums=1)


def tensor_of(layer: Layer, name: str) -> Any:
    """`layer[name]`, with one compilation for all the layers in which it is joined alike."""
    held = layer.holder(name)
    return _part(held, name) if isinstance(held, Joined) else held


def checked(tensor: Tensor, value: Any, setup: Setup) -> Any:
    """`value` as the weights will hold it. Under `jit` or `grad`, only its shapes and dtypes are known."""
    if tensor.is_multiplied:
        _check_matrix(tensor, value, setup)
    else:
        _check_array(tensor, value, setup)
    if not has_data(value):
        return value if tensor.role != "vector" or value.dtype == jnp.float32 else value.astype(jnp.float32)
    with jax.core.eval_context():
        # A NumPy array is copied, or a later change to it would reach the model.
        value = jax.tree.map(lambda a: jnp.array(a) if isinstance(a, np.ndarray) else a, value)
        if not _is_finite(value, tensor.shape[0]):
            raise OptionError(f"{tensor.path} has values that are not finite")
        return value.astype(jnp.float32) if tensor.role == "vector" else value


def check_runnable(tensor: Tensor, layer: Layer, setup: Setup) -> None:
    """What an engine needs beyond what `mkd.forward` does."""
    value = tensor_of(layer, tensor.name) if tensor.name in layer else None
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise OptionError(f"{tensor.path} is being traced, and a model needs its values; use mkd.forward")
    checked(tensor, value, setup)
    if tensor.role == "vector" and value.dtype != jnp.float32:  # type: ignore[union-attr]
        raise OptionError(f"{tensor.path} must be float32, not {value.dtype}")  # type: ignore[union-attr]
    if tensor.is_expert:
        names = {layer.matrix_holding(one.name).backend for one in tensor.siblings}
        if len(names) > 1:
            raise OptionError(
                f"layer {tensor.layer}'s expert_gate, expert_up and expert_down must have one backend, not "
                f"{' and '.join(sorted(map(str, names)))}; replace all three, or give the new one the "
                "others' with matrix.replace(backend=...)"
            )


def has_data(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))


def on_host(value: Matrix | Array, mesh: Mesh) -> Matrix:
    """Whole and unquantised, from whichever devices and processes hold it."""
    values = value.dequantize() if isinstance(value, Matrix) else value
    if isinstance(values, Array) and not values.is_fully_addressable:
        values = jax.device_put(values, NamedSharding(mesh, PartitionSpec()))
    return Matrix(np.asarray(values))  # type: ignore[arg-type]


def _check_shape(tensor: Tensor, shape: tuple[int, ...], setup: Setup) -> None:
    held = tensor.held_shape(setup.mesh.size)
    if shape != held and (shape != tensor.shape or setup.mesh.size > 1):  # one device needs no padding
        raise OptionError(f"{tensor.path} must have shape {held}, not {shape}")


def _check_array(tensor: Tensor, value: Any, setup: Setup) -> None:
    if not isinstance(value, Array | np.ndarray | jax.ShapeDtypeStruct):
        raise OptionError(f"{tensor.path} must be an array, not {type(value).__name__}")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise OptionError(f"{tensor.path} must hold floats, not {value.dtype}")
    _check_shape(tensor, value.shape, setup)


def _check_matrix(tensor: Tensor, matrix: Any, setup: Setup) -> None:
    if not isinstance(matrix, Matrix):
        raise OptionError(
            f"{tensor.path} must be a Matrix, such as mkd.formats.quantize(values, 'f32'), "
            f"not {type(matrix).__name__}"
        )
    if not isinstance(matrix.activations, Simulated) and matrix.activations not in ROUNDINGS:
        raise OptionError(f"{tensor.path} has the unknown activations {matrix.activations!r}")
    try:
        plain = matrix if matrix.undo_layout is None else jax.eval_shape(Matrix.plain, matrix)
        shape = plain.shape
    except (TypeError, ValueError, AttributeError) as error:
        raise OptionError(
            f"the arrays of {tensor.path} do not fit its layout ({first_line(error)})"
        ) from None
    _check_shape(tensor, shape, setup)
    format = plain.weight_format
    if plain.arrays.keys() != format.arrays.keys():
        raise OptionError(f"{tensor.path} has the arrays {sorted(plain.arrays)}, not {sorted(format.arrays)}")
    shard = tensor.shard(*setup.placement) if setup.mesh.size > 1 else shape
    for name, wanted in format.abstract_in_shards(shape, shard).items():
        found, subject = plain.arrays[name], f"the {name} of {tensor.path} in {format}"
        if found.shape != wanted.shape:
            advice = "; each device's shard must be whole blocks" if shard != shape else ""
            raise OptionError(f"{subject} must have shape {wanted.shape}, not {found.shape}{advice}")
        takes_any_float = name != "codes" and jnp.issubdtype(wanted.dtype, jnp.floating)
        is_right = jnp.issubdtype(found.dtype, jnp.floating if takes_any_float else wanted.dtype)
        if not is_right and jax.dtypes.canonicalize_dtype(found.dtype) != wanted.dtype:
            raise OptionError(f"{subject} must be {wanted.dtype}, not {found.dtype}")
    format.for_shard(tensor.path, shape, shard)  # which raises if its blocks do not suit the shape


@jax.jit(static_argnums=1)
def _is_finite(value: Matrix | Array, rows: int) -> Array:
    """Rows past those are the vocabulary's padding."""
    return jnp.isfinite((value.dequantize() if isinstance(value, Matrix) else value)[:rows]).all()
