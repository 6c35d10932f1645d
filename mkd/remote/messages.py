"""What a decode process and a prefill process say to each other, as JSON.

`GET /prefill` gives the terms. `POST /prefill` takes an ask, and replies with lines: heartbeats while the
prompt waits or is computed, and then an offer or an error. The asker hangs up once it has pulled the offer,
or earlier to cancel.
"""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from mkd.cache.receipt import Receipt
from mkd.scheduler.plans import Answer, Ask, Prediction

ROUTE = "/prefill"
HEARTBEAT_SECONDS = 0.2

Message = dict[str, Any]


def write_ask(ask: Ask, asker: str, seconds: float) -> Message:
    """The offer is to last so many seconds."""
    sampling: Message = {"cache_salt": ask.cache_salt}
    if draw := ask.draw:
        sampling |= draw._asdict() | {"seed": draw.seed[0] << 32 | draw.seed[1]}
    return {
        "asker": asker,
        "seconds": seconds,
        "prompt": ask.prompt,
        "first_entry": ask.entries.start,
        "forced": [ask.forced] if ask.forced >= 0 else [],
        "wants_logits": ask.wants_logits,
        "sampling": sampling,
    }


def write_answer(answer: Answer) -> Message:
    """All but its parts."""
    token, logprob, receipt, logits = answer.prediction
    return {
        "token": token,
        "logprob": logprob,
        "receipt": receipt,
        "logits": None if logits is None else base64.b64encode(logits.astype("<f4").tobytes()).decode(),
        "cached_tokens": answer.cached_tokens,
    }


def read_answer(offer: Message, parts: Sequence[object]) -> Answer:
    logits = np.frombuffer(base64.b64decode(offer["logits"]), "<f4") if offer["logits"] else None
    prediction = Prediction(int(offer["token"]), float(offer["logprob"]), Receipt(*offer["receipt"]), logits)
    return Answer(prediction, int(offer["cached_tokens"]), parts)
