"""Scoring 256 known tokens beside generating them: python scoring.py MODEL..."""

import json
import sys
import time

import mkd
from mkd.bench import machine
from mkd.bench.workload import medians_and_ranges

PROMPT, TOKENS, REPEATS = "The history of the printing press begins", 256, 9


def both(llm: mkd.Engine) -> dict[str, float]:
    began = time.perf_counter()
    generated = llm.generate(PROMPT, max_tokens=TOKENS, ignore_eos=True)
    between = time.perf_counter()
    scored = llm.score(PROMPT, generated.token_ids)
    generate, score = between - began, time.perf_counter() - between
    assert scored.logprobs == generated.logprobs
    return {"generate_s": generate, "score_s": score, "ratio": generate / score}


def main() -> None:
    models = {}
    for name in sys.argv[1:]:
        llm = mkd.Engine.load(name)
        both(llm)  # which compiles
        models[name] = medians_and_ranges([both(llm) for _ in range(REPEATS)])
    print(json.dumps({"tokens": TOKENS, "repeats": REPEATS, "models": models, "machine": machine.describe()}))


if __name__ == "__main__":
    main()
