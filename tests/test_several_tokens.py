"""Several tokens in a decode row give the bits of one at a time, and only those that stand are cached."""

import jax
import numpy as np
import pytest

import mkd
from tests.models import EXACT, PAGE, TINY, expected, random_prompt, tiny

pytestmark = pytest.mark.slow

decode = jax.jit(mkd.decode_step)
PROMPT = random_prompt(0, 13)


@pytest.mark.parametrize(
    "family",
    [pytest.param("granitemoe", marks=pytest.mark.slowest), "glm_moe_dsa", "qwen2_mixed"],
)
@pytest.mark.optimised
def test_scoring_and_replay_give_the_bits_of_generating_in_a_few_steps(family):
    llm, sampled = (
        tiny(family, pages=12),
        {"max_tokens": 50, "ignore_eos": True, "temperature": 1.0, "seed": 3},
    )
    generated = llm.submit(PROMPT, observe=lambda _, logits: logits.copy(), **sampled)
    llm.wait(generated)
    scored = llm.score(PROMPT, generated.token_ids, logits=True)
    assert scored.logprobs == generated.logprobs
    np.testing.assert_array_equal(scored.logits, generated.observations)

    # The first token that is drawn comes from the same step as the last that is forced.
    resumed = llm.submit(PROMPT, forced=generated.token_ids[:45], **sampled)
    counts = [len(event.token_ids) for _ in range(8) for event in llm.step_events()]
    assert counts == [17, 16, 13, 1, 1, 1, 1]
    assert (resumed.token_ids, resumed.logprobs) == (generated.token_ids, generated.logprobs)


def test_a_stop_among_forced_tokens_ends_the_request_there(model_copy):
    llm = tiny(model_copy(), pages=12)
    out = llm.wait(llm.submit("Hello", forced="one, two. three, four", stop=".", max_tokens=30))
    assert (out.text, len(out.token_ids), out.finish_reason) == ("one, two", 9, "stop")
    assert llm.stats().pages_in_use == 0


class Drafting:
    """Two sequences with the same prompt, in a pure loop."""

    def __init__(self, family="granitemoe", **options):
        self.weights = mkd.Model.load(TINY / family, **options).decode_weights
        self.cache = mkd.new_cache(self.weights, 16, PAGE)
        self.sequences = mkd.Sequences(self.cache)
        self.plain, self.drafted = self.sequences.new(), self.sequences.new()

    def step(self, rows, sampler=None):
        self.cache, output = decode(self.weights, self.cache, *self.sequences.for_decode(rows, 12), sampler)
        self.sequences.accept(rows, output)
        assert not output.faults.codes.any()
        return output


@pytest.mark.parametrize("temperature", [0, 1])
def test_whatever_is_drafted_the_tokens_are_those_of_plain_decoding(temperature):
    loop, dice, sampler = Drafting(), np.random.default_rng(0), None
    if temperature:
        sampler = mkd.Sampler.greedy(1).replace(temperature=np.float32([temperature]))
    wanted, logprobs = [5], []
    while len(wanted) < 60:
        output = loop.step({loop.plain: wanted[-1:]}, sampler)
        wanted.append(int(output.tokens[0, 0]))
        logprobs.append(float(output.logprobs[0, 0]))
    done = 0
    while done < 46:
        row, right = wanted[done : done + 12], dice.integers(1, 13)
        row[right:] = [(token + 1) % 256 for token in row[right:]]
        output = loop.step({loop.drafted: row}, sampler)
        assert output.tokens[0].tolist() == wanted[done + 1 : done + 1 + right] + [-1] * (12 - right)
        assert output.logprobs[0, :right].tolist() == logprobs[done : done + right]
        done += right
        assert loop.sequences.tokens(loop.drafted) == wanted[:done]


def test_a_page_of_rejected_tokens_is_stamped_empty_and_can_be_started_again():
    loop, blank = Drafting(), np.zeros((1, 16), np.uint32)
    table = mkd.PageTable(blank + np.arange(16), blank + 7, blank, np.int32([0]), np.int32([12]))
    tokens = np.int32([random_prompt(0, 12)])
    cache, output = decode(loop.weights, loop.cache, table, tokens, None)
    assert (output.tokens[0, 1:] == -1).all()
    digest = mkd.token_hash(int(tokens[0, 0]), 0, "decode")
    assert cache.stamps[0][:3].tolist() == [[7, digest, 1], [7, 0, 0], [0, 0, 0]]
    after = table.replace(starts=np.int32([1]), digests=blank + np.uint32(digest))
    assert decode(loop.weights, cache, after, tokens, None)[1].faults.codes.tolist() == [0]
    pretending = table.replace(starts=np.int32([12]), digests=blank + np.uint32(digest))
    assert (
        mkd.FAULT_KINDS[decode(loop.weights, cache, pretending, tokens, None)[1].faults.codes[0]] == "length"
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [("kimi_k25", {"backend": "xla"}), ("glm_moe_dsa", {"mesh": 2, "kv_sharding": "tokens"})],
    ids=["xla", "split"],
)
def test_forced_tokens_all_stand_and_give_transformers_logits_in_rows_of_unequal_length(family, options):
    loop, (tokens, logits) = Drafting(family, **EXACT, **options), expected(family)
    done = {loop.plain: 0, loop.drafted: 0}
    for counts in ((12, 1), (5, 12), (1, 9)):
        rows = {one: tokens[at : at + count] for (one, at), count in zip(done.items(), counts, strict=True)}
        forced = np.int32([tokens[at + 1 : at + 13] + [0] * (at + 13 - len(tokens)) for at in done.values()])
        output = loop.step(rows, mkd.Sampler.greedy(2).replace(forced=forced, draws=False))
        for row, (one, count) in enumerate(zip(done, counts, strict=True)):
            wanted = logits[done[one] : done[one] + count]
            np.testing.assert_allclose(output.logits[row, :count], wanted, rtol=0, atol=1e-4)
            done[one] += count
    with pytest.raises(ValueError, match="chooses 12 tokens for a row, but the sampler's forced is"):
        loop.step(rows, mkd.Sampler.greedy(2).replace(forced=forced[:, :5]))
