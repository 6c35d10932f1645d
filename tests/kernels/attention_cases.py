"""Random page pools with NaN in every unused slot, and attention in NumPy float64 to compare with."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16

# Queries and weights are rounded once each: to 11 bits beside FP8 pages, and to 8 beside BF16 pages.
# The bound is two such roundings, relative to a query's largest output.
TOLERANCE = {FP8: 2 * 2.0**-11, BF16: 2 * 2.0**-8}


@dataclass
class Cache:
    """Pools of pages and each row's table, with attention over them in float64."""

    keys: np.ndarray  # [pages, kv_heads, 64, width]
    values: np.ndarray  # [pages, kv_heads, 64, value_width]; for latent pages, a view of `keys`
    table: np.ndarray  # [rows, width]

    @property
    def grouped(self):
        return self.keys, self.values.swapaxes(2, 3).copy(), self.table

    @property
    def latent(self):
        return self.keys, self.table

    def slots(self, row, length, windows=None):
        positions = np.arange(0 if windows is None else max(length - windows[row], 0), length)
        return self.table[row, positions // 64] * 64 + positions % 64

    def expire(self, window_starts):
        """Fill what lies before each row's window with NaN, as if other rows had reused it."""
        for row, start in enumerate(window_starts):
            slots = self.slots(row, max(start, 0))
            for pool in (self.keys, self.values):
                pool[slots // 64, :, slots % 64] = np.nan

    def attend(self, q, slots, scale):
        """One token's `[heads, width]` queries over the given slots."""
        if len(slots) == 0:
            return np.zeros((len(q), self.values.shape[-1]))
        keys, values = (pool[slots // 64, :, slots % 64].astype(float) for pool in (self.keys, self.values))
        grouped = q.astype(float).reshape(keys.shape[1], -1, q.shape[-1])
        logits = scale * grouped @ keys.transpose(1, 2, 0)
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        return (weights @ values.swapaxes(0, 1)).reshape(len(q), -1)

    def logsumexps(self, q, slots, scale):
        """For one KV head: the log of each head's sum of exponentials."""
        return np.logaddexp.reduce(
            scale * q.astype(float) @ self.keys[slots // 64, 0, slots % 64].astype(float).T, 1
        )

    def decode(self, q, lengths, scale, windows=None):
        return np.array([self.attend(q[r], self.slots(r, n, windows), scale) for r, n in enumerate(lengths)])

    def prefill(self, q, starts, counts, scale, windows=None):
        seen = np.where(
            np.arange(q.shape[1]) < counts[:, None], starts[:, None] + np.arange(q.shape[1]) + 1, 0
        )
        return np.array(
            [
                [self.attend(q[r, t], self.slots(r, n, windows), scale) for t, n in enumerate(seen[r])]
                for r in range(len(q))
            ]
        )


def random_cache(lengths, dtype, *, kv_heads=1, width, value_width=None):
    """Shuffled pages. Unused table entries name page 0, which is all NaN. `value_width` makes it latent."""
    rng = np.random.default_rng(0)
    needed = [-(-int(length) // 64) for length in lengths]
    free = iter(1 + rng.permutation(sum(needed)))
    table = np.zeros((len(lengths), max(needed) + 1), np.int32)
    keys, values = np.full((2, 1 + sum(needed), kv_heads, 64, width), np.nan, dtype)
    cache = Cache(keys, keys[..., :value_width] if value_width else values, table)
    for row, length in enumerate(lengths):
        table[row, : needed[row]] = [next(free) for _ in range(needed[row])]
        slots = cache.slots(row, length)
        for pool in (keys, values):
            # A mean that is not zero, so that a biased sum shows.
            pool[slots // 64, :, slots % 64] = rng.normal(0.5, 1, (length, kv_heads, width))
    return cache


def add_centre(cache, entries):
    """Return a random centre as `paged_attention` takes it, and add it to the cache's keys in float64."""
    rng = np.random.default_rng(2)
    _, kv_heads, _, head_dim = cache.keys.shape
    amplitudes = rng.normal(size=(kv_heads, head_dim)).astype(np.float32)
    phases, rates = rng.integers(-(2**31), 2**31, (2, kv_heads, head_dim), np.int32)
    cache.keys = cache.keys.astype(float)
    for page, entry in zip(cache.table.ravel(), entries.ravel(), strict=True):
        turns = phases[:, None] + (64.0 * entry + np.arange(64))[:, None] * rates[:, None]
        cache.keys[page] += amplitudes[:, None] * np.cos(turns * np.pi / 2**31)
    return entries, amplitudes, phases, rates


def random_queries(*shape, dtype=np.float32):
    return np.random.default_rng(1).normal(size=shape).astype(dtype)


def indices(*values):
    return np.array(values, np.int32)


def assert_matches(actual, expected, page_dtype, roundings=2):
    """Zeros must be exact, and NaN must appear exactly where it is expected."""
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    error = np.nan_to_num(np.abs(actual - expected)).max(axis=-1)
    allowed = TOLERANCE[page_dtype] * roundings / 2 * np.nan_to_num(np.abs(expected)).max(axis=-1)
    worst = np.unravel_index(np.argmax(error - allowed), error.shape)
    assert error[worst] <= allowed[worst], f"query {worst} is off by {error[worst]}, over {allowed[worst]}"
