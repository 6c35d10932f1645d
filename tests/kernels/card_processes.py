"""A process for each architecture but Hopper, since Mosaic compiles for only the first that it meets."""

import functools
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

from mkd.bench.launches.target import TARGETS

_OWN_CARD = "MKD_TEST_CARD"


def compiles_here(card):
    return TARGETS[card].capability == TARGETS[os.environ.get(_OWN_CARD, "h100")].capability


def in_process_of(card, function, *args, **options):
    """Call `function` where it may compile for `card`. It, its arguments and its result must pickle."""
    if compiles_here(card):
        return function(*args, **options)
    process = _process(card)
    try:
        pickle.dump((function, args, options), process.stdin)
        process.stdin.flush()
        result, failure = pickle.load(process.stdout)
    except BaseException:  # a reply that came later would answer the next call
        process.kill()
        _process.cache_clear()
        raise
    if failure:
        raise RuntimeError(f"in the process for {card}:\n{failure}")
    return result


@functools.cache
def _process(card):
    """It ends when its input is closed, as that is when this process ends."""
    return subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        env=os.environ | {_OWN_CARD: card, "JAX_PLATFORMS": "cpu"},
    )


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # compilers print
    while sys.stdin.buffer.peek(1):
        function, args, options = pickle.load(sys.stdin.buffer)
        try:
            reply = function(*args, **options), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()
