"""The one type that holds a matrix in any format."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from mkd.base import jax_settings
from mkd.errors import OptionError
from mkd.formats.conformance import check_declaration, check_round_trip
from mkd.formats.gradients import watching_for_gradients
from mkd.formats.interface import Arrays, WeightFormat
from mkd.formats.simulated import Simulated, SimulatedWeights
from mkd.formats.weights import F32, BuiltIn, Float, weight_format, with_block

_FIELDS = ("codes", "scales", "gain")


class Matrix(struct.PyTreeNode):
    """A matrix [N out, K in], or a stack of them. The built-in formats are `codes` times a scale per `block`.

    ======  ==================================================  ===================================
    format  codes                                               scales
    ======  ==================================================  ===================================
    f32     float32 [..., N, K]                                 None
    bf16    bfloat16 [..., N, K]                                None
    fp8     e4m3 bits, uint8 [..., N, K]                        float32, usually per 128 x 128
    int8    int8 [..., N, K]                                    bfloat16, usually per 1 x 128
    int4    q + 8, even column low, uint8 [..., N, K / 2]       bfloat16, per 1 x group
    uint4   q + its group's `zeros`, packed likewise            the same
    nvfp4   e2m1 bits, packed likewise                          e4m3 bits per 1 x 16, times `gain`
    mxfp4   the same                                            e8m0 bits per 1 x 32
    ======  ==================================================  ===================================

    A checkpoint may bring integer formats float16 or float32 scales, and uint4 an `order` of its columns.
    Blocks start at index 0 and the last may be short. The table holds while `layout` is "plain"; a
    backend may permute the same bytes for its kernels, and then names the layout and how to undo it.
    """

    codes: Array
    scales: Array | None = None
    format: str | WeightFormat = struct.field(pytree_node=False, default="f32")
    block: tuple[int, int] = struct.field(pytree_node=False, default=(1, 1))
    layout: str = struct.field(pytree_node=False, default="plain")
    # The `Backend` that multiplies by it. A name becomes that value when the matrix is put among weights.
    backend: Any = struct.field(pytree_node=False, default="xla")
    activations: str | Simulated = struct.field(pytree_node=False, default="f32")  # its input is rounded to
    gain: Array | None = None  # float32 [..., 1, 1]: NVFP4's one scale for each whole matrix
    extras: Arrays | None = None  # a format's arrays of other names
    undo_layout: Callable[["Matrix"], "Matrix"] | None = struct.field(pytree_node=False, default=None)
    # Only under `jax.grad`, from `quantize`: zeros [..., N, K], with the gradient that codes cannot have.
    gradient_path: Array | None = None
    order: Array | None = None  # int32 [..., 1, K]: stored column j is the matrix's column order[j]

    @classmethod
    def of(cls, format: WeightFormat, arrays: dict[str, Any]) -> "Matrix":
        """From what `format.encode` returned."""
        own = (*_FIELDS, "order") if isinstance(format, BuiltIn) else _FIELDS  # a user's "order" is theirs
        fields = {name: array for name, array in arrays.items() if name in own}
        fields["extras"] = {name: array for name, array in arrays.items() if name not in own} or None
        if isinstance(format, BuiltIn):
            return cls(**fields, format=format.name, block=format.block)
        return cls(**fields, format=format)

    @property
    def weight_format(self) -> WeightFormat:
        """`format` as a value, even if it is built in."""
        if isinstance(self.format, str):
            return with_block(self.format, self.block, self.arrays)
        return self.format

    @property
    def arrays(self) -> Arrays:
        named = {name: getattr(self, name) for name in (*_FIELDS, "order") if getattr(self, name) is not None}
        return named | (self.extras or {})

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.codes.shape
        return (*leading, self.weight_format.columns_in(columns))

    def __repr__(self) -> str:
        if not hasattr(self.codes, "shape"):  # a tree of something else, such as shardings
            return f"Matrix({self.format}, {self.arrays})"
        shape = " x ".join(map(str, self.shape))
        return f"<Matrix {shape}, {self.format} x {self.activations} activations on {self.backend}>"

    def plain(self) -> "Matrix":
        """The same matrix in the layout that its format describes."""
        if self.undo_layout is None:
            return self
        return self.undo_layout(self).replace(layout="plain", undo_layout=None)

    def dequantize(self) -> Array:
        """The float32 values."""
        return dequantize(self)


@jax_settings.traceable
def quantize(values: Array, format: str | WeightFormat | Simulated, group: int = 32) -> Matrix:
    """Round [..., N, K] to the nearest values that `format` can hold. A 4-bit group must divide K.

    Under `jax.grad`, the gradient of the matrix's values passes straight through to `values`.
    """
    format = _checked(format, group, np.shape(values))
    if isinstance(format, Float):
        return _encode(values, format)
    wants_gradient, has_returned = False, False

    def notice() -> None:
        nonlocal wants_gradient
        if has_returned:
            raise OptionError(
                "quantize was traced before jax.grad reached it, so its gradient would be zero; "
                "put jax.grad inside jax.jit, and call quantize outside any scan or checkpoint"
            )
        wants_gradient = True

    constant = watching_for_gradients(values, notice)
    if isinstance(format, SimulatedWeights) and format.differs_by_place:
        matrix = _encode(_by_expert(jnp.asarray(constant, jnp.float32), format.simulated), format.wide)
    else:
        matrix = _encode(constant, format)
    has_returned = True
    if not wants_gradient:
        return matrix
    return matrix.replace(gradient_path=(values - lax.stop_gradient(values)).astype(jnp.float32))


def _by_expert(values: Array, simulated: Simulated) -> Array:
    if values.ndim == 2:
        return simulated.rounded(values)
    stack = enumerate(values.reshape(-1, *values.shape[-2:]))
    return jnp.stack([simulated.rounded(one, expert) for expert, one in stack]).reshape(values.shape)


def _checked(choice: Any, group: int, shape: tuple[int, ...]) -> WeightFormat:
    if isinstance(choice, str):
        format: WeightFormat = weight_format(choice, group)
    elif isinstance(choice, Simulated) and not choice.is_applied_on_reading:
        format = SimulatedWeights(choice, F32)
    elif isinstance(choice, WeightFormat):
        format = choice
    else:
        raise OptionError(f"quantize takes a format's name, a Simulated or a WeightFormat, not {choice!r}")
    if isinstance(format, Float):
        return format
    if len(shape) < 2:
        raise OptionError(f"{format} holds matrices [..., N, K], and not values of shape {shape}")
    if not isinstance(format, BuiltIn) and not format.differs_by_place:
        check_declaration(format)
        format.require_whole_blocks(f"a matrix of shape {shape}", shape)
        check_round_trip(format, shape[-2:])
    return format


@functools.partial(jax.jit, static_argnums=1)
def _encode(values: Array, format: WeightFormat) -> Matrix:
    values, stack = values.astype(jnp.float32), values.shape[:-2]
    if isinstance(format, BuiltIn) or math.prod(stack) == 1:
        return Matrix.of(format.stored_as, format.encode(values))
    # One matrix at a time, so that a scale for the whole of it means what it says.
    arrays = lax.map(format.encode, values.reshape(-1, *values.shape[-2:]))
    return Matrix.of(format.stored_as, jax.tree.map(lambda a: a.reshape(*stack, *a.shape[1:]), arrays))


@jax_settings.traceable
@jax.jit
def dequantize(matrix: Matrix) -> Array:
    values = matrix.weight_format.decode(matrix.plain().arrays)
    return values if matrix.gradient_path is None else values + matrix.gradient_path
