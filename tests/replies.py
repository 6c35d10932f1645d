"""Prompts read, and replies parsed or drawn, under each family's tokenizer. No weights are needed."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np

import mkd
from mkd.checkpoint.tokenizer import load_tokenizer
from mkd.text.chat.reply import Reply
from mkd.text.cursor import Cursor
from mkd.text.prompts import PromptReader
from mkd.text.stream import TextStream
from tests.chat_models import FAMILIES, TOOLS, chat_model
from tests.models import END, edit_json

ASK = [{"role": "user", "content": "Weather?"}]
VOCAB = 272


@functools.cache
def opened(family, tags="visible", template=None, normalizer=None, max_context=2048):
    with tempfile.TemporaryDirectory() as parent:
        folder = chat_model(family, Path(parent, "model"), tags)
        if template:
            edit_json(folder / "tokenizer_config.json", chat_template=template)
        if normalizer:
            edit_json(folder / "tokenizer.json", normalizer={"type": normalizer})
        tokenizer, ends = load_tokenizer(folder, {"model_type": FAMILIES[family][0]})
    return tokenizer, PromptReader(tokenizer, ends, VOCAB, max_context)


def parsed(tokenizer, read, tokens, cuts=None, is_cut=False, stops=()):
    """Bytes between two cuts arrive as one token."""
    stream, held = TextStream(stops, Reply(read.reply_form, read.token_ids)), b""
    for index, spelling in enumerate(map(tokenizer.spelling, tokens)):
        if isinstance(spelling, str) or cuts is None or index in cuts:
            stream.add(held)
            held = b""
        if isinstance(spelling, str):
            stream.add(spelling)
        else:
            held += spelling
    stream.add(held)
    stream.close(None if is_cut else tokenizer.spelling(END))
    return mkd.Completion(
        "".join(stream.pieces), [], [], [], "stop", [], [], "".join(stream.reasoning), stream.calls
    )


def reply_to(family, text, tags="visible", **asked):
    tokenizer, reader = opened(family, tags)
    return parsed(tokenizer, reader.read(ASK, **{"tools": TOOLS} | asked), tokenizer.encode(text))


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def rendered(family, messages, template=None):
    tokenizer, reader = opened(family, template=template)
    return "".join(map(tokenizer.token_name, reader.read(messages).token_ids))


def called(arguments, content=None):
    call = {"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "low"}
    return [*ASK, {"role": "assistant", "content": content, "tool_calls": [call]}, result]


def tool(name, required=(), **properties):
    properties = {key: {"type": one} if isinstance(one, str) else one for key, one in properties.items()}
    return with_parameters(
        {"type": "object", "properties": properties, "required": list(required)}, name=name
    )


def with_parameters(parameters, strict=False, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def written(family, name, arguments):
    """One call, as the family's template writes it."""
    as_json = functools.partial(json.dumps, ensure_ascii=False)
    bare = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
    whole = as_json({"name": name, "arguments": arguments})
    if family == "kimi":
        call = f"functions.{name}:0<|tool_call_argument_begin|>{as_json(arguments)}<|tool_call_end|>"
        return f"<|tool_calls_section_begin|><|tool_call_begin|>{call}<|tool_calls_section_end|>"
    if family == "qwen coder":
        pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in bare.items())
        return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"
    if family.startswith("glm"):
        gap = "\n" if family == "glm 4.5" else ""
        pairs = "".join(
            f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in bare.items()
        )
        return f"<tool_call>{name}{gap}{pairs}</tool_call>"
    return f"<|tool_call|>[{whole}]" if family == "granite" else f"<tool_call>\n{whole}\n</tool_call>"


def as_allowed(banned):
    if banned is None:
        return np.ones(VOCAB, bool)
    return np.unpackbits(banned.view(np.uint8), count=VOCAB, bitorder="little") == 0


def allowed_after(cursor, tokens):
    return as_allowed(*cursor.banned_after(tokens))


def is_allowed(tokenizer, read, text):
    cursor, tokens = Cursor(read.constraint), [*tokenizer.encode(text), END]
    return all(allowed_after(cursor, tokens[:at])[token] for at, token in enumerate(tokens))


def generated(read, start, seed, words=()):
    """A model that knows only tags and a few words. It is ever fonder of whatever closes something."""
    dice, cursor, tokens = np.random.default_rng(seed), Cursor(read.constraint), list(start)
    is_tag = np.arange(VOCAB) > 255
    fondness = 3.0 * (is_tag | np.isin(np.arange(VOCAB), list(b"017C,[{")))
    closing = is_tag | np.isin(np.arange(VOCAB), list(b'"]}>'))
    words, wanted = [*words, "\n</parameter>\n", "</arg_value>", "</arg_key>", "/"], []
    while END not in tokens and len(tokens) < 900:
        allowed = allowed_after(cursor, tokens)
        if not wanted and dice.random() < 0.6:
            wanted = read.constraint.tokenizer.encode(words[dice.integers(len(words))])
        scores = dice.gumbel(size=VOCAB) + fondness + closing * (len(tokens) - len(start)) / 20
        if not wanted or not allowed[wanted[0]]:
            wanted = [int(np.where(allowed, scores, -np.inf).argmax())]
        tokens.append(wanted.pop(0))
    return tokens
