"""Which devices a phase runs on."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from mkd.base import jax_start, validate
from mkd.errors import OptionError

MeshLike = Mesh | Sequence[Any] | int | None


def devices_of(mesh: MeshLike) -> list[Any]:
    """The devices named by a mesh, a list of devices or of their indices, a count, or None for one."""
    jax_start.start()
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
