"""The `mkd` command. Results go to stdout, and everything about them to stderr."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from mkd.cli import bench, chat, convert, evaluate, generate, plan, serve
from mkd.cli.common import say
from mkd.errors import MkdError

app = typer.Typer(
    help="Mixture-of-experts inference in JAX: FP8 prefill, INT4 decode and a checked FP8 paged cache.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(plan.plan)
app.command()(convert.quantize)
app.command()(convert.export)
app.command("eval")(evaluate.evaluate)
app.command()(serve.serve)
app.add_typer(bench.app, name="bench")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return app(list(arguments) or ["--help"], prog_name="mkd", standalone_mode=False) or 0
        except (KeyboardInterrupt, typer.Abort):
            return 130
        except BrokenPipeError:
            # Python flushes stdout again at exit, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (MkdError, OSError) as error:
            message = str(error)
        except Exception as error:
            if not hasattr(error, "format_message"):  # Typer's usage errors have no public base class
                raise
            message = error.format_message()
    say(f"mkd: {' '.join(message.splitlines())}")
    return 2


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    say(f"mkd: warning: {message}")
