"""The GPUs that the planner knows, and those that users describe."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mkd.base import validate
from mkd.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU as the planner sees it. Rates are a data sheet's peaks, without sparsity."""

    name: str = "custom"
    memory: Any  # bytes, which may be given as text such as "96GiB"
    bandwidth_tb_s: float
    bf16_tflops: float
    link_gb_s: float  # to the other GPUs, in each direction
    fp8_tflops: float | None = None  # None if it has no FP8 arithmetic

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or len(self.name.strip().splitlines()) != 1:
            raise OptionError(f"a device's name must be one line of text, not {self.name!r}")
        object.__setattr__(self, "memory", validate.byte_size("memory", self.memory))
        # These bounds catch a figure that was given in another unit.
        if self.memory < 2**28:
            raise OptionError(f'memory is only {self.memory} bytes; give its unit, as in "96GiB"')
        validate.number("bandwidth_tb_s", self.bandwidth_tb_s, 0.01, 100)
        validate.number("bf16_tflops", self.bf16_tflops, 1, 1e5)
        validate.number("link_gb_s", self.link_gb_s, 1, 1e5)
        if self.fp8_tflops is not None:
            validate.number("fp8_tflops", self.fp8_tflops, 1, 1e5)


# The SXM parts, where there is a choice. Memory is what CUDA reports, which is a little less than nvidia-smi
# does. A GeForce's rates are for float32 sums, and cards without NVLink are linked by PCIe.
GPUS = {
    name: Gpu(
        name=name,
        memory=int(gib * 2**30),
        bandwidth_tb_s=hbm,
        bf16_tflops=bf16,
        fp8_tflops=fp8,
        link_gb_s=link,
    )
    for name, gib, hbm, bf16, fp8, link in [
        ("a100", 79.1, 2.039, 312, None, 300),
        ("l4", 21.9, 0.3, 121, 242, 32),
        ("rtx4090", 23.5, 1.008, 165.2, 330.3, 32),
        ("rtx5090", 31.3, 1.792, 209.5, 419, 64),
        ("h100", 79.1, 3.35, 989, 1979, 450),
        ("h200", 139.8, 4.8, 989, 1979, 450),
        ("b200", 178.35, 8.0, 2250, 4500, 900),
    ]
}
GpuChoice = str | os.PathLike[str] | Mapping[str, Any] | Gpu


def display_name(name: str) -> str:
    return name.upper() if name in GPUS else name


def gpu_of(device: GpuChoice) -> Gpu:
    """From a known name, the fields of a `Gpu`, or a TOML file of them."""
    if isinstance(device, Gpu):
        return device
    if isinstance(device, Mapping):
        fields = dataclasses.fields(Gpu)
        validate.known_names("property of a device", device, [field.name for field in fields])
        if lacking := [f.name for f in fields if f.default is dataclasses.MISSING and f.name not in device]:
            raise OptionError(f"the device's description lacks {', '.join(lacking)}")
        return Gpu(**device)
    if isinstance(device, str) and device.strip().lower() in GPUS:
        return GPUS[device.strip().lower()]
    if isinstance(device, str | os.PathLike) and (Path(device).suffix == ".toml" or Path(device).is_file()):
        return gpu_of({"name": Path(device).stem} | validate.read_toml(device))
    raise OptionError(
        f"device must be one of {', '.join(GPUS)}, or a .toml file that describes one, not {device!r}"
    )
