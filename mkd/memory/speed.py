"""An estimate of a step's time: the sum of its launches, collectives, reads and arithmetic.

Nothing here was timed on a GPU. docs/planning.md has the fit and its errors.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mkd.base.arithmetic import ceil_div
from mkd.config import (
    AttentionResiduals,
    GroupedAttention,
    HyperConnections,
    LatentAttention,
    LayerConfig,
    ModelConfig,
    Phase,
    Precision,
)
from mkd.formats.kv import F32_KV
from mkd.formats.weights import Fp8
from mkd.memory import byte_counts
from mkd.memory.gpus import Gpu
from mkd.model.inventory import inventory
from mkd.phase.groups import CacheGroup, cache_groups
from mkd.phase.sharding import Split, follows_tokens


class Constants(NamedTuple):
    """What the estimate fits to published speeds."""

    launch_seconds: float
    fraction_of_peak: float  # that reading and arithmetic reach
    converting_layer_seconds: float  # for each layer whose cache is narrower than bfloat16
    converting_per_reading: float  # the time to convert such a cache, over the time to read it


# By least squares on the published Kimi K2.6 table alone; see paper_figs/estimates.py.
FITTED = Constants(2.69e-6, 1.0, 22.3e-6, 0.235)
# Assumed. That table has one count of GPUs, so it cannot tell a collective's latency from a launch's.
COLLECTIVE_SECONDS = 10e-6
PREFILL_CHUNK = 2048
PRODUCTS_A_STATE_VALUE = 4  # for each token: the decay, the key's read, the update and the query's read
# Rounding state after a token takes a float32 copy, which is written, read, written and read again.
_BYTES_TO_ROUND_A_VALUE = 4 * 4

# Rounded from `mkd bench launches`, without the collectives.
_LAUNCHES_A_LAYER = {"grouped": 18, "latent": 24, "recurrent": 32}
# More for each layer. The last is a guess.
_LAUNCHES_A_RESIDUAL = {type(None): 0, HyperConnections: 25, AttentionResiduals: 10}
_LAUNCHES_TO_ROUND_STATE = 5  # for each token of a row, in each layer
_LAUNCHES_TO_SPLIT = 3
_LAUNCHES_A_WIDE_COPY = 4
_LAUNCHES_A_STEP = 100
_LAUNCHES_AN_INDEXER = {False: 8, True: 19}  # at long contexts, by whether the cache is split
_LAUNCHES_TO_POOL_KEYS = 5


class Work(NamedTuple):
    """What one step asks of one GPU. The seconds are at the GPU's peak rates."""

    launches: int
    collectives: int
    sending_seconds: float
    reading_seconds: float  # and writing recurrent state
    arithmetic_seconds: float
    converting_layers: int
    narrow_reading_seconds: float  # the part of `reading_seconds` that is such layers' cache

    def seconds(self, constants: Constants = FITTED) -> float:
        return (
            self.launches * constants.launch_seconds
            + self.collectives * COLLECTIVE_SECONDS
            + self.sending_seconds
            + (self.reading_seconds + self.arithmetic_seconds) / constants.fraction_of_peak
            + self.converting_layers * constants.converting_layer_seconds
            + self.narrow_reading_seconds * constants.converting_per_reading
        )


def _mean_seen(prompt: int, window: int | None) -> int:
    """By a prompt's tokens. Those that fill the first window see half of it, and the rest all of it."""
    span = min(prompt, window or prompt)
    return math.ceil(span - span * span / (2 * prompt))


