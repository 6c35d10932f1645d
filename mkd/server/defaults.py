"""The settings of a call that gives none: the model's own, from generation_config.json, or OpenAI's."""

from collections.abc import Mapping
from typing import Any

from mkd.errors import CheckpointError, RequestError, warn_once
from mkd.scheduler.settings import Settings

OPENAIS: Mapping[str, Any] = {"temperature": 1.0}
_TAKEN = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_LACKING = {
    "num_beams": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "penalty_alpha": 0,
}
_LACKING |= dict.fromkeys(["begin_suppress_tokens", "bad_words_ids"], 0)


def model_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {**OPENAIS, **{name: config[name] for name in _TAKEN if config.get(name) is not None}}
    if defaults.get("top_k") == -1:
        del defaults["top_k"]
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if config.get("max_new_tokens") is not None:
        defaults["max_tokens"] = config["max_new_tokens"]
    if config.get("stop_strings"):
        defaults["stop"] = config["stop_strings"]
    if isinstance(suppressed := config.get("suppress_tokens"), list):
        defaults["logit_bias"] = dict.fromkeys(map(str, suppressed), -100)
    try:
        Settings.parse(defaults)
    except RequestError as error:
        raise CheckpointError(
            f"in generation_config.json, {error}; --no-model-defaults leaves it unread"
        ) from None
    if lacking := [name for name, off in _LACKING.items() if config.get(name) and config[name] != off]:
        warn_once(f"generation_config.json sets {', '.join(lacking)}, which mkd does not apply")
    return defaults
