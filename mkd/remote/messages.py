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
from mkd.scheduler.work import Hit, Prediction, PrefillRequest, PrefillResult

ROUTE = "/prefill"
HEARTBEAT_SECONDS = 0.2

Message = dict[str, Any]


def write_request(request: PrefillRequest, client: str, seconds: float) -> Message:
    """The offer is to last so many seconds."""
    sampling: Message = {"cache_salt": request.cache_salt, **request.steering}
    if draw := request.draw:
        sampling |= draw._asdict() | {"seed": draw.seed[0] << 32 | draw.seed[1]}
    return {
        "client": client,
        "seconds": seconds,
        "prompt": request.prompt,
        "first_entries": [entries.start for entries in request.entries],
        "forced": request.forced,
        "banned": write_array(request.banned, "<u4"),
        "wants_logits": request.wants_logits,
        "is_idle": request.is_idle,
        "sampling": sampling,
    }


def write_result(result: PrefillResult) -> Message:
    """All but its payloads."""
    (token,), (logprob,), receipt, logits, _ = result.prediction
    return {
        "token": token,
        "logprob": logprob,
        "receipt": receipt,
        "logits": write_array(logits, "<f4"),
        "hit": result.hit,
    }


def read_result(offer: Message, payloads: Sequence[object]) -> PrefillResult:
    logits = read_array(offer["logits"], "<f4")[None] if offer["logits"] else None
    prediction = Prediction(
        [int(offer["token"])], [float(offer["logprob"])], Receipt(*offer["receipt"]), logits
    )
    return PrefillResult(prediction, Hit(*map(int, offer["hit"])), payloads)


def write_array(array: np.ndarray | None, dtype: str) -> str | None:
    return None if array is None else base64.b64encode(array.astype(dtype).tobytes()).decode()


def read_array(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
