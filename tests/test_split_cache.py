"""A decode pool that is split by tokens, on eight virtual devices."""

import collections
import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mkd
from mkd.cache import shards
from mkd.cache.check import check
from mkd.cache.kv_cache import abstract_cache
from mkd.cache.payload import abstract_export
from mkd.faults import HANDOFF_KINDS, KINDS, inject
from mkd.model import context
from mkd.phase.groups import CacheGroup
from mkd.scheduler.allocator import Allocator
from mkd.scheduler.pool import GroupHolding
from mkd.worker import compiled
from tests.models import EXACT, F32, PAGE, SMALL, TINY, expected, random_prompt, same_output, tiny
from tests.serving import serving
from tests.test_integrity import CAUGHT_AS, LONG, NEIGHBOUR, VICTIM, attacked

pytestmark = pytest.mark.slow

SPLIT = {"mesh": 8, "prefill_mesh": 1, "kv_sharding": "tokens"}


def split(family="kimi_k25", pages=32, **options):
    options = SMALL | EXACT | SPLIT | {"step_shapes": "few"} | options
    plan = mkd.plan(TINY / family, gpus=8, kv=options["decode"].kv, kv_sharding="tokens")
    return tiny(family, kv_memory=pages * PAGE * plan.kv_bytes_per_token_per_gpu, **options)


def logits_of(llm, tokens, prompts):
    """Of rows that decode side by side, from prompts of these lengths."""
    requests = [
        llm.submit(tokens[:n], forced=tokens[n:], max_tokens=len(tokens) - n, ignore_eos=True, observe=keep)
        for n in prompts
    ]
    for request in requests:
        llm.wait(request)
    return np.concatenate([request.observations for request in requests])


def keep(request, logits):
    return np.array(logits)


@pytest.mark.parametrize("family", ["kimi_k25", "glm_moe_dsa", "glm4_moe"])
def test_logits_are_one_devices_at_every_length_and_each_device_holds_its_shard(family):
    # From one token, when seven devices hold nothing, until the pages have gone round them all.
    llm, tokens, prompts = split(family), random_prompt(0, 9 * PAGE + 2), (1, 8 * PAGE)
    wanted = logits_of(tiny(family, **EXACT, step_shapes="few"), tokens, prompts)
    np.testing.assert_allclose(logits_of(llm, tokens, prompts), wanted, rtol=0, atol=1e-4)
    known, logits = expected(family)
    np.testing.assert_allclose(logits_of(llm, known, [9]), logits[8:-1], rtol=0, atol=1e-4)

    cache = llm._workers.decode.cache
    for name, pages in cache.layers[0].items():
        sizes = {shard.data.nbytes for shard in pages.data.addressable_shards}
        assert sizes == {pages.data.nbytes // (1 if name == "index_keys" else 8)}
    held = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(cache.layers))
    assert (llm.stats().kv_tokens, llm.stats().kv_bytes) == (32 * PAGE, held)
    assert "split by tokens" in repr(llm)


# CI runs each format on one of the families.
FAMILY_IN_CI = {
    ("bf16", "native"): "glm4_moe",
    ("fp8", "native"): "glm_moe_dsa",
    ("int8", "native"): "glm4_moe",
    ("int4", "native"): "kimi_k25",
    ("fp8", "xla"): "kimi_k25",
}


@pytest.mark.parametrize(
    ("family", "kv", "backend"),
    [
        pytest.param(family, *case, marks=() if family == in_ci else pytest.mark.slowest)
        for case, in_ci in FAMILY_IN_CI.items()
        for family in ("kimi_k25", "glm_moe_dsa", "glm4_moe")
    ],
)
def test_every_format_gives_what_it_gives_unsplit(family, kv, backend):
    options = {"decode": mkd.Precision("f32", kv=kv), "backend": backend}
    llm, tokens = split(family, **options), random_prompt(1, 3 * PAGE + 1)
    whole = mkd.Engine.from_model(llm.model, **SMALL, step_shapes="few", kv_sharding="heads")
    assert whole.describe()["decode"]["kv_sharding"] == "heads"
    # One decode step each, since a later one would read KV that may have rounded the other way.
    for length in (1, PAGE, PAGE + 1, 3 * PAGE - 1):
        found, wanted = (logits_of(one, tokens[: length + 2], [length]) for one in (llm, whole))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)


