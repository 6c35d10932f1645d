"""A model on its devices: both phases' weights, and a tokenizer. It has no pools and no requests."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from mkd.backends import self_check
from mkd.backends.cases import Case, NormCase, RoutingCase, SinkhornCase, obstacle
from mkd.backends.deferred import Packed
from mkd.backends.native.arena import Arena
from mkd.base import jax_settings, validate
from mkd.base.display import tracker
from mkd.base.hashing import content_hash
from mkd.cache.kv_cache import abstract_cache
from mkd.checkpoint import Checkpoint, ModelName, open_checkpoint, random_checkpoint
from mkd.checkpoint.drafters import DrafterCheckpoint
from mkd.checkpoint.files import DEFAULT_MODEL, Location, pinned
from mkd.checkpoint.held import HeldSource
from mkd.checkpoint.loader import Track, abstract_weights, load_weights, matrix_uses
from mkd.checkpoint.phases import for_setup, with_reloaded
from mkd.checkpoint.preparing import arena_for
from mkd.checkpoint.source import IdentifiedSource, Source
from mkd.checkpoint.store import StoredSource
from mkd.config import PAGE_SIZE, HyperConnections, KvChoice, ModelConfig
from mkd.convert.quantize import Quantized
from mkd.convert.save import save
from mkd.engine import sizing
from mkd.engine.options import MODEL_OPTIONS, Options, phases_of
from mkd.errors import OptionError
from mkd.model.held_formats import held_precision, with_weights_of
from mkd.model.identity import Identity, Origin
from mkd.model.weights import Weights, checked_changes, replacing
from mkd.phase import devices
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import KV_SHARDINGS
from mkd.remote.terms import Terms, terms_of
from mkd.text.tokenizer import Tokenizer
from mkd.worker.stacking import packed

_LOAD_OPTIONS = (*MODEL_OPTIONS, "kv_sharding")  # which an engine may change
_ABOUT_THE_FILE = ("_name_or_path", "transformers_version")  # keys of config.json that decide nothing


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """It never changes, so any number of engines can share it. Make one with `load` or `random`."""

    name: str
    prefill_weights: Weights  # the pytree that `mkd.prefill_step` takes
    decode_weights: Weights  # the pytree that `mkd.decode_step` takes
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int]
    _arena: Arena
    role: str  # both, prefill or decode. The weights of a phase that runs elsewhere have shapes, and no data.
    _origin: Origin
    open_mtp: Callable[[], DrafterCheckpoint]  # for an engine that drafts with it
    _find_mtp: Callable[[], DrafterCheckpoint | None]
    metadata: Mapping[str, bytes]  # config.json, the tokenizer's files and the like, as they were at loading
    revision: str | None = None  # the commit, for a model from the hub
    generation_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the server's defaults

    @classmethod
    def load(cls, model: ModelName = DEFAULT_MODEL, **options: Any) -> "Model":
        """From a hub name, a Hugging Face folder, or the output of `mkd quantize` or `save`.

        The options are `prefill` and `decode` (each a `Precision`), `backend`, `mesh`, `prefill_mesh`,
        `kv_sharding`, `role`, `revision` and `progress`.
        """
        parsed = Options.parse(options, only=_LOAD_OPTIONS)
        return _load_alone(open_checkpoint(Location(pinned(model, parsed.revision), parsed.progress)), parsed)

    @classmethod
    def random(cls, config: Mapping[str, Any] | ModelName, seed: int = 0, **options: Any) -> "Model":
        """Random weights for a config.json, given as a dictionary or a path. It has no tokenizer."""
        parsed = Options.parse(options, only=_LOAD_OPTIONS)
        return _load_alone(random_checkpoint(config, validate.integer("seed", seed, 0)), parsed)

    @property
    def config(self) -> ModelConfig:
        return self.decode_weights.setup.config

    @functools.cached_property
    def recipe(self) -> str:
        """Such as "fp8/int4,kv=fp8 on native". It has the formats that edits have brought."""
        prefill, decode = map(held_precision, (self.prefill_weights, self.decode_weights))
        return f"{prefill.as_text()}/{decode.as_text()} on {self.decode_weights.setup.backend}"

    @functools.cached_property
    @jax_settings.standalone
    def identity(self) -> Identity:
        """All that decides its output. Edited weights are read for it once, when it is first needed."""
        return self._origin.identity(
            self.prefill_weights, self.decode_weights, self.tokenizer, self.end_tokens
        )

    def with_weights(self, *, prefill: Weights | None = None, decode: Weights | None = None) -> "Model":
        """A model with these weights, such as the result of `Weights.with_tensors`. The rest is shared.

        A phase that is given the other's weights takes their codes, and keeps its own cache, activations,
        devices and backend.
        """
        old = self.prefill_weights, self.decode_weights
        new = self._in_place_of(old[0], prefill, old[1]), self._in_place_of(old[1], decode, old[0])
        prefill, decode = replacing(old, new)
        return dataclasses.replace(self, prefill_weights=prefill, decode_weights=decode)

    @jax_settings.standalone
    def _in_place_of(self, own: Weights, given: Weights | None, other: Weights) -> Weights:
        if given is None:
            return own
        phase = own.setup.phase
        if not isinstance(given, Weights) or given.setup.config != self.config:
            raise OptionError(f"{phase} must be weights of the same architecture as {self.name}")
        if given.setup.phase == phase:
            return given
        if phase not in phases_of(self.role):
            raise OptionError(f"with the role {self.role}, {phase}'s weights are another process's to change")
        checked_changes(other, given)
        return _prepared(given, own.setup)

    @jax_settings.standalone
    def prepared(self) -> "Model":
        """As saving and loading it would give: each edited matrix has its phase's backend and activations."""
        prefill, decode = (
            _prepared(weights, weights.setup) if weights.setup.phase in phases_of(self.role) else weights
            for weights in (self.prefill_weights, self.decode_weights)
        )
        return dataclasses.replace(self, prefill_weights=prefill, decode_weights=decode)

    @jax_settings.standalone
    def save(self, out: str | os.PathLike[str], *, progress: bool = True) -> Quantized:
        """Write both phases' weights, code for code, and the tokenizer to `out`, a new or empty folder.

        It is what `mkd quantize` writes, and loads with this model's recipe.
        """
        return save(self, out, self._find_mtp, progress)

    @jax_settings.standalone
    def with_kv(
        self,
        *,
        prefill: KvChoice | None = None,
        decode: KvChoice | None = None,
        kv_recent: int | None = None,
        state: KvChoice | None = None,
    ) -> "Model":
        """The same weights, with another KV format in either phase, or decode's `kv_recent` or `state`."""

        def changed(weights: Weights, **given: Any) -> Weights:
            if not (changes := {name: value for name, value in given.items() if value is not None}):
                return weights
            setup = weights.setup.with_precision(dataclasses.replace(weights.setup.precision, **changes))
            return weights.replace(setup=_after_self_check([setup])[0])

        return dataclasses.replace(
            self,
            prefill_weights=changed(self.prefill_weights, kv=prefill),
            decode_weights=changed(self.decode_weights, kv=decode, kv_recent=kv_recent, state=state),
        )

    @jax_settings.standalone
    def with_kv_sharding(self, kv_sharding: str) -> "Model":
        """The same weights, with decode's cache split by "heads" or by "tokens". Nothing is loaded again."""
        weights = self.decode_weights
        setup = weights.setup.with_kv_sharding(validate.choice("kv_sharding", kv_sharding, KV_SHARDINGS))
        if setup == weights.setup:
            return self
        return dataclasses.replace(self, decode_weights=weights.replace(setup=_after_self_check([setup])[0]))

    @jax_settings.standalone
    def terms(self, page_size: int, integrity: str, drafter: str = "none") -> Terms:
        """What a process that runs the other phase must have in common with this one."""
        return terms_of(self.identity, self.decode_weights.setup, page_size, integrity, drafter)

    @jax_settings.standalone
    def packed_decode_weights(self) -> Packed:
        """As the engine's decode step takes them."""
        return packed(self.decode_weights, self._arena)

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.recipe}>"


