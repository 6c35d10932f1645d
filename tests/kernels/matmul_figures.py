"""The matmul table in docs/performance.md: `JAX_PLATFORMS=cpu python -m tests.kernels.matmul_figures`."""

import math

import jax

from pallas_kernels.matmul_fp8 import choose_fp8_tiling, fp8_matmul, grouped_fp8_matmul
from pallas_kernels.matmul_weight_only import choose_tiling, grouped_matmul, matmul
from pallas_kernels.row_tiles import STRIP_ROWS
from tests.kernels.compiling import compile_for
from tests.kernels.matmul_cases import abstract_operands

CASES = [
    (matmul, "int4-128", 1, (49280, 1024)),
    (matmul, "int4-32", 16, (18432, 7168)),
    (matmul, "int4-32", 4096, (18432, 7168)),
    (matmul, "nvfp4", 16, (18432, 7168)),
    (matmul, "fp8-128", 16, (12288, 6144)),
    (grouped_matmul, "int4-32", 8, (32, 512, 1024)),
    (grouped_matmul, "int4-128", 512, (128, 768, 2048)),
    (grouped_matmul, "int4-32", 8, (384, 2048, 7168)),
    (grouped_matmul, "fp8-128", 64, (256, 2048, 6144)),
    (grouped_matmul, "bf16", 8, (32, 512, 1024)),
    (fp8_matmul, "fp8-128", 4096, (12288, 6144)),
    (grouped_fp8_matmul, "fp8-128", 16384, (256, 2048, 6144)),
]


def byte_count(array):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(array))


def rounded_up(value, step):
    return math.ceil(value / step) * step


def minimum_and_moved_bytes(kernel, x, weights, scales):
    """Count device-memory traffic with rows spread evenly over the experts and repeated reads free."""
    (m, k), n = x.shape, weights.shape[-2]
    grouped, quantizes_x = weights.ndim == 3, kernel in (fp8_matmul, grouped_fp8_matmul)
    matrices = weights.shape[0] if grouped else 1
    used = min(m, matrices)
    minimum = (byte_count(weights) + byte_count(scales)) * used // matrices + byte_count(x) + 4 * m * n

    if quantizes_x:
        tiling, splits, row_bytes = choose_fp8_tiling(m, weights), 1, k + 4 * k // 128
    else:
        tiling, row_bytes = choose_tiling(m, weights), 2 * k
        steps = math.ceil(k / tiling.tile_k)
        splits = math.ceil(steps / math.ceil(steps / tiling.splits))

    moved = minimum
    read_rows = used * rounded_up(m / used, STRIP_ROWS)
    if grouped or quantizes_x or read_rows != m:
        arranged_rows = STRIP_ROWS * (used + (m - used) // STRIP_ROWS) if grouped else read_rows
        moved += (arranged_rows + read_rows) * row_bytes
    written_rows = used * rounded_up(m / used, tiling.tile_m) if grouped else rounded_up(m, tiling.tile_m)
    if grouped or splits > 1 or written_rows != m:
        moved += splits * (written_rows + m) * 4 * n
    return minimum, moved


if __name__ == "__main__":
    print(
        "| Kernel | Format | M | Weights | Registers | Spills | Shared KiB | Minimum MB | Moved / minimum |"
    )
    print("| --- " * 9 + "|")
    for kernel, weight_format, m, shape in CASES:
        operands = abstract_operands(weight_format, m, shape)
        (report,) = compile_for("h100", kernel, *operands).kernels
        minimum, moved = minimum_and_moved_bytes(kernel, *operands[:3])
        cells = [f"`{kernel.__name__}`", weight_format, m, " x ".join(map(str, shape))]
        cells += [report.registers, report.spill_bytes, round(report.shared_bytes / 1024)]
        cells += [f"{minimum / 1e6:.1f}", f"{moved / minimum:.2f}"]
        print("|", " | ".join(map(str, cells)), "|")
