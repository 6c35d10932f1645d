"""Sizing and mesh layouts on stand-in devices, which report memory as JAX's GPU allocator does."""

import dataclasses
import os
import warnings
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import mkd
from mkd.base import jax_start
from mkd.base.validate import read_toml
from mkd.bench.shapes import GLM_5_2, GRANITE, KIMI_K2_6
from mkd.checkpoint.families import parse_config
from mkd.engine import sizing
from mkd.engine.options import Options
from mkd.memory.gpus import GPUS
from mkd.phase import devices
from mkd.phase.phase_setup import Setup
from mkd.phase.sharding import token_ways
from tests.models import REFERENCE

pytestmark = pytest.mark.slow

GIB = 2**30
CONFIGS = REFERENCE.parents[1] / "configs"


@dataclasses.dataclass(frozen=True)
class Card:
    id: int
    share: float | None = jax_start.MEMORY_FRACTION
    in_use: int = 0
    device_kind: str = "NVIDIA H200"
    process_index: int = 0
    platform = "gpu"

    def memory_stats(self):
        return self.share and {
            "bytes_limit": int(GPUS["h200"].memory * self.share),
            "bytes_in_use": self.in_use,
        }


def fit(*arguments, **changes):
    sizes, *rest = sized(*arguments, **changes)
    return sizes.decode_pages * sizes.page_size, *rest


def sized(shape, config="kimi-k2.6", card=None, is_loaded=False, **changes):
    settings = read_toml(CONFIGS / f"{config}.toml") | changes
    del settings["model"]
    options, setups = Options.parse(settings), []
    options = options.for_an_engine(options.role)
    for phase, ids in {"prefill": options.prefill_mesh, "decode": None}.items():
        cards = [Card(id, **card or {}) for id in ids or range(options.mesh or 1)]
        mesh = SimpleNamespace(
            devices=SimpleNamespace(flat=cards), local_devices=cards, size=len(cards), is_multi_process=False
        )
        ways = token_ways(
            config := parse_config(shape), mesh.size, options.kv_sharding if phase == "decode" else None
        )
        setups.append(Setup(config, phase, getattr(options, phase), mesh, None, token_ways=ways))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sizes, _, limit = sizing.fit(*setups, options, weights_are_loaded=is_loaded)
    return sizes, limit, [str(warning.message) for warning in caught]


def planned(shape, rest="bf16", **options):
    return mkd.plan(shape, gpus=8, weights="int4", rest=rest, kv="fp8", **options)


@pytest.mark.parametrize(
    ("shape", "config", "options"),
    [
        (KIMI_K2_6, "kimi-k2.6", {}),
        (KIMI_K2_6, "kimi-k2.6-split", {"kv_sharding": "tokens"}),
        (GLM_5_2, "glm-5.2", {"rest": "fp8"}),
        (GLM_5_2, "glm-5.2-decode", {"rest": "fp8"}),
        (GLM_5_2, "glm-5.2-published", {}),
        (GLM_5_2, "glm-5.2-split", {"rest": "fp8", "kv_sharding": "tokens"}),
    ],
)
def test_the_shipped_deployments_get_the_planned_pool(shape, config, options):
    assert fit(shape, config) == (planned(shape, **options).kv_tokens, None, [])


def test_a_model_that_is_already_loaded_is_not_counted_twice():
    loaded = {"in_use": planned(KIMI_K2_6).weight_bytes_per_gpu}
    assert fit(KIMI_K2_6, card=loaded, is_loaded=True) == (1_377_664, None, [])


def test_an_allocator_that_reports_the_whole_card_gets_no_more_than_the_plan():
    assert fit(KIMI_K2_6, card={"share": 1.0})[0] == 1_377_664


