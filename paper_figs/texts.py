"""Write texts for calibration and for choosing a recipe, and held-out ones: python texts.py DATA OUT."""

import json
import sys
import sysconfig
from pathlib import Path

CHARACTERS = 60_000  # of each kind of calibration text
MODULES = ("heapq", "textwrap", "fractions", "bisect", "shlex")
LONG_CHAT_PROBLEMS = 100  # in one conversation, which makes about 16,000 tokens


def rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_chat(*problems: dict) -> dict:
    columns = {"user": "question", "assistant": "answer"}
    turns = [{"role": role, "content": one[column]} for one in problems for role, column in columns.items()]
    return {"messages": turns}


def main(data: Path, out: Path) -> None:
    prose = (data / "wikitext2_valid_tokenized.txt").read_text().replace(" <unk>", "")
    library = Path(sysconfig.get_path("stdlib"))
    code = "".join((library / f"{module}.py").read_text() for module in MODULES)
    passages = [{"text": prose[at : at + CHARACTERS // 20]} for at in range(0, len(prose), len(prose) // 20)]
    problems = rows(data / "gsm8k_train_first200.jsonl")[:60]
    held_out = rows(data / "gsm8k_test.jsonl")
    files = {
        "calibration": [*passages, *map(as_chat, problems), {"text": code[:CHARACTERS]}],
        "choosing": [
            *passages,
            *({"text": f"{problem['question']}\n{problem['answer']}"} for problem in problems[:40]),
            {"text": code[: CHARACTERS // 2]},
        ],
        "chat": map(as_chat, held_out),
        "long_chat": (
            as_chat(*held_out[first : first + LONG_CHAT_PROBLEMS])
            for first in range(0, len(held_out), LONG_CHAT_PROBLEMS)
        ),
        "code": (
            {"text": r["prompt"] + r["canonical_solution"]} for r in rows(data / "humaneval_test.jsonl")
        ),
    }
    for name, documents in files.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
