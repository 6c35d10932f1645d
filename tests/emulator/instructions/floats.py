"""Arithmetic on floats, and conversions. An approximate instruction is given the exact result, rounded."""

import ml_dtypes
import numpy as np

from tests.emulator.instructions.table import INTEGER, instruction
from tests.emulator.warp import DTYPES

_FLOAT = r"f32|f64|b?f16(?:x2)?"
_NARROW = rf"{_FLOAT}|e4m3x2|e5m2x2"

# NumPy rounds these as PTX does, so they can stay in their own type.
_EXACT = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs}
_EXACT |= {"min": np.fmin, "max": np.fmax, "min.NaN": np.minimum, "max.NaN": np.maximum}
_EXACT |= {"copysign": lambda sign, magnitude: np.copysign(magnitude, sign)}
_IN_FLOAT64 = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "cos": np.cos,
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction(rf"(?P<name>{'|'.join(_EXACT)})(?:\.rn)?\.(?P<type>{_FLOAT})")
def exact_arithmetic(warp, d, *sources, name, type):
    warp.write(d, _EXACT[name](*[warp.read(source, type) for source in sources]))


@instruction(
    rf"(?P<name>{'|'.join(_IN_FLOAT64)})\.(?P<rounding>rn|rz|rm|rp|approx|full)(?P<ftz>\.ftz)?"
    r"\.(?P<type>f32|b?f16(?:x2)?)"
)
def rounded_arithmetic(warp, d, *sources, name, rounding, ftz, type):
    values = [warp.read(source, type) for source in sources]
    if ftz:
        values = map(_without_subnormals, values)
    result = _rounded(_IN_FLOAT64[name](*[value.astype(np.float64) for value in values]), type, rounding)
    warp.write(d, _without_subnormals(result) if ftz else result)


@instruction(
    rf"cvt(?:\.(?P<rounding>r[nzmp]i?))?(?:\.(?P<limit>sat|satfinite))?\.(?P<to>{_NARROW})"
    rf"\.(?P<type>{_NARROW}|{INTEGER})"
)
def convert_to_float(warp, d, *sources, rounding, limit, to, type):
    """Of two sources, the first goes to the upper half."""
    value = np.array([warp.read(source, type) for source in reversed(sources)]).T.ravel().astype(np.float64)
    if rounding in _TO_INTEGER:
        value = _TO_INTEGER[rounding](value)
    if limit == "sat":
        value = np.fmin(np.fmax(value, 0), 1)
    elif limit == "satfinite":
        largest = float(ml_dtypes.finfo(DTYPES[to]).max)
        value = np.clip(value, -largest, largest)
    warp.write(d, _rounded(value, to, rounding))


@instruction(r"cvt\.(?P<rounding>r[nzmp]i)(?:\.sat)?\.(?P<to>[su](?:8|16|32))\.(?P<type>f32|f64|b?f16)")
def convert_to_integer(warp, d, a, *, rounding, to, type):
    value, limits = _TO_INTEGER[rounding](warp.read(a, type).astype(np.float64)), np.iinfo(DTYPES[to])
    warp.write_extended(d, np.clip(np.nan_to_num(value), limits.min, limits.max).astype(DTYPES[to]))


def _rounded(exact: np.ndarray, type: str, rounding: str | None) -> np.ndarray:
    nearest = exact.astype(DTYPES[type])
    if rounding not in ("rz", "rm", "rp"):
        return nearest
    goal = {"rz": 0, "rm": -np.inf, "rp": np.inf}[rounding]
    wide = nearest.astype(np.float64)
    went_past = np.abs(wide) > np.abs(exact) if rounding == "rz" else np.sign(exact - wide) == np.sign(goal)
    return np.where(went_past, np.nextafter(nearest, np.full_like(nearest, goal)), nearest)


def _without_subnormals(value: np.ndarray) -> np.ndarray:
    is_normal = np.abs(value) >= ml_dtypes.finfo(value.dtype).smallest_normal
    return value * is_normal.astype(value.dtype)  # a NaN and a zero's sign survive this
