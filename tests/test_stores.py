"""Stores: their records, a folder's privacy and size, and real ones that go wrong under an engine."""

import contextlib
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

import mkd
from mkd.tiers import store as store_module
from mkd.tiers.folder import Folder
from mkd.tiers.page import PageId, SavedPage, from_record, to_record
from mkd.tiers.store import Store
from tests import store_soak
from tests.models import random_prompt, tiny
from tests.stores import STORES, FolderStore, RedisStore

PAGE = SavedPage(np.arange(40, dtype=np.uint8), 1, 2, 3)


def name(number):
    return f"{number:064x}"


def test_a_record_is_refused_after_any_changed_bit_at_any_other_length_and_under_another_name():
    record = to_record("a", PAGE)
    found = from_record("a", record, 40)
    assert (found.data.tolist(), found[1:]) == (list(range(40)), (1, 2, 3))
    flipped = (
        bytes(byte ^ (at == bit // 8) << bit % 8 for at, byte in enumerate(record))
        for bit in range(8 * len(record))
    )
    others = [*flipped, *(record[:end] for end in range(len(record))), record + b"\0"]
    assert not any(from_record("a", other, 40) for other in others) and not from_record("b", record, 40)


def test_a_folder_is_private_and_takes_no_one_elses(tmp_path):
    (open_to_all := tmp_path / "open").mkdir(0o755)
    for path in (open_to_all, tmp_path / "new" / "deeper"):
        Folder(path, 1 << 20, 1).write(name(1), b"kv")
        assert not any(one.stat().st_mode & 0o077 for one in (path, *path.iterdir()))
    (work := tmp_path / "work").mkdir(0o755)
    (work / "thesis.tex").touch()
    for path, message in (
        (work, "a folder of its own.*thesis.tex"),
        (work / "thesis.tex", "Not a directory"),
    ):
        with pytest.raises(mkd.OptionError, match=message):
            Folder(path, 1 << 20, 1)
    assert (work.stat().st_mode & 0o777, os.listdir(work)) == (0o755, ["thesis.tex"])


def test_another_users_folder_is_refused(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "store", 1 << 20, 1)
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(mkd.OptionError, match="another user"):
        Folder(tmp_path / "store", 1 << 20, 1)
    with pytest.raises(PermissionError):
        folder.touch([name(1)])


def test_writers_that_share_a_folder_keep_it_within_its_size_even_if_its_total_is_damaged(tmp_path):
    store, limit, seen = FolderStore(tmp_path), 200_000, []
    folders = [Folder(store.path, limit, 30) for _ in range(3)]
    (store.path / name(7)).touch()  # someone else's, though it looks like a hash

    def write(number, folder):
        dice = random.Random(number)
        for index in range(60):
            folder.write(name(100 * number + index), bytes(dice.randrange(1, 20_000)))
            with folder._turn():
                seen.append(store.bytes_used())
                if dice.random() < 0.2:
                    (store.path / "mkd-kv-store").write_bytes(dice.choice([b"", b"0 7", b"\xff" * 200]))

    threads = [threading.Thread(target=write, args=pair) for pair in enumerate(folders)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 180 and 0.8 * limit < max(seen) <= limit and (store.path / name(7)).exists()


def test_a_folder_drops_the_least_recently_used_and_a_prefixs_tail_before_its_head(tmp_path):
    store = FolderStore(tmp_path)
    folder = Folder(store.path, 8192 + 5 * 4352, 1)
    for number in range(5):
        folder.write(name(number), b"kv")
    assert folder.touch([name(0), name(1), name(2), name(3), name(9)]) == [True] * 4 + [False]
    folder.write(name(5), b"kv")
    folder.write(name(6), b"kv")
    assert store.names() == [f"{name(number)}.mkd-page" for number in (0, 1, 2, 5, 6)]


def test_a_folder_keeps_its_size_until_it_is_given_another(tmp_path):
    store, page = FolderStore(tmp_path), 4352
    for limit, written, kept in (
        (8192 + 9 * page, 8, 8),
        (None, 1, 9),
        (None, 1, 9),
        (8192 + 2 * page, 0, 2),
    ):
        folder = Folder(store.path, limit, 1)
        folder.make_room_for(2)
        for _ in range(written):
            folder.write(name(random.getrandbits(99)), b"kv")
        assert len(store.names()) == kept


def test_pages_are_left_out_of_a_store_that_has_fallen_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "MOST_UNWRITTEN_BYTES", 100)
    folder, slow = FolderStore(tmp_path), Future()
    store = Store(Folder(folder.path, 1 << 20, 1), b"", [40], 1)
    for number in range(5):
        store.write([PageId(0, bytes([number]))], slow)
    slow.set_result([PAGE])
    store.flush()
    assert (len(folder.names()), store.unwritten_pages, store.failures) == (2, 3, 0)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["redis", "valkey"])
def test_a_server_is_shared_and_its_password_is_shown_nowhere(scheme, tmp_path):
    with contextlib.closing(RedisStore(tmp_path, scheme)) as server:
        first, second = (tiny(kv_store=server.location) for _ in range(2))
        cold = first.generate(random_prompt(0, 35), max_tokens=3)
        first.flush()
        assert second.generate(cold.prompt_token_ids, max_tokens=3) == cold
        assert second.stats().store_hit_tokens == 32 and len(server.names()) == 4
        assert server.PASSWORD not in f"{second!r}{second.describe()}{second._options}"
        with pytest.raises(mkd.OptionError, match=r"cannot use \w+://127.0.0.1:\d+ as kv_store") as refusal:
            tiny(kv_store=server.location.replace(server.PASSWORD, "guess"))
        assert "guess" not in str(refusal.value)
        with server.killed(), pytest.raises(mkd.OptionError, match="refused"):
            tiny(kv_store=server.location)


@pytest.mark.slow
def test_a_script_that_just_ends_has_written_its_pages_for_the_next(tmp_path):
    script = (
        "import sys, time; from tests.models import *; from mkd.tiers.folder import Folder\n"
        "Folder.write = lambda *given, write=Folder.write: (time.sleep(0.3), write(*given))\n"
        "tiny(kv_store=sys.argv[1]).generate(random_prompt(0, 35), max_tokens=1)"
    )
    command = [sys.executable, "-c", script, tmp_path / "store"]
    subprocess.run(
        command, check=True, cwd=Path(__file__).parents[1], env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    )
    llm, prompt = tiny(kv_store=tmp_path / "store"), random_prompt(0, 35)
    assert llm.generate(prompt, max_tokens=3) == tiny().generate(prompt, max_tokens=3)
    assert llm.stats().store_hit_tokens == 32


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "redis"])
def test_whatever_happens_to_a_store_no_token_is_wrong_and_no_request_fails(kind, tmp_path):
    with contextlib.closing(STORES[kind](tmp_path)) as store, store_soak.short_rests():
        soak = store_soak.Soak(store)
        # Last, since it is skipped without the right to mount a disk.
        for trouble in sorted(store_soak.TROUBLES, key=lambda trouble: trouble == "fill_the_disk"):
            soak.run_until_the_store_serves()
            getattr(soak, trouble)()
        soak.run_until_the_store_serves()
