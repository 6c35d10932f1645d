"""Tool loops and replies under a schema, through the official client: python agents.py MODEL."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from served import served
from tool_cases import QUESTIONS, WEATHER

from mkd.bench import machine


def closed(**properties: dict) -> dict:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 30}
SCHEMAS = {
    "Invent a person.": closed(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "Is the sea salty?": closed(answer={"enum": ["yes", "no"]}, is_sure={"type": "boolean"}),
    "Name three fruits.": closed(fruits={"type": "array", "items": WORD, "minItems": 3, "maxItems": 3}),
    "Make up an order.": closed(
        code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}, day={"type": "string", "format": "date"}
    ),
    "Describe a city.": closed(city=closed(name=WORD, river={"anyOf": [WORD, {"type": "null"}]})),
}
DATE = "2026-01-15"  # Granite's template prints one
STRICT = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
LOOPS = {  # the tool, and whether replies are streamed
    "Tool loops": (WEATHER, False),
    "Tool loops, streamed": (WEATHER, True),
    "Tool loops with a strict tool": (STRICT, False),
    "Tool loops with a strict tool, streamed": (STRICT, True),
}
PRECISIONS = {"BF16": ["--prefill=bf16", "--decode=bf16,kv=bf16"], "Default: INT4 decode, FP8 KV": []}


def ask(client: openai.OpenAI, messages: list, tool: dict, is_streamed: bool) -> Any:
    asked = {"model": "m", "messages": messages, "tools": [tool], "temperature": 0, "max_tokens": 128}
    asked["extra_body"] = {"chat_template_kwargs": {"now": DATE}}
    if not is_streamed:
        return client.chat.completions.create(**asked).choices[0]
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, **asked):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def tool_loop(client: openai.OpenAI, question: str, degrees: int, tool: dict, is_streamed: bool) -> dict:
    messages: list = [{"role": "user", "content": question}]
    first = ask(client, messages, tool, is_streamed)
    calls = first.message.tool_calls or []
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"temperature": degrees})}
        for call in calls
    ]
    last = ask(client, [*messages, first.message, *results], tool, is_streamed) if calls else first
    is_whole = (first.finish_reason, last.finish_reason) == ("tool_calls", "stop")
    answer = last.message.content or ""
    return {
        "arguments": [call.function.arguments for call in calls],
        "answer": answer,
        "ok": is_whole and str(degrees) in answer,
    }


def under_a_schema(client: openai.OpenAI, question: str, seed: int) -> dict:
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMAS[question]}}
    messages = [{"role": "user", "content": f"{question} Answer in JSON."}]
    reply = client.chat.completions.create(
        model="m", messages=messages, response_format=form, temperature=1, seed=seed, max_tokens=200
    ).choices[0]
    validator = jsonschema.Draft202012Validator(SCHEMAS[question], format_checker=jsonschema.FormatChecker())
    text = reply.message.content
    return {"text": text, "ok": reply.finish_reason == "stop" and validator.is_valid(json.loads(text))}


def run(model: str, flags: list[str]) -> dict[str, list[dict]]:
    with served(model, "--no-warmup", "--max-batch=8", *flags) as server, ThreadPoolExecutor(8) as pool:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0)
        questions = [(question, 11 + 3 * n) for n, (question, *_) in enumerate(QUESTIONS["get_weather"])]
        jobs = {
            name: [pool.submit(tool_loop, client, *question, *how) for question in questions]
            for name, how in LOOPS.items()
        }
        jobs["Replies under five schemas"] = [
            pool.submit(under_a_schema, client, question, seed) for question in SCHEMAS for seed in range(10)
        ]
        return {name: [job.result() for job in some] for name, some in jobs.items()}


def main(model: str) -> None:
    results = {name: run(model, flags) for name, flags in PRECISIONS.items()}
    print(json.dumps({"results": results, "machine": machine.describe()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