def test_shared_prefixes_preemption_and_overlap_keep_every_token():
    prompts = [random_prompt(0, 2 * PAGE) + random_prompt(n, n + 1) for n in range(2)]
    asked = {"max_tokens": 70, "ignore_eos": True}
    llm = split(pages=16)
    outputs = llm.generate(prompts, **asked)
    stats = llm.stats()
    assert stats.preemptions and stats.prefix_hit_tokens and not (stats.faults or stats.pages_in_use)
    wanted = tiny("kimi_k25", **EXACT, step_shapes="few", overlap=False).generate(prompts, **asked)
    for output, one_device in zip(outputs, wanted, strict=True):
        assert output.token_ids == one_device.token_ids
        np.testing.assert_allclose(output.logprobs, one_device.logprobs, rtol=0, atol=1e-4)


def test_every_fault_is_caught_in_a_page_that_one_device_holds():
    solo = split().generate([VICTIM, NEIGHBOUR], **LONG)
    llm = split()
    for kind in KINDS + HANDOFF_KINDS:
        victim, neighbour = attacked(llm, kind)
        assert (victim.finish_reason, [fault.kind for fault in victim.faults]) == (
            "aborted",
            [CAUGHT_AS[kind]],
        )
        assert victim.token_ids == solo[0].token_ids[: len(victim.token_ids)]
        assert neighbour.token_ids == solo[1].token_ids


@pytest.mark.parametrize(("field", "kind"), [(0, "generation"), (1, "digest"), (2, "length")])
def test_a_stamp_that_is_wrong_on_one_device_alone_aborts_the_row_everywhere(field, kind):
    llm = split(overlap=False)
    victim, neighbour = llm.submit(VICTIM, **LONG), llm.submit(random_prompt(5, 3), **LONG)
    while len(victim.token_ids) < 2:
        llm.step()
    page, worker = llm._stages.state_of(victim).holding.groups[0].pages[-1], llm._workers.decode.cache_of(0)
    stamps, owner = worker.stamps[0], page // 4
    assert owner != 0, "the host reads its results from the first device"
    copies = [np.array(shard.data) for shard in stamps.addressable_shards]
    copies[owner][page, field] += 1
    placed = [
        jax.device_put(c, shard.device) for c, shard in zip(copies, stamps.addressable_shards, strict=True)
    ]
    damaged = jax.make_array_from_single_device_arrays(stamps.shape, stamps.sharding, placed)
    worker.cache = worker.cache.replace(stamps=(damaged,))
    known, (fault,) = len(victim.token_ids), llm.wait(victim).faults
    assert (fault.kind, fault.page, len(victim.token_ids)) == (kind, page, known)
    assert fault.found[field] == fault.expected[field] + 1
    assert llm.wait(neighbour).finish_reason == "length"


def with_rows(shard, **changes):
    return shard._replace(rows=shard.rows.replace(**changes))


def takes_the_others_pages(table, first, count, size):
    return shards.shard_of(table, (first + count) % (2 * count), count, size)


def changing_the_shard(change):
    return lambda *asked: change(shards.shard_of(*asked))


SHARD_BUGS = {
    "each takes the other's pages": takes_the_others_pages,
    "both take the first's": lambda table, first, *sizes: shards.shard_of(table, first * 0, *sizes),
    "off by one": lambda table, first, *sizes: shards.shard_of(table, first + 1, *sizes),
    "a page too few": lambda table, first, count, size: shards.shard_of(table, first, count - 1, size),
    "another page size": lambda table, first, count, size: shards.shard_of(table, first, count, size - 1),
    "a slot too few": changing_the_shard(lambda one: with_rows(one, starts=one.rows.starts - 1)),
    "nothing read": changing_the_shard(lambda one: with_rows(one, counts=one.rows.counts * 0)),
    "rows crossed": changing_the_shard(lambda one: with_rows(one, pages=one.rows.pages[::-1])),
    "pages reversed": changing_the_shard(lambda one: with_rows(one, pages=one.rows.pages[:, ::-1])),
    "writes crossed": changing_the_shard(lambda one: one._replace(write_pages=one.write_pages[::-1])),
    "writes lost": changing_the_shard(lambda one: one._replace(write_pages=one.write_pages + 99)),
    "writes wrapped": changing_the_shard(lambda one: one._replace(write_pages=one.write_pages - 4)),
    "another border": changing_the_shard(lambda one: one._replace(end_page=one.end_page - 1)),
}


