"""Barriers and fences."""

from tests.emulator.barriers import FIRST_MBARRIER, MOST_MBARRIERS, MBarrier, NamedBarrier
from tests.emulator.errors import KernelFault, NotEmulated
from tests.emulator.instructions.table import SHARED, instruction
from tests.emulator.ptx import Address
from tests.emulator.warp import LANES, Warp

_IN_SHARED = rf"(?:\.(?:release|acquire)\.cta)?(?:\.{SHARED})?\.b64"


@instruction(r"prefetch\.tensormap")
@instruction(r"fence\.mbarrier_init\.release\.cluster")  # for the other blocks of a cluster
@instruction(r"bar\.warp\.sync", needs_every_lane=True)
@instruction(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", needs_every_lane=True)  # registers are ptxas's
@instruction(r"wgmma\.fence\.sync\.aligned", needs_every_lane=True)
def without_effect(warp, *operands):
    pass


@instruction(r"trap")
def trap(warp):
    raise KernelFault("the kernel traps")


@instruction(r"fence\.proxy\.async(?:\.shared::cta)?")
def proxy_fence(warp):
    warp.clock.fence()


@instruction(r"(?:bar|barrier)(?:\.cta)?\.(?P<action>sync|arrive)(?:\.aligned)?", needs_every_lane=True)
def named_barrier(warp, a, b="%ntid.x", *, action):
    number, threads = warp.uniform(warp.read(a, "u32")), warp.uniform(warp.read(b, "u32"))
    barriers = warp.block.named_barriers
    if number not in barriers:
        barriers[number] = NamedBarrier(threads)
    barrier = barriers[number]
    if number > 15 or threads != barrier.threads:
        raise KernelFault(f"barrier {number} is not one of the 16, or its warps disagree on their number")
    warp.clock.publish(barrier.times)
    barrier.missing -= LANES
    if not barrier.missing:
        del barriers[number]
    if action == "sync":
        yield lambda: not barrier.missing
        warp.clock.learn(barrier.times)


def mbarrier_at(warp: Warp, address: Address) -> MBarrier:
    barrier = warp.block.mbarriers.get(warp.uniform(warp.address(address)))
    if barrier is None:
        raise KernelFault("an mbarrier is used before it is initialised")
    barrier.check_initialised(warp.clock)
    return barrier


@instruction(rf"mbarrier\.init{_IN_SHARED}")
def initialise_mbarrier(warp, address, count):
    barriers, at = warp.block.mbarriers, warp.uniform(warp.address(address))
    if at % 8 or at + 8 > warp.block.shared_memory.end:
        raise KernelFault("an mbarrier is misaligned or out of bounds")
    if at not in barriers:
        if len(barriers) == MOST_MBARRIERS:
            raise NotEmulated(f"more than {MOST_MBARRIERS} mbarriers are not emulated")
        barriers[at] = MBarrier(FIRST_MBARRIER + len(barriers))
    barriers[at].initialise(warp.clock, warp.uniform(warp.read(count, "u32")))


@instruction(rf"mbarrier\.arrive(?:\.noComplete)?(?P<expects_bytes>\.expect_tx)?{_IN_SHARED}")
def arrive(warp, state, address, count="1", *, expects_bytes):
    """`state` is left unwritten: only waits by parity are emulated."""
    counts = warp.active(warp.read(count, "u32")).tolist()
    arrivals, byte_count = (len(counts), sum(counts)) if expects_bytes else (sum(counts), 0)
    mbarrier_at(warp, address).arrive(warp.clock, arrivals, byte_count)


@instruction(rf"mbarrier\.try_wait\.parity{_IN_SHARED}")
def wait_for_phase(warp, is_complete, address, parity, time_limit=None):
    """It never runs out of time, so the loop around it takes one turn, and a hang shows as a deadlock."""
    barrier, parity = mbarrier_at(warp, address), warp.uniform(warp.read(parity, "u32"))
    yield lambda: barrier.parity != parity
    barrier.observe(warp.clock)
    warp.write(is_complete, warp.read("1", "pred"))


@instruction(r"(?P<queue>cp)\.async\.commit_group", needs_every_lane=True)
@instruction(r"cp\.async\.(?P<queue>bulk)\.commit_group")
@instruction(r"(?P<queue>wgmma)\.commit_group\.sync\.aligned", needs_every_lane=True)
def commit_group(warp, *, queue):
    warp.commit(queue)


@instruction(r"(?P<queue>cp)\.async\.wait_group", needs_every_lane=True)
@instruction(r"cp\.async\.(?P<queue>bulk)\.wait_group(?:\.read)?")
@instruction(r"(?P<queue>wgmma)\.wait_group\.sync\.aligned", needs_every_lane=True)
def wait_for_groups(warp, most_running, *, queue):
    warp.wait_for_groups(queue, int(most_running))
