"""Estimates with 95% intervals, each as its `mean`, `low` and `high`."""

import math
import statistics

import numpy as np

_RESAMPLES = 4000
_Z = statistics.NormalDist().inv_cdf(0.975)


def mean_with_interval(values: np.ndarray, block: int = 1) -> dict[str, float]:
    """Runs of `block` values are resampled together, for neighbours that are not independent."""
    return _bootstrap(values, np.ones(len(values), int), block) | {"mean": float(values.mean())}


def ratio_with_interval(values: np.ndarray, baseline: np.ndarray, block: int = 1) -> dict[str, float] | None:
    """Of two means over the same items. None if the baseline's could be zero."""
    if (np.add.reduceat(baseline, np.arange(0, len(baseline), block)) <= 0).any():
        return None
    return _bootstrap(values, baseline, block)


def fraction_with_interval(is_right: np.ndarray) -> dict[str, float]:
    """Wilson's interval. A bootstrap's has no width when every item is right."""
    count, right = len(is_right), int(is_right.sum())
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return {"mean": right / count, "low": max(centre - reach, 0.0), "high": min(centre + reach, 1.0)}


def paired_fraction_with_interval(is_right: np.ndarray, baseline: np.ndarray) -> dict[str, float]:
    """The difference, with Bonett and Price's interval, which has a width even if no item differs."""
    count, gained, lost = len(is_right), int((is_right & ~baseline).sum()), int((baseline & ~is_right).sum())
    gain, loss = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    centre = gain - loss
    reach = _Z * math.sqrt((gain + loss - centre**2) / (count + 2))
    low, high = max(centre - reach, -1.0), min(centre + reach, 1.0)
    return {"mean": (gained - lost) / count, "low": low, "high": high}


def _bootstrap(numerators: np.ndarray, denominators: np.ndarray, block: int) -> dict[str, float]:
    starts = np.arange(0, len(numerators), block)
    above, below = np.add.reduceat(numerators, starts), np.add.reduceat(denominators, starts)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(starts), size=len(starts)) for _ in range(_RESAMPLES))
    low, high = np.percentile([above[draw].sum() / below[draw].sum() for draw in draws], [2.5, 97.5])
    return {"mean": float(above.sum() / below.sum()), "low": float(low), "high": float(high)}
