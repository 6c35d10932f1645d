"""From the option `draft` to a drafter: on the host, or with weights and a cache beside the model's."""

import dataclasses
from collections.abc import Callable, Sequence

from mkd.backends import native
from mkd.backends.native.arena import Arena
from mkd.base import jax_settings
from mkd.base.arithmetic import bucket_for, ceil_div
from mkd.base.display import tracker
from mkd.base.hashing import content_hash
from mkd.checkpoint import draft_location, drafters
from mkd.checkpoint.drafters import DrafterCheckpoint
from mkd.engine import sizing
from mkd.engine.budget import planned_gpu
from mkd.engine.model import Model, filled, runnable_shapes
from mkd.engine.options import Options
from mkd.errors import OptionError
from mkd.memory import byte_counts
from mkd.memory.step_cost import step_cost
from mkd.model.weights import Weights
from mkd.phase.groups import CacheGroup
from mkd.phase.phase_setup import Setup
from mkd.scheduler.drafters import LARGEST_VOCABULARY, FunctionDrafter, Lookup
from mkd.scheduler.drafting import Costs, Drafter, Drafting
from mkd.scheduler.sizes import Sizes
from mkd.worker.meter import Meter
from mkd.worker.small_model import SmallModel

_TOKENS_FROM_THE_HOST, _TOKENS_FROM_THE_DEVICE = 7, 3
# A fuller step is bound by arithmetic, so that even drafts that are always right would gain little.
_MOST_ROWS = {"cpu": 8, "accelerator": 64}
_PADDING = 0.1  # what a token of padding costs, over a real one
_SMALL_MODEL_CONTEXTS = 2  # its pool holds so many requests of the longest kind


