"""A file of prompts in, a JSON line for each out. A bad row costs only itself."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from mkd.base import progress
from mkd.cli.common import say
from mkd.cli.results_file import Results
from mkd.engine import Engine
from mkd.errors import MkdError, PageFault
from mkd.scheduler.request import Request
from mkd.scheduler.settings import SETTING_NAMES, Settings
from mkd.text.prompt_rows import interpret
from mkd.text.rows import Row


def run(llm: Engine, rows: Sequence[Row], raw: bool, sampling: dict[str, Any], results: Results) -> int:
    """Write each result as it finishes, and return the number of rows that failed."""
    results.begin(_run_name(llm, raw, sampling))
    running: dict[Request, Row] = {}
    with progress.bar() as bar:
        task = bar.add_task("Generating", total=len(rows), completed=len(results.finished))

        def write(row: Row, result: dict[str, Any], error: str | None) -> None:
            if error:
                say(f"line {row.line}: {error}")
            results.write(row, result | ({"error": error} if error else {}))
            bar.advance(task)

        def requests() -> Iterator[Request]:
            for row in rows:
                if row.line in results.finished:
                    continue
                if row.error:
                    write(row, {}, row.error)
                    continue
                try:
                    prompt, settings = interpret(row.fields, raw, SETTING_NAMES)
                    request = llm.prepare(prompt, **sampling | settings)
                except MkdError as error:
                    write(row, {}, str(error))
                    continue
                running[request] = row
                yield request

        for request in llm.as_finished(requests()):
            result = dataclasses.asdict(llm.wait(request))
            del result["token_times"]  # so that two runs of a file can be compared
            is_aborted = request.finish_reason == "aborted"
            write(running.pop(request), result, str(PageFault(request.faults)) if is_aborted else None)
    return results.failures


def _run_name(llm: Engine, raw: bool, sampling: dict[str, Any]) -> str:
    """Equal for two runs whose results belong in one file."""
    terms = llm.model.terms(llm.sizes.page_size, llm.options["integrity"])
    model = [terms[name] for name in ("model", "prefill recipe", "decode recipe")]
    changed = {
        name: value
        for name, value in vars(Settings.parse(sampling)).items()
        if value != getattr(Settings, name)
    }
    return hashlib.sha256(json.dumps([model, raw, changed], sort_keys=True).encode()).hexdigest()[:12]
