"""Turning what a user asks for into a request that is sure to fit, once it has the pools to itself."""

import itertools
import random
import secrets
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from mkd.base import jax_settings, validate
from mkd.engine.model import Model
from mkd.errors import ContextError, RequestError
from mkd.scheduler.request import Observer, Request
from mkd.scheduler.settings import SETTING_NAMES, Settings
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.steering import Steering
from mkd.text.cursor import Cursor
from mkd.text.prompts import PROMPT_OPTIONS, PromptReader, ReadPrompt


class Intake:
    """Checks what is asked of one engine, and gives each request its id and its seed."""

    def __init__(self, model: Model, sizes: Sizes, keeps_conversations: bool) -> None:
        self.prompts = PromptReader(
            model.tokenizer, model.end_tokens, model.config.vocab, sizes.max_context, keeps_conversations
        )
        self.unqueued: weakref.WeakSet[Request] = weakref.WeakSet()
        self._model, self._sizes = model, sizes
        self._ids = itertools.count()
        self._seeds = random.Random(_entropy(model))

    def request(
        self,
        read: ReadPrompt,
        given: Mapping[str, Any],
        forced: Any = None,
        unspoken: int = 0,
        observe: Observer | None = None,
        group: Hashable = None,
        affinity: str | None = None,
    ) -> Request:
        is_unforced = forced is None or (isinstance(forced, list | tuple) and not forced)
        forced = [] if is_unforced else self.prompts.tokens(forced, "continuation")
        settings, tokenizer = Settings.parse(given), self._model.tokenizer
        prompt = list(read.token_ids)
        self._require_room(len(prompt), settings.max_tokens)
        last_id = self._model.config.vocab - 1
        for name, ids in {
            "logit_bias": dict(settings.logit_bias),
            "stop_token_ids": settings.stop_token_ids,
        }.items():
            validate.integer(f"an id in {name}", max(ids, default=0), 0, last_id, RequestError)
        if read.constraint and read.constraint.reply and settings.ignore_eos:
            raise RequestError(
                "ignore_eos cannot go with a schema or a forced call, which the end token ends"
            )
        if len(forced) > settings.max_tokens:
            raise RequestError(f"{len(forced)} forced tokens exceed max_tokens of {settings.max_tokens}")
        unspoken = validate.integer(
            "unspoken", unspoken, 0, min(len(forced), settings.max_tokens - 1), RequestError
        )
        if observe is not None and not callable(observe):
            raise RequestError(f"observe must be a function, not {observe!r}")
        try:
            hash(group)
        except TypeError:
            raise RequestError(f"group must be hashable, such as a string, not {group!r}") from None
        if not isinstance(affinity, str | None):
            raise RequestError(f"affinity must be a string, not {affinity!r}")
        if settings.stop and not tokenizer:
            raise RequestError("stop strings need a tokenizer, and this model has none")
        seed = self._seeds.getrandbits(64) if settings.seed is None else settings.seed
        cursor = Cursor(read.constraint) if read.constraint else None
        is_steered = cursor or settings.changes_logits
        request = Request(
            next(self._ids),
            prompt,
            settings,
            seed,
            self._model.end_tokens,
            tokenizer.spelling if tokenizer else lambda token: b"",
            forced,
            unspoken,
            observe,
            read.reply_form,
            Steering(settings, prompt, self._model.config.vocab, cursor) if is_steered else None,
        )
        request.group, request.affinity, request.conversation = group, affinity, read.conversation
        self.unqueued.add(request)
        return request

    def _require_room(self, prompt: int, new: int) -> None:
        sizes, asked = self._sizes, f"{prompt} prompt tokens and {new} new ones"
        if prompt + new > sizes.max_context:
            raise ContextError(
                f"{asked} exceed max_context of {sizes.max_context}; lower max_tokens or raise that"
            )
        if not sizes.decode_pages and new > 1:
            raise RequestError("this engine's role is prefill, so it gives a prompt only its first token")
        if prompt + new > (room := sizes.longest_in("decode")) > 0:
            raise ContextError(f"{asked} can never fit the decode pool of {room} tokens; raise kv_memory")
        if prompt > (room := sizes.longest_in("prefill")) > 0:
            raise ContextError(
                f"{prompt} prompt tokens can never fit the prefill pool of {room}; raise prefill_kv_memory"
            )


def sorted_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for `read`, and those for sampling."""
    if "n" in given:
        raise RequestError(
            "n goes with generate and chat; a request or a stream is one choice, so make one for each seed"
        )
    validate.known_names("sampling option", given, [*SETTING_NAMES, *PROMPT_OPTIONS], RequestError)
    sampling = dict(given)
    return {name: sampling.pop(name) for name in PROMPT_OPTIONS if name in given}, sampling


@jax_settings.standalone
def _entropy(model: Model) -> int:
    entropy = np.uint32(secrets.randbits(32))
    if model.decode_weights.setup.mesh.is_multi_process:  # every process must draw the same tokens
        entropy = multihost_utils.broadcast_one_to_all(entropy)
    return int(entropy)
