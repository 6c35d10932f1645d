"""What is measured, in parts that each fit one short lease of a GPU.

Kimi and GLM appear as one of eight devices sees them.
"""

import math
from dataclasses import dataclass
from typing import Literal

from mkd.bench import shapes

# An H100 also runs their kernels, which multiply with mma and copy with cp.async.
OLDER_CARDS = {"sm_89": (8, 9), "sm_80": (8, 0)}


@dataclass(frozen=True)
class Card:
    """The GPU's own limits: a large copy, and a large matmul."""

    copy_bytes: int = 1 << 30
    matmul_side: int = 8192


@dataclass(frozen=True)
class Matmul:
    """Rows times a quantised matrix, or each times its expert in a stack."""

    format: str
    rows: int
    shape: tuple[int, ...]  # [N, K], or [E, N, K]
    activations: str = "bf16"


@dataclass(frozen=True)
class Attention:
    """One of the attention kernels, over full contexts."""

    kind: Literal["grouped", "latent", "selected", "share"]
    format: str
    rows: int
    context: int  # tokens that each row attends to
    heads: int
    kv_heads: int = 1
    width: int = 576
    is_prefill: bool = False

    @property
    def value_width(self) -> int:
        return self.width if self.kind == "grouped" else self.width - 64


@dataclass(frozen=True)
class Experts:
    """A decode step's routed experts: gate, up and down."""

    format: str
    rows: int
    shape: tuple[int, int, int]  # [E, width, hidden]
    top_k: int = 8


@dataclass(frozen=True)
class Indexer:
    """The choice of each row's best tokens, for sparse attention."""

    rows: int
    context: int
    top_k: int = 2048
    heads: int = 32
    width: int = 128


@dataclass(frozen=True)
class FewRows:
    """A decode step's bfloat16 matrices."""

    rows: int
    shape: tuple[int, int]  # [N, K]


@dataclass(frozen=True)
class Norm:
    """The residual's addition, and the norm after it."""

    rows: int
    width: int


@dataclass(frozen=True)
class Routing:
    """The choice of each row's experts."""

    rows: int
    experts: int
    top_k: int = 8


@dataclass(frozen=True)
class Delta:
    """The gated delta rule, with each row's state updated in its slot."""

    rows: int
    tokens: int
    heads: int
    is_by_channel: bool = True
    is_chunked: bool = False
    width: int = 128


@dataclass(frozen=True)
class Steps:
    """Whole prefill and decode steps of an engine with random weights."""

    shape: shapes.Shape
    use_kernels: bool = True
    prompt: int = 2048  # also the context of each decoded row
    rows: tuple[int, ...] = (1, 32)
    steps: int = 64  # timed
    as_card: str | None = None  # of `OLDER_CARDS`, whose kernels it runs
    kv: str = "fp8"  # in decode


Kernel = Matmul | Attention | Experts | Indexer | FewRows | Norm | Routing | Delta
Case = Card | Kernel | Steps


