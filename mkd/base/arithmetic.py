"""Whole-number arithmetic on sizes."""

from typing import Any


def ceil_div(size: Any, unit: int) -> Any:
    """How many units hold `size`, which may be an array."""
    return -(-size // unit)


def round_down(count: int, multiple: int) -> int:
    return count - count % multiple


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def buckets(smallest: int, largest: int) -> list[int]:
    """Powers of two times `smallest`, up to the first that holds `largest`."""
    return [smallest << power for power in range(((largest - 1) // smallest).bit_length() + 1)]


def bucket_for(size: int, sizes: list[int]) -> int:
    return next(bucket for bucket in sizes if bucket >= size)
