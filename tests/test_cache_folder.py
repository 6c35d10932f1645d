"""Whatever is in the cache folder may be cut short."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import mkd
from mkd.backends.native import build
from mkd.base import cache_folder
from mkd.evaluate import kept_answers
from tests.models import TINY, tiny

PROGRAM = f"""
import mkd
print(mkd.Engine.load({str(TINY / "llama")!r}, max_context=16).generate([1, 2], max_tokens=2))
"""


def cut_short(paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.slowest
def test_a_folder_whose_every_file_is_cut_in_half_heals_without_a_word(tmp_path):
    def run():
        # The library is built twice, and -O0 is the quickest.
        environment = os.environ | {"MKD_CACHE_DIR": str(tmp_path), "MKD_NATIVE_FLAGS": "-O0"}
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
        return done.stdout

    first = run()
    assert run() == first  # which also records the entries as sound
    sizes = {path: path.stat().st_size for path in tmp_path.glob("xla/*step*")}
    cut_short(
        path for path in tmp_path.rglob("*") if path.is_file() and path.suffix not in (".json", ".sha256")
    )
    assert run() == first and len(sizes) >= 2
    assert all(path.stat().st_size > 0.9 * size for path, size in sizes.items())
    cut_short(tmp_path.glob("xla/*"))
    assert run() == first


def test_entries_that_jax_wrote_are_kept_unless_they_are_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder, "_sound_folder", lambda: str(tmp_path))
    with cache_folder.on_disk():
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # put back on the way out
        jax.jit(lambda x: x + 12345)(1)
        jax.jit(lambda x: x * 12345)(1)
    whole, damaged = tmp_path.glob("*-cache")
    cut_short([damaged])
    cache_folder.remove_damaged_entries(tmp_path)
    assert list(tmp_path.glob("*-cache")) == [whole]


def test_a_library_is_trusted_only_with_its_whole_checksum(tmp_path):
    built = build._build()
    library, checksum = (Path(shutil.copy(built.with_suffix(end), tmp_path)) for end in (".so", ".sha256"))
    for path in (library, checksum):
        assert build._is_whole(library)
        whole = path.read_bytes()
        cut_short([path])
        assert not build._is_whole(library)
        path.write_bytes(whole)
    checksum.unlink()
    assert not build._is_whole(library)


def test_kept_answers_that_were_cut_short_are_dropped_with_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_answers, "cache_dir", lambda name: tmp_path)
    llm = tiny(pages=12)
    path = kept_answers.answers_file(llm)
    with contextlib.closing(sqlite3.connect(path)) as answers, answers:
        answers.execute("create table kept (answer)")
        answers.executemany("insert into kept values (?)", [("x" * 1000,)] * 100)
    assert kept_answers.answers_file(llm).stat().st_size > 100_000
    cut_short([path])
    with pytest.warns(mkd.MkdWarning, match="were damaged"):
        assert not kept_answers.answers_file(llm).exists()
