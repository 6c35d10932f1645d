"""A compiled kernel and its launches. Blocks run in turn, and each warp runs alone until it must wait."""

from collections.abc import Mapping, Sequence

import numpy as np

from tests.emulator import ptx
from tests.emulator.errors import KernelFault, NotEmulated
from tests.emulator.host import read_launch
from tests.emulator.instructions import decode
from tests.emulator.memory import SHARED_START, GlobalMemory, SharedMemory
from tests.emulator.warp import LANE, LANES, Block, Wait, Warp, unwritten


class Kernel:
    def __init__(self, ptx_text: str, host_llvm: str, buffer_count: int) -> None:
        """Raises `NotEmulated` for any instruction that is not known, even one that would never run."""
        program = ptx.parse(ptx_text)
        self.name, self.code = program.name.removesuffix("_mosaic_gpu_kernel"), decode(program)
        self.launch = read_launch(host_llvm, buffer_count, len(program.parameters))

        by_type = {type: unwritten(type) for type in set(program.registers.values())}
        symbols = dict.fromkeys(program.shared_symbols, SHARED_START)
        symbols |= zip(program.parameters, self.launch.parameters, strict=True)
        self.first_registers = {name: by_type[type] for name, type in program.registers.items()}
        self.first_registers |= {name: np.full(LANES, value, np.uint64) for name, value in symbols.items()}

    def run(
        self,
        inputs: Sequence[np.ndarray],
        output_bytes: Sequence[int],
        aliases: Mapping[int, int] | None = None,
    ) -> list[np.ndarray]:
        """Inputs and outputs are flat arrays of bytes."""
        memory = GlobalMemory(inputs, output_bytes, aliases or {})
        with np.errstate(all="ignore"):
            for number, place in enumerate(np.ndindex(self.launch.grid)):
                shared = SharedMemory(self.launch.shared_bytes, self.launch.threads // LANES)
                try:
                    self._run_block(Block(number, self.launch, memory, shared), place)
                except (KernelFault, NotEmulated) as error:
                    error.add_note(f"in block {number}, at {place} in the grid of {self.name}")
                    raise
        return memory.outputs

    def _run_block(self, block: Block, place: tuple[int, ...]) -> None:
        warps = [self._warp(block, index, place) for index in range(self.launch.threads // LANES)]
        # Races in global memory show only as wrong values, so blocks differ in which warp runs ahead.
        order = warps[::-1] if block.number % 2 else warps
        running = {warp: warp.run(self.code) for warp in order}
        waits: dict[Warp, Wait] = dict.fromkeys(order, lambda: True)
        while running:
            warp = next((warp for warp in running if waits[warp]()), None)
            if warp is None:
                raise KernelFault("\n".join(["a deadlock, with", *map(_whereabouts, running)]))
            try:
                waits[warp] = next(running[warp])
            except StopIteration:
                del running[warp]
            except Exception as error:
                error.add_note(_whereabouts(warp))
                raise

        # The next block is given this one's shared memory.
        if any(group.reads for warp in warps for group in warp.groups["bulk"]):
            raise KernelFault("the block ends before a copy from its shared memory has been awaited")
        is_tma_running = any(one.last_copy_phase > one.awaited_phases for one in block.mbarriers.values())
        if is_tma_running or any(group.writes for warp in warps for group in warp.groups["cp"]):
            raise KernelFault("the block ends before a copy into its shared memory has been awaited")

    def _warp(self, block: Block, index: int, place: tuple[int, ...]) -> Warp:
        special = {"%laneid": LANE}
        for name, values in {
            "tid": (index * LANES + LANE, 0, 0),
            "ntid": (self.launch.threads, 1, 1),
            "ctaid": place,
            "nctaid": self.launch.grid,
        }.items():
            special |= {f"%{name}.{axis}": value for axis, value in zip("xyz", values, strict=True)}
        registers = {name: np.full(LANES, value, np.uint32) for name, value in special.items()}
        return Warp(block, index, self.first_registers | registers)


def _whereabouts(warp: Warp) -> str:
    return f"warp {warp.index} at `{warp.statement.text[:120]}`, from {warp.statement.source}"
