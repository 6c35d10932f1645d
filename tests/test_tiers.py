"""Host memory, a folder and checksums under real engines. Every output is compared with a cold one."""

import itertools

import jax
import numpy as np
import pytest

import mkd
from mkd.cache.checksum import page_checksums
from mkd.engine import tiers
from mkd.tiers.folder import Folder
from mkd.tiers.host import HostTier
from mkd.worker.device_cache import DeviceCache
from mkd.worker.page_copies import PageCopies
from tests.models import PAGE, TINY, edit_tensors, random_prompt, tiny, with_drafter

pytestmark = pytest.mark.slow

ASKED = {"max_tokens": 4, "ignore_eos": True}
PROMPT, HIT = random_prompt(0, 5 * PAGE + 3), 5 * PAGE
HOST = {"host_kv_memory": "16MiB"}
SEEDS = itertools.count(100)


def push_out(llm):
    """Fill the prefill pool with other prompts."""
    for _ in range(llm.sizes.prefill_pages // 11 + 1):
        llm.generate(random_prompt(next(SEEDS), 11 * PAGE + 1), max_tokens=1)


def again(llm, prompt=PROMPT, **asked):
    """Its completion, and the tokens that hit in all, in host memory and in the store."""
    before, completion, after = llm.stats(), llm.generate(prompt, **ASKED | asked), llm.stats()
    names = "prefix_hit_tokens", "host_hit_tokens", "store_hit_tokens"
    return completion, tuple(getattr(after, name) - getattr(before, name) for name in names)


def twin(llm, **changes):
    llm.flush()
    return mkd.Engine.from_model(llm.model, **llm.options | changes)


def check_every_tier(llm):
    cold, hits = again(llm)
    assert hits == (0, 0, 0) and again(llm) == (cold, (HIT, 0, 0))
    push_out(llm)
    assert again(llm) == (cold, (HIT, HIT, 0))
    assert again(twin(llm)) == (cold, (HIT, 0, HIT))
    assert (llm.stats().damaged_pages, llm.stats().pages_in_use) == (0, 0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {}),
        ("qwen2_mixed", {}),
        ("glm_moe_dsa", {"mesh": 2, "kv_sharding": "tokens"}),
        ("granitemoe", {"prefill": "fp8,kv=int4", "decode": "int4,kv=int4", "integrity": "off"}),
        *(
            pytest.param(*case, marks=pytest.mark.slowest)
            for case in [
                ("mistral_window", {}),
                ("kimi_k2", {"backend": "xla"}),
                ("granitemoe", {"integrity": "tags", "prefill": "fp8,kv=fp8"}),
                ("granitemoe", {"prefill": "fp8,kv=int8", "decode": "int4,kv=f32"}),
                ("granitemoe", {"prefill": "f32,kv=f32"}),
                ("qwen3_moe", {"mesh": 4}),
                ("qwen3_moe", {"mesh": [0, 1], "prefill_mesh": [2, 3]}),
            ]
        ),
    ],
    ids=str,
)
def test_output_is_the_same_bit_for_bit_from_every_tier(family, options, tmp_path):
    devices = {
        name: [jax.devices()[n] for n in ids] for name, ids in options.items() if isinstance(ids, list)
    }
    check_every_tier(tiny(family, kv_store=tmp_path, **HOST, **options | devices))


def test_a_drafters_pages_go_through_the_tiers_too(tmp_path):
    folder, draft = with_drafter("mtp_deepseek_v3", tmp_path)
    check_every_tier(tiny(folder, draft=draft, kv_store=tmp_path / "store", **HOST))


@pytest.mark.parametrize("dtype", ["bool", "int4", "int8", "float4_e2m1fn", "float8_e4m3fn", "complex64"])
def test_a_checksum_takes_any_dtype_that_a_format_may_have(dtype):
    pages = jax.numpy.asarray(np.array([[1, 0], [0, 1], [1, 1], [1, 0]]).astype(dtype))
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    sums = jax.jit(page_checksums, static_argnums=3)(
        [pages], np.ones((4, 3), np.uint32), np.arange(4), mesh
    ).tolist()
    assert sums[0] == sums[3] and len(set(sums)) == 3


