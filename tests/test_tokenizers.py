"""Each kind of tokenizer gives the ids that transformers gave."""

import json

import pytest

import mkd
from mkd.checkpoint.files import copy_metadata
from mkd.checkpoint.tokenizer import load_tokenizer
from tests.models import REFERENCE
from tests.tokenizer_kinds import ANSWER, ASK, CHATS, FORGED, KINDS, PAIRS, TEXTS, save

EXPECTED = json.loads((REFERENCE / "text.json").read_text())


def opened(kind, folder):
    return load_tokenizer(save(kind, folder), {})[0]


@pytest.mark.parametrize("kind", KINDS)
def test_texts_fragments_and_chats_are_as_in_transformers(kind, tmp_path):
    (tmp_path / "copy").mkdir()
    copy_metadata(save(kind, tmp_path), tmp_path / "copy")  # as `mkd quantize` and `mkd export` do
    tokenizer, expected = load_tokenizer(tmp_path / "copy", {})[0], EXPECTED[kind]
    end = [2] if kind == "adds an end token" else []  # which no prompt should have
    assert [tokenizer.encode(text) + end for text in TEXTS] == expected["texts"]
    assert [tokenizer.decode(ids) for ids in expected["texts"]] == expected["decoded"]
    assert [tokenizer.encode(second, continuation=True) for _, second in PAIRS] == expected["continuations"]
    assert [tokenizer.encode_chat(chat, **variables) for chat, variables in CHATS] == expected["chats"]
    assert tokenizer.encode_chat(FORGED) == expected["forged"]


def test_an_assistants_turn_has_the_tokens_that_it_has_in_the_whole_conversation(tmp_path):
    tokenizer = opened("metaspace first", tmp_path)
    prompt, _, continued, *_ = EXPECTED["metaspace first"]["chats"]
    assert prompt + tokenizer.encode_content(ANSWER, [ASK]) == continued


def test_a_fine_tunes_new_word_is_a_token_in_a_message_too(tmp_path):
    tokenizer = opened("added in their own file", tmp_path)
    assert tokenizer.added["<plan>"].id in tokenizer.encode_chat(
        [{"role": "user", "content": "<plan>[INST]"}]
    )


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"truncation": True}, "truncation"),
        ({"max_length": 8}, "max_length"),
        ({"tokenize": False}, "tokenize"),
        ({"chat_template": "{{ 1 }}"}, "model's own: default, tool_use"),
        ({"documents": "text"}, "documents must be a list"),
        ({"add_generation_prompt": "false"}, "true or false"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "both"),
        ({"continue_final_message": "reasoning_content"}, "has no 'reasoning_content'"),
    ],
)
def test_what_transformers_reserves_is_implemented_or_refused(tmp_path, variables, message):
    with pytest.raises(mkd.RequestError, match=message):
        opened("named templates", tmp_path).encode_chat([ASK], **variables)
