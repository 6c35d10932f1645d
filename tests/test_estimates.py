"""The planner's estimates of speed, its devices, and its answers about traffic."""

import json
from pathlib import Path

import numpy as np
import pytest

import mkd
from mkd.bench.shapes import GLM_5_2 as GLM
from mkd.bench.shapes import GRANITE
from mkd.bench.shapes import KIMI_K2_6 as KIMI
from mkd.checkpoint.families import parse_config
from mkd.cli import main
from mkd.memory import speed
from mkd.memory.gpus import GPUS
from paper_figs import estimates

pytestmark = pytest.mark.slow

SERVED = {"gpus": 8, "weights": "int4", "rest": "bf16", "kv": "fp8"}
TRAFFIC = {"requests_per_second": 20, "prompt_tokens": 8192, "output_tokens": 1000, "gpus": 8}
TRAFFIC |= {"prefill": "int4,rest=bf16,kv=bf16", "decode": "int4,rest=bf16,kv=fp8"}
H200 = {"memory": "139.8GiB", "bandwidth_tb_s": 4.8, "bf16_tflops": 989, "fp8_tflops": 1979, "link_gb_s": 450}


def test_a_split_cache_holds_eight_times_the_latents_and_repeats_index_keys():
    whole, split = (mkd.plan(KIMI, **SERVED, kv_sharding=how) for how in ("heads", "tokens"))
    assert split.kv_bytes_per_token_per_gpu == 61 * 576 // 8 and split.kv_bytes_per_token == 61 * 576
    assert split.kv_tokens == 8 * whole.kv_tokens >= 10_500_000
    assert (
        mkd.plan(GLM, **SERVED, kv_sharding="tokens").kv_bytes_per_token_per_gpu == 78 * 576 // 8 + 21 * 128
    )
    assert (
        mkd.plan(GRANITE, gpus=16, kv_sharding="tokens").kv_bytes_per_token_per_gpu == 24 * 2 * 8 * 64 // 16
    )
    assert split.estimated_decode[1] < whole.estimated_decode[1] < whole.estimated_decode_ceiling[1]


def test_the_constants_are_those_that_kimis_table_gives():
    assert len(speed.FITTED) == 4 and pytest.approx(estimates.fit(), rel=0.005) == speed.FITTED
    for *_, published, estimate in estimates.kimi_speeds():
        assert estimate == pytest.approx(published, rel=0.1)


def test_the_errors_that_plans_state_are_those_on_glms_table():
    published = np.array(list(estimates.data.PUBLISHED_WEIGHT_TOK_S.values()))
    *found, best = map(estimates.glm_speeds, estimates.GLM_RECIPES.values())
    ratios = found / published
    assert f"up to {ratios[:, :3].max() - 1:.0%} too high" in repr(mkd.plan(GLM, **SERVED))
    assert ratios[:, 3].round().tolist() == [3, 3] and "three times" in repr(
        mkd.plan_deployment(KIMI, **TRAFFIC)
    )
    assert (best[:3] > np.max(found, axis=0)[:3]).all()


