"""The engine: `submit`, `step` and `cancel`, with `generate`, `stream` and `score` on top of them."""

import contextlib
import warnings
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from mkd.base import validate
from mkd.base.display import html_fields
from mkd.base.http_call import key_from_environment
from mkd.checkpoint import Checkpoint, ModelName, open_checkpoint, random_checkpoint
from mkd.checkpoint.files import DEFAULT_MODEL, Location, pinned
from mkd.engine import sizing, tiers, whole_answers
from mkd.engine.describe import describe_phase, summary
from mkd.engine.drafts import Drafts
from mkd.engine.guard import Guard
from mkd.engine.intake import Intake, sorted_settings
from mkd.engine.model import Model, load_model, setups_for
from mkd.engine.options import ENGINE_OPTIONS, Options
from mkd.engine.page_map import PageMap, page_map
from mkd.engine.replies import ReplyPrefill
from mkd.engine.reports import Score, Stats, range_warning, stats
from mkd.errors import CapacityError, MkdWarning, OptionError, PageFault, RequestError
from mkd.model.weights import Weights
from mkd.remote.client import PrefillClient
from mkd.remote.terms import Terms
from mkd.remote.transfer import Transfer
from mkd.scheduler.request import Completion, Event, Observer, Place, Request
from mkd.scheduler.scheduler import Scheduler
from mkd.scheduler.sizes import Sizes
from mkd.text.chat.messages import Messages
from mkd.text.prompts import Prompt, ReadPrompt, as_lists
from mkd.tiers.store import Records
from mkd.worker.workers import Workers

_Result = TypeVar("_Result")
_OnePrompt = str | Sequence[int] | Messages | ReadPrompt


class Internals(NamedTuple):
    """What `mkd.faults` breaks. Unlike the rest of the engine, these may change in any release."""

    scheduler: Scheduler
    workers: Workers


