"""Write real.json: transformers' float32 prompt ids and greedy tokens for the two real test models.

pip install torch==2.13.0 transformers==5.27.1
python tests/reference/make_real.py
"""

import json
from pathlib import Path

import torch
import transformers

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
STEPS = 16
# The system turn is explicit because Granite's default one holds today's date.
SYSTEM = {"role": "system", "content": "Answer briefly."}
LEDGER = " ".join(f"Crate {n} holds {n * 7 % 23} jars." for n in range(1, 31))
PROMPTS = [
    "The capital of France is",
    [SYSTEM, {"role": "user", "content": "Why is the sky blue? Réponds en anglais 🙂"}],
    [
        SYSTEM,
        {"role": "user", "content": ""},
        {"role": "assistant", "content": "Yes?"},
        {"role": "user", "content": f"{LEDGER} How many jars are in crate 12?"},
    ],
]


def case(model, tokenizer, prompt):
    if isinstance(prompt, str):
        ids = tokenizer(prompt).input_ids
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    tokens, logprobs, cache, inputs = [], [], None, ids
    for _ in range(STEPS):
        output = model(torch.tensor([inputs]), past_key_values=cache)
        logprob, token = output.logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(token))
        logprobs.append(round(float(logprob), 6))
        cache, inputs = output.past_key_values, tokens[-1:]
    return {"prompt": prompt, "prompt_token_ids": ids, "token_ids": tokens, "logprobs": logprobs}


@torch.no_grad()
def main():
    cases = {}
    for name in MODELS:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        cases[name] = [case(model, tokenizer, prompt) for prompt in PROMPTS]
    Path(__file__).with_name("real.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
