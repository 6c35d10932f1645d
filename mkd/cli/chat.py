"""`mkd chat`: a conversation in the terminal."""

import contextlib
import io
import sys
import threading
from typing import Annotated, Any

import typer

from mkd.base.threads import in_a_thread
from mkd.cli import common
from mkd.cli.common import say
from mkd.engine import Engine
from mkd.errors import PageFault, RequestError

_HELP = (
    "/reset forgets the conversation, and /exit or Ctrl-D leaves. "
    "End a line with \\ to go on. Ctrl-C stops a reply."
)


def chat(
    context: typer.Context,
    model: common.ModelArgument = None,
    system: Annotated[str | None, typer.Option(help="A system message to start with.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in a reply.")] = 1024,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    thinking: Annotated[bool | None, typer.Option(help="For a model that can reason first.")] = None,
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
) -> None:
    """Talk to a model. Answers go to stdout, and reasoning to stderr."""
    sampling = common.sampling_flags(context)
    name, options = common.engine_flags(context)
    options.setdefault("draft", "auto")
    options.setdefault("prefill_replies", True)
    llm = Engine.load(name, **options)
    obstacle = llm.tokenizer.chat_obstacle if llm.tokenizer else "this model has no chat template"
    if obstacle:
        raise RequestError(f"{obstacle}; use mkd generate --raw")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a bad byte then costs only its turn
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        say(_HELP)
    template = {} if thinking is None else {"enable_thinking": thinking}
    start = [{"role": "system", "content": system}] if system else []
    messages: list[dict[str, Any]] = list(start)
    while (text := _typed_while_idle(llm)) not in (None, "/exit", "/quit"):
        if text == "/reset":
            messages = list(start)
        elif text == "/help":
            say(_HELP)
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                messages = [*asked, _reply(llm, asked, template, sampling)]
            except KeyboardInterrupt:
                say("\nstopped; that turn is forgotten")
            except (RequestError, PageFault) as error:
                say(f"mkd: {error}; that turn is forgotten, and /reset starts again")


def _typed_while_idle(llm: Engine) -> str | None:
    """The last reply is prefilled meanwhile."""
    has_typed = threading.Event()

    def prefill() -> None:
        while llm.has_idle_work and not has_typed.is_set():
            llm.step()

    prefilling = in_a_thread(prefill, "mkd-idle")
    try:
        return _typed()
    finally:
        has_typed.set()
        prefilling.result()


def _typed() -> str | None:
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        try:
            lines.append(input(("... " if lines else ">>> ") if sys.stdin.isatty() else ""))
        except EOFError:
            break
    return "\n".join(line.removesuffix("\\") for line in lines).strip() if lines else None


def _reply(
    llm: Engine, messages: list[dict[str, Any]], template: dict[str, Any], sampling: dict[str, Any]
) -> dict[str, Any]:
    prompt, is_reasoning = llm.read(messages, template=template), False
    room = min(sampling["max_tokens"], max(llm.sizes.longest_request - len(prompt.token_ids), 1))
    for event in llm.stream_events(prompt, **sampling | {"max_tokens": room}):
        if event.reasoning_content:
            is_reasoning = True
            typer.secho(event.reasoning_content, dim=True, err=True, nl=False)
        if is_reasoning and (event.text or event.finish_reason):
            is_reasoning = False
            say("")
        print(end=event.text, flush=True)
    print(flush=True)
    if event.finish_reason == "length":
        why = "by --max-tokens" if room == sampling["max_tokens"] else "with the context full"
        say(f"stopped at {room} tokens, {why}")
    return llm.wait(event.request).message
