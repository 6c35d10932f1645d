"""`mkd generate`: one prompt, streamed, or a file of them."""

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from mkd.base import validate
from mkd.cli import batch, common
from mkd.cli.common import print_json, say
from mkd.engine import Engine
from mkd.engine.describe import phase_summaries
from mkd.errors import PageFault, RequestError
from mkd.text.prompt_rows import PROMPT_COLUMNS
from mkd.text.prompts import as_chat
from mkd.text.rows import read_rows


def generate(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="The prompt, or - for standard input.")] = None,
    model: common.Model = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: float = 1.0,
    top_k: Annotated[int, typer.Option(help="0 keeps every token.")] = 0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Run on to --max-tokens.")] = False,
    top_logprobs: Annotated[
        int, typer.Option(help="With --json or --input: list so many of the likeliest tokens at each place.")
    ] = 0,
    input: Annotated[
        Path | None, typer.Option(help="Prompts, as lines of text, JSONL, a JSON array, CSV or TSV.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="New JSONL file for --input. The default is stdout.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Run the rows that --output lacks, or that an outage failed.")
    ] = False,
    config: common.Config = None,
    revision: common.Revision = None,
    prefill: common.Prefill = None,
    decode: common.Decode = None,
    backend: common.Backend = None,
    kv_memory: common.KvMemory = None,
    host_kv_memory: common.HostKvMemory = None,
    kv_store: common.KvStore = None,
    kv_store_size: common.KvStoreSize = None,
    max_context: common.MaxContext = None,
    draft: common.Draft = None,
    draft_tokens: common.DraftTokens = None,
    as_json: common.AsJson = False,
) -> None:
    """Answer a prompt, or a file of prompts."""
    # Everything that can be refused without the model is refused before it loads.
    name, options = common.engine_flags(context)
    sampling = common.sampling_flags(context)
    if (prompt is None) == (input is None):
        raise RequestError("give either a prompt or --input FILE")
    if resume and not (input and output):
        raise RequestError("--resume goes with --input and --output")
    if top_logprobs and not (as_json or input):
        raise RequestError("--top-logprobs goes with --json or --input")
    if input:
        rows = read_rows(input, PROMPT_COLUMNS)
        with batch.open_results(output, rows, resume) as results:
            llm = Engine.load(name, **options)
            failures = batch.run(llm, rows, raw, sampling, results)
        _report(llm)
        if failures:
            raise RequestError(f"{failures} of {len(rows)} rows failed; the others are written")
        return
    if output:
        raise RequestError("--output goes with --input")
    text = validate.decode_text(sys.stdin.buffer.read(), "surrogateescape") if prompt == "-" else prompt
    if not text or not (raw or text.strip()):
        raise RequestError("the prompt is empty")
    with _collecting_seldom():
        _answer(Engine.load(name, **options), text if raw else as_chat(text), sampling, as_json)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Tracing makes many objects that live on in JAX's caches, and each collection walks them again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _answer(llm: Engine, prompt: Any, sampling: dict[str, Any], as_json: bool) -> None:
    request = llm.submit(prompt, **sampling)
    while not request.finish_reason:
        for event in llm.step_events():
            if not as_json:
                print(end=event.reasoning_content, file=sys.stderr, flush=True)
                print(end=event.text, flush=True)
    if as_json:
        completion, stats = dataclasses.asdict(llm.wait(request)), dataclasses.asdict(llm.stats())
        print_json(completion | {"engine": llm.describe(), "stats": stats})
    else:
        print(flush=True)
    if request.finish_reason == "aborted":
        raise PageFault(request.faults)
    if request.finish_reason == "length":
        say(f"stopped at --max-tokens {sampling['max_tokens']}")
    _report(llm)


def _report(llm: Engine) -> None:
    described, stats = llm.describe(), llm.stats()
    for phase, line in phase_summaries(described).items():
        say(f"{phase + ':':8} {line}")
    if described["pool_limit"]:
        say(f"limit:   {described['pool_limit']}")
    speeds = [
        f"{phase} {tokens} tokens at {tokens / seconds:.1f} tok/s"
        for phase, tokens, seconds in (
            ("prefill", stats.prompt_tokens, stats.prefill_seconds),
            ("decode", stats.decode_tokens, stats.decode_seconds),
        )
        if tokens and not (phase == "prefill" and described["prefill_urls"])  # that time was spent elsewhere
    ]
    say(f"speed:   {', '.join(speeds) or 'nothing ran'}; {stats.compile_seconds:.1f} s of compiling left out")
    if described["draft"]:
        accepted = f"{stats.accepted_tokens} of {stats.drafted_tokens} tokens accepted"
        say(f"draft:   {described['draft']}; {accepted}, in {stats.decode_steps} decode steps")
    say(f"check:   {stats.pages_checked} pages checked ({described['integrity']}), {stats.faults} faults")
