"""Prefilling replies while the engine is idle.

Prompt KV comes only from the prefill weights, so a reply is computed again when the next turn quotes it.
That can be done before the next turn is asked for.
"""

import contextlib
from collections import deque
from collections.abc import Sequence

from mkd.engine.intake import Intake
from mkd.errors import MkdError
from mkd.remote.client import PrefillClient
from mkd.scheduler.request import Request
from mkd.scheduler.stages import Stages


class ReplyPrefill:
    """The latest replies to conversations, and the idle request that is prefilling one of them."""

    def __init__(self, intake: Intake, stages: Stages, client: PrefillClient | None) -> None:
        self._intake, self._stages, self._client = intake, stages, client
        self._ended: deque[Request] = deque(maxlen=stages.sizes.max_batch)
        self._current: Request | None = None

    @property
    def are_left(self) -> bool:
        return bool(self._ended or (self._current and self._stages.state_of(self._current)))

    def start_one_if_idle(self) -> None:
        """The latest first. Rendering waits until now, since it takes time too."""
        while self._ended and not self._stages.live:
            with contextlib.suppress(MkdError):  # the next turn would be refused as well
                if request := self._request_after(self._ended.pop()):
                    self._current = request
                    self._stages.add(request)

    def after_step(self, changed: Sequence[Request]) -> list[Request]:
        """Returns those that are a user's."""
        for request in changed:
            if request.conversation and request.finish_reason in ("stop", "length", "tool_calls"):
                self._ended.append(request)
        return [request for request in changed if request is not self._current]

    def _request_after(self, ended: Request) -> Request | None:
        """Only whole pages can be shared, and a drafter's depend on one more token."""
        assert ended.conversation
        sizes = self._stages.sizes
        tokens = self._intake.prompts.next_turn(ended.conversation, ended.completion().message)
        ended.conversation = None
        end = (len(tokens) - sizes.drafts_on_device) // sizes.page_size * sizes.page_size
        if tokens[:end] == ended.prompt_token_ids[:end]:
            return None
        if self._client:
            self._client.require_room(end + 1)
        settings = {"max_tokens": 1, "seed": 0, "cache_salt": ended.settings.cache_salt}
        prompt = self._intake.prompts.read([*tokens, 0][: end + 1])
        request = self._intake.request(prompt, settings, affinity=ended.affinity)
        request.is_idle = True
        return request