def test_a_checksum_sees_any_changed_value_any_swap_and_the_stamp_but_not_the_generation():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    values = np.random.default_rng(0).permutation(64).astype(np.uint8)
    changed = [values ^ (np.arange(64) == at).astype(np.uint8) << at % 8 for at in range(64)]
    swapped = [np.r_[values[at], values[1:at], values[0], values[at + 1 :]] for at in range(1, 64)]
    pages = np.stack([values, values, values, values, *changed, *swapped])
    stamps = np.full((len(pages), 3), 5, np.uint32)
    stamps[1:4] += np.eye(3, dtype=np.uint32)
    arrays = [jax.numpy.asarray(half) for half in (pages[:, :32], pages[:, 32:].copy().view(np.float16))]
    sums = jax.jit(page_checksums, static_argnums=3)(arrays, stamps, np.arange(len(pages)), mesh).tolist()
    assert sums[0] == sums[1] and len(set(sums)) == len(pages) - 1


def flip_a_bit(llm, phase, entry, device=0):
    """In one device's copy of one array."""

    def flip(engine):
        pool = getattr(engine.scheduler.stages, f"{phase}_pool")
        page = pool.allocators[0].find(keys[entry])
        held = getattr(engine.workers, phase).caches[0]
        array, *others = held._cache.pages
        shards = [np.array(shard.data) for shard in array.addressable_shards]
        at = divmod(page, len(shards[0])) if len(shards[0]) < len(array) else (device, page)
        shards[at[0]][at[1]].view(np.uint8).flat[0] ^= 1
        placed = [
            jax.device_put(data, its.device)
            for data, its in zip(shards, array.addressable_shards, strict=True)
        ]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, placed)
        held._cache = held._cache._replace(pages=(array, *others))

    keys = mkd.scheduler.state.prefix_keys(llm.prepare(PROMPT, **ASKED), PAGE)
    llm.with_internals(flip)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {}),
        ("glm_moe_dsa", {"mesh": 2, "kv_sharding": "tokens"}),
    ],
)
def test_one_flipped_bit_in_either_pool_is_found_before_the_prefix_is_used(family, options):
    llm = tiny(family, **options)
    cold, _ = again(llm)
    for count, (phase, hit) in enumerate([("prefill", 2 * PAGE), ("decode", HIT)], start=1):
        flip_a_bit(llm, phase, entry=2, device=options.get("mesh", 1) - 1)
        assert again(llm) == (cold, (hit, 0, 0)) and llm.stats().damaged_pages == count
    assert again(llm) == (cold, (HIT, 0, 0)) and llm.stats().damaged_pages == 2


def test_a_page_that_is_damaged_in_the_pool_never_reaches_host_memory():
    llm = tiny(**HOST)
    cold, _ = again(llm)
    flip_a_bit(llm, "prefill", entry=3)
    push_out(llm)
    assert llm.stats().damaged_pages == 1 and again(llm) == (cold, (3 * PAGE, 3 * PAGE, 0))


def a_read_that_races_the_load(patch):
    """The pool is read before the pages have landed."""
    patch.setattr(PageCopies, "copy_in", lambda *_: None)


def only_some_arrays_restored(patch):
    """For a sparse model, the latents come back and the index keys do not."""

    def without_the_first(cache, group, arrays, *others, copy_in=DeviceCache.copy_in):
        copy_in(cache, group, [np.zeros_like(arrays[0]), *arrays[1:]], *others)

    patch.setattr(DeviceCache, "copy_in", without_the_first)