@pytest.mark.parametrize("window", [None, 2 * PAGE])
def test_shards_that_do_not_add_up_to_the_table_are_found_on_every_device(window):
    pages, blank = np.array([[3, 4, 0], [1, 5, 7]]), np.zeros((2, 3), np.uint32)
    table = mkd.PageTable(pages, blank, blank, np.array([2 * PAGE + 3, 2 * PAGE]), np.array([1, 1]))

    def found(shard_of):
        (checked,) = check(
            table, [np.zeros((8, 3), np.uint32)], [CacheGroup((0,), window)], 1, PAGE, "off"
        ).tables

        def on_device(page_ids):
            shard = shard_of(checked, jax.lax.axis_index("device") * 4, 4, PAGE)
            return shards.misplaced_rows(shard, checked, page_ids, PAGE, ("device",), 1)

        return jax.vmap(on_device, axis_name="device")(jnp.arange(8).reshape(2, 4))

    widened = changing_the_shard(
        lambda one: one._replace(rows=one.rows.replace(windows=one.rows.windows + 1))
    )
    bugs = SHARD_BUGS | ({"a wider window": widened} if window else {})
    right, wrong = jax.jit(lambda: (found(shards.shard_of), jax.tree.map(found, bugs)))()
    assert not right.any()
    assert [bug for bug, is_misplaced in wrong.items() if not is_misplaced.all()] == []


def test_selected_slots_that_a_device_mistakes_are_found():
    slots, counts, page_ids = np.array([[33, 2, 63, 40]] * 4), np.full(4, 3), jnp.arange(4, 8)
    taken = np.array([[1, 31, 0, 0], [1, 31, 8, 0], [1, 30, 0, 0], [1, 31, 0, 0]])
    found = jax.jit(shards.misplaced_slots, static_argnums=5)(
        slots, counts, taken, np.array([2, 3, 2, 1]), page_ids, PAGE
    )
    assert found.tolist() == [False, True, True, True]


def test_a_device_that_takes_anothers_pages_faults_the_row_and_writes_nothing(monkeypatch):
    weights = mkd.Model.load(TINY / "deepseek_v3", mesh=2, kv_sharding="tokens").decode_weights
    cache = mkd.new_cache(weights, 4, PAGE)
    sequences = mkd.Sequences(cache)
    monkeypatch.setattr("mkd.cache.split_check.shard_of", takes_the_others_pages)
    inputs = sequences.for_decode({sequences.new(): 5})
    after, output = jax.jit(lambda *all: mkd.decode_step(*all))(weights, cache, *inputs)
    assert (mkd.FAULT_KINDS[output.faults.codes[0]], output.tokens[0]) == ("share", -1)
    for old, new in zip(jax.tree.leaves(cache), jax.tree.leaves(after), strict=True):
        assert np.asarray(old).tobytes() == np.asarray(new).tobytes()


def test_a_device_that_takes_the_wrong_selected_slots_faults_the_row(monkeypatch):
    # A table of a width of its own is traced anew, and no other test is given that step.
    llm = tiny("glm_moe_dsa", mesh=2, prefill_mesh=1, kv_sharding="tokens", max_context=24, kv_memory="64KiB")
    monkeypatch.setattr(
        context, "own_slots", lambda shard, slots, *rest: shards.own_slots(shard, slots + 1, *rest)
    )
    out = llm.generate(random_prompt(0, 12), max_tokens=3, ignore_eos=True)
    assert (len(out.token_ids), [fault.kind for fault in out.faults]) == (1, ["non_finite"])


def test_replay_repairs_a_damaged_shard():
    llm = split(on_fault="replay")
    wanted, request = llm.generate(VICTIM, **LONG), llm.submit(VICTIM, **LONG)
    llm.step()
    inject(llm, request, "nan_contents")
    assert llm.wait(request).token_ids == wanted.token_ids and len(request.faults) == 1


def test_an_import_moves_no_pool_between_devices():
    llm = split()
    worker, setup = llm._workers.decode, llm.decode_weights.setup
    handoff = abstract_export(abstract_cache(setup, 8, PAGE, {}), 4)[0]
    others = {"handoff": handoff, "pages": np.zeros(4, np.int32), "generations": np.zeros(4, np.uint32)}
    importer = compiled.importer(setup.mesh, compiled.specs_of(worker.cache), 0)
    flat, structure = compiled.FlatCache.of(worker.cache), jax.tree.structure(worker.cache)
    program = importer.lower(*flat, structure, "full", others).compile().as_text()
    assert "scatter" in program and not re.search(
        "all-gather|all-reduce|all-to-all|collective-permute", program
    )


