"""The benchmarks run end to end at tiny sizes. No test here depends on how fast anything is."""

import json

import numpy as np
import pytest
import scipy.stats

import mkd
from mkd.bench import arrivals, integrity, load
from mkd.cli import main, tables
from tests.models import TINY, tiny


@pytest.fixture
def bench(tmp_path, capsys):
    config = tmp_path / "engine.toml"
    config.write_text(
        f"model = '{TINY / 'granitemoe'}'\npage_size = 8\nmax_context = 96\n"
        "prefill_chunk = 16\nkv_memory = '12KiB'"
    )

    def run(*arguments):
        assert main(["bench", *map(str, arguments), "--config", str(config), "--steps", "3", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_speed_runs_beside_a_peer(bench, tmp_path):
    peer = tmp_path / "peer"
    peer.write_text(
        """#!/bin/sh\necho '{"speed_pp": 5, "speed_tg": '$8'}'\n"""
    )  # $8 is the number of requests
    peer.chmod(0o755)
    result = bench("speed", "--load", "2x9", "--repeats", 2, "--llama-bench", peer, "--gguf", peer)
    ours, theirs = result["rows"]
    assert (
        0 < ours["decode_tok_s"]["min"] <= ours["decode_tok_s"]["max"]
        and theirs["decode_tok_s"]["median"] == 2
    )
    assert result["engines"]["mkd"]["decode"][
        "backend"
    ] == "native" and "llama.cpp peer" in tables.throughput(result)


def test_a_recipe_gives_both_phases_their_precisions(bench):
    result = bench("speed", "--recipe", "int8/int4,kv=fp8", "--load", "1x9", "--repeats", 1)
    engine = result["engines"]["mkd int8/int4,kv=fp8"]
    assert [engine[phase]["precision"]["weights"] for phase in ("prefill", "decode")] == ["int8", "int4"]


@pytest.mark.slow
def test_real_prompts_compare_drafters_and_random_ones_have_none(bench, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(
        json.dumps({"prompt": [1, 2, 3], "max_tokens": 90, "repetition_penalty": 0.1, "ignore_eos": True})
    )
    result = bench("speed", "--prompts", prompts, "--draft", "none", "--draft", "lookup", "--repeats", 2)
    plain, drafted = result["rows"]
    assert plain["tokens"] == drafted["tokens"] and not plain["drafted_tokens"]["max"]
    # No run has learnt from the one before.
    assert 40 < drafted["accepted_tokens"]["min"] == drafted["accepted_tokens"]["max"]
    assert "mkd, draft lookup" in tables.real_prompts(result)
    with (tmp_path / "engine.toml").open("a") as config:
        config.write("\ndraft = 'lookup'")
    assert bench("speed", "--load", "1x9", "--repeats", 1)["engines"]["mkd"]["draft"] is None
    assert bench("speed", "--prompts", prompts, "--repeats", 1)["engines"]["mkd"]["draft"] == "lookup"


def test_the_forks_table_is_read_by_column(bench, tmp_path):
    peer = tmp_path / "peer"
    peer.write_text(
        "#!/bin/sh\n"
        "echo '| PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s | T s | S t/s |'\n"
        "echo '| 9 | 3 | 2 | 24 | 0.100 | 180.00 | 0.200 | 30.00 | 0.30 | 80.00 |'"
    )
    peer.chmod(0o755)
    _, theirs = bench("speed", "--load", "2x9", "--repeats", 1, "--ik-bench", peer, "--gguf", peer)["rows"]
    assert (theirs["prefill_tok_s"]["median"], theirs["decode_tok_s"]["median"]) == (180, 30)


@pytest.mark.slow
def test_fp8_kv_serves_twice_the_requests_in_the_same_bytes(bench):
    result = bench("kv", "--bf16-requests", 1, "--context", 9, "--repeats", 1)
    assert {(row["name"], row["requests"]) for row in result["rows"] if "out_of_pages" not in row} == {
        ("bf16", 1),
        ("fp8", 1),
        ("fp8", 2),
    }
    assert result["engines"]["bf16"]["kv_bytes"] == result["engines"]["fp8"]["kv_bytes"]
    assert "out of pages" in tables.throughput(result)


@pytest.mark.slow
def test_weights_compares_three_sizes(bench):
    sizes = [
        engine["weight_bytes"]
        for engine in bench("weights", "--load", "1x9", "--repeats", 1)["engines"].values()
    ]
    assert sizes == sorted(set(sizes), reverse=True) and len(sizes) == 3


@pytest.mark.slow
def test_the_detection_matrix_tells_the_levels_apart(bench):
    result = bench("integrity", "--load", "1x9", "--trials", 1)
    matrix = result["detection"]
    assert all(matrix[kind]["full"] == {"caught": 1} for kind in mkd.faults.KINDS + mkd.faults.HANDOFF_KINDS)
    assert (
        matrix["lost_handoff"]["off"]
        == matrix["wrong_page"]["tags"]
        == matrix["bit_flip"]["full"]
        == {"silently wrong": 1}
    )
    assert "stale_page" in tables.integrity(result)


@pytest.mark.slowest
def test_a_recurrent_model_is_given_the_faults_of_state_too():
    matrix = integrity.detection(tiny("kimi_linear"), 1, lambda _: None)
    for kind in mkd.faults.STATE_KINDS + mkd.faults.SNAPSHOT_KINDS:
        assert (matrix[kind]["full"], matrix[kind]["off"]) == ({"caught": 1}, {"silently wrong": 1})


def test_poisson_arrivals_have_exponential_gaps_at_the_rate_asked_for():
    slow, fast = (arrivals.poisson(rate, 2000, 3, 2, vocab=50, seed=0) for rate in (1, 4))
    gaps = np.diff([one.time for one in fast])
    assert (
        gaps.mean() == pytest.approx(0.25, rel=0.01) and scipy.stats.kstest(gaps * 4, "expon").pvalue > 0.01
    )
    assert [one.prompt for one in slow] == [one.prompt for one in fast]


def test_a_summary_is_of_the_requests_that_succeeded_and_counts_the_rest():
    due = [arrivals.Arrival(time, [1], 3) for time in (0, 1, 2)]
    row = load.summary(due, [load.Served([1, 2, 4]), load.Served([3, 4, 5]), load.Served([9], "full")])
    assert (row["rate"], row["errors"], row["output_tok_s"]) == (1, {"full": 1}, 1)
    assert row["first_token_s"] == {"p50": 2, "p95": 2.9} and row["between_tokens_s"]["p50"] == 1


def test_load_on_an_engine_times_every_token_and_reports_a_full_queue():
    due = [arrivals.Arrival(0, [n], 4) for n in range(3)]
    served = load.against_engine(tiny(pages=12, max_queue=2), due)
    assert [(len(one.token_times), one.error) for one in served] == [
        (4, None),
        (4, None),
        (0, "the queue was full"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "trace.jsonl is empty"),
        ('{"time": 0, "prompt_tokens": 1, "output_tokens": 1}\n{"tim": 0}', "line 2: unknown field 'tim'"),
        ('{"time": 0, "output_tokens": 1}', "exactly one of prompt and prompt_tokens"),
        ('{"time": 0, "prompt": 7, "output_tokens": 1}', "prompt must be text or token ids"),
        ('{"prompt": "a", "output_tokens": 1}', "time must be a number"),
    ],
)
def test_a_bad_trace_is_refused_by_line_before_any_model_loads(text, message, tmp_path, capsys):
    (trace := tmp_path / "trace.jsonl").write_text(text)
    assert main(["bench", "load", "-m", str(tmp_path / "absent"), "--trace", str(trace)]) == 2
    assert message in capsys.readouterr().err