def a_failed_write_that_stays_visible(patch):
    def cut(data):
        return np.where(np.arange(len(data)) < len(data) // 2, data, 0)

    put, write = HostTier.put, Folder.write
    patch.setattr(HostTier, "put", lambda host, id, page: put(host, id, page._replace(data=cut(page.data))))
    patch.setattr(
        Folder,
        "write",
        lambda folder, name, record: write(folder, name, bytes(cut(np.frombuffer(record, np.uint8)))),
    )


def pages_under_each_others_keys(patch):
    def out_of_order(copies, group, pages, copy_out=PageCopies.copy_out):
        return copy_out(copies, group, [page ^ 1 for page in pages])

    patch.setattr(PageCopies, "copy_out", out_of_order)


@pytest.mark.parametrize(
    "plant",
    [
        a_read_that_races_the_load,
        only_some_arrays_restored,
        a_failed_write_that_stays_visible,
        pages_under_each_others_keys,
    ],
)
@pytest.mark.parametrize("family", ["granitemoe", "glm_moe_dsa"])
def test_a_planted_fault_in_either_tier_costs_only_time(family, plant, tmp_path, monkeypatch):
    plant(monkeypatch)
    with_host, with_store = tiny(family, **HOST), tiny(family, kv_store=tmp_path)
    cold, _ = again(with_host)
    push_out(with_host)
    again(with_store)
    for llm in (with_host, twin(with_store)):
        assert again(llm) == (cold, (0, 0, 0))
        assert llm.stats().damaged_pages and not llm.stats().faults


def test_a_store_gives_no_page_to_anything_that_would_have_made_another(tmp_path, model_copy, monkeypatch):
    store = tmp_path / "store"
    llm = tiny(kv_store=store)
    again(llm)
    assert again(twin(llm), cache_salt="another")[1] == (0, 0, 0)
    folder = model_copy()
    assert again(tiny(folder, kv_store=store))[1] == (HIT, 0, HIT)  # the same weights, elsewhere
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"].__imul__(2))
    assert again(tiny(folder, kv_store=store))[1] == (0, 0, 0)

    def namespace(model=llm.model, drafter="none", **options):
        return tiers._namespace(model, mkd.engine.options.Options.parse(llm.options | options), drafter)

    def loaded(**options):
        return mkd.Model.load(TINY / "granitemoe", **options)

    weights = llm.prefill_weights
    edited = weights.with_tensors({"layers.0.mlp_norm": 2 * weights.layers[0]["mlp_norm"]})
    others = [namespace(page_size=4), namespace(integrity="tags"), namespace(drafter="mtp")]
    others += map(namespace, [llm.model.with_kv(prefill="fp8"), llm.model.with_weights(prefill=edited)])
    others += map(namespace, [loaded(prefill="int8"), loaded(backend="xla"), loaded(mesh=2)])
    own = namespace()
    assert own == namespace(max_batch=3) == namespace(loaded())
    monkeypatch.setenv("MKD_NATIVE_FLAGS", "-mavx")
    assert len({own, namespace(), *others}) == len(others) + 2


def test_a_store_holds_no_text_and_no_token_ids(tmp_path, model_copy):
    llm, text = tiny(model_copy(), kv_store=tmp_path / "store"), "my password is swordfish, and yours?"
    llm.generate(text, max_tokens=1, cache_salt="a tenant's name")
    llm.flush()
    files = [path.name.encode() + path.read_bytes() for path in (tmp_path / "store").iterdir()]
    ids = [np.array(list(b"sword"), dtype).tobytes() for dtype in ("u1", "<u2", "<u4", "<u8")]
    assert len(files) >= 4 and not any(word in data for word in (*ids, b"tenant") for data in files)


def test_host_memory_stays_within_its_size_and_outlasts_an_interrupt():
    page_bytes = PAGE * mkd.plan(TINY / "granitemoe", kv="bf16").kv_bytes_per_token
    llm = tiny(host_kv_memory=20 * page_bytes + 1)
    cold, _ = again(llm)
    push_out(llm)
    with pytest.raises(KeyboardInterrupt):
        llm.with_internals(lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
    assert again(llm) == (cold, (HIT, HIT, 0))
    push_out(llm)
    push_out(llm)
    assert (llm.stats().host_kv_bytes, llm.describe()["host_kv_tokens"]) == (20 * page_bytes, 20 * PAGE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_kv_memory": "1KiB"}, "less than one page"),
        ({"host_kv_memory": "999TiB"}, "this host has"),
        ({"host_kv_memory": "plenty"}, "host_kv_memory must be"),
        ({"host_kv_memory": "1GiB", "prefix_cache": False}, "prefix cache, which is off"),
        ({"kv_store": "store", "kv_store_size": "9KiB"}, "that one page takes"),
        ({"kv_store": "localhost:6379"}, "such as redis://"),
        ({"kv_store": "s3://key:secret@bucket"}, "^((?!secret).)*one of redis((?!secret).)*$"),
        ({"kv_store": 7}, "must be a folder"),
        ({"kv_store_size": "1GiB"}, "bounds a folder"),
        ({"kv_store": "redis://127.0.0.1:1", "kv_store_size": "1GiB"}, "its own maxmemory"),
        ({"kv_store": "store", "backend": mkd.backends.get("xla").replace()}, "built-in backends"),
    ],
)
def test_tiers_that_could_not_work_are_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mkd.MkdError, match=message):
        tiny(**options)


def test_a_decode_process_says_that_tiers_belong_to_the_prefill_processes(tmp_path):
    model = mkd.Model.load(TINY / "granitemoe", role="decode")
    options = mkd.engine.options.Options.parse({"kv_store": tmp_path / "store", "role": "decode"})
    with pytest.warns(mkd.MkdWarning, match="give them to the prefill processes"):
        assert tiers.open_records(options, model.prefill_weights.setup) is None
    assert not (tmp_path / "store").exists()
