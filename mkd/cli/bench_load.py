"""`mkd bench load`."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from mkd.base import validate
from mkd.base.http_call import key_from_environment
from mkd.bench import arrivals, machine
from mkd.bench.load import Endpoint, Served, against_engine, summary
from mkd.cli import tables
from mkd.cli.common import (
    AsJson,
    Backend,
    Config,
    Model,
    RandomWeights,
    bench_engine,
    check_plot,
    print_json,
    say,
)
from mkd.engine.options import server_url
from mkd.errors import OptionError, needing_extra

_IDS_THAT_EVERY_MODEL_HAS = 256


def load(
    model: Model = None,
    config: Config = None,
    backend: Backend = None,
    url: Annotated[str | None, typer.Option(help="A running server to measure, not an engine.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="That server's key. [default: MKD_API_KEY's first line]")
    ] = None,
    rate: Annotated[
        list[float] | None, typer.Option(help="Requests a second. May be repeated. [default: 0.1, 0.2, 0.4]")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1, max=10**5, help="At each rate, or a trace's first. [default: 32; all of a trace]"
        ),
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, max=2**20, help="[default: 256]")] = None,
    output_tokens: Annotated[int | None, typer.Option(min=1, help="[default: 32]")] = None,
    trace: Annotated[
        Path | None,
        typer.Option(
            help="JSONL in Mooncake's format, or of time, output_tokens, and prompt or prompt_tokens."
        ),
    ] = None,
    scale: Annotated[int, typer.Option(help="Divide a trace's lengths by this power of two, up to 128.")] = 1,
    speed: Annotated[float, typer.Option(help="Divide a trace's times by this.")] = 1.0,
    vocab: Annotated[
        int | None,
        typer.Option(min=1, max=2**31, help="Random ids are below this. [default: all; 256 for a URL]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the arrivals and the prompts.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="Draw the result to a PNG, PDF or SVG file.")] = None,
    random: RandomWeights = False,
    as_json: AsJson = False,
) -> None:
    """Throughput and latency as requests arrive at random, or as a trace says."""
    if url and (model or config or backend or random):
        raise OptionError(
            "--url measures a running server, so it takes no --model, --config, --backend or --random"
        )
    if trace and (rate or prompt_tokens or output_tokens):
        raise OptionError("--trace gives the times and lengths, so it takes no --rate or lengths")
    if not trace and (scale, speed) != (1, 1):
        raise OptionError("--scale and --speed go with --trace")
    speed = validate.number("--speed", speed, 1e-6, 1e9)
    rates = [validate.number("--rate", one, 1e-3, 1e6) for one in rate or (0.1, 0.2, 0.4)]
    traced = arrivals.read_trace(trace)[:requests] if trace else []
    arrivals.check_scale(traced, scale)
    if plot:
        check_plot(plot)
        with needing_extra("plots"):
            from mkd.bench.load_figure import draw_load

    run: Callable[[Sequence[arrivals.Arrival]], list[Served]]
    if url:
        endpoint = Endpoint(server_url("--url", url), api_key or key_from_environment())
        result: dict[str, Any] = {"model": endpoint.model, "url": endpoint.url}
        run, vocab = endpoint.run, vocab or _IDS_THAT_EVERY_MODEL_HAS
    else:
        llm = bench_engine(config, random, model=model, backend=backend)
        say("compiling every shape")
        llm.warmup()
        result = {"model": llm.name, "engine": llm.describe()}
        run, vocab = functools.partial(against_engine, llm), vocab or llm.model.config.vocab

    rows = []
    if traced:
        due = arrivals.from_trace(traced, vocab, seed, scale, speed)
        rows.append(summary(due, run(due)))
        result |= {"trace": str(trace), "scale": scale, "speed": speed}
        if not url:
            stats = llm.stats()
            result["hit_tokens"] = {
                "pool": stats.prefix_hit_tokens - stats.host_hit_tokens - stats.store_hit_tokens,
                "host": stats.host_hit_tokens,
                "store": stats.store_hit_tokens,
            }
    else:
        lengths = {"prompt_tokens": prompt_tokens or 256, "output_tokens": output_tokens or 32}
        for one in rates:
            due = arrivals.poisson(one, requests or 32, vocab=vocab, seed=seed, **lengths)
            say(f"{len(due)} requests at {one:g} a second")
            rows.append(summary(due, run(due), one))
        result |= lengths
    result |= {"seed": seed, "rows": rows, "machine": machine.describe()}
    if as_json:
        print_json(result)
    else:
        print(tables.load(result))
    if plot:
        where = f"at {result['url']}" if url else f"on {result['machine']['device']}"
        draw_load({result["model"]: rows}, f"Measured {where}").savefig(plot)