def test_a_dense_models_arithmetic_is_two_operations_a_weight():
    shape = {"model_type": "llama", "vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 3}
    shape |= {"num_attention_heads": 4, "intermediate_size": 512, "max_position_embeddings": 4096}
    work = speed.Replica(parse_config(shape), mkd.Precision("bf16"), GPUS["h200"], 1).decode_step(5, 100)
    weights, attention = 3 * (4 * 256 * 256 + 3 * 256 * 512) + 1024 * 256, 3 * 2 * 256 * 100
    assert work.arithmetic_seconds * 989e12 == pytest.approx(5 * 2 * (weights + attention))
    assert (work.collectives, work.sending_seconds, work.converting_layers) == (0, 0, 0)


@pytest.mark.parametrize("device", ["a100", "l4", "rtx4090", "rtx5090"])
def test_a_smaller_card_plans_by_its_own_memory_and_bandwidth(device):
    plan, gpu = mkd.plan(GRANITE, device=device), GPUS[device]
    held = plan.weight_bytes_per_gpu + plan.kv_tokens * plan.kv_bytes_per_token_per_gpu
    assert held == pytest.approx(0.83 * gpu.memory, rel=1e-3) and f"{gpu.bandwidth_tb_s:g} TB/s" in str(plan)


def test_a_described_device_plans_as_the_built_in_one(tmp_path):
    path = tmp_path / "Mine.toml"
    path.write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in H200.items()))
    wanted = mkd.plan(KIMI, **SERVED).to_dict()
    for device, name in [
        (H200, "custom"),
        (mkd.Gpu(name="x", **H200), "x"),
        (path, "Mine"),
        (str(path), "Mine"),
    ]:
        assert mkd.plan(KIMI, **SERVED, device=device).to_dict() == wanted | {"device": name}
    b200 = mkd.plan(KIMI, **SERVED, device="B200")
    assert b200.kv_tokens > wanted["kv_tokens"] and b200.estimated_decode[32] > wanted["estimated_decode"][32]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("v100", "one of a100, l4, rtx4090, rtx5090, h100, h200, b200, or a .toml file"),
        ("absent.toml", "cannot read absent.toml"),
        (H200 | {"memory": 141}, "give its unit"),
        (H200 | {"bandwidth_tb_s": 4800}, "bandwidth_tb_s must be a number from 0.01 to 100"),
        (H200 | {"bandwidth": 4.8}, "did you mean 'bandwidth_tb_s'"),
        ({"memory": "80GB"}, "lacks bandwidth_tb_s, bf16_tflops, link_gb_s"),
    ],
)
def test_a_bad_device_is_named(device, message):
    with pytest.raises(mkd.OptionError, match=message):
        mkd.plan(GRANITE, device=device)


def test_the_first_tokens_wait_is_that_of_a_simulated_queue_and_no_fewer_replicas_would_do():
    plan = mkd.plan_deployment(KIMI, **TRAFFIC, first_token_seconds=1.5, prefill_tokens_per_second=10_000)

    def simulated(replicas, service=0.8192):
        wait, waits = 0, []
        for gap in np.random.default_rng(0).exponential(replicas / 20, 200_000).tolist():
            waits.append(wait := max(wait + service - gap, 0))
        return np.mean(waits) + service

    replicas = plan.prefill_gpus // 8
    assert plan.first_token_seconds == pytest.approx(simulated(replicas), rel=0.02)
    assert plan.first_token_seconds <= 1.5 < simulated(replicas - 1)


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"token_seconds": 0.015}, "latency"),
        ({"prompt_tokens": 60_000, "first_token_seconds": 20}, "memory"),
        ({"prompt_tokens": 60_000, "first_token_seconds": 20, "kv_sharding": "tokens"}, "latency"),
    ],
)
def test_the_decode_replicas_carry_the_traffic_within_the_target(changes, limit):
    plan = mkd.plan_deployment(KIMI, **TRAFFIC | changes)
    assert plan.decode_limit == limit and plan.token_seconds <= changes.get("token_seconds", 0.05)
    produced = plan.decode_gpus / 8 * plan.requests_per_decode_replica / plan.token_seconds
    assert 20 * 1000 <= produced < 20 * 1000 * 1.15


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"gpus": 1}, mkd.CapacityError, "do not fit on 1 x H200"),
        ({"token_seconds": 0.001}, mkd.CapacityError, "even for one request"),
        ({"first_token_seconds": 0.01}, mkd.CapacityError, "on an idle replica"),
        ({"requests_per_second": 0}, mkd.OptionError, "requests_per_second must be"),
        ({"output_tokens": 10**7}, mkd.OptionError, "output_tokens must be"),
    ],
)
def test_traffic_that_cannot_be_served_says_why(changes, error, message):
    with pytest.raises(error, match=message):
        mkd.plan_deployment(KIMI, **TRAFFIC | changes)


def test_the_command_takes_a_config_and_traffic(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(KIMI))
    config = Path(__file__).parents[1] / "configs" / "kimi-k2.6-split.toml"
    command = ["plan", str(tmp_path / "config.json"), f"--config={config}", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["kv_tokens"] >= 10_500_000
    assert main([*command, "--requests-per-second=20", "--prompt-tokens=8192", "--output-tokens=1000"]) == 0
    wanted = mkd.plan_deployment(KIMI, **TRAFFIC, kv_sharding="tokens").to_dict()
    assert json.loads(capsys.readouterr().out) == wanted | {"model": command[1]}
    assert main([*command, "--token-seconds=1", "--prompt-tokens=5"]) != 0
    assert "needs --requests-per-second and --output-tokens" in capsys.readouterr().err
