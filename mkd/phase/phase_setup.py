"""The static half of a phase: which model, at which precision, on which devices and kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax.sharding import Mesh

from mkd import backends
from mkd.backends import Backend, xla
from mkd.backends.attention import with_a_row_for_each_token
from mkd.backends.cases import (
    AttentionCase,
    Case,
    DeltaCase,
    ExpansionCase,
    MatrixCase,
    NormCase,
    RoutingCase,
    SinkhornCase,
    obstacle,
)
from mkd.base.interning import interned
from mkd.config import (
    DECODE_CHUNK,
    DeltaAttention,
    Experts,
    GroupedAttention,
    HyperConnections,
    LatentAttention,
    ModelConfig,
    Phase,
    Precision,
)
from mkd.errors import OptionError, warn_once
from mkd.formats import KvFormat, Matrix, Pages, Simulated, WeightFormat
from mkd.formats.weights import F32
from mkd.phase.devices import MeshLike, devices_of
from mkd.phase.groups import CacheGroup, cache_groups, formats_held
from mkd.phase.sharding import KV_AXIS, fold_mesh, token_ways

# The parts of a backend that each kind of operation uses.
_MATMUL_PARTS = frozenset({"matmul", "arrange", "fastest_activations"})
_EXPERT_PARTS = _MATMUL_PARTS | {"experts"}
_ATTENTION_PARTS = frozenset(
    {"write", "attend", "attend_expanded", "attention_options", "select", "page_layout", "empty"}
)
_DELTA_PARTS = frozenset({"delta_rule"})
_NORM_PARTS = frozenset({"add_norm", "rms_norm"})
_ROUTING_PARTS = frozenset({"route", "exp", "row_sum"})
_SINKHORN_PARTS = frozenset({"sinkhorn", "exp", "row_sum"})
_DELTA_CHUNK = 256  # several of the prefill kernel's own chunks


@dataclass(frozen=True)
class MatrixUse:
    """A matrix as one device multiplies by it."""

    format: WeightFormat
    shape: tuple[int, ...]
    is_experts: bool
    is_router: bool


@dataclass(frozen=True)
class Setup:
    """It also settles which backend takes each operation, where the one that was asked for declines."""

    config: ModelConfig
    phase: Phase
    precision: Precision
    mesh: Mesh
    backend: Backend
    may_fall_back: bool = False  # to plain JAX; only where the user left the choice of backend to mkd
    distrusted: tuple[tuple[Case, str], ...] = ()  # what failed its self-check, and why
    token_ways: int = 1  # devices among which the pool's pages are divided

    @classmethod
    def create(
        cls, config: ModelConfig, phase: Phase, precision: Precision, mesh: MeshLike, backend: str | Backend
    ) -> "Setup":
        devices = devices_of(mesh)
        resolved = backends.resolve(backend, devices)
        precision = precision.simulated_in(resolved.traits.wide_format)
        return interned(
            cls(config, phase, precision, fold_mesh(devices, config), resolved, backend == "auto")
        )

    def __repr__(self) -> str:
        formats, devices = self.precision.as_text(), self.mesh.size
        return f"<Setup of {self.config.family} for {self.phase}: {formats} on {devices} x {self.backend}>"

    def with_precision(self, precision: Precision) -> "Setup":
        return interned(
            dataclasses.replace(self, precision=precision.simulated_in(self.backend.traits.wide_format))
        )

    def with_kv_sharding(self, kv_sharding: str) -> "Setup":
        ways = token_ways(self.config, self.mesh.size, kv_sharding)
        return interned(dataclasses.replace(self, token_ways=ways))

    def distrusting(self, failures: dict[Case, str]) -> "Setup":
        return interned(
            dataclasses.replace(self, distrusted=tuple((dict(self.distrusted) | failures).items()))
        )

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def placement(self) -> tuple[ModelConfig, Precision, int]:
        """What decides how a tensor lies on the devices."""
        return self.config, self.precision, self.mesh.size

    @property
    def kv_placement(self) -> tuple[ModelConfig, Precision, int, int]:
        """What decides how a token's KV lies on the devices."""
        return *self.placement, self.token_ways

    @functools.cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return cache_groups(self.config, self.precision)

    def matrix_case(self, use: MatrixUse, backend: Backend) -> MatrixCase:
        activations = self.precision.activations
        if use.is_router:  # a small error in its input changes which experts run
            activations = "f32"
        elif isinstance(activations, Simulated):  # applied before the backend sees them
            activations = backend.traits.wide_format
        elif activations == "auto":
            activations = backend.fastest_activations(use.format, self.phase, self.platform)
        case = MatrixCase(use.format, activations, use.shape, use.is_experts)
        if use.is_experts and self.config.experts:
            return dataclasses.replace(case, expert_activation=self.config.experts.activation)
        return case

    def attention_case(self, page_size: int, layer: int = 0, is_wide: bool = False) -> AttentionCase:
        """Over the layer's pages, or over their wide copies."""
        config, shape = self.config, self.config.layer_configs[layer].attention
        has_window = config.layer_configs[layer].window is not None
        if has_window and isinstance(shape, LatentAttention):
            raise OptionError(f"layer {layer} has a sliding window, which latent attention does not take")
        indexer = shape.indexer if isinstance(shape, LatentAttention) else None
        kv_heads, width = next(iter(config.cached(layer).values()))
        formats = formats_held(config, self.precision, layer, "recent" if is_wide else "")
        first, *others = (format.stored_as for format in formats.values())
        return AttentionCase(
            format=first,
            heads=config.heads // self.mesh.size,
            kv_heads=kv_heads // self.mesh.shape[KV_AXIS],
            width=width,
            latent_value_width=shape.kv_rank if isinstance(shape, LatentAttention) else None,
            page_size=page_size,
            queries=1 if self.phase == "decode" else 16,
            is_selected=indexer is not None,
            indexer=None if is_wide else indexer,
            second_format=others[0] if others and others[0] != first else None,
            token_ways=self.token_ways,
            may_be_centred=isinstance(shape, GroupedAttention)
            and shape.qkv_bias
            and self.precision.cached_format(layer, "keys").stored_as.takes_stored_scales,
            has_window=has_window,
            is_one_of_several=bool(self.cache_groups[0].recent),
        )

    def attention_cases(self, page_size: int) -> list[Case]:
        """Every distinct one that a step runs."""
        cases: list[Case | None] = []
        for group in self.cache_groups:
            for layer in group.layers:
                if group.is_recurrent:
                    cases.append(self.delta_case(layer))
                    continue
                cases.append(self.attention_case(page_size, layer, bool(group.copy)))
                cases.append(self.chunk_case(page_size, layer, bool(group.copy)))
                cases.append(self.expansion_case(page_size, layer))
        return [case for case in dict.fromkeys(cases) if case]

    def delta_case(self, layer: int) -> DeltaCase:
        shape = self.config.layer_configs[layer].attention
        assert isinstance(shape, DeltaAttention)
        tokens = 1 if self.phase == "decode" else _DELTA_CHUNK
        return DeltaCase(shape.heads // self.mesh.size, shape.key_dim, shape.value_dim, tokens)

    def chunk_case(self, page_size: int, layer: int = 0, is_wide: bool = False) -> AttentionCase | None:
        """Decode's attention with several tokens in a row. In a split cache each has a row of its own."""
        if self.phase == "prefill" or self.token_ways > 1:
            return None
        return dataclasses.replace(self.attention_case(page_size, layer, is_wide), queries=DECODE_CHUNK)

    def expansion_case(self, page_size: int, layer: int = 0) -> ExpansionCase | None:
        shape = self.config.layer_configs[layer].attention
        if not isinstance(shape, LatentAttention) or not self.backend.attend_expanded:
            return None
        return self._expansion_case(self.precision.cached_format(layer, "latents"), shape, page_size)

    def _expansion_case(
        self, format: KvFormat, shape: LatentAttention, page_size: int
    ) -> ExpansionCase | None:
        if self.phase != "prefill" or shape.indexer or self.cache_groups[0].recent or format.cache_policy:
            return None
        return ExpansionCase(format.stored_as, self.config.heads // self.mesh.size, shape, page_size)

    def expands(
        self, chunk: int, shape: LatentAttention, latents: Pages, up_projections: Sequence[Matrix]
    ) -> bool:
        """Whether chunks of this length attend over expanded keys and values, and not in the latent space."""
        expanded_width = shape.nope_dim + shape.value_dim
        # Products for each cached token and head: those that its expansion costs, and those that it saves.
        if shape.kv_rank * expanded_width >= chunk * (2 * shape.kv_rank - expanded_width):
            return False
        # Otherwise a user's own function, or a precision other than bfloat16, would be passed over.
        involved = self.backend, latents.backend, *(matrix.backend for matrix in up_projections)
        if not all(backend.attend_expanded for backend in involved):
            return False
        if any(matrix.activations != "bf16" or matrix.weight_format == F32 for matrix in up_projections):
            return False
        case = self._expansion_case(latents.format, shape, latents.page_size)
        if case is None or obstacle(case, latents.backend):
            return False
        if reason := dict(self.distrusted).get(case):
            warn_once(f"prefill attends in the latent space, which is slower, and not with {case}: {reason}")
        return not reason

    def matrix_backend(self, uses: Sequence[MatrixUse], name: str) -> Backend:
        """One that takes all of `uses`, which are the matrices of one operation."""
        parts = _EXPERT_PARTS if uses[0].is_experts else _MATMUL_PARTS
        return self._first_willing(parts, lambda backend: [self.matrix_case(u, backend) for u in uses], name)

    def attention_backend(self, page_size: int, layer: int = 0, is_wide: bool = False) -> Backend:
        """A decode row's several tokens each get a row of their own, unless a built-in kernel takes them."""
        case = self.attention_case(page_size, layer, is_wide)
        chunk = self.chunk_case(page_size, layer, is_wide)
        backend = self._first_willing(_ATTENTION_PARTS, lambda _: [case], "this model")
        if chunk is None:
            return backend
        # A user's kernel for decode's format may count on one token in a row without saying so.
        if backend.attend is backend.root.attend and not self._objection(chunk, backend):
            return backend
        if reason := dict(self.distrusted).get(chunk):
            warn_once(f"decode attends token by token, which is slower, and not with {chunk}: {reason}")
        return with_a_row_for_each_token(backend)

    def delta_backend(self, layer: int) -> Backend:
        return self._first_willing(_DELTA_PARTS, lambda _: [self.delta_case(layer)], "this model")

    def norm_backend(self) -> Backend:
        return self._first_willing(_NORM_PARTS, lambda _: [NormCase(self.config.hidden)], "this model")

    def routing_backend(self, experts: Experts) -> Backend:
        case = RoutingCase(experts)
        return self._first_willing(_ROUTING_PARTS, lambda _: [case], "this model")

    def sinkhorn_backend(self, shape: HyperConnections) -> Backend:
        return self._first_willing(_SINKHORN_PARTS, lambda _: [SinkhornCase(shape)], "this model")

    def _first_willing(
        self, parts: frozenset[str], cases_on: Callable[[Backend], Sequence[Case]], subject: str
    ) -> Backend:
        """The phase's backend, or the nearest behind it that does not decline."""
        candidates = list(self.backend.offering(parts))
        if self.may_fall_back:
            candidates.append(xla.BACKEND)
        refusal = None
        for backend in candidates:
            objections = ((case, self._objection(case, backend)) for case in cases_on(backend))
            case, reason = next((one for one in objections if one[1]), (None, None))
            if not reason:
                if refusal:
                    stand_in = "plain JAX, which is much slower," if backend is xla.BACKEND else backend
                    warn_once(f"using {stand_in} for {refusal}")
                return backend
            refusal = f"{case}, which {backend} does not take: {reason}"
        raise OptionError(
            f"the {backend} backend has no {case} for {subject}: {reason}; backend='auto' would use plain JAX"
        )

    def _objection(self, case: Case, backend: Backend) -> str | None:
        if backend is xla.BACKEND:
            return None
        return obstacle(case, backend) or dict(self.distrusted).get(case)
