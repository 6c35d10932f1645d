"""Loading in batches and on several threads gives the weights that converting each tensor whole does."""

import itertools
import os
import shutil
import signal
import threading
import weakref

import jax
import numpy as np
import pytest

import mkd
from mkd.backends.native.arena import Arena
from mkd.base import threads
from mkd.bench import shapes
from mkd.checkpoint import conversion, filling, loader, open_checkpoint, random_checkpoint
from mkd.checkpoint import source as sources
from mkd.checkpoint.files import Location
from mkd.checkpoint.held import HeldSource
from mkd.checkpoint.source import convert
from mkd.model.inventory import inventory
from mkd.phase.phase_setup import Setup
from tests.models import TINY, edit_tensors

INT4 = mkd.Precision("int4", rest="bf16")
WIDE_EXPERTS = shapes.TINY["grouped"] | {
    "intermediate_size": 256,
    "num_local_experts": 4,
    "dtype": "bfloat16",
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """One expert of a tiny model for each device."""
    monkeypatch.setattr(sources, "CPU_BATCH_VALUES", 64 * 32)


def source_of(folder):
    return open_checkpoint(Location(folder)).open_source()


def load(source, precision=INT4, devices=1, track=iter):
    setup = Setup.create(source.config, "decode", precision, devices, "native")
    return loader.load_weights(source, [setup], Arena([]), track, precision)[0]


def assert_as_if_converted_whole(weights, source):
    held = HeldSource(weights)
    for tensor in inventory(source.config):
        if tensor.is_multiplied and len(tensor.shape) == 3:
            format = tensor.format(source.config, weights.setup.precision)
            wanted = convert(tensor, source.read(tensor, [format])[0], format)
            for name, array in held.read(tensor, [format])[0].arrays.items():
                assert array.tobytes() == np.asarray(wanted.arrays[name]).tobytes(), (tensor.path, name)


def loading_threads():
    """Those that go on. An interrupt can come as one starts, and then nothing has waited for it."""
    found = [thread for thread in threading.enumerate() if thread.name.startswith("mkd-load")]
    for thread in found:
        thread.join(10)
    return [thread for thread in found if thread.is_alive()]


@pytest.mark.parametrize("family", ["granitemoe", "kimi_k25", "glm_moe_dsa"])
def test_batches_give_the_whole_tensors_bits_and_its_hash(family):
    """Fused BF16 experts, packed INT4 ones and block FP8 ones."""
    source, whole = source_of(TINY / family), source_of(TINY / family)
    assert_as_if_converted_whole(load(source), whole)
    assert source.fingerprint() == whole.fingerprint()


@pytest.mark.parametrize("split", ["dealt out", "by width"])
def test_each_device_converts_its_own_shard(split, monkeypatch):
    source = (
        random_checkpoint(WIDE_EXPERTS, 0).open_source()
        if split == "by width"
        else source_of(TINY / "glm_moe_dsa")
    )
    converted, by_shard = dict.fromkeys(jax.devices()[:2], 0), filling._requantized_by_shard

    def counting(stored, format):
        result = by_shard(stored, format)
        for given, made in zip(stored.codes.addressable_shards, result.codes.addressable_shards, strict=True):
            assert given.device == made.device
            converted[made.device] += 2 * made.data.size * (format.name == "int4")
        return result

    def never_on_one_device(tensor, stored, format):
        assert not tensor.is_expert
        return convert(tensor, stored, format)

    monkeypatch.setattr(filling, "_requantized_by_shard", counting)
    monkeypatch.setattr(conversion, "convert", never_on_one_device)
    weights = load(source, devices=2)
    experts = [tensor for tensor in inventory(source.config) if tensor.is_expert]
    assert (experts[0].held_split(*weights.setup.placement).axis == 0) == (split == "dealt out")
    assert set(converted.values()) == {sum(np.prod(tensor.shape) for tensor in experts) // 2}
    assert_as_if_converted_whole(weights, source)


def test_experts_that_turn_out_unlike_are_read_again_whole(tmp_path):
    folder = shutil.copytree(TINY / "kimi_k25", tmp_path / "mixed")

    def widen_the_last_scales(tensors):
        for name in [name for name in tensors if ".experts.7." in name and name.endswith("scale")]:
            tensors[name] = tensors[name].astype(np.float32) * np.float32(1 + 2**-20)

    edit_tensors(folder, widen_the_last_scales)
    weights = load(source_of(folder))
    assert weights.layers[1]["expert_up"].scales.dtype == np.float32
    assert_as_if_converted_whole(weights, source_of(folder))


@pytest.mark.parametrize(
    ("damage", "message"), [(os.remove, "cannot read"), (lambda path: os.truncate(path, 64), "cut short")]
)
def test_a_file_that_fails_on_a_readers_thread_is_named(tmp_path, damage, message):
    folder = shutil.copytree(TINY / "kimi_k25", tmp_path / "model")
    source = source_of(folder)
    damage(folder / "model.safetensors")
    with pytest.raises(mkd.CheckpointError, match=message) as caught:
        load(source)
    assert "model.safetensors" in str(caught.value) and not loading_threads()


@pytest.mark.timeout(60)
def test_an_interrupt_stops_readers_in_the_middle_of_their_stacks(monkeypatch):
    source, first = source_of(TINY / "kimi_k25"), threading.Lock()
    read_experts, add = source.read_experts, filling.InHostMemory.add

    def without_end(tensor, count):
        batch = next(read_experts(tensor, count))
        if first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return itertools.repeat(batch)

    monkeypatch.setattr(source, "read_experts", without_end)
    monkeypatch.setattr(filling.InHostMemory, "add", lambda self, start, batch: add(self, 0, batch))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            load(source)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert not loading_threads()


class Alive:
    """The most bytes of codes that have been read and not let go."""

    def __init__(self):
        self.most, self._arrays, self._lock = 0, [], threading.Lock()

    def note(self, matrix):
        matrix = jax.tree.map(np.array, matrix)  # so that every view keeps this array
        with self._lock:
            self._arrays.append((weakref.ref(matrix.codes), matrix.codes.nbytes))
            self.most = max(self.most, sum(size for array, size in self._arrays if array() is not None))
        return matrix


def test_a_stack_is_never_whole_on_the_host(monkeypatch):
    source, alive = source_of(TINY / "kimi_k25"), Alive()
    read_experts = source.read_experts
    monkeypatch.setattr(source, "read_experts", lambda *arguments: map(alive.note, read_experts(*arguments)))
    monkeypatch.setattr(loader, "MOST_THREADS", 2)
    load(source)
    expert_bytes, threads_times_batches = 64 * 32 // 2, 2 * 2  # a stack has 8
    assert 0 < alive.most <= threads_times_batches * expert_bytes


@pytest.mark.timeout(60)
@pytest.mark.parametrize("sizes", [[3, 3, 3, 3, 3, 3], [1, 25, 1, 4, 9, 1]])
def test_jobs_run_together_in_their_room_and_come_back_in_order(sizes):
    """Each job ends only when the next has been made, so only the room holds the caller back."""
    room, made, handed_back = 10, [threading.Event() for _ in sizes], []

    class Job:
        is_for_any_thread = True

        def __init__(self, index):
            self.index, self.size = index, sizes[index]
            assert sum(sizes[len(handed_back) : index]) <= room or index - len(handed_back) == 1
            made[index].set()

        def run(self, stop):
            last_that_fits = max(
                (end for end in range(self.index, len(sizes)) if sum(sizes[self.index : end + 1]) <= room),
                default=self.index,
            )
            assert made[min(last_that_fits + 1, len(sizes) - 1)].wait(30)

    for job in threads.in_order(map(Job, range(len(sizes))), 4, room):
        handed_back.append(job.index)
    assert handed_back == list(range(len(sizes)))


def test_whole_tensors_are_read_no_further_ahead_than_there_is_room(monkeypatch):
    config = WIDE_EXPERTS | {"num_hidden_layers": 6}
    source, alive, stack_bytes = random_checkpoint(config, 0).open_source(), Alive(), 4 * 256 * 64 * 2
    read, run = source.read, loader._Load.run
    caller_waits = threading.Semaphore(0)

    def only_while_awaited(load, stop):
        caller_waits.acquire()
        run(load, stop)

    class Awaited(threads.ThreadPoolExecutor):
        """No job begins until the caller waits for it, which is the worst case."""

        def __init__(self, count, name):
            super().__init__(1, name)

        def submit(self, *arguments):
            outcome = super().submit(*arguments)
            result = outcome.result
            outcome.result = lambda: caller_waits.release() or result()
            return outcome

    monkeypatch.setattr(
        source, "read", lambda *arguments: [alive.note(read(*arguments)[0])] * len(arguments[1])
    )
    monkeypatch.setattr(loader._Load, "run", only_while_awaited)
    monkeypatch.setattr(threads, "ThreadPoolExecutor", Awaited)
    monkeypatch.setattr(loader, "MOST_THREADS", 2)
    monkeypatch.setattr(loader, "HOST_BYTES_PER_THREAD", 2 * stack_bytes)
    load(source)
    # The room, the tensor that waits for room, and small ones that decide the cache's ranges. There are 18.
    assert 4 * stack_bytes <= alive.most < 6 * stack_bytes
