"""`mkd serve`."""

import ipaddress
import os
from typing import Annotated

import typer

from mkd.base import validate
from mkd.cli import common
from mkd.cli.common import say
from mkd.engine import Engine
from mkd.errors import OptionError, needing_extra


def serve(
    context: typer.Context,
    model: common.ModelArgument = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help="For every route but /health. May be repeated. [default: MKD_API_KEY's lines]"),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name for clients. [default: MODEL]")] = None,
    max_body: Annotated[str, typer.Option(help="Larger request bodies get 413.")] = "8MiB",
    max_reply: Annotated[
        int, typer.Option(min=1, help="The most tokens and listed alternatives that one call may ask for.")
    ] = 2**23,
    client_timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds for a client to send its body, or to go on reading.")
    ] = 60,
    model_defaults: Annotated[
        bool, typer.Option(help="Take sampling defaults from generation_config.json.")
    ] = True,
    drain_seconds: Annotated[int, typer.Option(min=1, help="How long SIGTERM waits for requests.")] = 300,
    warmup: Annotated[bool, typer.Option(help="Compile every shape before listening.")] = True,
    config: common.Config = None,
    revision: common.Revision = None,
    prefill: common.Prefill = None,
    decode: common.Decode = None,
    backend: common.Backend = None,
    kv_memory: common.KvMemory = None,
    host_kv_memory: common.HostKvMemory = None,
    kv_store: common.KvStore = None,
    kv_store_size: common.KvStoreSize = None,
    prefill_replies: common.PrefillReplies = None,
    max_context: common.MaxContext = None,
    draft: common.Draft = None,
    draft_tokens: common.DraftTokens = None,
    max_batch: Annotated[int | None, typer.Option(help="The most requests in one decode step.")] = None,
    max_queue: Annotated[int | None, typer.Option(help="Requests that may wait. More get 429.")] = None,
    role: Annotated[
        str | None, typer.Option(help="prefill loads that phase alone, and serves decode processes.")
    ] = None,
    prefill_urls: Annotated[
        list[str] | None,
        typer.Option("--prefill-url", help="A prefill process to use, not our own weights. May be repeated."),
    ] = None,
    prefill_timeout: Annotated[
        float | None, typer.Option(help="Seconds of silence after which a prefill process has failed.")
    ] = None,
    transfer_host: Annotated[
        str | None, typer.Option(help="This machine's address for KV transfers. [default: 127.0.0.1]")
    ] = None,
    prefill_budget: Annotated[
        int | None, typer.Option(help="The most prompt tokens between two decode steps.")
    ] = None,
) -> None:
    """Serve a model behind an OpenAI-compatible endpoint."""
    with needing_extra("serve"):
        from mkd.server import running
        from mkd.server.app import ServerOptions
    keys = tuple(key.strip() for key in api_key or os.environ.get("MKD_API_KEY", "").splitlines())
    if not all(keys):
        raise OptionError("the API key is empty")
    model, options = common.engine_flags(context)
    options.setdefault("draft", "auto")
    options.setdefault("prefill_replies", True)
    options.setdefault("prefill_api_key", keys[0] if keys else None)
    body_limit = validate.byte_size("--max-body", max_body)
    with running.bind(host, port) as listener:
        if not keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            say(f"mkd: warning: anyone who can reach {host} can use this server; set MKD_API_KEY")
        llm = Engine.load(model, **options)
        say(repr(llm))
        server_options = ServerOptions(keys, body_limit, max_reply, client_timeout, model_defaults)
        server = running.create_server(llm, name or model, server_options, drain_seconds)
        if warmup:
            say("compiling every shape; --no-warmup skips this")
            llm.warmup()
        running.drain_on_sigterm(server)
        listener.listen()
        if llm.model.role == "prefill":
            say(f"prefilling {name or model} at {running.url_of(listener)}")
        else:
            say(f"serving {name or model} at {running.url_of(listener)}/v1")
        server.run([listener])
