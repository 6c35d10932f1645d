"""The static half of a phase: which model, at which precision, on which devices and kernels."""

import functools
from dataclasses import dataclass

from jax.sharding import Mesh

from mkd import backends
from mkd.backends.probes import AttentionCase, Case, MatrixCase, self_check, shape_obstacle
from mkd.config import LatentAttention, ModelConfig, Phase, Precision
from mkd.errors import OptionError
from mkd.phase.sharding import KV_AXIS, MeshLike, devices_of, fold_mesh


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
        resolved = backends.resolve(backend, devices)
        return _shared(cls(config, phase, precision, fold_mesh(devices, config), resolved, backend == "auto"))

    def activations(self, format: str, backend: str, is_router: bool) -> str:
        if is_router:  # a small error in its input changes which experts run
            return "f32"
        if self.precision.activations != "auto":
            return self.precision.activations
        return backends.backend(backend).fastest_activations(
            format, self.phase, self.mesh.devices.flat[0].platform
        )

    def matrix_backend(
        self, name: str, format: str, shape: tuple[int, ...], block: tuple[int, int], is_router: bool
    ) -> str:
        if format == "nvfp4" and self.backend != "xla":
            if not self.may_fall_back:
                raise OptionError(f"the {self.backend} backend has no nvfp4 kernels; use backend='auto'")
            backends.notify_once(
                "nvfp4 matrices use plain JAX, which shows their quality but not their speed"
            )
            return "xla"
        activations = self.activations(format, self.backend, is_router)
        return self._backend_for(
            MatrixCase(format, activations, shape, block, name.startswith("expert_")), name
        )

    def attention_backend(self, page_size: int) -> str:
        config, shape = self.config, self.config.attention
        kv_heads, width = next(iter(config.cached(0).values()))
        case = AttentionCase(
            format=self.precision.kv,
            heads=config.heads // self.mesh.size,
            kv_heads=kv_heads // self.mesh.shape[KV_AXIS],
            width=width,
            latent_value_width=shape.kv_rank if isinstance(shape, LatentAttention) else None,
            page_size=page_size,
            queries=1 if self.phase == "decode" else 16,
            is_selected=config.indexer is not None,
        )
        return self._backend_for(case, "this model")

    def _backend_for(self, case: Case, subject: str) -> str:
        """The phase's backend. Only the Hopper kernels have limits that can rule it out for one operation."""
        if self.backend not in backends.HOPPER_BACKENDS:
            return self.backend
        obstacle = shape_obstacle(case, self.backend)
        if not self.may_fall_back:
            if obstacle:
                raise OptionError(f"the {self.backend} backend has no {case} for {subject}: {obstacle}")
            return self.backend
        if obstacle := obstacle or self_check(case.small(), self.backend, self.mesh.local_devices[0]):
            backends.notify_once(f"using plain JAX, which is much slower, for {case}: {obstacle}")
            return "xla"
        return self.backend


@functools.cache
def _shared(setup: Setup) -> Setup:
    """Equal setups as one object, so that `jit` compares them by identity on every step."""
    return setup
