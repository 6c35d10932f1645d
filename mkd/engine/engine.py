"""The engine: `submit`, `step` and `cancel`, with `generate`, `stream` and `score` on top of them."""

import contextlib
import itertools
import random
import secrets
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from jax.experimental import multihost_utils

from mkd.base import validate
from mkd.base.display import html_fields
from mkd.base.progress import tracker
from mkd.checkpoint import Checkpoint, ModelName, open_checkpoint, random_checkpoint
from mkd.checkpoint.files import DEFAULT_MODEL, Location
from mkd.checkpoint.loader import abstract_weights, arena_for, load_weights
from mkd.engine import sizing
from mkd.engine.describe import describe_phase, phase_summary
from mkd.engine.options import Options
from mkd.engine.page_map import PageMap, page_map
from mkd.engine.reports import Score, Stats
from mkd.errors import CapacityError, MkdWarning, PageFault, RequestError
from mkd.memory import byte_counts
from mkd.model.weights import Weights
from mkd.phase.phase_setup import Setup
from mkd.scheduler.request import Completion, Request, Settings
from mkd.scheduler.scheduler import Scheduler, Sizes
from mkd.text.prompts import Prompt, PromptReader, as_lists, is_many
from mkd.text.tokenizer import Messages
from mkd.worker import compiled
from mkd.worker.worker import Worker

# One outlying channel in one layer of a large model is about three times this share of its KV.
_SATURATION_THAT_MATTERS = 1e-5


