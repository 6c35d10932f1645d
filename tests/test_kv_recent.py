"""`kv_recent`: a query reads its latest pages, and a balanced cache's first, from a wide copy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tomli_w

import mkd
from mkd.bench.shapes import GRANITE as GRANITE_CONFIG
from mkd.checkpoint.families import parse_config
from mkd.engine import sizing
from mkd.engine.options import Options
from mkd.faults import HANDOFF_KINDS, KINDS, inject
from mkd.formats import CachePolicy, Simulated
from mkd.phase.phase_setup import Setup
from mkd.scheduler.pool import Holding
from tests import churn
from tests.models import (
    F32,
    PAGE,
    SMALL,
    TINY,
    copy_with_tokenizer,
    edit_tensors,
    random_prompt,
    same_output,
    tiny,
    with_drafter,
)
from tests.serving import serving
from tests.test_integrity import CAUGHT_AS

slow, slowest = pytest.mark.slow, pytest.mark.slowest
RECENT = 2 * PAGE
LONG = {"max_tokens": 30, "ignore_eos": True}
PROMPT, TOKENS = random_prompt(0, 37), random_prompt(1, 60)
NARROW = mkd.Precision("int4", kv="int4", kv_recent=RECENT)
# It is smooth, so no rounding can tip, and so gross that one token read from the wrong copy shows.
HALVED = Simulated("halved", lambda x: x / 2, bits=4)
HALVED_BESIDE_F32 = dataclasses.replace(HALVED)  # a format of its own, so that no compilation is shared


def is_wide(query, key, first_page=False):
    return (key // PAGE > query // PAGE - RECENT // PAGE) | (first_page & (key < PAGE))


def halved():
    return mkd.Precision("f32", kv=HALVED, kv_recent=RECENT)


@pytest.fixture
def unrounded(monkeypatch):
    """As `halved`, with a wide copy in float32. Two computations would round a few values to BF16 apart."""
    monkeypatch.setattr("mkd.phase.groups.BF16_KV", mkd.formats.kv_format("f32"))
    return mkd.Precision("f32", kv=HALVED_BESIDE_F32, kv_recent=RECENT)


def as_policy(first_page=False, centre=lambda cached: 0):
    """The same rule, with no second copy, no spans and no merge."""

    def read(cached):
        wide = is_wide(cached.position, cached.positions, first_page)[:, None, None]

        def one(x, centre):
            return jnp.where(wide, x - centre, (x - centre) / 2) + centre

        values = None if cached.values is None else one(cached.values, 0)
        return cached.replace(keys=one(cached.keys, centre(cached)), values=values)

    return CachePolicy("rule", read, bits=4)


@pytest.fixture(scope="module")
def balanced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balanced")
    (text := folder / "text.txt").write_text("The first tokens are unlike the rest. " * 8)
    source = copy_with_tokenizer("qwen2_mixed", folder / "source")
    mkd.quantize(source, folder / "model", prefill=F32, decode="f32,kv=int4,kv_recent=16", calibrate=text)
    return folder / "model"


@pytest.mark.parametrize("model", ["llama", pytest.param("mistral_window", marks=slow)])
def test_forward_attends_as_float64_does_over_the_copy_that_each_position_names(model):
    weights = mkd.Model.load(TINY / model, prefill=F32, decode=halved()).decode_weights
    _, noted = mkd.forward(weights, [TOKENS], activations="layers.1.*", page_size=PAGE)
    q, k, v, mixed = (noted[f"layers.1.{name}"][0] for name in ("queries", "keys", "values", "mixed_values"))
    config, window = weights.setup.config, weights.setup.config.layer_configs[1].window or 99
    for at in range(len(TOKENS)):
        seen = np.arange(max(at + 1 - window, 0), at + 1)
        keys, values = (
            np.where(is_wide(at, seen)[:, None, None], x[seen].astype(jnp.bfloat16), x[seen] / 2)
            .astype(np.float64)
            .repeat(config.heads // config.kv_heads, axis=1)
            for x in map(np.asarray, (k, v))
        )
        weight = np.exp(np.einsum("hd,shd->hs", np.float64(q[at]), keys) * config.softmax_scale)
        wanted = np.einsum("hs,shd->hd", weight / weight.sum(1, keepdims=True), values)
        np.testing.assert_allclose(mixed[at], wanted.ravel(), atol=1e-5)


def scored(model, prefill, decode, prompt=21, **options):
    llm = tiny(model, prefill=prefill, decode=decode, **options)
    return llm.score(TOKENS[:prompt], TOKENS[prompt:], logits=True).logits


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param("llama", {}, marks=slowest),
        pytest.param("llama", {"backend": "xla"}, marks=slow),
        pytest.param("qwen2_mixed", {}, marks=slow),
        pytest.param("kimi_k2", {}, marks=slowest),
        pytest.param("glm_moe_dsa", {}, marks=slow),
        pytest.param("kimi_k2", {"mesh": 2, "kv_sharding": "tokens"}, marks=slow),
        pytest.param("glm_moe_dsa", {"mesh": 2, "kv_sharding": "tokens"}, marks=slowest),
        pytest.param("mistral_window", {"mesh": 4, "kv_sharding": "tokens"}, marks=slowest),
    ],
)
def test_decode_reads_what_the_rule_says_in_every_kind_of_attention(model, options, unrounded):
    exact_index = {"*.index_keys": "f32"} if "dsa" in model else {}
    found = scored(model, F32, dataclasses.replace(unrounded, overrides=exact_index), **options)
    wanted = scored(model, F32, mkd.Precision("f32", kv=as_policy()))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@slow
@pytest.mark.parametrize("model", ["qwen2_mixed", pytest.param("glm_moe_dsa", marks=slowest)])
def test_prefill_keeps_recent_tokens_too_and_hands_them_over(model, unrounded):
    weights = mkd.Model.load(TINY / model, prefill=F32, decode=unrounded).decode_weights
    wanted = mkd.forward(weights, [TOKENS], page_size=PAGE)[0, 36:-1]
    np.testing.assert_allclose(scored(model, unrounded, unrounded, prompt=37), wanted, atol=1e-4)
    assert np.abs(mkd.forward(weights, [TOKENS], page_size=1)[0, 36:-1] - wanted).max() > 0.01


@slow
def test_a_backend_that_knows_no_spans_is_given_a_row_for_each_token(unrounded):
    native = mkd.backends.get("native")
    backend = native.replace(
        attend=functools.partial(native.attend), attention_options={"logsumexp", "windows"}
    )
    wanted = scored("qwen2_mixed", unrounded, unrounded)
    np.testing.assert_allclose(
        scored("qwen2_mixed", unrounded, unrounded, backend=backend), wanted, atol=1e-4
    )


@slow
def test_the_first_page_stays_wide_where_keys_are_balanced(balanced, unrounded):
    model = mkd.Model.load(balanced, prefill=F32, decode=unrounded)
    centres = [layer["key_centre"] for layer in model.decode_weights.layers]
    rule = as_policy(True, lambda cached: centres[cached.layer].reshape(cached.keys.shape[1:]))
    wanted = scored(balanced, F32, mkd.Precision("f32", kv=rule))
    np.testing.assert_allclose(scored(balanced, F32, unrounded), wanted, atol=1e-4)
    np.testing.assert_allclose(
        scored(balanced, F32, unrounded, mesh=4, kv_sharding="tokens"), wanted, atol=1e-4
    )


@slow
def test_a_wide_copy_beside_centred_fp8_keys_scores_on_the_same_footing(model_copy):
    def add_bias(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"][3] += 600

    edit_tensors(folder := model_copy("qwen2"), add_bias)
    fp8 = mkd.Precision("f32", kv="fp8", kv_recent=RECENT)
    assert mkd.new_cache(tiny(folder, decode=fp8).decode_weights, 1).layers[0]["keys"].transform
    exact = scored(folder, F32, F32)
    errors = [np.abs(scored(folder, F32, one) - exact).mean() for one in (fp8, "f32,kv=fp8")]
    assert errors[0] < errors[1]


def narrow(model="granitemoe", **options):
    return tiny(model, **{"decode": NARROW, "max_batch": 4} | options)


@pytest.fixture(scope="module")
def alone():
    return narrow().generate(PROMPT, **LONG)


def test_a_request_holds_only_its_recent_pages_wide(alone):
    llm = narrow(overlap=False)
    request = llm.submit(PROMPT, **LONG)
    while not llm.step():
        if request.token_ids:
            cached = len(PROMPT) + len(request.token_ids) - 1
            wanted = sorted({key // PAGE for key in range(cached) if is_wide(cached, key)})
            assert [page.entry for page in llm.pages() if page.group == 1] == wanted
            assert all(page.found == page.expected for page in llm.pages())
    assert same_output(request, alone) and llm.stats().pages_in_use == 0
    assert "int4 KV (native) with the last 16 tokens wide" in repr(llm)


def _assert_output_is_independent(make, alone):
    llm = make()
    others = [PROMPT[:length] + random_prompt(length, 5) for length in (9, 24, 33)]
    assert same_output(llm.generate([*others, PROMPT], **LONG)[-1], alone)
    again = llm.submit(PROMPT, **LONG)
    assert same_output(llm.wait(again), alone) and again.cached_tokens == 32
    assert llm.score(PROMPT, alone.token_ids).logprobs == alone.logprobs
    whole = PROMPT + alone.token_ids
    drafted = make(draft=lambda tokens, most: [*whole[len(tokens) :][:3], 0, 0][:most])
    assert same_output(drafted.generate(PROMPT, **LONG), alone) and drafted.stats().accepted_tokens
    small = make(kv_memory=mkd.new_cache(llm.decode_weights, 12, PAGE).nbytes)
    assert same_output(small.generate([*others, PROMPT], **LONG)[-1], alone) and small.stats().preemptions


@slow
@pytest.mark.optimised
@pytest.mark.parametrize("model", ["granitemoe", pytest.param("glm_moe_dsa", marks=slowest)])
def test_output_does_not_depend_on_the_batch_on_prefix_hits_on_drafts_or_on_replay(model):
    _assert_output_is_independent(functools.partial(narrow, model), narrow(model).generate(PROMPT, **LONG))


@slowest
def test_nor_does_it_with_a_first_page_and_a_window_in_both_phases(balanced, tmp_path):
    both = mkd.Precision("f32", kv="int4", kv_recent=RECENT)
    make = functools.partial(narrow, balanced, prefill=both, decode=both)
    alone = make().generate(PROMPT, **LONG)
    _assert_output_is_independent(make, alone)
    writer = make(kv_store=tmp_path)
    writer.generate(PROMPT, max_tokens=1)
    writer.flush()
    reader = make(kv_store=tmp_path)
    assert same_output(reader.generate(PROMPT, **LONG), alone) and reader.stats().store_hit_tokens == 32


@slow
def test_another_process_prefills_every_copy(balanced, tmp_path):
    pytest.importorskip("jax", minversion="0.11.2")
    settings = SMALL | {"prefill": "f32,kv=f32", "decode": f"f32,kv=int4,kv_recent={RECENT}"}
    alone = mkd.Engine.load(balanced, **settings)
    with serving(balanced, "--role=prefill", folder=tmp_path, settings=tomli_w.dumps(settings)) as server:
        llm = mkd.Engine.load(balanced, prefill_urls=server.url, **settings)
        for prompt in (PROMPT, PROMPT[:5], PROMPT[:26], PROMPT):  # the later ones find some pages there
            assert llm.generate(prompt, **LONG) == alone.generate(prompt, **LONG)
        with pytest.raises(mkd.OptionError, match="it has another decode recipe"):
            mkd.Engine.load(balanced, prefill_urls=server.url, **settings | {"decode": "f32,kv=int4"})


@slow
def test_a_drafter_on_the_device_changes_no_output(tmp_path):
    folder, draft = with_drafter("mtp_glm4_moe", tmp_path)
    llm = narrow(folder, draft=draft)
    assert same_output(llm.generate(PROMPT, **LONG), narrow(folder).generate(PROMPT, **LONG))
    assert llm.stats().drafted_tokens


@pytest.mark.parametrize("kind", KINDS + HANDOFF_KINDS)
def test_a_fault_in_the_wide_pages_is_caught_and_replayed(kind, alone):
    llm = narrow(on_fault="replay")
    request = llm.submit(PROMPT, **LONG)
    while kind in KINDS and len(request.token_ids) < 7:
        llm.step()
    inject(llm, request, kind)
    assert same_output(llm.wait(request), alone)
    assert [fault.kind for fault in request.faults] == [CAUGHT_AS[kind]]


@slowest
def test_a_short_soak_with_every_kind_of_copy(balanced, monkeypatch):
    def with_a_small_pool(model, pages, **options):
        weights = mkd.Model.load(model).decode_weights
        return tiny(model, kv_memory=mkd.new_cache(weights, pages - 2, PAGE).nbytes, **options)

    monkeypatch.setattr(churn, "tiny", with_a_small_pool)
    tally = churn.soak("replay", faults=150, reallocations=1000, seed=0, model=balanced)
    assert all(tally[name] > 0 for name in ("length", "aborted", "preemptions", "prefix_hit_tokens"))


def test_a_wide_page_freed_one_token_too_soon_is_caught(monkeypatch):
    slide = Holding.slide
    monkeypatch.setattr(Holding, "slide", lambda holding, cached: slide(holding, cached + 1))
    assert [fault.kind for fault in narrow(overlap=False).generate(PROMPT, **LONG).faults] == ["generation"]


@slow
def test_sequences_hand_over_and_cut_both_copies(balanced):
    model = mkd.Model.load(balanced, prefill=F32, decode=halved())
    source, cache = (mkd.new_cache(w, 12, PAGE) for w in (model.prefill_weights, model.decode_weights))
    sender, sequences = mkd.Sequences(source), mkd.Sequences(cache)
    sent = sender.new()
    source, _ = jax.jit(mkd.prefill_step)(
        model.prefill_weights, source, *sender.for_prefill({sent: TOKENS[:50]})
    )
    cache, sequence = sequences.receive(cache, sender.send(source, sent, cache))
    cache = sequences.truncate(cache, sequence, 37)
    inputs = sequences.for_decode({sequence: TOKENS[37]})
    _, output = jax.jit(mkd.decode_step)(model.decode_weights, cache, *inputs)
    wanted = mkd.Engine.from_model(model, **SMALL).score(TOKENS[:37], TOKENS[37:39], logits=True).logits[1]
    np.testing.assert_allclose(output.logits[0], wanted, atol=1e-5)


def test_the_plan_counts_three_wide_pages_for_each_request():
    plan = mkd.plan(GRANITE_CONFIG, kv="int4", kv_recent=128, context=8192)
    room = int(mkd.memory.gpus.gpu_of("h200").memory * plan.memory_fraction) - plan.weight_bytes_per_gpu
    vectors = 24 * 2 * 8
    assert plan.concurrent_requests == room // (vectors * (8192 * (32 + 4) + 3 * 64 * 128))
    assert plan.kv_tokens > 3.2 * mkd.plan(GRANITE_CONFIG, kv="bf16", context=8192).kv_tokens
    assert "Each request also holds 192 tokens in BF16, for kv_recent." in plan.assumptions


def test_an_engines_pool_stays_within_its_memory():
    llm = narrow(kv_memory="200KB")
    assert llm.stats().kv_bytes == llm._workers.decode.cache.nbytes <= 200_000
    assert llm.sizes.group_pages("decode")[1] == 4 * 4  # for each request, 2 pages and a step of 16 tokens


@pytest.mark.parametrize(
    ("memory", "context", "batch"),
    [
        ("1GiB", 8192, 28),  # a request's wide pages take 9 MiB
        ("4GiB", 8192, 64),
        ("1GiB", 512, 64),  # which all fit
        ("20MiB", 1024, 1),
    ],
)
def test_by_default_wide_pages_leave_four_bits_more_tokens_than_fp8(memory, context, batch):
    def sizes(decode):
        options = Options.parse({"kv_memory": memory, "max_context": context, "decode": decode})
        setups = [
            Setup.create(parse_config(GRANITE_CONFIG), phase, precision, 1, "xla")
            for phase, precision in [("prefill", mkd.Precision("fp8")), ("decode", options.decode)]
        ]
        return sizing.fit(*setups, options, weights_are_loaded=True).sizes

    four_bits = sizes("int4,kv=int4,kv_recent=128")
    assert four_bits.max_batch == batch
    if context == 8192:
        assert four_bits.decode_pages > 1.3 * sizes("int4,kv=fp8").decode_pages


def test_it_is_typed_as_text_and_needs_no_copy_of_a_cache_that_is_wide_already():
    text = "int4,kv=int4,kv_recent=128"
    assert mkd.config.parse_precision("decode", text).as_text() == text
    assert (
        mkd.plan(GRANITE_CONFIG, kv="bf16", kv_recent=128).kv_tokens
        == mkd.plan(GRANITE_CONFIG, kv="bf16").kv_tokens
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": "int4,kv_recent=-1"}, "kv_recent must be"),
        ({"decode": "int4,kv_recent=some"}, "kv_recent must be"),
        ({"prefill": "fp8,kv=int4,kv_recent=8"}, "prefill keeps only 8 tokens wide"),
        ({"decode": mkd.Precision("f32", kv=as_policy(), kv_recent=8)}, "kv_recent does not go with rule"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(mkd.OptionError, match=message):
        narrow(**options)
