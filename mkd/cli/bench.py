"""`mkd bench`: measurements through the whole engine, the same on a CPU and on a GPU."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from mkd.bench import integrity as integrity_bench
from mkd.bench import real_prompts, throughput
from mkd.bench.workload import Load, variant
from mkd.cli import bench_kernels, bench_launches, bench_load, common, tables
from mkd.cli.common import bench_engine, engine_settings, say, show
from mkd.errors import OptionError, needing_extra
from mkd.evaluate.recipes import parse_recipes

app = typer.Typer(help="Measure speed, and what the page check catches and costs.", rich_markup_mode=None)

Loads = Annotated[
    list[str] | None, typer.Option("--load", help="Requests x prompt tokens, such as 8x128. May be repeated.")
]
Steps = Annotated[int, typer.Option(min=1, help="Timed decode steps in each run.")]
Repeats = Annotated[int, typer.Option(min=1, help="Runs of each case, taken in turns.")]


def _loads(given: Sequence[str] | None, defaults: Sequence[str], steps: int) -> list[Load]:
    loads = []
    for text in given or defaults:
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.strip().lower())):
            raise OptionError(f"--load must be requests x prompt tokens, such as 8x128, not {text!r}")
        loads.append(Load(int(match[1]), int(match[2]), steps))
    return loads


@app.command()
def speed(
    model: common.Model = None,
    config: common.Config = None,
    decode: Annotated[
        list[str] | None, typer.Option(help="A decode precision to compare. May be repeated.")
    ] = None,
    prefill: Annotated[
        list[str] | None, typer.Option(help="The prefill precision for each --decode.")
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(help="PREFILL/DECODE, a TOML file or a checkpoint to compare. May be repeated."),
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(help="A backend to compare. May be repeated.")] = None,
    load: Loads = None,
    steps: Steps = 32,
    prompts: Annotated[
        list[Path] | None, typer.Option(help="A file of real prompts, in place of --load. May be repeated.")
    ] = None,
    requests: Annotated[int, typer.Option(min=1, help="Of those prompts, how many run at once.")] = 1,
    draft: Annotated[
        list[str] | None, typer.Option(help="A drafter, or none, to compare on --prompts. May be repeated.")
    ] = None,
    repeats: Repeats = 3,
    llama_bench: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="llama.cpp's llama-batched-bench, to run beside mkd."),
    ] = None,
    ik_bench: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The same program from ik_llama.cpp.")
    ] = None,
    gguf: Annotated[
        list[Path] | None, typer.Option(exists=True, help="A model for them. May be repeated.")
    ] = None,
    random: common.RandomWeights = False,
    as_json: common.AsJson = False,
) -> None:
    """Prefill and decode speed by concurrency and context, or decode speed on real prompts."""
    if draft and not prompts:
        raise OptionError(
            "--draft goes with --prompts, since random prompts fall into loops that drafts predict"
        )
    if prompts and (load or gguf):
        raise OptionError("--prompts does not go with --load or --gguf, which are for random prompts")
    jobs = [real_prompts.Job.read(path, requests) for path in prompts or ()]
    loads = _loads(load, ["1x128", "8x128", "32x128", "1x512", "1x4096"], steps)
    if bool(llama_bench or ik_bench) != bool(gguf):
        raise OptionError("--gguf goes together with --llama-bench or --ik-bench")
    unset: Sequence[str | None] = [None]
    if prefill and len(prefill) != len(decode or unset):
        raise OptionError("give --prefill once for each --decode, or not at all")
    choices: dict[str, dict[str, Any]] = {}
    if prefill or decode or not recipe:
        for first, second in itertools.zip_longest(prefill or unset, decode or unset):
            label = " ".join(filter(None, [first and f"{first} /", second]))
            choices[label] = {"model": model, "prefill": first, "decode": second}
    if recipe:
        recipes = parse_recipes(engine_settings(config, model=model)[0], recipe, {})
        for label, one in recipes.items():
            choices[label] = {"model": one.model, "prefill": one.prefill, "decode": one.decode}
    engines = {
        " ".join(filter(None, ["mkd", label, name])): bench_engine(
            config, random, None if jobs and not draft else "none", backend=name, **choice
        )
        for label, choice in choices.items()
        for name in backend or unset
    }
    if draft:
        engines = {
            f"{name}, draft {one}": variant(llm, draft=one) for name, llm in engines.items() for one in draft
        }
    if jobs:
        show(real_prompts.speed(engines, jobs, repeats, say), as_json, tables.real_prompts)
        return
    result = throughput.speed(engines, loads, repeats, say, llama_bench, gguf or [], ik_bench)
    show(result, as_json, tables.throughput)


@app.command()
def kv(
    model: common.Model = None,
    config: common.Config = None,
    decode: common.Decode = None,
    backend: common.Backend = None,
    bf16_requests: Annotated[int, typer.Option(min=1, help="Requests that the budget holds in BF16.")] = 32,
    context: Annotated[int, typer.Option(min=1, help="Prompt tokens in each request.")] = 128,
    steps: Steps = 32,
    repeats: Repeats = 3,
    random: common.RandomWeights = False,
    as_json: common.AsJson = False,
) -> None:
    """BF16 against FP8 KV in the same bytes, by concurrency, until each runs out of pages."""
    llm = bench_engine(
        config, random, model=model, decode=decode, backend=backend, max_batch=4 * bf16_requests
    )
    show(throughput.kv(llm, bf16_requests, context, steps, repeats, say), as_json, tables.throughput)


@app.command()
def weights(
    model: common.Model = None,
    config: common.Config = None,
    backend: common.Backend = None,
    load: Loads = None,
    steps: Steps = 32,
    repeats: Repeats = 3,
    random: common.RandomWeights = False,
    as_json: common.AsJson = False,
) -> None:
    """FP8 against INT4 weights, in prefill and in decode, with their sizes."""
    loads = _loads(load, ["1x512", "32x64", "64x64"], steps)
    recipes = {"fp8": "fp8", "int4 experts": "int4", "all int4": "int4,rest=int4"}
    engines = {
        name: bench_engine(
            config, random, model=model, backend=backend, prefill=recipe, decode=f"{recipe},kv=fp8"
        )
        for name, recipe in recipes.items()
    }
    show(throughput.speed(engines, loads, repeats, say), as_json, tables.throughput)


@app.command()
def integrity(
    model: common.Model = None,
    config: common.Config = None,
    backend: common.Backend = None,
    load: Loads = None,
    steps: Steps = 200,
    trials: Annotated[int, typer.Option(min=1, help="Injections of each kind at each level.")] = 3,
    random: common.RandomWeights = False,
    as_json: common.AsJson = False,
) -> None:
    """Which faults each level of the page check catches, and what the full check costs."""
    loads = _loads(load, ["1x128", "32x128"], steps)
    llm = bench_engine(config, random, model=model, backend=backend)
    show(integrity_bench.integrity(llm, loads, trials, say), as_json, tables.integrity)


@app.command()
def serve(
    model: common.Model = None,
    config: common.Config = None,
    backend: common.Backend = None,
    load: Annotated[str, typer.Option(help="Clients x prompt tokens.")] = "32x32",
    steps: Annotated[int, typer.Option(min=1, help="Tokens generated for each client.")] = 64,
    repeats: Repeats = 3,
    random: common.RandomWeights = False,
    as_json: common.AsJson = False,
) -> None:
    """Throughput through the HTTP server, on loopback, against the engine's own."""
    with needing_extra("serve"):
        from mkd.bench.serving import serving
    (clients,) = _loads([load], [], steps)
    llm = bench_engine(config, random, model=model, backend=backend)
    show(serving(llm, clients, repeats, say), as_json, tables.serving)


app.command()(bench_load.load)
app.command()(bench_kernels.kernels)
app.command()(bench_launches.launches)