class Drafts:
    """An engine's drafter. It is made before the pools are sized, and loads only a smaller model then."""

    @jax_settings.standalone
    def __init__(
        self, options: Options, setups: Sequence[Setup], open_mtp: Callable[[], DrafterCheckpoint]
    ) -> None:
        self._options, self._decode = options, setups[1]
        self._checkpoint: DrafterCheckpoint | None = None
        self._small: Model | None = None
        self._most_rows = _MOST_ROWS["cpu" if self._decode.platform == "cpu" else "accelerator"]
        self._drafter: Drafter | None = None
        self._has_warned = False
        self._shapes: list[Weights] = []
        self.identity = "none"  # of a drafter on the device, once it is loaded
        draft = options.draft
        if draft == "auto":
            draft = "lookup" if self._decode.backend.root is native.BACKEND else None
        location = draft_location(draft, options.progress)
        if draft == "mtp":
            self._checkpoint = open_mtp()
        elif location and drafters.is_eagle3(location):
            self._checkpoint = drafters.open_eagle3(location, self._decode.config)
        elif draft == "none" or options.role == "prefill":
            draft = None
        elif location:
            backend = "auto" if self._decode.may_fall_back else self._decode.backend
            devices, progress = list(self._decode.mesh.devices.flat), options.progress
            self._small = Model.load(
                location.name, role="decode", backend=backend, mesh=devices, progress=progress
            )
        elif isinstance(draft, Model):
            self._small = draft
        self._draft = draft
        if self._checkpoint:
            own_setups = [drafters.drafter_setup(self._checkpoint.config, setup) for setup in setups]
            self._shapes = runnable_shapes(own_setups, options.page_size)

    @property
    def name(self) -> str | None:
        if self._small:
            return self._small.name
        return "a function" if callable(self._draft) else self._draft and str(self._draft)

    @property
    def needs(self) -> sizing.DraftNeeds:
        if self._draft is None:
            return sizing.DraftNeeds()
        usual = _TOKENS_FROM_THE_DEVICE if self._checkpoint else _TOKENS_FROM_THE_HOST
        reserved = 0
        if self._small:
            sizes, setup = self._small_sizes(self._small), self._small.decode_weights.setup
            token_bytes = sum(byte_counts.group_bytes_per_token(*setup.kv_placement))
            reserved = sizes.decode_pages * sizes.page_size * token_bytes
            reserved += sizes.slots("decode") * byte_counts.slot_bytes(*setup.placement)
        return sizing.DraftNeeds(
            self._options.draft_tokens or usual,
            self._most_rows,
            [one.setup for one in self._shapes],
            reserved,
        )

    @jax_settings.standalone
    def load_weights(self) -> list[Weights]:
        """Of a drafter on the device, for each phase."""
        if not self._checkpoint:
            return []
        source, track = self._checkpoint.open_source(), tracker("Loading its drafter", self._options.progress)
        weights = filled(self._shapes, source, Arena([]), self._options.role, track)
        self.identity = content_hash([repr(source.config.drafter), source.fingerprint().decode()])
        self._checkpoint = None  # with any files that it holds open
        return weights

    def drafting(self, model: Model, sizes: Sizes, meter: Meter) -> Drafting:
        if self._draft is None:
            return Drafting(sizes)
        gpu = planned_gpu(self._decode)
        cost, width = step_cost(self._decode, gpu), sizes.draft_tokens + 1
        own = self._small.decode_weights if self._small else self._shapes[1] if self._shapes else None
        own_cost = step_cost(own.setup, gpu) if own else lambda rows: 0.0

        def step(rows: int, drafts: int) -> float:
            padding = bucket_for(rows, sizes.decode_heights) * width - rows - drafts if drafts else 0
            return cost(rows + drafts + _PADDING * padding)

        self._drafter = self._on_the_host(model, meter)
        return Drafting(sizes, Costs(step, own_cost), self._drafter)

    def warm_up(self) -> None:
        if isinstance(self._drafter, SmallModel):
            self._drafter.warm_up()

    def take_warning(self) -> str | None:
        """Once, after the user's function has first failed."""
        if self._has_warned or not (isinstance(self._drafter, FunctionDrafter) and self._drafter.failure):
            return None
        self._has_warned = True
        return f"the draft function failed, and decoding goes on without that draft ({self._drafter.failure})"

    def _on_the_host(self, model: Model, meter: Meter) -> Drafter | None:
        vocab = model.config.vocab
        if small := self._small:
            _require_to_draft_for(small, model)
            return SmallModel(
                small.decode_weights, small.packed_decode_weights(), self._small_sizes(small), vocab, meter
            )
        if self._draft == "lookup":
            if vocab > LARGEST_VOCABULARY:
                raise OptionError(f"lookup takes a vocabulary of up to {LARGEST_VOCABULARY:,}, not {vocab:,}")
            return Lookup()
        return FunctionDrafter(self._draft, vocab) if callable(self._draft) else None

    def _small_sizes(self, small: Model) -> Sizes:
        """It keeps the pages that have left a window, since it goes back when a draft is wrong."""
        setup, sizes = small.decode_weights.setup, sizing.pool_bytes(self._decode, self._options).sizes
        context = min(sizes.max_context, small.config.max_positions)
        pages = (
            _SMALL_MODEL_CONTEXTS * setup.token_ways * ceil_div(sizes.pages_for(context), setup.token_ways)
        )
        groups = tuple(
            CacheGroup(group.layers, is_recurrent=group.is_recurrent) for group in setup.cache_groups
        )
        rows = min(sizes.max_batch, self._most_rows)
        return dataclasses.replace(
            sizes,
            decode_pages=pages,
            max_context=context,
            max_batch=rows,
            token_ways=setup.token_ways,
            decode_groups=groups,
            slots_each=2,  # a snapshot, and one for guesses
        )


def _require_to_draft_for(small: Model, large: Model) -> None:
    if small.role == "prefill":
        raise OptionError(f"{small.name} was loaded for prefill alone, and a drafter needs decode's weights")
    if not (small.tokenizer and large.tokenizer):
        return
    added = {token.id for model in (small.tokenizer, large.tokenizer) for token in model.added.values()}
    for token in range(min(small.config.vocab, large.config.vocab)):
        if token not in added and small.tokenizer.token_bytes(token) != large.tokenizer.token_bytes(token):
            raise OptionError(
                f"{small.name} cannot draft for {large.name}, since their tokenizers differ, as at id {token}"
            )
