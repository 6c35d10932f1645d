"""The static half of a phase: which model, at which precision, on which devices and kernels."""

from dataclasses import dataclass

from jax.sharding import Mesh

from mkd import ops
from mkd.config import ModelConfig, Phase, Precision
from mkd.sharding import MeshLike, devices_of, fold_mesh


@dataclass(frozen=True)
class Setup:
    config: ModelConfig
    phase: Phase
    precision: Precision
    mesh: Mesh
    backend: str
    may_fall_back: bool = False  # only where the user left the choice of backend to mkd

    @classmethod
    def create(
        cls, config: ModelConfig, phase: Phase, precision: Precision, mesh: MeshLike, backend: str
    ) -> "Setup":
        devices = devices_of(mesh)
        resolved = ops.resolve(backend, devices)
        return cls(config, phase, precision, fold_mesh(devices, config), resolved, backend == "auto")

    def activations(self, format: str, backend: str) -> str:
        if self.precision.activations != "auto":
            return self.precision.activations
        platform = self.mesh.devices.flat[0].platform
        return ops.backend(backend).fastest_activations(format, self.phase, platform)

    def matrix_backend(self, name: str, format: str, shape: tuple[int, ...], block: tuple[int, int]) -> str:
        return self.backend

    def attention_backend(self, page_size: int) -> str:
        return self.backend