def _one_of_eight(shape: shapes.Shape) -> shapes.Shape:
    split = ("num_attention_heads", "moe_intermediate_size", "vocab_size", "intermediate_size")
    return shapes.cut(shape, 2) | {name: shape[name] // 8 for name in split}


PARTS: dict[str, dict[str, Case]] = {
    "decode-attention": {
        "granite-fp8-32x4k": Attention("grouped", "fp8", 32, 4096, 16, 8, 64),
        "granite-bf16-32x4k": Attention("grouped", "bf16", 32, 4096, 16, 8, 64),
        "qwen3-fp8-32x4k": Attention("grouped", "fp8", 32, 4096, 32, 4, 128),
        "qwen3-bf16-32x4k": Attention("grouped", "bf16", 32, 4096, 32, 4, 128),
        "qwen3-int8-32x4k": Attention("grouped", "int8", 32, 4096, 32, 4, 128),
        "qwen3-int4-32x4k": Attention("grouped", "int4", 32, 4096, 32, 4, 128),
        "qwen3-fp8-1x128k": Attention("grouped", "fp8", 1, 131072, 32, 4, 128),
        "qwen3.5-fp8-32x4k": Attention("grouped", "fp8", 32, 4096, 16, 2, 256),
        "kimi-fp8-32x4k": Attention("latent", "fp8", 32, 4096, 8),
        "kimi-bf16-32x4k": Attention("latent", "bf16", 32, 4096, 8),
        "kimi-int8-32x4k": Attention("latent", "int8", 32, 4096, 8),
        "kimi-int4-32x4k": Attention("latent", "int4", 32, 4096, 8),
        "kimi-fp8-32x4k-64-heads": Attention("latent", "fp8", 32, 4096, 64),
        "kimi-fp8-32x4k-share": Attention("share", "fp8", 32, 4096, 64),
        "kimi-int4-32x4k-share": Attention("share", "int4", 32, 4096, 64),
        "glm-fp8-32x2k-selected": Attention("selected", "fp8", 32, 2048, 8),
        "glm-int4-32x2k-selected": Attention("selected", "int4", 32, 2048, 8),
    },
    "decode-matmul": {
        "dense-int4-1": Matmul("int4", 1, (18432, 7168)),
        "dense-int4-16": Matmul("int4", 16, (18432, 7168)),
        "dense-nvfp4-1": Matmul("nvfp4", 1, (18432, 7168)),
        "dense-fp8-16": Matmul("fp8", 16, (12288, 6144)),
        "kimi-bf16-32": FewRows(32, (2112, 7168)),
        "granite-head-fp8-1": Matmul("fp8", 1, (49280, 1024)),
        "granite-experts-int4-8": Matmul("int4", 8, (32, 512, 1024)),
        "qwen3-experts-int4-256": Matmul("int4", 256, (128, 768, 2048)),
        "kimi-experts-int4-32": Matmul("int4", 32, (48, 2048, 7168)),
        "glm-experts-fp8-32": Matmul("fp8", 32, (32, 2048, 6144)),
    },
    "decode-fused": {
        "granite-moe-1": Experts("int4", 1, (32, 512, 1024)),
        "qwen3-moe-int4-32": Experts("int4", 32, (128, 768, 2048)),
        "qwen3-moe-fp8-32": Experts("fp8", 32, (128, 768, 2048)),
        "kimi-moe-1": Experts("int4", 1, (384, 256, 7168)),
        "kimi-moe-32": Experts("int4", 32, (384, 256, 7168)),
        "glm-indexer-32x8k": Indexer(32, 8192),
        "glm-indexer-1x128k": Indexer(1, 131072),
        "kimi-norm-32": Norm(32, 7168),
        "kimi-routing-32": Routing(32, 384),
    },
    "prefill": {
        "dense-fp8-4096": Matmul("fp8", 4096, (12288, 6144), "fp8"),
        "dense-int4-4096": Matmul("int4", 4096, (18432, 7168)),
        "qwen3-experts-fp8-16384": Matmul("fp8", 16384, (128, 768, 2048), "fp8"),
        "glm-experts-fp8-16384": Matmul("fp8", 16384, (256, 512, 6144), "fp8"),
        "kimi-experts-int4-16384": Matmul("int4", 16384, (384, 512, 7168)),
        "granite-attention-2k": Attention("grouped", "bf16", 1, 2048, 16, 8, 64, is_prefill=True),
        "qwen3-attention-4k": Attention("grouped", "bf16", 1, 4096, 32, 4, 128, is_prefill=True),
        "qwen3.5-attention-4k": Attention("grouped", "bf16", 1, 4096, 16, 2, 256, is_prefill=True),
        "kimi-attention-2k": Attention("latent", "bf16", 1, 2048, 8, is_prefill=True),
    },
    "recurrent": {
        "kimi-linear-delta-1": Delta(1, 1, 32),
        "kimi-linear-delta-32": Delta(32, 1, 32),
        "kimi-linear-delta-32x4": Delta(32, 4, 32),
        "qwen3.5-delta-32": Delta(32, 1, 32, is_by_channel=False),
        "flash-delta-1": Delta(1, 1, 8),
        # The engine changes from one kernel to the other between these two lengths.
        "kimi-linear-delta-64": Delta(1, 64, 32),
        "kimi-linear-delta-64-chunked": Delta(1, 64, 32, is_chunked=True),
        "kimi-linear-delta-128": Delta(1, 128, 32),
        "kimi-linear-delta-128-chunked": Delta(1, 128, 32, is_chunked=True),
        "kimi-linear-delta-2k": Delta(1, 2048, 32, is_chunked=True),
        "qwen3.5-delta-2k": Delta(1, 2048, 32, is_by_channel=False, is_chunked=True),
        "flash-delta-2k": Delta(1, 2048, 8, is_chunked=True),
    },
    "steps": {
        "granite": Steps(shapes.GRANITE),
        "granite-as-sm_89": Steps(shapes.GRANITE, as_card="sm_89"),
        "granite-int4-kv": Steps(shapes.GRANITE, kv="int4"),
        "granite-xla": Steps(shapes.GRANITE, use_kernels=False),
    },
    "large-steps": {
        "qwen3-2-layers": Steps(shapes.cut(shapes.QWEN3_30B, 2)),
        "kimi-2-layers-one-of-8": Steps(_one_of_eight(shapes.KIMI_K2_6)),
        "glm-2-layers-one-of-8": Steps(_one_of_eight(shapes.GLM_5_2)),
    },
}

# Every path of the benchmark at a size that the interpreter can run.
REHEARSAL: dict[str, dict[str, Case]] = {
    "decode-attention": {
        "tiny-grouped": Attention("grouped", "fp8", 1, 128, 2, 1, 64),
        "tiny-latent": Attention("latent", "bf16", 1, 64, 2, 1, 128),
        "tiny-selected": Attention("selected", "int4", 1, 64, 2, 1, 128),
        "tiny-share": Attention("share", "fp8", 1, 64, 8, 1, 128),
    },
    "decode-matmul": {
        "tiny-few-rows": FewRows(2, (64, 128)),
        "tiny-dense-int4": Matmul("int4", 2, (64, 128)),
        "tiny-experts-fp8": Matmul("fp8", 3, (2, 64, 128)),
    },
    "decode-fused": {
        "tiny-moe": Experts("int4", 2, (3, 64, 64), top_k=2),
        "tiny-indexer": Indexer(1, 128, top_k=16, heads=8, width=64),
        "tiny-norm": Norm(2, 128),
        "tiny-routing": Routing(2, 16),
    },
    "prefill": {
        "tiny-dense-fp8": Matmul("fp8", 16, (128, 128), "fp8"),
        "tiny-grouped-prefill": Attention("grouped", "bf16", 1, 64, 2, 1, 64, is_prefill=True),
        "tiny-latent-prefill": Attention("latent", "bf16", 1, 64, 1, 1, 128, is_prefill=True),
    },
    "recurrent": {
        "tiny-delta": Delta(2, 2, 1, width=32),
        "tiny-delta-chunked": Delta(1, 64, 1, is_by_channel=False, is_chunked=True, width=64),
    },
    "steps": {"tiny-steps": Steps(shapes.TINY["grouped"], prompt=16, rows=(2,), steps=1)},
    "large-steps": {
        "tiny-steps-xla": Steps(shapes.TINY["sparse"], use_kernels=False, prompt=16, rows=(2,), steps=1)
    },
}


# The engine, then one case of each kernel with no other tilings or peers. The key is whether to rehearse.
OVERVIEW = {
    False: (
        *("granite", "qwen3-fp8-32x4k", "kimi-fp8-32x4k", "dense-int4-1", "granite-moe-1"),
        *("dense-fp8-4096", "qwen3-experts-fp8-16384", "qwen3-attention-4k", "kimi-attention-2k"),
        *("qwen3-experts-int4-256", "glm-fp8-32x2k-selected", "glm-indexer-32x8k", "kimi-fp8-32x4k-share"),
        *("kimi-bf16-32", "kimi-norm-32", "kimi-routing-32"),
    ),
    True: ("tiny-steps", "tiny-dense-int4"),
}


def memory_allowance(case: Case) -> int:
    """Bytes of the card to set aside for a case's process, CUDA's own included."""
    if isinstance(case, Steps):
        return 15 << 30  # an estimate; a test holds the other cases to what the compiler reports
    # Drawing and rounding take up to 32 bytes a value. Stacks are drawn by experts, and then widened whole.
    drawn = widened = 0
    if isinstance(case, Matmul | Experts | FewRows):
        drawn = math.prod(case.shape[-2:])
        widened = math.prod(case.shape) + case.rows * case.shape[-1]
    elif isinstance(case, Attention | Indexer):
        arrays = 2 * case.kv_heads if isinstance(case, Attention) and case.kind == "grouped" else 1
        drawn = widened = case.rows * case.context * case.width * arrays
    elif isinstance(case, Delta):
        drawn = case.rows * case.heads * case.width * (case.width + 4 * case.tokens)
    return (3 << 29) + 24 * drawn + 8 * widened


def find(name: str, rehearse: bool) -> Case:
    if name == "card":
        return Card(1 << 16, 64) if rehearse else Card()
    return next(part[name] for part in (REHEARSAL if rehearse else PARTS).values() if name in part)
