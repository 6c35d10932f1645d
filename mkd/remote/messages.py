"""What a decode process and a prefill process say to each other, as JSON.

`GET /prefill` gives the terms. `POST /prefill` takes a request, and replies with lines: heartbeats while the
prompt waits or is computed, and then an offer or an error. The client hangs up once it has pulled the offer,
or earlier to cancel.
"""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from mkd.cache.receipt import Receipt
from mkd.scheduler.work import Prediction, PrefillRequest, PrefillResult

ROUTE = "/prefill"
HEARTBEAT_SECONDS = 0.2

Message = dict[str, Any]


def write_request(request: PrefillRequest, client: str, seconds: float) -> Message:
    """The offer is to last so many seconds."""
    sampling: Message = {"cache_salt": request.cache_salt}
    if draw := request.draw:
        sampling |= draw._asdict() | {"seed": draw.seed[0] << 32 | draw.seed[1]}
    return {
        "client": client,
        "seconds": seconds,
        "prompt": request.prompt,
        "first_entries": [entries.start for entries in request.entries],
        "forced": request.forced,
        "wants_logits": request.wants_logits,
        "sampling": sampling,
    }


def write_result(result: PrefillResult) -> Message:
    """All but its payloads."""
    (token,), (logprob,), receipt, logits = result.prediction
    return {
        "token": token,
        "logprob": logprob,
        "receipt": receipt,
        "logits": None if logits is None else base64.b64encode(logits.astype("<f4").tobytes()).decode(),
        "cached_tokens": result.cached_tokens,
    }


def read_result(offer: Message, payloads: Sequence[object]) -> PrefillResult:
    logits = np.frombuffer(base64.b64decode(offer["logits"]), "<f4")[None] if offer["logits"] else None
    prediction = Prediction(
        [int(offer["token"])], [float(offer["logprob"])], Receipt(*offer["receipt"]), logits
    )
    return PrefillResult(prediction, int(offer["cached_tokens"]), payloads)
