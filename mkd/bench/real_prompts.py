"""Decode speed on a file of real prompts, which is the only kind on which drafts can be judged."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mkd.bench import machine
from mkd.bench.workload import Log, interleave
from mkd.engine import Engine
from mkd.errors import MkdError, OptionError, PageFault, RequestError
from mkd.scheduler.request import Request
from mkd.scheduler.settings import SETTING_NAMES
from mkd.text.prompt_rows import PROMPT_COLUMNS, interpret
from mkd.text.rows import FileRow, read_rows


@dataclass(frozen=True)
class Job:
    """A file of prompts, to be run so many at a time."""

    prompts: str
    requests: int
    rows: Sequence[FileRow] = field(repr=False)

    @classmethod
    def read(cls, path: Path, requests: int) -> "Job":
        return cls(path.name, requests, read_rows(path, PROMPT_COLUMNS))

    def __str__(self) -> str:
        return f"{self.prompts}, {self.requests} at a time"

    def prepared(self, llm: Engine, repeat: int) -> list[Request]:
        """Under a new salt, or lookup would find the last run's replies. All engines draw alike."""
        requests, salt = [], str(time.time_ns())
        for row in self.rows:
            try:
                if row.error:
                    raise RequestError(row.error)
                prompt, settings = interpret(row.fields, False, SETTING_NAMES)
                settings["cache_salt"] = salt + str(settings.get("cache_salt", ""))
                settings.setdefault("seed", repeat + row.line)
                requests.append(llm.prepare(prompt, **settings))
            except MkdError as error:
                raise RequestError(f"{self.prompts}, line {row.line}: {error}") from None
        return requests


Runner = Callable[[Job, int], dict[str, float]]


def measure(llm: Engine, job: Job, repeat: int) -> dict[str, float]:
    """Whatever time is not prefill's or the compiler's is decode's, so drafting on the host counts."""
    if job.requests > llm.sizes.max_batch:
        raise OptionError(f"{job.requests} requests cannot run at once; raise max_batch")
    requests, before = job.prepared(llm, repeat), llm.stats()
    began = time.perf_counter()
    for first in range(0, len(requests), job.requests):
        for request in llm.as_finished(requests[first : first + job.requests]):
            if request.faults:
                raise PageFault(request.faults)
    llm.step()  # waits for any step in flight
    seconds = time.perf_counter() - began
    gained = {name: value - getattr(before, name) for name, value in vars(llm.stats()).items()}
    if not gained["decode_steps"]:
        raise OptionError(
            f"every reply to {job.prompts} ends with its first token, so there is no decode to time"
        )
    tokens = gained["generated_tokens"] - len(requests)
    return {
        "decode_tok_s": tokens / (seconds - gained["prefill_seconds"] - gained["compile_seconds"]),
        "tokens": tokens,
        "tokens_a_step": tokens / (tokens - gained["accepted_tokens"]),
        "drafted_tokens": gained["drafted_tokens"],
        "accepted_tokens": gained["accepted_tokens"],
    }


def speed(
    engines: Mapping[str, Engine],
    jobs: Sequence[Job],
    repeats: int,
    log: Log,
    peers: Callable[[Job], Mapping[str, Runner]] = lambda job: {},
) -> dict[str, Any]:
    runners = {name: functools.partial(measure, llm) for name, llm in engines.items()}
    rows = [
        {"prompts": job.prompts, "requests": job.requests} | row
        for job in jobs
        for row in interleave({**runners, **peers(job)}, job, repeats, log)
    ]
    described = {name: llm.describe() for name, llm in engines.items()}
    return {"engines": described, "repeats": repeats, "rows": rows, "machine": machine.describe()}
