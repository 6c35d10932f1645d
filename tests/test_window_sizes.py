"""The pools and plans of models with sliding windows, against figures worked out by hand."""

import dataclasses

import pytest

import mkd
from mkd.bench.workload import Load, pages_needed, variant
from mkd.checkpoint.families import parse_config
from mkd.memory.gpus import GPUS
from mkd.memory.speed import Replica
from tests.models import EXACT, PAGE, WINDOWED, random_prompt, same_output, tiny
from tests.test_gpu_start import sized

MISTRAL_7B = {  # v0.1
    "model_type": "mistral",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 32000,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
WITHOUT_WINDOW = MISTRAL_7B | {"sliding_window": None}
MIXED = MISTRAL_7B | {"layer_types": ["full_attention", *["sliding_attention"] * 3] * 8}
BF16 = {"weights": "bf16", "kv": "bf16"}

NORMS, EMBEDDING = 65 * 4096, 32000 * 4096
WEIGHT_BYTES = 2 * (7_241_732_096 - NORMS) + 4 * NORMS
ROOM = int(GPUS["h200"].memory * 0.83) - WEIGHT_BYTES
LAYER_TOKEN = 2 * 8 * 128 * 2  # bytes of a key and a value
LAYER_PAGE = 64 * LAYER_TOKEN
WINDOW_PAGES = 66  # 4,095 earlier tokens and a step of 64, which may start anywhere in a page


@pytest.mark.parametrize(
    ("shape", "context", "layer_pages", "layer_tokens"),
    [
        (MISTRAL_7B, 32768, 32 * WINDOW_PAGES, 32 * 4096),
        (MISTRAL_7B, 1024, 32 * 16, 32 * 1024),
        (MIXED, 32768, 8 * 512 + 24 * WINDOW_PAGES, 8 * 32768 + 24 * 4096),
        (WITHOUT_WINDOW, 32768, 32 * 512, 32 * 32768),
    ],
)
def test_a_planned_request_holds_and_reads_only_its_windows(shape, context, layer_pages, layer_tokens):
    plan = mkd.plan(shape, context=context, **BF16)
    assert (plan.weight_bytes, plan.kv_bytes_per_token) == (WEIGHT_BYTES, 32 * LAYER_TOKEN)
    assert plan.concurrent_requests == ROOM // (layer_pages * LAYER_PAGE)
    read = WEIGHT_BYTES - 2 * EMBEDDING + layer_tokens * LAYER_TOKEN
    assert plan.estimated_decode_ceiling[1] == pytest.approx(4.8e12 / read)
    assert ("sliding window of 4,096 tokens" in repr(plan)) == (shape is not WITHOUT_WINDOW)


def test_a_step_past_the_window_costs_what_one_at_its_end_does():
    windowed, full = (
        Replica(parse_config(shape), mkd.Precision("fp8", kv="fp8"), GPUS["h200"], 1)
        for shape in (MISTRAL_7B, WITHOUT_WINDOW)
    )
    assert windowed.decode_step(32, 32768) == full.decode_step(32, 4096)
    assert windowed.prefill_seconds(4096) == full.prefill_seconds(4096)
    # Half of 8,192 tokens see 2,048 on average and half see 4,096, as if all of 6,144 saw half of those.
    assert windowed.prefill_seconds(8192) / 4 == pytest.approx(full.prefill_seconds(6144) / 3)


def test_a_deployment_needs_fewer_gpus_with_a_window():
    traffic = {"requests_per_second": 50, "prompt_tokens": 30000, "output_tokens": 1000, "token_seconds": 1}
    windowed, full = (
        mkd.plan_deployment(shape, first_token_seconds=10, **traffic)
        for shape in (MISTRAL_7B, WITHOUT_WINDOW)
    )
    assert windowed.decode_gpus < full.decode_gpus / 4 and windowed.prefill_gpus < full.prefill_gpus
    assert "32 of 32 layers have a sliding window" in repr(windowed)


def on_a_gpu(shape, **options):
    return sized(shape, "granite", prefill="bf16", decode="bf16", **{"max_context": 32768} | options)


@pytest.mark.parametrize("shape", [MISTRAL_7B, MIXED])
def test_an_engine_has_room_for_the_planned_requests(shape):
    plan = mkd.plan(shape, context=32768, **BF16)
    requests = plan.concurrent_requests
    sizes, _, warned = on_a_gpu(shape, max_batch=requests)
    wanted = [requests * 512, requests * WINDOW_PAGES] if shape is MIXED else [requests * WINDOW_PAGES]
    assert sizes.group_pages("decode") == wanted and not warned
    assert sizes.decode_pages * 64 <= plan.kv_tokens


def test_a_window_gets_no_more_than_a_full_batch_can_hold():
    sizes, limit, _ = on_a_gpu(MISTRAL_7B, max_batch=1, kv_memory="20GiB")
    assert sizes.decode_pages == WINDOW_PAGES and "max_batch requests" in limit
    assert sizes.prefill_pages == 512  # so that any prefix of its conversation can be a hit


def test_pools_of_one_window_take_the_whole_context():
    sizes, _, _ = on_a_gpu(MISTRAL_7B, kv_memory=WINDOW_PAGES * 32 * LAYER_PAGE)
    assert sizes.decode_pages == WINDOW_PAGES
    assert sizes.prefill_pages == 97  # for 4,095 tokens and a chunk of 2,048
    assert sizes.longest_in("prefill") == sizes.longest_request == 32768


def test_kv_memory_that_windows_cannot_use_goes_to_the_full_layers():
    windows = 24 * 2 * WINDOW_PAGES * LAYER_PAGE
    for spare, pages in ((0, 1000), (-1, 999)):
        sizes, _, _ = on_a_gpu(MIXED, max_batch=2, kv_memory=windows + 8 * 1000 * LAYER_PAGE + spare)
        assert sizes.group_pages("decode") == [pages, 2 * WINDOW_PAGES]


@pytest.mark.parametrize(("pages", "context"), [(WINDOW_PAGES + 97, 32768), (WINDOW_PAGES + 96, 65 * 64)])
def test_the_default_context_is_whole_if_both_pools_can_hold_a_window(pages, context):
    memory = (WEIGHT_BYTES + (pages + 0.5) * 32 * LAYER_PAGE) / 0.9
    card = {"device_kind": "NVIDIA L4", "share": memory / GPUS["h200"].memory}
    sizes, _, _ = on_a_gpu(MISTRAL_7B, card=card, max_context=None)
    assert sizes.max_context == sizes.longest_request == context <= sizes.longest_in("prefill")


@pytest.mark.parametrize("model", WINDOWED)
def test_the_reported_bytes_are_the_decode_caches(model):
    llm = tiny(model, **EXACT)
    assert llm.stats().kv_bytes == llm._workers.decode.cache.nbytes
    assert llm.stats().kv_tokens == PAGE * max(map(len, llm._workers.decode.cache.stamps))


def test_a_benchmark_asks_for_the_pages_that_its_requests_hold():
    windowed, mixed = (tiny(model, **EXACT) for model in WINDOWED)
    load = Load(requests=2, context=60, steps=4)  # 73 tokens each, in 10 pages or a window's 5
    assert (pages_needed(windowed, load), pages_needed(mixed, load)) == (10, 20)
    assert variant(mixed, pages=20, max_batch=2).sizes.group_pages("decode") == [20, 10]


@pytest.mark.slow
def test_a_long_context_runs_in_pools_of_one_window():
    roomy = tiny("mistral_window", **EXACT)
    small = tiny("mistral_window", **EXACT, pages=5)
    assert small.sizes == dataclasses.replace(roomy.sizes, prefill_pages=5, decode_pages=5)
    prompt = random_prompt(0, 70)
    first, second = (llm.generate(prompt, max_tokens=26, ignore_eos=True) for llm in (roomy, small))
    assert same_output(first, second)