@pytest.mark.parametrize(
    ("changes", "named", "warns"),
    [
        ({"card": {"share": 0.75}}, "75% of each GPU; set XLA_CLIENT_MEM_FRACTION=0.92", True),
        ({"card": {"in_use": 20 * GIB}}, "other arrays take 20.0 GiB", True),
        ({"prefill_kv_memory": "20GiB"}, "lower prefill_kv_memory", True),
        ({"kv_memory": "1GiB"}, "kv_memory is set", False),
        ({"max_batch": 2}, "max_batch requests of max_context", False),
    ],
)
def test_a_smaller_pool_names_the_setting_that_stands_in_the_way(changes, named, warns):
    tokens, limit, warned = fit(KIMI_K2_6, **changes)
    assert f"holds {tokens:,} tokens of the 1,377,664 planned" in limit and named in limit
    assert warned == [limit] * warns


def test_prefills_own_weights_and_a_reservation_too_small_for_the_weights_are_named():
    assert "prefill's own weights" in fit(GRANITE | {"num_local_experts": 1024}, "granite", max_batch=4096)[1]
    with pytest.raises(mkd.CapacityError, match="XLA_CLIENT_MEM_FRACTION"):
        fit(KIMI_K2_6, card={"share": 0.4})


def test_a_gpu_that_reports_no_memory_is_never_sized_from_the_hosts():
    with pytest.raises(mkd.OptionError, match="kv_memory must be set"):
        fit(KIMI_K2_6, card={"share": None})
    assert fit(KIMI_K2_6, card={"share": None}, kv_memory=1000 * 64 * 35_136)[0] == 64_000


def test_an_unknown_card_takes_what_is_free_and_a_quarter_goes_to_prefixes():
    sizes, limit, _ = sized(GRANITE, "granite", card={"device_kind": "NVIDIA L4", "share": 0.1})
    page = 64 * mkd.plan(GRANITE).kv_bytes_per_token
    prefill, decode = 2 * page * sizes.prefill_pages, page * sizes.decode_pages
    assert limit is None and 0.6 * 14 * GIB < prefill + decode < 0.9 * 14 * GIB
    assert prefill == pytest.approx(decode / 3, rel=0.01)


@pytest.mark.parametrize("config", ["glm-5.2", "glm-5.2-prefill"])
def test_a_prefill_pool_with_gpus_of_its_own_fills_them(config):
    sizes, _, warned = sized(GLM_5_2, config)
    plan = mkd.plan(GLM_5_2, gpus=8, weights="fp8", kv="bf16")
    assert sizes.prefill_pages * 64 == plan.kv_tokens and not warned
    assert (sizes.decode_pages == 0) == (config == "glm-5.2-prefill")


@pytest.mark.parametrize("users", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_devices_start_with_room_for_the_plan_unless_the_user_chose(users, monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    seen = []
    if users:
        monkeypatch.setenv(users, "0.5")
    monkeypatch.setattr(jax, "devices", lambda: seen.append(generate_pjrt_gpu_plugin_options()))
    before = dict(os.environ)
    jax_start.start()
    assert (seen or [generate_pjrt_gpu_plugin_options()])[0]["memory_fraction"] == (0.5 if users else 0.92)
    assert os.environ == before


@pytest.mark.parametrize("process", [0, 1])
@pytest.mark.parametrize(
    ("decode", "prefill", "message"),
    [
        ([0, 1], [2, 3], "mesh has no device in process 1"),
        ([0, 2], [0, 1], "prefill_mesh has no device in process 1"),
        ([0, 2], [1, 3], "prefill_mesh must have the same devices as mesh"),
    ],
)
def test_every_process_refuses_a_layout_that_cannot_work(decode, prefill, message, process, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: process)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    cards = np.array([Card(id, process_index=id // 2) for id in range(4)])
    with pytest.raises(mkd.OptionError, match=message):
        devices.check_layout(cards[decode], cards[prefill])
    devices.check_layout(cards, cards[::-1])
    devices.check_layout(cards[2 * process :][:1], cards[2 * process :][1:2])
