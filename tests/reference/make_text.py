"""What transformers makes of each kind of tokenizer: python -m tests.reference.make_text. It needs no mkd."""

import json
import tempfile
from pathlib import Path

import transformers

from tests.tokenizer_kinds import CHATS, FORGED, KINDS, PAIRS, TEXTS, save


def record(tokenizer):
    def chat(messages, **variables):
        variables = {"add_generation_prompt": True} | variables
        return tokenizer.apply_chat_template(messages, return_dict=False, **variables)

    def bare(text):
        return tokenizer.encode(text, add_special_tokens=False)

    return {
        "texts": [tokenizer.encode(text) for text in TEXTS],
        "decoded": [tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) for text in TEXTS],
        "continuations": [bare(first + second)[len(bare(first)) :] for first, second in PAIRS],
        "chats": [chat(messages, **variables) for messages, variables in CHATS],
        "forged": chat(FORGED, sanitize_control_tokens=True),
    }


if __name__ == "__main__":
    results = {"transformers": transformers.__version__}
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            results[kind] = record(transformers.AutoTokenizer.from_pretrained(save(kind, Path(folder))))
    Path(__file__).with_name("text.json").write_text(json.dumps(results, separators=(",", ":")) + "\n")
