"""`mkd.inspect`: what each layer holds for each token, on the path that a request takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mkd import steps
from mkd.base import jax_settings
from mkd.base.arithmetic import ceil_div, round_up
from mkd.base.display import html_fields
from mkd.cache.kv_cache import Cache
from mkd.cache.table import read_fault
from mkd.engine.engine import Engine
from mkd.engine.model import Model
from mkd.engine.options import Options
from mkd.errors import OptionError, PageFault, RequestError
from mkd.model.weights import Weights
from mkd.phase.groups import split_name
from mkd.sequences import Sequences
from mkd.text.prompts import Prompt, PromptReader

_NOTED = ("hidden", "experts", "shares")
_CHUNK = 256

ByLayer = dict[int, np.ndarray]  # each [positions, ...]


@dataclass(frozen=True, repr=False)
class Inspection:
    """Dictionaries are by layer, and each array's first axis is the position, but for `state`."""

    tokens: list[int]
    phases: list[str]  # prefill or decode, for each position
    logits: np.ndarray  # [positions, vocab]: for the token that follows
    hidden: ByLayer  # [positions, hidden]: the stream after the layer
    experts: ByLayer  # [positions, top_k], in the layers that have a router
    shares: ByLayer  # [positions, top_k]: the weight of each of those experts
    kv: dict[int, dict[str, np.ndarray]]  # [positions, heads, width], read back from the decode pool
    state: ByLayer  # [heads, key_dim, value_dim]: of each recurrent layer after the last token, likewise

    def __repr__(self) -> str:
        return "\n  ".join(["Inspection", *(f"{name}: {text}" for name, text in self._contents().items())])

    def _repr_html_(self) -> str:
        return html_fields("Inspection", self._contents())

    def _contents(self) -> dict[str, str]:
        fields = {name: getattr(self, name) for name in (*_NOTED, "state")}
        for layer, cached in self.kv.items():
            for name, array in cached.items():
                fields.setdefault(f"kv {name}", {})[layer] = array
        return {
            "tokens": f"{self.phases.count('prefill')} in prefill, {self.phases.count('decode')} in decode",
            "logits": str(self.logits.shape),
            **{name: f"{len(one)} layers of {one[min(one)].shape}" for name, one in fields.items() if one},
        }


@jax_settings.standalone
def inspect(model: Model | Engine, prompt: Prompt, continuation: str | Sequence[int] = ()) -> Inspection:
    """Prefill the prompt, hand its pages over, and decode the continuation a token at a time.

    The weights, kernels and checks are those of a request. The pools are its own, and no engine's.
    """
    page_size = model.sizes.page_size if isinstance(model, Engine) else Options.page_size
    model = model.model if isinstance(model, Engine) else model
    if not isinstance(model, Model) or model.role != "both":
        raise OptionError(
            f"inspect takes a Model or an Engine that holds both phases' weights, not {model!r}"
        )
    prompts = PromptReader(model.tokenizer, model.end_tokens, model.config.vocab, model.config.max_positions)
    prefilled = prompts.tokens(prompt)
    decoded = prompts.tokens(continuation, "continuation") if len(continuation) else []
    length = len(prefilled) + len(decoded)
    if length > model.config.max_positions:
        raise RequestError(
            f"{length} tokens are more than the model's {model.config.max_positions} positions"
        )

    pages, seen = ceil_div(length, page_size), list[Any]()
    source, cache = (
        steps.new_cache(w, round_up(pages, w.setup.token_ways), page_size, slots=1)
        for w in (model.prefill_weights, model.decode_weights)
    )
    sender, sequences = Sequences(source), Sequences(cache)
    sent, chunk = sender.new(), min(_CHUNK, ceil_div(len(prefilled), page_size) * page_size)
    for first in range(0, len(prefilled), chunk):
        inputs = sender.for_prefill({sent: prefilled[first : first + chunk]}, chunk)
        source = _run(model.prefill_weights, source, *inputs, seen)
    cache, sequence = sequences.receive(cache, sender.send(source, sent, cache))
    for token in decoded:
        table, tokens = sequences.for_decode({sequence: token})
        cache = _run(model.decode_weights, cache, table, tokens[:, None], seen)

    logits, notes = jax.tree.map(lambda *parts: np.concatenate(parts), *seen)
    kv, state = jax.device_get(_read(cache, sequences.table([sequence]).of_group(0).pages[0]))
    return Inspection(
        tokens=prefilled + decoded,
        phases=["prefill"] * len(prefilled) + ["decode"] * len(decoded),
        logits=logits,
        **{name: {layer: one[name] for layer, one in enumerate(notes) if name in one} for name in _NOTED},
        kv=jax.tree.map(lambda array: array[:length], kv),
        state=state,
    )


def _run(weights: Weights, cache: Cache, table: Any, tokens: np.ndarray, seen: list[Any]) -> Cache:
    cache, output = _step(weights, cache, table, tokens)
    if fault := read_fault(output.faults, 0, 0, weights.setup.phase):
        raise PageFault([fault])
    count = table.counts[0]
    seen.append(jax.tree.map(lambda array: array[:count], jax.device_get((output.logits[0], output.notes))))
    return cache


@jax.jit(donate_argnums=1)
def _step(weights: Weights, cache: Cache, table: Any, tokens: Any) -> tuple[Cache, steps.StepOutput]:
    phase = weights.setup.phase
    return steps.step(weights, cache, table, tokens, None, phase, "full", every_position=True, noted=_NOTED)


@jax.jit
def _read(cache: Cache, pages: Any) -> tuple[dict[int, dict[str, jax.Array]], dict[int, jax.Array]]:
    """The KV in these pages, and the state in the only slot."""
    kv, states = {}, {}
    for index, layer in enumerate(cache.layers):
        if "state" in layer:
            states[index] = layer["state"].read(jax.numpy.int32(0))
            continue
        kv[index] = {
            key: jax.lax.collapse(held.read(pages).swapaxes(1, 2), 0, 2)
            for key, held in layer.items()
            if not split_name(key)[0]  # a wide copy holds only some positions
        }
    return kv, states
