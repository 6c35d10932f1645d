"""Each engine's peak resident memory with 32 requests: python resident.py LLAMA IK_LLAMA CHECKPOINT..."""

import json
import os
import subprocess
import sys

from mkd.bench import machine

REQUESTS, TOKENS = 32, 32


def peak_bytes(*command: str) -> int:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed with status {status}")
    return usage.ru_maxrss * 1024


def main(llama: str, ik_llama: str, *checkpoints: str) -> None:
    program = (
        "import sys, mkd, numpy; "
        f"prompts = numpy.random.default_rng(0).integers(40000, size=({REQUESTS}, {TOKENS})); "
        f"mkd.Engine.load(sys.argv[1]).generate(prompts, max_tokens={TOKENS}, ignore_eos=True)"
    )
    peaks = {f"mkd {name}": peak_bytes(sys.executable, "-c", program, name) for name in checkpoints}
    flags = (
        f"-npp {TOKENS} -ntg {TOKENS} -npl {REQUESTS} -c {REQUESTS * 256} -t {machine.usable_cores()}".split()
    )
    flags += ["-m", f"{llama}/Q5_K_M.gguf"]
    peaks["llama.cpp Q5_K_M"] = peak_bytes(f"{llama}/llama-batched-bench", *flags)
    peaks["ik_llama.cpp Q5_K_M"] = peak_bytes(f"{ik_llama}/llama-batched-bench", *flags, "-rtr")
    print(json.dumps({"peak_bytes": peaks, "machine": machine.describe()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
