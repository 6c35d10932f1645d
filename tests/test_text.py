import base64

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mkd
from mkd.checkpoint.files import Location
from mkd.checkpoint.tokenizer import load_tokenizer
from mkd.text.stream import TextStream
from mkd.text.tokenizer_json import TokenizerJson
from tests.models import ASSISTANT, END, GRANITE, USER, edit_json, tiny

POOL = 12
seeded = settings(derandomize=True, deadline=None)


def streamed(chunks, stops=()):
    stream = TextStream(stops)
    for chunk in chunks:
        stream.add(chunk)
    stream.close()
    return stream


@seeded
@given(st.lists(st.binary(max_size=3)) | st.text().map(lambda text: [bytes([b]) for b in text.encode()]))
def test_pieces_join_to_the_one_shot_decoding(chunks):
    assert "".join(streamed(chunks).pieces) == b"".join(chunks).decode(errors="replace")


def test_invalid_bytes_and_real_replacement_characters_keep_flowing():
    assert len(streamed([b"\xff"] * 5000 + ["\ufffd".encode()] * 10).pieces) == 5010


@seeded
@given(
    st.text("ab한🙂", max_size=12),
    st.lists(st.text("ab한🙂", min_size=1, max_size=3), max_size=3),
    st.integers(1, 9),
)
def test_text_ends_before_the_first_stop_to_complete_wherever_tokens_break(text, stops, size):
    wanted = text
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            wanted = text[: end - max(lengths)]
    data = text.encode()
    stream = streamed([data[at : at + size] for at in range(0, len(data), size)], stops)
    assert "".join(stream.pieces) == wanted
    assert stream.has_stopped == any(stop in text for stop in stops)


def test_streamed_and_whole_text_agree_and_stop_alike(model_copy):
    llm, sampling = (
        tiny(model_copy(), pages=POOL),
        {"max_tokens": 20, "temperature": 1.0, "seed": 0, "ignore_eos": True},
    )
    prompt = list("Hi 🙂".encode()[:-2])  # ends inside a character, none of which may come back
    whole = llm.generate(prompt, **sampling)
    assert whole.text == bytes(t for t in whole.token_ids if t < 256).decode(errors="replace")
    for stop in [*(whole.text[at : at + 2] for at in range(0, len(whole.text), 3)), whole.text[-1] + "never"]:
        out = llm.generate(prompt, stop=stop, **sampling)
        assert "".join(llm.stream(prompt, stop=stop, **sampling)) == out.text == whole.text.split(stop)[0]
        assert out.finish_reason == ("stop" if stop in whole.text else "length")
    abandoned = llm.stream(prompt, **sampling)
    next(abandoned)
    assert llm.stats().pages_in_use > 0
    abandoned.close()
    assert llm.stats().pages_in_use == 0


@pytest.mark.parametrize("source", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_every_source_of_end_tokens_stops_generation(model_copy, source):
    folder = model_copy()
    llm = tiny(folder, pages=POOL)
    prompt, first = next(
        ([t], n) for t in range(256) if (n := llm.generate([t], max_tokens=1).token_ids[0]) < 128
    )
    edit_json(
        folder / source, **{"eos_token": chr(first)} if "tokenizer" in source else {"eos_token_id": [first]}
    )
    llm = tiny(folder, pages=POOL)
    out = llm.generate(prompt, max_tokens=5)
    assert (out.token_ids, out.text, out.finish_reason, llm.stats().pages_in_use) == ([first], "", "stop", 0)
    assert END in llm.model.end_tokens  # one source does not displace another
    assert len(llm.generate(prompt, max_tokens=5, ignore_eos=True).token_ids) == 5


def tokenizer_with(folder, **settings):
    edit_json(folder / "tokenizer_config.json", **settings)
    return load_tokenizer(folder, {})[0]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", ""),
        (None, ""),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb"),
        ("<|end|>{{ 1 }}",) * 2,
    ],
)
def test_message_content_stays_text(model_copy, content, text):
    ids = tokenizer_with(model_copy()).encode_chat([{"role": "user", "content": content}])
    assert ids == [USER, *text.encode(), END, ASSISTANT]


def test_templates_get_tools_and_tool_history_as_json(model_copy):
    template = "{{ tools | tojson }}{% generation %}{{ messages[0].tool_calls | tojson }}{% endgeneration %}"
    ids = tokenizer_with(model_copy(), chat_template=template).encode_chat(
        [{"role": "assistant", "tool_calls": [{"id": "<é>"}]}], tools=[1]
    )
    assert bytes(ids).decode() == '[1][{"id": "<é>"}]'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "invalid at line 1"),
        (None, "no chat template"),
    ],
)
def test_a_template_is_sandboxed_and_its_failures_are_named(model_copy, template, message):
    with pytest.raises(mkd.MkdError, match=message):
        tokenizer_with(model_copy(), chat_template=template).encode_chat([{"role": "user", "content": "x"}])


def test_truncation_saved_in_a_tokenizer_is_ignored(model_copy):
    folder = model_copy()
    edit_json(
        folder / "tokenizer.json",
        truncation={"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    )
    assert len(tokenizer_with(folder).encode("twelve bytes")) == 12


def test_a_real_tokenizer_round_trips():
    tokenizer, _ = load_tokenizer(Location(GRANITE).folder, {})
    text = "Ünïcode  한국어 🙂\n\tcode = [1, 2]"
    assert tokenizer.decode(tokenizer.encode(f"<|start_of_role|>{text}")) == text


def test_sentencepiece_style_tokens_spell_spaces_and_bytes():
    vocab = {"▁a": 0, "<0xC3>": 1, "<0xA9>": 2}
    steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    model, decoder = {"type": "BPE", "vocab": vocab, "merges": []}, {"type": "Sequence", "decoders": steps}
    codec = TokenizerJson({"version": "1.0", "model": model, "decoder": decoder, "added_tokens": []})
    assert b"".join(map(codec.token_bytes, range(4))).decode() == " aé"


def test_kimis_tiktoken_file_splits_han_digits_and_control_tokens(tmp_path):
    pytest.importorskip("tiktoken")
    merges = [b"12", b"34", b"ab", b"a\xe4", b"'s", b"ab's"]
    ranks = [*(bytes([byte]) for byte in range(256)), *merges]
    (tmp_path / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(t), r) for r, t in enumerate(ranks))
    )
    added = {
        "263": {"content": "<|im_end|>", "special": True},
        "264": {"content": "<think>", "special": False},
    }
    tokenizer = tokenizer_with(
        tmp_path, added_tokens_decoder=added, chat_template="{{ messages[0].content }}<|im_end|>"
    )
    assert tokenizer.encode("1234") == [256, *b"34"]  # at most three digits a piece
    assert tokenizer.encode("a中") == list("a中".encode())  # Han never joins a Latin word
    assert tokenizer.encode("ab's<think><|im_end|>") == [261, 264, 263]
    assert tokenizer.decode([261, 264, 263, 9999]) == "ab's<think>"
    assert tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>"}]) == [*b"<|im_end|>", 263]
    assert tokenizer.encode("x" * 24_999 + "ab")[-2:] == list(b"ab")  # a run is cut at 25,000
