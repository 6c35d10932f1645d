"""The examples' KL beside the built-in formats', on the windows of `formats`: python extending.py TEXT."""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

import mkd
from mkd.bench import machine
from mkd.checkpoint.files import DEFAULT_MODEL


def example(file: str, name: str) -> Any:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / file))[name]


def main(text: str) -> None:
    curved4, int8_kv = example("curved4.py", "CURVED4"), example("int8_kv.py", "INT8_KV")
    kernel = example("pallas_matmul.py", "MINE")
    recipes = {
        "INT4 experts": "fp8/int4,kv=fp8",
        "NVFP4 experts": "fp8/nvfp4,kv=fp8",
        "`CURVED4` experts": ("fp8", mkd.Precision(curved4, kv="fp8", rest="fp8")),
        "INT4 experts on `MINE`": mkd.Model.load(DEFAULT_MODEL, backend=kernel),
        "BF16 cache": "bf16",
        "FP8 cache": "bf16/bf16,kv=fp8",
        "`INT8_KV` cache": ("bf16", mkd.Precision("bf16", kv=int8_kv)),
    }
    report = mkd.evaluate.text(DEFAULT_MODEL, text, recipes, windows=4, stride=80_000, noise_floor=False)
    print(json.dumps({"tokens": report.tokens, "rows": report.rows, "machine": machine.describe()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