@jax_settings.standalone
def setups_for(checkpoint: Checkpoint, options: Options) -> tuple[Setup, Setup]:
    """Prefill's and decode's."""
    config, (prefill, decode) = checkpoint.config, checkpoint.default_precisions
    prefill_mesh = options.mesh if options.prefill_mesh is None else options.prefill_mesh
    mesh = options.mesh
    if options.role != "both":  # the other phase's devices are another process's
        mesh = prefill_mesh = prefill_mesh if options.role == "prefill" else mesh
    devices.check_layout(devices.devices_of(mesh), devices.devices_of(prefill_mesh))
    decoding = Setup.create(config, "decode", options.decode or decode, mesh, options.backend)
    if options.kv_sharding and options.role != "prefill":
        decoding = decoding.with_kv_sharding(options.kv_sharding)
    return Setup.create(
        config, "prefill", options.prefill or prefill, prefill_mesh, options.backend
    ), decoding


@jax_settings.standalone
def load_model(checkpoint: Checkpoint, setups: Sequence[Setup], options: Options) -> Model:
    """What cannot run is refused before anything large is fetched."""
    shapes = runnable_shapes(setups, options.page_size)
    arena = arena_for(shapes[1]) if options.role != "prefill" else Arena([])
    tokenizer, end_tokens = checkpoint.open_tokenizer()
    source = checkpoint.open_source()
    prefill, decode = filled(shapes, source, arena, options.role, tracker("Loading", options.progress))
    return Model(
        checkpoint.name,
        prefill,
        decode,
        tokenizer,
        end_tokens,
        arena,
        options.role,
        Origin(_checkpoint_hash(checkpoint, source), prefill, decode),
        checkpoint.open_mtp,
        checkpoint.find_mtp,
        checkpoint.read_metadata(),
        checkpoint.commit,
        checkpoint.generation_config,
    )


