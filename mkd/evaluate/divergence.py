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
from mkd.engine import Engine
from mkd.evaluate.intervals import mean_with_interval, ratio_with_interval
from mkd.evaluate.recipes import Recipe, Recipes, parse_recipes, shows_progress
from mkd.evaluate.reports import TOKENS_PER_BLOCK, TextReport
from mkd.evaluate.scoring import finished_indices, scoring_request
from mkd.evaluate.shared_prefill import sharing_prefill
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
            In conversations they choose the first turns that have prompts so long.
        length: tokens scored at each place, by default 256. A file too short for that is cut in two.
        stride: tokens from one window's start to the next. By default they span the file.
        noise_floor: add a row for BF16 arithmetic, the error that everyone already accepts.
    """
    model = pinned(model, options.pop("revision", None))
    given = parse_recipes(model, recipes, options)
    chosen = (parse_recipes(model, NOISE_FLOOR, options) if noise_floor else {}) | given
    checkpoint = open_checkpoint(Location(model))
    cut, window_positions = read_windows(file, checkpoint, windows, positions, length, stride)
    longest = max(len(window.prompt) + len(window.scored) for window in cut)
    options = {"max_context": longest} | options
    exact = Precision(checkpoint.lossless_format, kv="f32", activations="f32")
    every = [("float32", Recipe(model, exact, exact)), *chosen.items()]
    for name, recipe in every:
        recipe.require_room(name, max(len(window.prompt) for window in cut) - 1, longest, options)
    targets = np.concatenate([window.scored for window in cut])
    sizes = [len(window.scored) for window in cut]
    by_position = {at: np.repeat(window_positions, sizes) == at for at in sorted(set(window_positions))}

    # On disk, since the reference's log-probabilities can outgrow the model itself.
    with (
        tempfile.TemporaryFile() as scratch,
        sharing_prefill([recipe for _, recipe in every], options) as (unquantised, *others),
    ):
        reference = np.memmap(scratch, np.float32, "w+", shape=(len(targets), checkpoint.config.vocab))
        about = _run(unquantised, options, cut, "float32", reference.__setitem__)
        about["perplexity"] = float(np.exp(-reference[np.arange(len(targets)), targets].mean()))
        rows, kls = [], {}
        for name, recipe in zip(chosen, others, strict=True):
            figures = np.zeros((3, len(targets)))
            ran = _run(recipe, options, cut, name, functools.partial(_compare, reference, targets, figures))
            kls[name] = figures[0]
            rows.append({"recipe": name, **_summary(figures, by_position), **ran})
    baseline = next(iter(given))
    rows = [row | _ratios(kls[row["recipe"]], kls[baseline], by_position) for row in rows]
    return TextReport(checkpoint.name, len(targets), about, rows, kls, baseline)


def _run(
    recipe: Recipe,
    options: dict[str, Any],
    windows: Sequence[Window],
    label: str,
    observe: Callable[[int, np.ndarray], None],
) -> dict[str, Any]:
    """Calls `observe` with each scored token's index over all windows, and its predicted distribution."""

    def score(llm: Engine) -> None:
        requests = []
        first = 0
        for window in windows:
            requests.append(scoring_request(llm, *window, observe, first))
            first += len(window.scored)
        list(finished_indices(llm, requests, label, shows_progress(options)))

    return recipe.run(options, score)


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


def _ratios(kl: np.ndarray, baseline: np.ndarray, by_position: dict[int, np.ndarray]) -> dict[str, Any]:
    def ratio(chosen: np.ndarray | slice) -> dict[str, float] | None:
        return None if kl is baseline else ratio_with_interval(kl[chosen], baseline[chosen], TOKENS_PER_BLOCK)

    return {
        "kl_ratio": ratio(slice(None)),
        "kl_ratio_by_position": {at: ratio(mask) for at, mask in by_position.items()},
    }
