"""Whole-number arithmetic on sizes."""

from typing import Any


def ceil_div(size: Any, unit: int) -> Any:
    """How many units hold `size`, which may be an array."""
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