class Engine:
    """A model with its two pools. Make one with `Engine.load` or `Engine.random`."""

    @classmethod
    def load(cls, model: ModelName = DEFAULT_MODEL, **options: Any) -> "Engine":
        """From a hub name, a Hugging Face folder, or the output of `mkd quantize`.

        The options are `prefill` and `decode` (each a `Precision`), `kv_memory`, `prefill_kv_memory`,
        `max_context`, `max_batch`, `max_queue`, `page_size`, `prefill_chunk`, `prefix_cache`, `integrity`,
        `on_fault`, `backend`, `mesh`, `prefill_mesh` and `progress`.
        """
        parsed = Options.parse(options)
        return cls(open_checkpoint(Location(model, parsed.progress)), parsed)

    @classmethod
    def random(cls, config: Mapping[str, Any] | ModelName, seed: int = 0, **options: Any) -> "Engine":
        """Random weights for a config.json, given as a dictionary or a path. Prompts must be token ids."""
        parsed = Options.parse(options)
        return cls(random_checkpoint(config, validate.integer("seed", seed, 0)), parsed)

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        compiled.keep_compilations_on_disk()
        config, defaults = checkpoint.config, checkpoint.default_precisions
        prefill_mesh = options.mesh if options.prefill_mesh is None else options.prefill_mesh
        prefill = Setup.create(
            config, "prefill", options.prefill or defaults[0], prefill_mesh, options.backend
        )
        decode = Setup.create(config, "decode", options.decode or defaults[1], options.mesh, options.backend)
        sizes = sizing.fit(prefill, decode, options)
        abstract = {}
        for setup in (prefill, decode):  # refuse what cannot run before anything large is fetched
            abstract[setup.phase] = abstract_weights(setup)
            setup.attention_backend(sizes.page_size)
        self.tokenizer, self._end_tokens = checkpoint.open_tokenizer()
        self._arena = arena_for(abstract["decode"])  # prefill is too long a step for dispatch to matter
        decode_weights, prefill_weights = load_weights(
            checkpoint.open_source(), [decode, prefill], self._arena, tracker("Loading", options.progress)
        )

        self.name = checkpoint.name
        self._start(prefill_weights, decode_weights, sizes, options)

    def _start(self, prefill: Weights, decode: Weights, sizes: Sizes, options: Options) -> None:
        """Everything but the model. Benchmarks call this on a copy, to vary settings but not weights."""
        self.max_context = sizes.max_context
        self._config, self._options = decode.setup.config, options
        self._prompts = PromptReader(self.tokenizer, self._config.vocab, sizes.max_context)
        self._worker = Worker(prefill, decode, self._arena, sizes, options.integrity)
        self._scheduler = Scheduler(self._worker, sizes, options.prefix_cache, options.on_fault == "replay")
        self._ids = itertools.count()
        entropy = np.uint32(secrets.randbits(32))
        if decode.setup.mesh.is_multi_process:  # every process must draw the same tokens
            entropy = multihost_utils.broadcast_one_to_all(entropy)
        self._seeds = random.Random(int(entropy))
        self._lock = threading.RLock()
        self._was_interrupted = self._has_warned = False
        self._compilations = 0

    @property
    def prefill_weights(self) -> Weights:
        """The pytree that `mkd.prefill_step` takes."""
        return self._worker.weights["prefill"]

    @property
    def decode_weights(self) -> Weights:
        """The pytree that `mkd.decode_step` takes."""
        return self._worker.weights["decode"]

    @overload
    def generate(self, prompts: str | Sequence[int] | Messages, **sampling: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], **sampling: Any) -> list[Completion]: ...
    def generate(self, prompts: Any, **sampling: Any) -> Completion | list[Completion]:
        """Complete a prompt, or a list of prompts in one continuous batch.

        The settings are `max_tokens`, `temperature`, `top_p`, `top_k`, `seed`, `stop`, `ignore_eos` and
        `cache_salt`.
        """
        return self._complete(as_lists(prompts), Settings.parse(sampling))

    def chat(self, messages: Any, *, template: Mapping[str, Any] | None = None, **sampling: Any) -> Any:
        """Answer a conversation, or a list of them. `template` holds template variables, such as tools."""
        return self._complete(messages, Settings.parse(sampling), template or {})

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[str]:
        """Yield text as it becomes final. Closing the iterator cancels the request."""
        return self._pieces(self._request(self._prompts.tokens(prompt), Settings.parse(sampling)))

    def score(self, prompt: Prompt, continuation: str | Sequence[int], logits: bool = False) -> Score:
        """Log-probabilities of `continuation`: its first token from prefill, the others from decode steps."""
        forced = self._prompts.tokens(continuation, "continuation")
        request = self._request(self._prompts.tokens(prompt), Settings(len(forced), ignore_eos=True), forced)
        if validate.flag("logits", logits, RequestError):
            request.summarise_logits = np.array
        list(self._finish([request]))
        if request.finish_reason == "aborted":
            raise PageFault(request.faults)
        return Score(forced, request.logprobs, np.stack(request.logit_summaries) if logits else None)

    def submit(self, prompt: Prompt, **sampling: Any) -> Request:
        """Queue a request. Nothing runs until `step` or `wait`."""
        return self._enqueue(self._request(self._prompts.tokens(prompt), Settings.parse(sampling)))

    def step(self) -> list[Request]:
        """Prefill about one chunk, and decode a token for each running request. Returns those that ended."""
        with self._changing():
            ended = self._scheduler.step()
        self._warn_of_saturation()
        return ended

    def wait(self, request: Request) -> Completion:
        """Step until `request` ends. An interrupt leaves it running, so that it can be waited for again."""
        while self._is_live(request):
            self.step()
        return request.completion()

    def cancel(self, request: Request) -> None:
        """End a request at any stage and free its pages. One that has already ended is left as it is."""
        with self._lock:
            if self._is_live(request):
                with self._changing():
                    if not request.finish_reason:  # recovering from an interrupt may have ended it
                        self._scheduler.cancel(request)

    def warmup(self) -> None:
        """Compile every shape that this engine can need, so that no later request waits for it."""
        with self._changing():
            self._worker.warm_up()

    def stats(self) -> Stats:
        with self._changing():
            scheduler, sizes, setup = self._scheduler, self._scheduler.sizes, self.decode_weights.setup
            kv_tokens = sizes.decode_pages * sizes.page_size
            return Stats(
                pages_in_use=scheduler.prefill_allocator.in_use + scheduler.decode_allocator.in_use,
                kv_tokens=kv_tokens,
                kv_bytes=kv_tokens
                * byte_counts.kv_bytes_per_token(setup.config, setup.precision.kv, setup.mesh.size),
                waiting=len(scheduler.waiting),
                running=len(scheduler.live) - len(scheduler.waiting),
                prefill_seconds=self._worker.seconds["prefill"],
                decode_seconds=self._worker.seconds["decode"],
                compilations=self._compilations,
                **vars(scheduler.counts),
                **vars(self._worker.measured),
            )

    def pages(self) -> PageMap:
        """Each decoding request's pages, with the stamps that it expects and those on the device."""
        with self._changing():
            stamps = np.asarray(self._worker.caches["decode"].stamps).copy()  # a view would block donation
            return page_map(self._scheduler.decoding.values(), stamps)

    def describe(self) -> dict[str, Any]:
        """The formats, backends and devices in use, ready for JSON. Store it beside any result."""
        with self._changing():
            worker = self._worker
            phases: dict[str, Any] = {
                phase: describe_phase(weights, worker.caches[phase])
                for phase, weights in worker.weights.items()
            }
            return {"model": self.name, "integrity": worker.integrity, **phases}

    def __repr__(self) -> str:
        lines = (f"{name + ':':8} {text}" for name, text in self._summary().items())
        return "\n  ".join([f"Engine({self.name})", *lines])

    def _repr_html_(self) -> str:
        return html_fields(self.name, self._summary())

    def _summary(self) -> dict[str, str]:
        described, stats = self.describe(), self.stats()
        return {phase: phase_summary(described[phase]) for phase in ("prefill", "decode")} | {
            "cache": f"{stats.kv_tokens} tokens in {validate.format_bytes(stats.kv_bytes)}, "
            f"max_context {self.max_context}, integrity {described['integrity']}"
        }

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Guards all shared state. A block that did not reach its end may have left any of it half done,
        or a donated cache lost, so the next one starts both pools afresh and replays what was running."""
        with self._lock:
            before = compiled.compilations()
            if self._was_interrupted:
                self._worker.restart()
                self._scheduler.restart()
            self._was_interrupted = True
            yield
            self._was_interrupted = False
            self._compilations += compiled.compilations() - before

    def _request(self, prompt: list[int], sampling: Settings, forced: Sequence[int] = ()) -> Request:
        """A request that is sure to fit once it has the pools to itself."""
        sizes, asked = (
            self._scheduler.sizes,
            f"{len(prompt)} prompt tokens and {sampling.max_tokens} new ones",
        )
        if len(prompt) + sampling.max_tokens > sizes.max_context:
            raise RequestError(
                f"{asked} exceed max_context of {sizes.max_context}; lower max_tokens or raise that"
            )
        if len(prompt) + sampling.max_tokens > (room := sizes.decode_pages * sizes.page_size):
            raise RequestError(f"{asked} can never fit the decode pool of {room} tokens; raise kv_memory")
        if len(prompt) > (room := sizes.prefill_pages * sizes.page_size):
            raise RequestError(
                f"{len(prompt)} prompt tokens can never fit the prefill pool of {room}; "
                "raise prefill_kv_memory"
            )
        if sampling.stop and not self.tokenizer:
            raise RequestError("stop strings need a tokenizer, and this model has none")
        seed = self._seeds.getrandbits(64) if sampling.seed is None else sampling.seed
        token_bytes = self.tokenizer.token_bytes if self.tokenizer else lambda token: b""
        return Request(next(self._ids), prompt, sampling, seed, self._end_tokens, token_bytes, forced)

    def _room(self) -> int:
        """The most tokens that one request can have, prompt and output together."""
        sizes = self._scheduler.sizes
        return min(sizes.max_context, sizes.decode_pages * sizes.page_size)

    def _has_queue_room(self, requests: int = 1) -> bool:
        return len(self._scheduler.waiting) + requests <= self._options.max_queue

    def _enqueue(self, request: Request) -> Request:
        if not self._has_queue_room():
            raise CapacityError(
                f"the queue is full (max_queue is {self._options.max_queue}); step, or raise that"
            )
        with self._changing():
            self._scheduler.add(request)
        return request

    def _is_live(self, request: Request) -> bool:
        with self._lock:
            if not isinstance(request, Request) or not (request.finish_reason or self._owns(request)):
                raise RequestError(f"{request!r} was not submitted to this engine")
            return not request.finish_reason

    def _owns(self, request: Request) -> bool:
        return self._scheduler.live.get(request.id) is request

    def _complete(self, prompts: Any, sampling: Settings, template: Mapping[str, Any] | None = None) -> Any:
        many, requests = is_many(prompts), []
        for index, prompt in enumerate(prompts if many else [prompts]):
            try:
                requests.append(self._request(self._prompts.tokens(prompt, template=template), sampling))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if many else str(error)) from None
        list(self._finish(requests))
        completions = [request.completion() for request in requests]
        return completions if many else completions[0]

    def _finish(self, requests: Iterable[Request]) -> Iterator[None]:
        """Run requests to their ends, yielding after each step. Leaving early cancels them."""
        queued = []
        try:
            for request in requests:
                while not self._has_queue_room():
                    self.step()
                    yield
                queued.append(request)
                self._enqueue(request)
            for request in queued:
                while self._is_live(request):
                    self.step()
                    yield
        finally:
            for request in filter(self._owns, queued):
                self.cancel(request)

    def _pieces(self, request: Request) -> Iterator[str]:
        shown = 0
        with contextlib.closing(self._finish([request])) as steps:  # type: ignore[type-var]
            # The extra turn is for text that someone else's steps produced while this one was paused.
            for _ in itertools.chain(steps, [None]):
                for piece in request.stream.pieces[shown:]:
                    shown += 1
                    yield piece
        if request.finish_reason == "aborted":
            raise PageFault(request.faults)

    def _warn_of_saturation(self) -> None:
        measured = self._worker.measured
        if self._has_warned or not measured.saturated_values:
            return
        tokens = self._scheduler.counts.prompt_tokens + measured.decode_tokens
        if measured.saturated_values > _SATURATION_THAT_MATTERS * tokens * byte_counts.kv_bytes_per_token(
            self._config, "fp8"
        ):
            self._has_warned = True
            message = (
                f"{measured.saturated_values} KV values were clipped to the FP8 range; kv='bf16' avoids that"
            )
            warnings.warn(message, MkdWarning, stacklevel=3)
