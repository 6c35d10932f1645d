"""An export's config and tokenizer, in forms that transformers loads with no code of the model's own."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mkd.checkpoint.families import FAMILIES, text_section
from mkd.checkpoint.fields import Fields
from mkd.checkpoint.files import read_json, write_files
from mkd.checkpoint.rope import ALSO_AT_THE_TOP, rope_settings
from mkd.config import ModelConfig
from mkd.convert.engines import ARCHITECTURES
from mkd.text.kimi_tiktoken import KimiTiktoken
from mkd.text.tokenizer_json import BYTE_LEVEL_LETTERS


def plain_config(raw: Mapping[str, Any], parsed: ModelConfig) -> dict[str, Any]:
    """The language model alone, with a head of its own."""
    config = dict(text_section(raw))
    if parsed.family in ("kimi_k2", "kimi_k25"):
        config["model_type"] = "deepseek_v3"
        # Where Kimi's config is silent, DeepSeek's defaults would apply.
        assert parsed.experts
        experts = parsed.experts
        config |= {"n_group": experts.groups, "topk_group": experts.top_groups}
        config["n_shared_experts"] = experts.shared_width // experts.width
    if "dtype" in raw and "torch_dtype" not in config:
        config.setdefault("dtype", raw["dtype"])
    config |= _rope_in_every_spelling(config, parsed)
    for name in ("quantization_config", "compression_config", "auto_map", "transformers_weights"):
        config.pop(name, None)
    config |= {name: 0 for name in ("num_nextn_predict_layers", "num_mtp_layers") if name in config}
    return config | {"architectures": [ARCHITECTURES[config["model_type"]]], "tie_word_embeddings": False}


def _rope_in_every_spelling(config: Mapping[str, Any], parsed: ModelConfig) -> dict[str, Any]:
    """Each library reads one spelling and ignores the others, so every spelling gets all the settings."""
    rope = rope_settings(Fields(config), FAMILIES[parsed.family].defaults)
    return {name: rope[name] for name in ALSO_AT_THE_TOP if name in rope} | {
        "rope_parameters": rope,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "max_position_embeddings": parsed.max_positions,
    }


def write_metadata(files: Mapping[str, bytes], folder: Path, config: Mapping[str, Any]) -> None:
    write_files(files, folder)
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    settings = read_json(folder / "tokenizer_config.json", required=False)
    ranks, description = folder / "tiktoken.model", folder / "tokenizer.json"
    needs_code = "auto_map" in settings or ranks.exists()
    if ranks.exists() and not description.exists():
        codec = KimiTiktoken(ranks, settings.get("added_tokens_decoder") or {})
        _write_json(description, tokenizer_json(codec))
    ranks.unlink(missing_ok=True)
    if needs_code:
        settings.pop("auto_map", None)
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        _write_json(folder / "tokenizer_config.json", settings)
    _write_json(folder / "config.json", config)


def tokenizer_json(codec: KimiTiktoken) -> dict[str, Any]:
    """The same ranks as a byte-level BPE. tiktoken merges whichever pair makes the lowest rank."""
    ranks = {codec.token_bytes(token): token for token in range(min(one.id for one in codec.added.values()))}

    def spelt(token: bytes) -> str:
        return token.decode("latin-1").translate(BYTE_LEVEL_LETTERS)

    merges = [
        [spelt(token[:cut]), spelt(token[cut:])]
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": one.id, "content": name, "special": one.is_control, **flags}
        for name, one in codec.added.items()
    ]
    split = {"type": "Split", "pattern": {"Regex": codec.PATTERN}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocab = {spelt(token): rank for token, rank in ranks.items()}
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True},
    }


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
