"""Mosaic GPU kernels for NVIDIA GPUs from Ampere on: arrays in, float32 out.

They need JAX 0.11.2 or later, and not mkd. Each is traced for the default device; see `cards`.
Each takes `interpret=True` to run on a CPU in the race-detecting interpreter. The layouts are in each
function's docstring, and in docs/kernels.md.
"""

from pallas_kernels.attention_decode import paged_attention
from pallas_kernels.attention_latent import (
    latent_attention,
    latent_prefill_attention,
    latent_share_attention,
    selected_attention,
)
from pallas_kernels.attention_prefill import prefill_attention
from pallas_kernels.delta_decode import delta_rule
from pallas_kernels.delta_prefill import chunked_delta_rule
from pallas_kernels.integer_pages import IntegerPages
from pallas_kernels.launch import Unsupported
from pallas_kernels.matmul_fp8 import fp8_matmul, grouped_fp8_matmul
from pallas_kernels.matmul_operands import arrange_codes, arrange_scales
from pallas_kernels.matmul_weight_only import grouped_matmul, matmul

__all__ = [
    "IntegerPages",
    "Unsupported",
    "arrange_codes",
    "arrange_scales",
    "chunked_delta_rule",
    "delta_rule",
    "fp8_matmul",
    "grouped_fp8_matmul",
    "grouped_matmul",
    "latent_attention",
    "latent_prefill_attention",
    "latent_share_attention",
    "matmul",
    "paged_attention",
    "prefill_attention",
    "selected_attention",
]
