"""A file of prompts in, a JSON line for each out. A bad row costs only itself."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from mkd.base import progress
from mkd.base.hashing import content_hash
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location, pinned
from mkd.checkpoint.huggingface import HuggingFaceSource
from mkd.cli.common import say
from mkd.cli.results_file import Results
from mkd.engine import Engine
from mkd.errors import MkdError, PageFault
from mkd.scheduler.request import Request
from mkd.scheduler.settings import SETTING_NAMES, Settings
from mkd.text.prompt_rows import interpret
from mkd.text.rows import Row

_RUN_DIGITS, _SAMPLED_RUN_DIGITS = 16, 12


def run(llm: Engine, rows: Sequence[Row], raw: bool, sampling: dict[str, Any], results: Results) -> int:
    """Write each result as it finishes, and return the number of rows that failed."""
    _begin(results, llm, raw, sampling)
    running: dict[Request, Row] = {}
    with progress.bar() as bar:
        task = bar.add_task("Generating", total=len(rows), completed=len(results.finished))

        def write(row: Row, result: dict[str, Any], error: str | None) -> None:
            if error:
                say(f"line {row.line}: {error}")
            results.write(row, result | ({"error": error} if error else {}))
            bar.update(task, completed=len(results.finished))

        def refuse(row: Row, error: str) -> None:
            if row.line not in results.refused:
                write(row, {}, error)

        def requests() -> Iterator[Request]:
            for row in rows:
                # A row that was refused is offered again, since this engine may have more room.
                if row.line in results.finished and row.line not in results.refused:
                    continue
                if row.error:
                    refuse(row, row.error)
                    continue
                try:
                    prompt, settings = interpret(row.fields, raw, SETTING_NAMES)
                    request = llm.prepare(prompt, **sampling | settings)
                except MkdError as error:
                    refuse(row, str(error))
                    continue
                running[request] = row
                yield request

        for request in llm.as_finished(requests()):
            result = dataclasses.asdict(llm.wait(request))
            del result["token_times"]  # so that two runs of a file can be compared
            is_aborted = request.finish_reason == "aborted"
            write(running.pop(request), result, str(PageFault(request.faults)) if is_aborted else None)
    return results.failures


def _begin(results: Results, llm: Engine, raw: bool, sampling: dict[str, Any]) -> None:
    """A run's name is equal for two runs whose results belong in one file."""
    changed = {
        name: value
        for name, value in vars(Settings.parse(sampling)).items()
        if value != getattr(Settings, name)
    }
    name = content_hash([llm.model.identity, raw, changed])[:_RUN_DIGITS]
    if any(len(run) == _SAMPLED_RUN_DIGITS for run in results.earlier_runs):
        results.begin(name, [_sampled_run_name(llm, raw, changed)])
        say("an earlier mkd began these results, so only the flags and a sample of weights are compared")
    else:
        results.begin(name)


def _sampled_run_name(llm: Engine, raw: bool, changed: dict[str, Any]) -> str:
    """What this run is called in files from before models had an identity."""
    commit, identity = llm.model.revision, llm.model.identity
    checkpoint = open_checkpoint(Location(pinned(llm.name.partition("@")[0], commit) if commit else llm.name))
    source = checkpoint.open_source()
    sample = source.sample() if isinstance(source, HuggingFaceSource) else source.fingerprint()
    model = hashlib.sha256(checkpoint.config_text.encode() + sample).hexdigest()[:16]
    facts = [[model, identity.prefill_recipe, identity.decode_recipe], raw, changed]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:_SAMPLED_RUN_DIGITS]
