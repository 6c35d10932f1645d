"""The benchmarks run end to end at tiny sizes. No test here depends on how fast anything is."""

import json

import pytest

import mkd
from mkd.cli import main, tables
from tests.models import TINY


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