class Engine:
    """A model with two pools of its own. Make one with `load`, `from_model` or `random`."""

    @classmethod
    def load(cls, model: ModelName = DEFAULT_MODEL, **options: Any) -> "Engine":
        """From a hub name, a Hugging Face folder, or the output of `mkd quantize`.

        The options are those of `Model.load` and of `from_model`.
        """
        parsed = Options.parse(options)
        return cls._open(open_checkpoint(Location(pinned(model, parsed.revision), parsed.progress)), parsed)

    @classmethod
    def random(cls, config: Mapping[str, Any] | ModelName, seed: int = 0, **options: Any) -> "Engine":
        """Random weights for a config.json, given as a dictionary or a path. Prompts must be token ids."""
        parsed = Options.parse(options)
        return cls._open(random_checkpoint(config, validate.integer("seed", seed, 0)), parsed)

    @classmethod
    def from_model(cls, model: Model, **options: Any) -> "Engine":
        """No weight is copied, though a drafter's are loaded.

        The options are `kv_memory`, `prefill_kv_memory`, `max_context`, `max_batch`, `max_queue`,
        `page_size`, `kv_sharding`, `prefill_chunk`, `prefill_budget`, `overlap`, `draft`, `draft_tokens`,
        `integrity` and `on_fault`. For the prefix cache there are `prefix_cache`, `host_kv_memory`,
        `kv_store`, `kv_store_size`, `kv_store_timeout` and `prefill_replies`, and for prefill in other
        processes `prefill_urls`, `prefill_timeout`, `prefill_api_key` and `transfer_host`.
        """
        if not isinstance(model, Model):
            raise OptionError(f"from_model takes an mkd.Model, not {model!r}; Engine.load takes a name")
        parsed = Options.parse(options, only=ENGINE_OPTIONS).for_an_engine(model.role)
        if parsed.kv_sharding and parsed.role != "prefill":
            model = model.with_kv_sharding(parsed.kv_sharding)
        setups = model.prefill_weights.setup, model.decode_weights.setup
        drafts = Drafts(parsed, setups, model.open_mtp)
        fit = sizing.fit(*setups, parsed, drafts.needs, weights_are_loaded=True)
        return cls(model, parsed, fit, drafts, tiers.open_records(parsed, setups[0]))

    @classmethod
    def _open(cls, checkpoint: Checkpoint, options: Options) -> "Engine":
        options = options.for_an_engine(options.role)
        setups = setups_for(checkpoint, options)
        drafts = Drafts(options, setups, checkpoint.open_mtp)
        fit = sizing.fit(*setups, options, drafts.needs, weights_are_loaded=False)
        records = tiers.open_records(options, setups[0])
        return cls(load_model(checkpoint, setups, options), options, fit, drafts, records)

    def __init__(
        self, model: Model, options: Options, fit: sizing.Fit, drafts: Drafts, records: Records | None
    ) -> None:
        self.name, self.tokenizer, self.max_context = model.name, model.tokenizer, fit.sizes.max_context
        self._model, self._options, self._fit, self._drafts = model, options, fit, drafts
        self._intake = Intake(model, fit.sizes, options.prefill_replies and options.prefix_cache)
        if options.role != "both" and model.decode_weights.setup.mesh.is_multi_process:
            raise OptionError(
                "a prefill or decode process must have its mesh to itself, and this one spans several"
            )
        weights = model.prefill_weights, model.decode_weights, model.packed_decode_weights()
        self._workers = Workers(*weights, fit.sizes, options.integrity, drafts.load_weights())
        self._client = self._connect_to_prefill() if options.prefill_urls else None
        self._tiers = tiers.Tiers(model, options, self._workers, fit.sizes, drafts.identity, records)
        self._scheduler = Scheduler(
            self._workers,
            fit.sizes,
            prefix_cache=options.prefix_cache,
            replay_faults=options.on_fault == "replay",
            check_receipts=options.integrity == "full",
            overlap=options.overlap,
            prefill_is_apart=self._workers.are_apart,
            fetch=self._client.fetch if self._client else None,
            drafting=drafts.drafting(model, fit.sizes, self._workers.meter),
            pages=self._tiers.pages,
            host=self._tiers.host,
            store=self._tiers.store,
        )
        self._stages = self._scheduler.stages
        self._guard = Guard(self._scheduler)
        self._replies = ReplyPrefill(self._intake, self._stages, self._client)
        self._has_warned = False

    @property
    def model(self) -> Model:
        return self._model

    @property
    def prefill_weights(self) -> Weights:
        """The pytree that `mkd.prefill_step` takes."""
        return self._model.prefill_weights

    @property
    def decode_weights(self) -> Weights:
        """The pytree that `mkd.decode_step` takes."""
        return self._model.decode_weights

    @property
    def options(self) -> dict[str, Any]:
        """What `from_model` takes, as it was given. None left the choice to mkd, and `sizes` has that."""
        return {name: getattr(self._options, name) for name in ENGINE_OPTIONS if name != "prefill_api_key"}

    @property
    def sizes(self) -> Sizes:
        return self._fit.sizes

    @property
    def terms(self) -> Terms:
        """What a process that runs the other phase must have in common with this one."""
        return self._model.terms(self.sizes.page_size, self._options.integrity, self._drafts.identity)

    @property
    def queue_room(self) -> int:
        """How many more requests `submit` would take now."""
        for_other_processes = max(len(self._stages.waiting_idle) - 1, 0)
        return max(self.sizes.max_queue - len(self._stages.waiting) - for_other_processes, 0)

    @property
    def has_idle_work(self) -> bool:
        """With `prefill_replies`, whether a reply is yet to be prefilled, by steps that have no request."""
        return self._replies.are_left

    # Whole answers.

    @overload
    def generate(self, prompts: _OnePrompt, *, n: None = None, **sampling: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], *, n: None = None, **sampling: Any) -> list[Completion]: ...
    @overload
    def generate(self, prompts: _OnePrompt, *, n: int, **sampling: Any) -> list[Completion]: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], *, n: int, **sampling: Any) -> list[list[Completion]]: ...
    def generate(self, prompts: Any, *, n: int | None = None, **sampling: Any) -> Any:
        """Complete a prompt, or a list of prompts in one continuous batch.

        With `n`, each prompt gets a list of so many choices, and choice i uses `seed + i`.
        The settings are `max_tokens`, `temperature`, `top_p`, `top_k`, `min_p`, `seed`, `presence_penalty`,
        `frequency_penalty`, `repetition_penalty`, `logit_bias`, `stop`, `stop_token_ids`, `ignore_eos`,
        `top_logprobs` and `cache_salt`, and those of `read`.
        """
        return whole_answers.complete(self, as_lists(prompts), n, sampling)

    def chat(self, messages: Any, *, template: Mapping[str, Any] | None = None, **sampling: Any) -> Any:
        """As `generate`, for a conversation or a list of them. A string is a user's message."""
        return self.generate(messages, template=template or {}, **sampling)

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[str]:
        """Yield text as it becomes final. Closing or dropping the iterator cancels the request."""
        return _text_of(self._events(self._request(prompt, sampling)))

    def stream_events(self, prompt: Prompt, **sampling: Any) -> Iterator[Event]:
        """As `stream`, but with tokens, reasoning and tool calls beside the text."""
        return self._events(self._request(prompt, sampling))

    @overload
    def score(self, prompt: _OnePrompt, continuation: str | Sequence[int], logits: bool = False) -> Score: ...
    @overload
    def score(self, prompt: Any, continuation: Any, logits: bool = False) -> Any: ...
    def score(self, prompt: Any, continuation: Any, logits: bool = False) -> Score | list[Score]:
        """Log-probabilities of `continuation`: its first token from prefill, the others from decode steps.

        Either may be a list, or both of one length. They run in one continuous batch, and give a list.
        """
        return whole_answers.score(self, prompt, continuation, logits)

    # Requests.

    def tokenize(
        self, prompt: Prompt, *, template: Mapping[str, Any] | None = None, continuation: bool = False
    ) -> list[int]:
        """The checked token ids that a request would have. A continuation gets no start-of-sequence token."""
        if continuation and template is None:
            return self._intake.prompts.tokens(prompt, "continuation")
        return list(self.read(prompt, template=template).token_ids)

    def read(
        self,
        prompt: Prompt,
        *,
        template: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        response_format: Mapping[str, Any] | None = None,
        hold_tool_calls: bool | None = None,
    ) -> ReadPrompt:
        """Render, tokenise and compile once. The result has `token_ids`, and is a prompt for this engine.

        `template` holds the chat template's variables. `hold_tool_calls=False` leaves free the calls that
        are neither strict nor forced. The others are as in OpenAI's API.
        """
        return self._intake.prompts.read(
            prompt,
            template,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            response_format=response_format,
            hold_tool_calls=hold_tool_calls,
        )

    def prepare(
        self,
        prompt: Prompt,
        *,
        forced: str | Sequence[int] | None = None,
        unspoken: int = 0,
        observe: Observer | None = None,
        group: Hashable = None,
        affinity: str | None = None,
        **sampling: Any,
    ) -> Request:
        """A checked request that is not yet queued. This never waits for a step, on any thread.

        Args:
            forced: its first tokens, which are taken instead of being chosen.
            unspoken: so many of those are left out of its text, and cannot end it.
            observe: called with each new token's index and logits. Its results are the `observations`.
            group: requests with an equal group share one fair share of the engine.
            affinity: requests with an equal one prefer the same prefill process.
        """
        return self._request(prompt, sampling, forced, unspoken, observe, group, affinity)

    def submit(self, prompt: Prompt | Request, **sampling: Any) -> Request:
        """Queue a prepared request, or a prompt with what `prepare` takes. Nothing runs until a step."""
        if isinstance(prompt, Request) and sampling:
            raise RequestError(f"{next(iter(sampling))} goes to prepare, since this request is already made")
        request = prompt if isinstance(prompt, Request) else self.prepare(prompt, **sampling)
        with self._guard.lock:
            self._guard.refuse_inside_a_step()
            self._require_prepared(request)
            if not self.queue_room:
                raise CapacityError(
                    f"the queue is full (max_queue is {self.sizes.max_queue}); step, or raise that"
                )
            self._intake.unqueued.remove(request)
            self._guard.change(lambda: self._stages.add(request))
        return request

    def step(self) -> list[Request]:
        """Prefill about one chunk, and decode a token for each running request. Returns those that ended."""
        return [request for request in self._step() if request.finish_reason]

    def step_events(self) -> list[Event]:
        """As `step`, but returns an event for each request that gained a token or ended."""
        with self._guard.lock:
            return [request.next_event() for request in self._step()]

    def wait(self, request: Request) -> Completion:
        """Step until `request` ends. An interrupt leaves it running, so that it can be waited for again."""
        while self._is_live(request):
            self.step()
        return request.completion()

    def as_finished(self, requests: Iterable[Request]) -> Generator[Request, None, None]:
        """Run requests, prepared or submitted, and yield each as it ends. Leaving early cancels the rest.

        They are taken only as the queue has room, so there may be any number.
        """
        with contextlib.closing(self._steps_for(requests)) as steps:
            for ended in steps:
                yield from ended

    def cancel(self, request: Request) -> None:
        """End a request at any stage and free its pages. One that has already ended is left as it is."""
        if self._is_live(request):
            self._guard.cancel([request], may_wait=True)

    def warmup(self) -> None:
        """Compile every shape that this engine can need, so that no later request waits for it."""
        self._guard.change(self._workers.warm_up)
        self._guard.change(self._drafts.warm_up)
        self._guard.change(self._tiers.warm_up)

    def flush(self) -> None:
        """Wait until the pages made so far are in `kv_store`, or have failed to get there."""
        if self._tiers.store:
            self._tiers.store.flush()

    def with_internals(self, action: Callable[[Internals], _Result]) -> _Result:
        """The one way in for `mkd.faults`. The action runs between two steps, with no decode in flight."""

        def settled() -> _Result:
            if self._model.config.recurrent_layers:  # whose state that step has overwritten
                self._scheduler.finish_step_ahead()
            elif self._scheduler.ahead:
                self._scheduler.ahead = None
                self._workers.decode.undo_last_step()
            return action(Internals(self._scheduler, self._workers))

        return self._guard.change(settled)

    # Looking, which changes nothing.

    def stats(self) -> Stats:
        def now() -> Stats:
            failed = self._client.failed_attempts if self._client else 0
            parts = self._stages, self._workers, self._tiers.host, self._tiers.store
            return stats(*parts, self._fit.kv_bytes, failed, self._guard.was_interrupted)

        return self._guard.look(now)

    def pages(self) -> PageMap:
        """Each decoding request's pages, with the stamps that it expects and those on the device."""

        def mapped() -> PageMap:
            self._guard.refuse_inside_a_step()
            if self._guard.was_interrupted or not self._stages.decoding:
                return PageMap()
            stamps = self._workers.decode_stamps(before_last_step=self._scheduler.ahead is not None)
            return page_map(self._stages.decoding.values(), stamps, self.sizes.page_size)

        return self._guard.look(mapped)

    def describe(self) -> dict[str, Any]:
        """The formats, backends and devices in use, ready for JSON. Store it beside any result."""
        return {
            "model": self.name,
            "revision": self.model.revision,
            "integrity": self._options.integrity,
            "prefill": describe_phase(self.prefill_weights, self.sizes.page_size, self._options.role),
            "decode": describe_phase(self.decode_weights, self.sizes.page_size, self._options.role),
            "draft": self._drafts.name,
            "draft_tokens": self.sizes.draft_tokens,
            "pool_limit": self._fit.pool_limit,
            **self._tiers.describe(),
            "role": self._options.role,
            "prefill_urls": list(self._options.prefill_urls),
        }

    def __repr__(self) -> str:
        lines = summary(self.describe(), self.stats(), self.max_context)
        return "\n  ".join(
            [f"Engine({self.name})", *(f"{name + ':':8} {text}" for name, text in lines.items())]
        )

    def _repr_html_(self) -> str:
        return html_fields(self.name, summary(self.describe(), self.stats(), self.max_context))

    def _connect_to_prefill(self) -> PrefillClient:
        options = self._options
        return PrefillClient(
            options.prefill_urls,
            self.terms,
            Transfer(options.transfer_host, self.decode_weights.setup.mesh.devices.flat[0]),
            self._workers.payload_shape,
            options.prefill_api_key or key_from_environment(),
            options.prefill_timeout,
        )

    def _step(self) -> list[Request]:
        def step() -> list[Request]:
            self._replies.start_one_if_idle()
            return self._replies.after_step(self._workers.meter.within_a_step(self._scheduler.step))

        changed = self._guard.change(step)
        if not self._has_warned and (message := range_warning(self._stages.counts, self._workers)):
            self._has_warned = True
            warnings.warn(message, MkdWarning, stacklevel=3)
        if message := self._drafts.take_warning():
            warnings.warn(message, MkdWarning, stacklevel=3)
        return [request for request in changed if request.finish_reason != "cancelled"]

    def _is_known(self, request: Request) -> bool:
        with self._guard.lock:
            return isinstance(request, Request) and (
                request.finish_reason is not None or self._stages.state_of(request) is not None
            )

    def _is_live(self, request: Request) -> bool:
        if not self._is_known(request):
            raise RequestError(f"{request!r} was not submitted to this engine")
        return not request.finish_reason

    def _require_prepared(self, request: Request) -> None:
        if request not in self._intake.unqueued:
            raise RequestError(f"{request!r} is not a new request from this engine's prepare")

    def _request(self, prompt: Prompt, given: Mapping[str, Any], *extras: Any) -> Request:
        asked, sampling = sorted_settings(given)
        read = self.read(prompt, **asked)
        if self._client:
            self._client.require_room(len(read.token_ids))
        return self._intake.request(read, sampling, *extras)

    def _steps_for(self, requests: Iterable[Request]) -> Generator[list[Request], None, None]:
        """Step until all have ended, yielding between steps those that have. Others may step meanwhile."""
        unqueued, running, group = iter(requests), list[Request](), object()
        try:
            upcoming = next(unqueued, None)
            while upcoming or running:
                while upcoming and self._take(upcoming, running, group):
                    upcoming = next(unqueued, None)
                if ended := [request for request in running if request.finish_reason]:
                    for request in ended:
                        running.remove(request)
                else:
                    self.step()
                yield ended
        finally:
            self._guard.cancel(running, may_wait=False)

    def _take(self, request: Request, running: list[Request], group: Hashable) -> bool:
        """Add it to `running`, and queue it if it is new. False if it must wait for room."""
        with self._guard.lock:  # or another thread could take the last place in between
            is_new = not self._is_known(request)
            if is_new:
                self._require_prepared(request)
                if not self.queue_room:
                    return False
            running.append(request)  # first, so that an interrupt cannot leave it queued with no owner
            if is_new:
                if request.group is None:
                    request.group = group
                self.submit(request)
            return True

    def _events(self, request: Request) -> Generator[Event, None, None]:
        """It keeps its own place, since another thread's `step_events` may take this request's events too."""
        place = Place()
        with contextlib.closing(self._steps_for([request])) as steps:
            for _ in steps:
                with self._guard.lock:
                    event, place = request.event_since(place)
                if event.token_ids or event.finish_reason:
                    yield event
                if event.finish_reason:
                    break
        if request.finish_reason == "aborted":
            raise PageFault(request.faults)


def _text_of(events: Generator[Event, None, None]) -> Iterator[str]:
    with contextlib.closing(events):
        yield from (event.text for event in events if event.text)