def runnable_shapes(setups: Sequence[Setup], page_size: int) -> list[Weights]:
    """Prefill's and decode's weights with no data. It raises if either could not run."""
    checked = _after_self_check(setups)
    for setup in checked:
        abstract_cache(setup, 1, page_size, {})
    return [abstract_weights(setup) for setup in checked]


def filled(shapes: Sequence[Weights], source: Source, arena: Arena, role: str, track: Track) -> list[Weights]:
    """With data, for the phases that run here."""
    here = [one.setup for one in reversed(shapes) if one.setup.phase in phases_of(role)]
    stored = source if isinstance(source, StoredSource) else None
    saved = stored and stored.phases(shapes[0].setup.precision)
    first = saved.prefill if saved and role == "prefill" else source
    loaded = load_weights(first, here, arena, track, shapes[1].setup.precision)
    by_phase = {one.setup.phase: one for one in loaded}
    both = [by_phase.get(one.setup.phase) or one.replace(kv_scales=loaded[0].kv_scales) for one in shapes]
    if not (stored and saved):
        return both
    if role == "both" and stored.differing:
        both[0] = with_reloaded(both[0], stored.differing, saved.prefill)
    # The fit was to the weights before they were rounded, or to both phases' edits, so it is not made again.
    pairs = zip(both, saved.kv_scales, strict=True)
    return [weights.replace(kv_scales=tuple(sorted(scales.items()))) for weights, scales in pairs]


def _prepared(weights: Weights, phase: Setup) -> Weights:
    """Their codes and formats, with all else from `phase`."""
    source = HeldSource(weights)
    precision = with_weights_of(phase.precision, source.precision, phase.config, source.formats)
    return for_setup(source, _after_self_check([phase.with_precision(precision)])[0])


def _checkpoint_hash(checkpoint: Checkpoint, source: IdentifiedSource) -> str:
    config = {
        key: value for key, value in json.loads(checkpoint.config_text).items() if key not in _ABOUT_THE_FILE
    }
    return content_hash([config, source.fingerprint().decode()])


def _load_alone(checkpoint: Checkpoint, options: Options) -> Model:
    setups = setups_for(checkpoint, options)
    sizing.require_room_for_weights(*setups, options.role)
    return load_model(checkpoint, setups, options)


def _after_self_check(setups: Sequence[Setup]) -> list[Setup]:
    """The setups, each knowing which of its kernels failed. A backend asked for by name is taken on trust."""
    checked = [setup for setup in setups if setup.may_fall_back and setup.backend.traits.needs_self_check]
    if not checked:
        return list(setups)
    backend, mesh = checked[-1].backend, checked[-1].mesh
    cases = [case for setup in checked for case in _cases(setup) if not obstacle(case, backend)]
    failures = self_check.failures(cases, backend, mesh.local_devices[0])
    if mesh.is_multi_process:  # every process must run the same program
        has_failed = multihost_utils.process_allgather(np.array([case in failures for case in cases])).any(0)
        elsewhere = {
            case: "it failed its self-check in another process"
            for case, failed in zip(cases, has_failed, strict=True)
            if failed
        }
        failures = elsewhere | failures
    return [setup.distrusting(failures) if setup in checked else setup for setup in setups]


def _cases(setup: Setup) -> list[Case]:
    matrices = [setup.matrix_case(use, setup.backend) for use in matrix_uses(setup)]
    routing = [RoutingCase(setup.config.experts)] if setup.config.experts else []
    attention = setup.attention_cases(PAGE_SIZE)  # the Pallas kernels take no other
    residual = setup.config.layer_configs[0].residual
    mixing = [SinkhornCase(residual)] if isinstance(residual, HyperConnections) else []
    return [*matrices, *routing, *mixing, NormCase(setup.config.hidden), *attention]
