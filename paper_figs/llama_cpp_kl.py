"""llama.cpp's KL on the windows of the `formats` result: python llama_cpp_kl.py LLAMA TEXT.

Its own tool does the measuring, against its own float32 model, so that each engine has a like reference.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from mkd.bench import machine
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import DEFAULT_MODEL, Location
from mkd.evaluate.windows import read_windows

FORMATS = ("Q4_0", "Q4_K_M", "Q5_K_M", "Q8_0")
HALF = 256  # llama-perplexity scores the second half of a window
FIGURES = {
    "kl": r"Mean +KLD: +([\d.]+)",
    "kl_error": r"Mean +KLD: +[\d.]+ ± +([\d.]+)",
    "same_top_percent": r"Same top p: +([\d.]+)",
}


def perplexity_tool(llama: Path, format: str, logits: Path, *flags: str | Path) -> str:
    command = [llama / "llama-perplexity", "-m", llama / f"{format}.gguf", "--kl-divergence-base", logits]
    command += ["-t", str(machine.usable_cores()), "-c", str(2 * HALF), "-b", str(2 * HALF), *flags]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")


def main(llama: Path, text: Path) -> None:
    checkpoint = open_checkpoint(Location(DEFAULT_MODEL, False))
    tokenizer, _ = checkpoint.open_tokenizer()
    assert tokenizer
    # The tool wants twice the text that it reads.
    windows = read_windows(text, checkpoint, 4, [HALF], 4 * HALF, stride=80_000).windows
    reports: dict[str, list[str]] = {format: [] for format in FORMATS}
    with tempfile.TemporaryDirectory() as folder:
        source, logits = Path(folder, "window.txt"), Path(folder, "logits")
        for window in windows:
            tokens = window.prompt + window.scored
            source.write_bytes(b"".join(map(tokenizer.token_bytes, tokens)))
            perplexity_tool(llama, "f32", logits, "-f", source, "--chunks", "1")
            # The file lists its tokens after a header of 20 bytes.
            if np.fromfile(logits, np.int32, 2 * HALF, offset=20).tolist() != tokens[: 2 * HALF]:
                sys.exit("llama.cpp cut a window into other tokens than mkd did")
            for format in FORMATS:
                reports[format].append(perplexity_tool(llama, format, logits, "--kl-divergence"))
    by_window = {
        format: {
            name: [float(re.findall(pattern, report)[-1]) for report in reports[format]]
            for name, pattern in FIGURES.items()
        }
        for format in FORMATS
    }
    print(json.dumps({"by_window": by_window, "machine": machine.describe()}))


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
