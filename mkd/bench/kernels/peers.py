"""Other projects' kernels at the same sizes, on random data of their own. Only their time is taken.

Each name says where its operation differs from ours, such as BF16 values or no paging.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mkd.bench.kernels.cases import Attention, Kernel, Matmul
from mkd.bench.kernels.timing import Timer
from mkd.bench.kernels.workloads import PAGE_TOKENS, page_table, routing

# Makes fresh operands with (torch, device), and returns a call on them.
TorchPeer = Callable[[Any, Any, str], Callable[[], Any]]


def present(case: Kernel, timer: Timer, bytes_read: int) -> dict[str, Callable[[], float]]:
    """A function for each peer that returns its seconds."""
    peers: dict[str, Callable[[], float]] = {}
    in_torch: dict[str, TorchPeer] = {}
    if not isinstance(case, Matmul | Attention):
        return peers
    if isinstance(case, Attention):
        in_torch["torch SDPA, BF16, not paged"] = _attention
        if case.kind == "grouped" and not case.is_prefill:
            peers["JAX paged_attention, BF16"] = functools.partial(_jax_paged, case, timer, bytes_read)
    elif len(case.shape) == 3:
        in_torch["torch _grouped_mm, BF16, rows already sorted"] = _grouped
    else:
        in_torch["torch linear, BF16"] = _linear
        if case.format == "int4":
            in_torch["torch _weight_int4pack_mm"] = _int4
        elif case.activations == "fp8":
            in_torch["torch _scaled_mm, one scale, input already FP8"] = _fp8
    if importlib.util.find_spec("torch"):
        for name, peer in in_torch.items():
            peers[name] = functools.partial(_time_torch, peer, case, timer, bytes_read)
    return peers


def _jax_paged(case: Attention, timer: Timer, bytes_read: int) -> float:
    module = importlib.import_module("jax.experimental.pallas.ops.gpu.paged_attention")
    table, key = page_table(case), jax.random.key(0)
    q = jax.random.normal(key, (case.rows, case.heads, case.width), jnp.bfloat16)
    pages = jax.random.normal(key, (case.kv_heads, table.size, PAGE_TOKENS, case.width), jnp.bfloat16)
    splits = min(16, table.shape[1])
    attend = functools.partial(
        module.paged_attention, pages_per_compute_block=1, k_splits=splits, interpret=timer.rehearse
    )
    return timer.rotated(attend, (q, pages, pages, table, jnp.full(case.rows, case.context)), bytes_read)


def _time_torch(peer: TorchPeer, case: Matmul | Attention, timer: Timer, bytes_read: int) -> float:
    torch = importlib.import_module("torch")
    dispatches, per_dispatch = timer.rotation(bytes_read)
    calls = [peer(case, torch, "cpu" if timer.rehearse else "cuda") for _ in range(dispatches * per_dispatch)]
    if timer.rehearse:
        return timer.seconds(calls[0], lambda _: None)
    calls[0]()  # libraries cannot initialise while a graph is captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for call in calls:
            call()
    return timer.seconds(graph.replay, lambda _: torch.cuda.synchronize()) / len(calls)


def _normal(torch: Any, device: str, *shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _linear(case: Matmul, torch: Any, device: str) -> Callable[[], Any]:
    x, weights = _normal(torch, device, case.rows, case.shape[1]), _normal(torch, device, *case.shape)
    return lambda: torch.nn.functional.linear(x, weights)


def _int4(case: Matmul, torch: Any, device: str) -> Callable[[], Any]:
    n, k = case.shape
    x, scales_and_zeros = _normal(torch, device, case.rows, k), _normal(torch, device, k // 32, n, 2)
    if device == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 8)
        return lambda: torch._weight_int4pack_mm_for_cpu(x, packed, 32, scales_and_zeros)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    return lambda: torch._weight_int4pack_mm(x, packed, 32, scales_and_zeros)


def _fp8(case: Matmul, torch: Any, device: str) -> Callable[[], Any]:
    x = _normal(torch, device, case.rows, case.shape[1]).to(torch.float8_e4m3fn)
    weights, one = _normal(torch, device, *case.shape).to(torch.float8_e4m3fn), torch.ones((), device=device)
    return lambda: torch._scaled_mm(x, weights.T, one, one, out_dtype=torch.bfloat16)


def _grouped(case: Matmul, torch: Any, device: str) -> Callable[[], Any]:
    x, weights = _normal(torch, device, case.rows, case.shape[2]), _normal(torch, device, *case.shape)
    ends = np.bincount(routing(case), minlength=case.shape[0]).cumsum()
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    return lambda: torch._grouped_mm(x, weights.transpose(1, 2), offs=offsets)


def _attention(case: Attention, torch: Any, device: str) -> Callable[[], Any]:
    # In decode a group's heads pose as positions of one head, so that its keys are read once.
    heads, queries = (
        (case.heads, case.context) if case.is_prefill else (case.kv_heads, case.heads // case.kv_heads)
    )
    q = _normal(torch, device, case.rows, heads, queries, case.width)
    keys = _normal(torch, device, case.rows, case.kv_heads, case.context, case.width)
    values = torch.randn_like(keys) if case.kind == "grouped" else keys[..., : case.value_width]
    return lambda: torch.nn.functional.scaled_dot_product_attention(
        q, keys, values, is_causal=case.is_prefill, enable_gqa=heads != case.kv_heads
    )
