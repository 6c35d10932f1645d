"""Runs the PTX that Mosaic GPU compiles, in NumPy. docs/kernels.md says what that shows.

It follows the PTX manual, and has never been compared with a GPU. In reading order:

    kernel.py        a launch: each block in turn, and in a block each warp alone until it must wait
    ptx.py           text to statements
    host.py          the host code that gives a launch its grid, parameters and tensor maps
    warp.py          32 lanes' registers, and branches
    memory.py        global and shared memory, with their bounds and races
    barriers.py      what orders one warp's work before another's
    instructions/    one function for each form of instruction

Nothing here imports JAX. `tests.kernels.emulation` makes JAX send its kernels here.
"""

from tests.emulator.errors import KernelFault, NotEmulated
from tests.emulator.kernel import Kernel

__all__ = ["Kernel", "KernelFault", "NotEmulated"]