@dataclass(frozen=True)
class Replica:
    """GPUs that hold one copy of a model, for one phase."""

    config: ModelConfig
    precision: Precision
    gpu: Gpu
    gpus: int
    token_ways: int = 1
    drafter: "Replica | None" = None  # on the same GPUs. It takes memory, and no estimate of speed counts it.

    @property
    def models(self) -> list["Replica"]:
        return [self, self.drafter] if self.drafter else [self]

    @functools.cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return cache_groups(self.config, self.precision)

    @property
    def slot_bytes(self) -> int:
        """On each GPU, of one request's recurrent state."""
        return byte_counts.slot_bytes(self.config, self.precision, self.gpus, nominal=True)

    @property
    def whole_slot_bytes(self) -> int:
        """Of one copy of it."""
        return byte_counts.slot_bytes(self.config, self.precision, nominal=True)

    def decode_step(self, rows: int, context: int, drafts: int = 0) -> Work:
        """`drafts` are further tokens, of all rows together."""
        placement = self.config, self.precision, self.gpus
        read = rows * byte_counts.cache_read(*placement, context, self.token_ways, nominal=True)
        seen = [min(context, layer.window or context) for layer in self.config.layer_configs]
        return self._work("decode", rows, rows + drafts, seen, read)

    def prefill_seconds(self, prompt: int) -> float:
        """In equal chunks, each of which costs as much as one of average tokens."""
        chunks = math.ceil(prompt / PREFILL_CHUNK)
        tokens = math.ceil(prompt / chunks)
        seen = [_mean_seen(prompt, layer.window) for layer in self.config.layer_configs]
        token_bytes = byte_counts.group_bytes_per_token(self.config, self.precision, self.gpus, nominal=True)
        read = sum(
            byte_counts.tokens_read(group, _mean_seen(prompt, group.window)) * size
            for group, size in zip(self.cache_groups, token_bytes, strict=True)
        )
        return chunks * self._work("prefill", 1, tokens, seen, read).seconds()

    def _work(self, phase: Phase, rows: int, tokens: int, seen: Sequence[int], cache_read: int) -> Work:
        """`seen` is, for each layer, how many tokens a query has in view."""
        config = self.config
        read = byte_counts.weights_read(config, self.precision, self.gpus, tokens, nominal=True)
        read += cache_read + self._state_moved(rows, tokens)
        operations = self._attention_operations(seen) + 2 * PRODUCTS_A_STATE_VALUE * self._state_values
        attention_seconds = tokens * operations / (self.gpu.bf16_tflops * 1e12)
        narrow = [self._narrow_bytes_a_token(layer) for layer in range(config.layers)]
        narrow_read = sum(size * self._attended(count) for size, count in zip(narrow, seen, strict=True))
        bandwidth = self.gpu.bandwidth_tb_s * 1e12
        collectives = 0 if self.gpus == 1 else 2 * config.layers
        if self.token_ways > 1:
            collectives += 2 * len(self._attending)
        return Work(
            launches=self._launches(ceil_div(tokens, rows)),
            collectives=collectives,
            sending_seconds=tokens * self._bytes_sent_a_token() / (self.gpu.link_gb_s * 1e9),
            reading_seconds=read / bandwidth,
            arithmetic_seconds=self._matmul_seconds(phase, rows, tokens) + attention_seconds,
            converting_layers=sum(size > 0 for size in narrow),
            narrow_reading_seconds=rows * narrow_read / bandwidth,
        )

    def _launches(self, tokens_a_row: int) -> int:
        config = self.config
        is_split = self.token_ways > 1
        a_layer = _LAUNCHES_A_LAYER["latent" if config.is_latent else "grouped"]
        if is_split:
            a_layer += _LAUNCHES_TO_SPLIT
        a_layer += _LAUNCHES_A_WIDE_COPY * len({group.copy for group in self.cache_groups if group.copy})
        a_recurrent_layer = _LAUNCHES_A_LAYER["recurrent"]
        if self.rounds_state:
            a_recurrent_layer += _LAUNCHES_TO_ROUND_STATE * tokens_a_row
        launches = _LAUNCHES_A_STEP
        for layer in config.layer_configs:
            launches += a_recurrent_layer if layer.state else a_layer
            launches += _LAUNCHES_A_RESIDUAL[type(layer.residual)]
            if layer.indexer:
                launches += _LAUNCHES_AN_INDEXER[is_split]
                launches += _LAUNCHES_TO_POOL_KEYS if layer.indexer.pool > 1 else 0
        return launches

    @functools.cached_property
    def _attending(self) -> list[LayerConfig]:
        return [layer for layer in self.config.layer_configs if layer.cached]

    @functools.cached_property
    def _state_values(self) -> int:
        """Of one request, on one GPU."""
        return byte_counts.state_values(self.config) // self.gpus

    @property
    def rounds_state(self) -> bool:
        return self.precision.state != F32_KV.name

    def _state_moved(self, rows: int, tokens: int) -> int:
        """Bytes. Float32 state is read and written once in a step, and a narrower one for every token."""
        if not self.rounds_state:
            return rows * 2 * self.slot_bytes
        return tokens * (2 * self.slot_bytes + _BYTES_TO_ROUND_A_VALUE * self._state_values)

    @property
    def _widths(self) -> int:
        """Of a head's query and its output together, as attention sees them."""
        shape = self._attending[0].attention
        if isinstance(shape, LatentAttention):
            return 2 * shape.kv_rank + shape.rope_dim
        assert isinstance(shape, GroupedAttention)
        return 2 * shape.head_dim

    def _matmul_seconds(self, phase: Phase, rows: int, tokens: int) -> float:
        config, gpu = self.config, self.gpu
        seconds = 0.0
        for tensor in inventory(config):
            if tensor.is_multiplied:
                uses: float = rows if (tensor.name, phase) == ("head", "prefill") else tokens
                if config.experts and tensor.is_expert:
                    uses *= config.experts.top_k / config.experts.count
                is_fp8 = phase == "prefill" and isinstance(tensor.format(config, self.precision), Fp8)
                tflops = gpu.fp8_tflops if is_fp8 and gpu.fp8_tflops else gpu.bf16_tflops
                shard = tensor.shard(config, self.precision, self.gpus)
                seconds += 2 * uses * math.prod(shard) / (tflops * 1e12)
        return seconds

    def _attended(self, seen: int) -> int:
        indexer = self._attending[0].indexer
        return min(seen, indexer.top_k) if indexer else seen

    def _attention_operations(self, seen: Sequence[int]) -> float:
        """For one token. A split cache has more heads over fewer tokens, which comes to the same."""
        config = self.config
        attended = scoring = 0
        for layer, count in zip(config.layer_configs, seen, strict=True):
            if layer.cached:
                attended += self._attended(count)
            if indexer := layer.indexer:
                scoring += indexer.heads * indexer.head_dim * (count // indexer.pool)
        return 2 * (config.heads / self.gpus * self._widths * attended + scoring)

    def _bytes_sent_a_token(self) -> float:
        """Two all-reduces a layer in bfloat16, and for a split cache its queries and outputs in float32."""
        config = self.config
        all_reduce = 2 * (self.gpus - 1) / self.gpus * config.hidden * 2
        exchange = (self.token_ways - 1) * config.heads / self.gpus * self._widths * 4
        return config.layers * 2 * all_reduce + len(self._attending) * exchange

    def _narrow_bytes_a_token(self, layer: int) -> float:
        """On one GPU, of the keys, values or latents that attention converts as it reads."""
        sizes = [
            (self.precision.cached_format(layer, name).nominal_bytes(shape), 2 * math.prod(shape))
            for name, shape in self.config.cached(layer).items()
            if follows_tokens(name)
        ]
        ways = Split(0, "kv").ways(self.config, self.gpus) * self.token_ways
        return sum(size for size, in_bfloat16 in sizes if size < in_bfloat16) / ways
