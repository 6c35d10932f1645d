"""The folder that `export` and `quantize` write is whole or as it was, and stays the user's own."""

import os
from pathlib import Path

import pytest

import mkd
from mkd.checkpoint.staging import require_new, staged
from tests.models import TINY


@pytest.mark.parametrize("write", [mkd.export, mkd.quantize])
def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, write):
    (real := tmp_path / "real").mkdir(mode=0o700)
    (real / "lost+found").mkdir()  # as at a mount point, which could not be replaced at all
    (link := tmp_path / "link").symlink_to(real)
    before = real.stat()
    write(TINY / "llama", link, decode="bf16")
    assert link.is_symlink() and (real.stat().st_ino, real.stat().st_mode) == (before.st_ino, before.st_mode)
    assert mkd.plan(real).weight_bytes > 0 and not list(tmp_path.rglob(".*partial*"))


def test_exported_weights_can_be_read_by_whoever_can_read_the_config(tmp_path):
    out = mkd.export(TINY / "llama", tmp_path / "out", decode="bf16").path
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_nothing_is_written_outside_a_folder_that_exists(tmp_path):
    with staged(tmp_path) as folder:
        assert tmp_path in folder.parents


@pytest.mark.parametrize("exists", [True, False])
def test_files_that_appear_meanwhile_are_kept(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(mkd.CheckpointError, match="holds config"), staged(out) as folder:
        (folder / "config.json").write_text("ours")
        out.mkdir(exist_ok=True)
        (out / "config.json").write_text("theirs")
    assert [path.read_text() for path in tmp_path.rglob("*") if path != out] == ["theirs"]


def test_a_failure_among_the_last_moves_leaves_the_folder_empty(tmp_path, monkeypatch):
    def rename(path, target):
        if path.name == "config.json":
            assert (tmp_path / "weights").exists(), "the folder was loadable before it was whole"
            raise OSError(5, "Input/output error")
        os.rename(path, target)
        return target

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(mkd.CheckpointError, match="Input/output error"), staged(tmp_path) as folder:
        (folder / "config.json").touch()
        (folder / "weights").mkdir()
    assert not list(tmp_path.iterdir())


def test_what_a_killed_run_left_is_named(tmp_path):
    (tmp_path / ".out.partial-x").mkdir()
    with pytest.raises(mkd.CheckpointError, match=r"holds \.out\.partial-x"):
        require_new(tmp_path)
