"""Traces in Mooncake's format: what the planner says would hit, and what an engine hits."""

import collections
import json
import random

import numpy as np
import pytest

import mkd
from mkd.base.arithmetic import round_up
from mkd.bench import arrivals, shapes
from mkd.cli import main
from mkd.memory.trace import BLOCK_TOKENS, SnapshotHits, TraceHits, read_trace
from tests.models import TINY, tiny
from tests.serving import SETTINGS

pytestmark = pytest.mark.slow


def conversations(count, seed=0, most_blocks=10):
    """Each request goes on from an earlier one's whole blocks, or starts anew."""
    dice, rows = random.Random(seed), []
    for index in range(count):
        earlier = dice.choice(rows[-30:]) if rows and dice.random() < 0.7 else {"hash_ids": []}
        blocks = earlier["hash_ids"][:-1][: most_blocks - 3] + [
            100 * index + n for n in range(dice.randint(1, 3))
        ]
        lengths = {
            "input_length": 512 * len(blocks) - dice.randint(64, 500),
            "output_length": dice.randint(0, 200),
        }
        rows.append({"timestamp": 500 * index, **lengths, "hash_ids": blocks})
    return rows


def saved(rows, folder):
    (path := folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def by_a_plain_lru(rows, blocks):
    cache, hits = collections.OrderedDict(), 0
    for row in rows:
        whole = row["hash_ids"][: row["input_length"] // 512]
        hits += 512 * next((at for at, id in enumerate(whole) if id not in cache), len(whole))
        for id in reversed(whole):
            cache[id] = cache.pop(id, None)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return hits / sum(row["input_length"] for row in rows)


@pytest.mark.parametrize("seed", range(5))
def test_one_pass_gives_what_a_cache_of_each_size_would_hit(seed, tmp_path):
    rows = conversations(200, seed)
    hits = TraceHits(read_trace(saved(rows[::-1], tmp_path)))
    rates = [hits.rate(512 * blocks) for blocks in (0, 1, 7, 30, 9999)]
    assert rates == pytest.approx([by_a_plain_lru(rows, blocks) for blocks in (0, 1, 7, 30, 9999)])
    assert rates[1] < rates[2] < rates[3] < rates[4] == hits.rate(hits.distinct_tokens)


def test_with_recurrent_layers_the_planner_hits_as_an_engine_does(tmp_path):
    trace = read_trace(saved(conversations(60), tmp_path))
    llm = tiny("kimi_linear", prefill_kv_memory="64MiB")
    sizes = llm.sizes
    interval = round_up(sizes.snapshot_pages, sizes.pages_for(sizes.prefill_chunk)) * BLOCK_TOKENS
    requests = []
    for due in arrivals.from_trace(trace, 256, 0, scale=BLOCK_TOKENS // sizes.page_size):
        requests.append(llm.submit(due.prompt, max_tokens=1))
        llm.wait(requests[-1])
    planned = SnapshotHits(trace, sizes.snapshot_pages * BLOCK_TOKENS, interval).by_request(10**9)
    assert [one.cached_tokens // sizes.page_size for one in requests] == (planned // BLOCK_TOKENS).tolist()
    assert 0 < planned.sum() <= TraceHits(trace).by_request(10**9).sum()


def test_a_scaled_trace_keeps_its_shared_prefixes_and_no_others(tmp_path):
    rows = conversations(40)
    due = arrivals.from_trace(arrivals.read_trace(saved(rows, tmp_path)), 1000, 0, scale=64, speed=5)
    assert [(one.time, len(one.prompt)) for one in due] == [
        (row["timestamp"] / 5000, -(-row["input_length"] // 64)) for row in rows
    ]
    for _ in range(200):
        (a, first), (b, second) = random.sample(list(zip(rows, due, strict=True)), 2)
        common = min(len(first.prompt), len(second.prompt)) // 8
        same = (first.prompt[: 8 * common] == second.prompt[: 8 * common]).reshape(-1, 8).all(axis=1)
        assert same.tolist() == np.equal(a["hash_ids"][:common], b["hash_ids"][:common]).tolist()


def test_bench_load_replays_a_trace_and_gives_its_hits_by_tier(tmp_path, capsys):
    rows = conversations(60)
    config = tmp_path / "engine.toml"
    # One at a time, with 11 pages in the pool and 99 in host memory.
    config.write_text(
        SETTINGS.replace("max_batch = 8", "max_batch = 1")
        + "prefill_kv_memory = '22KiB'\nhost_kv_memory = '198KiB'"
    )
    flags = "--scale", "64", "--speed", "1000", "--requests", "50", "--config", str(config), "--json"
    assert (
        main(["bench", "load", "-m", str(TINY / "granitemoe"), "--trace", str(saved(rows, tmp_path)), *flags])
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    (row,), by_tier = result["rows"], result["hit_tokens"]
    assert row["prefix_hit_rate"] == pytest.approx(by_a_plain_lru(rows[:50], 110), abs=0.015)
    assert (row["requests"], row["errors"], by_tier["store"]) == (50, {}, 0) and by_tier["host"] > by_tier[
        "pool"
    ] > 0


def test_hits_lower_the_prefill_gpus_that_a_trace_needs(tmp_path):
    rows = [
        {
            "timestamp": 10 * n,
            "input_length": 16384,
            "output_length": 9,
            "hash_ids": [100 * (n % 900) + b for b in range(32)],
        }
        for n in range(3600)
    ]
    trace, kimi = (
        saved(rows, tmp_path),
        {"gpus": 8, "prefill": "int4,rest=bf16", "prefill_tokens_per_second": 16384},
    )
    kimi |= {"decode": "int4,rest=bf16,kv=fp8", "requests_per_second": 6}
    plain = mkd.plan_deployment(shapes.KIMI_K2_6, prompt_tokens=16384, output_tokens=9, **kimi)
    small, large = (
        mkd.plan_deployment(shapes.KIMI_K2_6, trace=trace, host_kv_memory=size, **kimi)
        for size in (0, "512GiB")
    )
    # 14.7 million tokens come round. Nine pools cannot hold them, and two with host memory can.
    assert (plain.prefill_gpus, small.prefill_gpus, small.prefix_hit_rate) == (72, 72, 0)
    assert (large.prefill_gpus, large.prefix_hit_rate) == (16, 0.75)
    # Three arrive at a replica each second. A quarter of them take a second, and the rest no time.
    assert large.first_token_seconds == pytest.approx(0.25 + 3 * 0.25 / (2 * (1 - 0.75)), abs=0.01)


def test_plan_prints_hits_by_size_and_then_the_deployment(tmp_path, capsys):
    (model := tmp_path / "config.json").write_text(json.dumps(shapes.GRANITE))
    rows = conversations(100)
    command = ["plan", str(model), "--trace", str(saved(rows, tmp_path)), "--host-kv-memory", "1GiB"]
    assert main([*command, "--json"]) == 0
    cache = json.loads(capsys.readouterr().out)["cache"]
    assert cache["tiers"]["with host memory"][0] - cache["tiers"]["the prefill pool"][0] == 2**30 // 49152
    for tokens, rate in cache["hit_rates"].items():
        assert rate == pytest.approx(by_a_plain_lru(rows, int(tokens) // 512))
    assert main(command) == 0 and "of prompt tokens hit" in capsys.readouterr().out


def test_plan_draws_the_hits(tmp_path):
    (model := tmp_path / "config.json").write_text(json.dumps(shapes.GRANITE))
    assert (
        main(
            [
                "plan",
                str(model),
                "--trace",
                str(saved(conversations(50), tmp_path)),
                "--plot",
                str(tmp_path / "hits.svg"),
            ]
        )
        == 0
    )
    assert "the prefill pool" in (tmp_path / "hits.svg").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hash_ids": [1]}, "line 1: 600 tokens need 2 hash_ids"),
        ({"hash_ids": ["a", "b"]}, "list of integers"),
        ({"timestamp": None}, "needs timestamp"),
        ({"input_length": 0}, "input_length must be"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(change, message, tmp_path):
    row = {"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [1, 2]}
    for read in (read_trace, arrivals.read_trace):
        with pytest.raises(mkd.RequestError, match=message):
            read(saved([row | change], tmp_path))
