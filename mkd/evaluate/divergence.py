"""How far each recipe's next-token distribution is from the float32 model's, on the same tokens."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mkd.checkpoint import ModelName, open_checkpoint
from mkd.checkpoint.files import Location, pinned
from mkd.config import Precision
from mkd.evaluate.recipes import Recipe, Recipes, describe, parse_recipes, shows_progress
from mkd.evaluate.reports import TOKENS_PER_BLOCK, TextReport, mean_with_interval
from mkd.evaluate.scoring import finished_indices, scoring_request
from mkd.evaluate.windows import Window, read_windows

DEFAULT_RECIPES = ("fp8", "fp8/fp8,kv=fp8", "fp8/int4,kv=fp8", "fp8/int4,rest=int4,kv=fp8")
NOISE_FLOOR = {"bf16 (noise floor)": "bf16,activations=bf16"}


def text(
    model: ModelName,
    file: str | os.PathLike[str],
    recipes: Recipes = DEFAULT_RECIPES,
    *,
    windows: int | None = None,
    positions: Sequence[int] | None = None,
    length: int | None = None,
    stride: int | None = None,
    noise_floor: bool = True,
    **options: Any,
) -> TextReport:
    """Compare recipes on prose, code, or JSONL conversations. `options` are those of `Engine.load`.

    Args:
        recipes: a list, or a dictionary by name, of "PREFILL/DECODE", pairs of `Precision`, TOML files,
            folders, engines or models.
        windows: places in the file to score, or assistant turns. By default 8, or as many as it holds.
        positions: prompt lengths, by default 256. Each window of text is scored after each of them.
        length: tokens scored at each place, by default 256. A file too short for that is cut in two.
        stride: tokens from one window's start to the next. By default they span the file.
        noise_floor: add a row for BF16 arithmetic, the error that everyone already accepts.
    """
    model = pinned(model, options.pop("revision", None))
    chosen = parse_recipes(model, NOISE_FLOOR, options) if noise_floor else {}
    chosen |= parse_recipes(model, recipes, options)
    checkpoint = open_checkpoint(Location(model))
    cut, positions = read_windows(file, checkpoint, windows, positions, length, stride)
    options = {"max_context": max(len(window.prompt) + len(window.scored) for window in cut)} | options
    targets = np.concatenate([window.scored for window in cut])
    token_positions = np.resize(np.repeat(positions, len(cut[0].scored)), len(targets))
    by_position = {position: token_positions == position for position in positions}

    # On disk, since the reference's log-probabilities can outgrow the model itself.
    with tempfile.TemporaryFile() as scratch:
        reference = np.memmap(scratch, np.float32, "w+", shape=(len(targets), checkpoint.config.vocab))
        exact = Precision(checkpoint.lossless_format, kv="f32", activations="f32")
        about = _run(Recipe(model, exact, exact), options, cut, "float32", reference.__setitem__)
        about["perplexity"] = float(np.exp(-reference[np.arange(len(targets)), targets].mean()))
        rows, kls = [], {}
        for name, recipe in chosen.items():
            figures = np.zeros((3, len(targets)))
            ran = _run(recipe, options, cut, name, functools.partial(_compare, reference, targets, figures))
            kls[name] = figures[0]
            rows.append({"recipe": name, **_summary(figures, by_position), **ran})
    return TextReport(checkpoint.name, len(targets), about, rows, kls)


def _run(
    recipe: Recipe,
    options: dict[str, Any],
    windows: Sequence[Window],
    label: str,
    observe: Callable[[int, np.ndarray], None],
) -> dict[str, Any]:
    """Calls `observe` with each scored token's index over all windows, and its predicted distribution."""
    llm = recipe.load(options)
    before = llm.stats()
    requests = []
    first = 0
    for window in windows:
        requests.append(scoring_request(llm, *window, observe, first))
        first += len(window.scored)
    list(finished_indices(llm, requests, label, shows_progress(options)))
    return describe(llm, before)


def _compare(
    reference: np.ndarray, targets: np.ndarray, figures: np.ndarray, index: int, logprobs: np.ndarray
) -> None:
    exact = reference[index]
    kl = np.sum(np.exp(exact) * (exact - logprobs), dtype=np.float64)
    figures[:, index] = kl, exact.argmax() == logprobs.argmax(), logprobs[targets[index]]


def _summary(figures: np.ndarray, by_position: dict[int, np.ndarray]) -> dict[str, Any]:
    kl, is_same_top, logprobs = figures
    return {
        "kl": mean_with_interval(kl, TOKENS_PER_BLOCK),
        "kl_p99": float(np.percentile(kl, 99)),
        "same_top_token": float(is_same_top.mean()),
        "perplexity": float(np.exp(-logprobs.mean())),
        "kl_by_position": {
            at: mean_with_interval(kl[mask], TOKENS_PER_BLOCK) for at, mask in by_position.items()
        },
    }