def test_the_pure_steps_fork_and_take_several_tokens_at_once():
    model = mkd.Model.load(TINY / "kimi_k25", **EXACT, mesh=8, kv_sharding="tokens")
    weights, (tokens, logits) = model.decode_weights, expected("kimi_k25")
    with pytest.raises(mkd.OptionError, match="12 pages cannot be split evenly over 8"):
        mkd.new_cache(weights, 12, PAGE)
    cache = mkd.new_cache(weights, 8, PAGE)
    sequences = mkd.Sequences(cache)
    step = jax.jit(mkd.prefill_step, static_argnames="every_position")
    first = sequences.new()
    cache, _ = step(weights, cache, *sequences.for_prefill({first: tokens[:11]}), every_position=True)
    cache, fork = sequences.fork(cache, first)
    assert cache.token_ways == 8
    cache, output = step(weights, cache, *sequences.for_prefill({fork: tokens[11:22]}), every_position=True)
    np.testing.assert_allclose(output.logits[0], logits[11:22], rtol=0, atol=1e-4)


def test_forward_and_inspect_take_a_split_model():
    model = mkd.Model.load(TINY / "kimi_k25", **EXACT, mesh=8, kv_sharding="tokens")
    tokens, logits = expected("kimi_k25")
    np.testing.assert_allclose(mkd.forward(model.decode_weights, [tokens])[0], logits, rtol=0, atol=1e-4)
    np.testing.assert_allclose(
        mkd.inspect(model, tokens[:3], tokens[3:5]).logits, logits[:5], rtol=0, atol=1e-4
    )


def test_prompts_come_from_a_prefill_process(tmp_path):
    pytest.importorskip("jax", minversion="0.11.2")
    settings = 'page_size = 8\nmax_context = 96\nprefill = "f32,kv=f32"\ndecode = "f32,kv=f32"\n'
    tokens, logits = expected("kimi_k25")
    with contextlib.ExitStack() as stack:
        flags = "--role=prefill", "--no-warmup"
        server = stack.enter_context(serving(TINY / "kimi_k25", *flags, folder=tmp_path, settings=settings))
        llm = split(prefill_urls=[server.url], prefill_timeout=120)
        np.testing.assert_allclose(logits_of(llm, tokens, [19]), logits[18:-1], rtol=0, atol=1e-4)


def test_prompts_come_from_a_prefill_pool_that_is_split_by_heads():
    llm, (tokens, logits) = split("glm4_moe", prefill_mesh=[0, 1]), expected("glm4_moe")
    np.testing.assert_allclose(logits_of(llm, tokens, [19]), logits[18:-1], rtol=0, atol=1e-4)


def test_a_backend_with_its_own_attention_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(mkd.errors, "_warnings_given", set())
    xla = mkd.backends.get("xla")
    with pytest.warns(mkd.MkdWarning, match="using plain JAX.* which mine does not take: .* logsumexp"):
        split(backend=xla.replace(name="mine", attend=xla.attend))


def test_with_nothing_repeated_the_option_changes_nothing():
    llm = tiny(kv_sharding="tokens", pages=12)
    assert llm.describe()["decode"]["kv_sharding"] == "heads"
    assert same_output(*(one.generate(VICTIM, **LONG) for one in (llm, tiny(pages=12))))
    with pytest.raises(mkd.OptionError, match="kv_sharding must be one of heads, tokens"):
        tiny(kv_sharding="pages")


def test_kv_heads_that_neither_divide_nor_repeat_are_refused():
    shape = {"model_type": "llama", "vocab_size": 50, "hidden_size": 192, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 64}
    with pytest.raises(mkd.OptionError, match="3 KV heads can be neither split nor repeated evenly over 2"):
        mkd.Engine.random(shape | {"max_position_embeddings": 64}, decode=F32, mesh=2)


@pytest.mark.parametrize("rows", [1, 4, 8])
def test_rows_that_grow_in_step_each_go_round_the_devices(rows):
    allocator = Allocator(1024, devices=8)
    holdings = [GroupHolding(allocator) for _ in range(rows)]
    for pages in range(1, 65):
        for holding in holdings:
            holding.grow(pages)
    for holding in holdings:
        by_device = collections.Counter(page // 128 for page in holding.pages)
        assert sorted(by_device.values()) == [8] * 8
