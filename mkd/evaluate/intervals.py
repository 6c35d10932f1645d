"""Means with 95% bootstrap intervals."""

import numpy as np

_RESAMPLES = 4000


def mean_with_interval(values: np.ndarray, block: int = 1) -> dict[str, float]:
    """Runs of `block` values are resampled together, for neighbours that are not independent."""
    starts = np.arange(0, len(values), block)
    sums, sizes = np.add.reduceat(values, starts), np.diff(starts, append=len(values))
    dice = np.random.default_rng(0)
    draws = (dice.integers(len(starts), size=len(starts)) for _ in range(_RESAMPLES))
    low, high = np.percentile([sums[draw].sum() / sizes[draw].sum() for draw in draws], [2.5, 97.5])
    return {"mean": float(values.mean()), "low": float(low), "high": float(high)}
