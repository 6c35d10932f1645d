"""Which devices a phase runs on."""

import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from mkd.base import validate
from mkd.errors import OptionError

MeshLike = Mesh | Sequence[Any] | int | None

# JAX reserves 75% of a GPU, and a plan fills 83% before the prefill pool and activations. The rest is
# left to CUDA's libraries and to the self-check's process.
MEMORY_FRACTION_VARIABLE, MEMORY_FRACTION = "XLA_CLIENT_MEM_FRACTION", 0.92
_OLD_MEMORY_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def users_memory_setting() -> str | None:
    """The variable with which the user has chosen JAX's share of each GPU, if they have."""
    variables = MEMORY_FRACTION_VARIABLE, _OLD_MEMORY_FRACTION_VARIABLE
    return next((name for name in variables if os.environ.get(name)), None)


def start() -> None:
    """Start JAX's devices with room for a planned pool, unless they have started or the user has chosen."""
    if users_memory_setting():
        return
    os.environ[MEMORY_FRACTION_VARIABLE] = str(MEMORY_FRACTION)  # JAX reads it once, as they start
    try:
        jax.devices()
    finally:
        os.environ.pop(MEMORY_FRACTION_VARIABLE, None)


def devices_of(mesh: MeshLike) -> list[Any]:
    """The devices named by a mesh, a list of devices or of their indices, a count, or None for one."""
    start()
    if mesh is None:
        return jax.local_devices()[:1]
    if isinstance(mesh, Mesh):
        return list(mesh.devices.flat)
    if isinstance(mesh, list | tuple | range):
        devices = [
            one
            if isinstance(one, jax.Device)
            else jax.devices()[validate.integer("a device in a mesh", one, 0, jax.device_count() - 1)]
            for one in mesh
        ]
        if not devices or len(set(devices)) < len(devices):
            raise OptionError(f"a mesh must list distinct JAX devices, not {mesh!r}")
        return devices
    return jax.devices()[: validate.integer("mesh (a count of devices)", mesh, 1, jax.device_count())]


def check_layout(decode: Sequence[Any], prefill: Sequence[Any]) -> None:
    """Refuse meshes on which one engine cannot run both phases."""
    if len(platforms := sorted({device.platform for device in (*decode, *prefill)})) > 1:
        raise OptionError(f"mesh and prefill_mesh must be of one platform, not of {' and '.join(platforms)}")
    if {device.process_index for device in (*decode, *prefill)} == {jax.process_index()}:
        return
    for option, devices in {"mesh": decode, "prefill_mesh": prefill}.items():
        if absent := set(range(jax.process_count())) - {device.process_index for device in devices}:
            raise OptionError(
                f"{option} has no device in process {min(absent)}, but every process runs both phases; "
                "give each mesh devices of every process, or of this one alone"
            )
    if set(decode) != set(prefill):
        raise OptionError(
            "across several processes, prefill_mesh must have the same devices as mesh: "
            "the handoff cannot move pages between two sets of them"
        )
