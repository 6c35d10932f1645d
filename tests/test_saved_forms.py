"""One model, saved in each of the ways that transformers saves and reads it."""

import http.server
import json
import shutil
import threading

import numpy as np
import pytest

import mkd
from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location
from mkd.model.inventory import inventory
from tests.models import TINY, edit_json, edit_tensors

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def tensors_of(model):
    source = open_checkpoint(Location(model)).open_source()
    return {
        tensor.path: np.array(source.read(tensor, [None])[0].codes) for tensor in inventory(source.config)
    }


def assert_same_model(folder, family):
    np.testing.assert_equal(tensors_of(folder), tensors_of(TINY / family))


def renamed(*pairs):
    def edit(tensors):
        for old, new in pairs:
            tensors.update(
                {name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name}
            )

    return edit


def fuse(block, gate, up, down):
    """As transformers 5 holds experts, and writes them with save_original_format=False."""

    def edit(tensors):
        for prefix in {name.partition(block)[0] for name in tensors if f"{block}.experts.0." in name}:
            count = sum(name.startswith(f"{prefix}{block}.experts.") for name in tensors) // 3
            stacks = [
                np.stack([tensors.pop(f"{prefix}{block}.experts.{n}.{part}.weight") for n in range(count)])
                for part in (gate, up, down)
            ]
            tensors[f"{prefix}mlp.experts.gate_up_proj"] = np.concatenate(stacks[:2], axis=1)
            tensors[f"{prefix}mlp.experts.down_proj"] = stacks[2]
        renamed((block, "mlp"))(tensors)

    return edit


GRANITE_IN_MEMORY = renamed(
    ("input_linear.weight", "experts.gate_up_proj"),
    ("output_linear.weight", "experts.down_proj"),
    ("router.layer.weight", "router.weight"),
)


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("granitemoe", GRANITE_IN_MEMORY),
        ("mixtral", fuse("block_sparse_moe", "w1", "w3", "w2")),
        *((family, fuse("mlp", "gate_proj", "up_proj", "down_proj")) for family in ("olmoe", "glm_moe_dsa")),
        (
            "kimi_k25",
            renamed(("language_model.model.", "model.language_model."), ("language_model.lm_", "lm_")),
        ),
        ("qwen2", renamed((EMBEDDING, HEAD))),
        ("qwen2", lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].copy()})),
        ("qwen2", renamed(("model.", ""))),
    ],
)
def test_other_names_give_the_same_model(model_copy, family, edit):
    edit_tensors(folder := model_copy(family), edit)
    assert_same_model(folder, family)


def test_a_stored_head_is_used_though_the_config_ties_it(model_copy):
    edit_json((folder := model_copy("qwen3")) / "config.json", tie_word_embeddings=True)
    assert_same_model(folder, "qwen3")


def test_two_copies_of_the_experts_are_refused(model_copy):
    def both(tensors):
        GRANITE_IN_MEMORY(other := dict(tensors))
        tensors.update({name: array.copy() for name, array in other.items()})

    edit_tensors(folder := model_copy(), both)
    with pytest.raises(mkd.CheckpointError, match="has no place"):
        tensors_of(folder)


def test_a_single_file_wins_over_an_old_index(model_copy):
    folder = model_copy("qwen3")
    shutil.copy(TINY / "mistral/model.safetensors", shard := folder / "model-00001-of-00001.safetensors")
    edit_json(folder / "model.safetensors.index.json", weight_map={HEAD: shard.name})
    with pytest.warns(mkd.MkdWarning, match="and shards too"):
        assert_same_model(folder, "qwen3")
    shard.unlink()
    assert_same_model(folder, "qwen3")


def test_the_config_may_name_the_file(model_copy):
    ((folder := model_copy("qwen3")) / "model.safetensors").rename(folder / "tuned.safetensors")
    shutil.copy(TINY / "mistral/model.safetensors", folder)
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_same_model(folder, "qwen3")


@pytest.mark.parametrize(
    ("family", "keys"), [("mixtral", ["rms_norm_eps"]), ("qwen2", ["use_sliding_window"])]
)
def test_an_absent_key_has_its_familys_default(family, keys):
    config = json.loads((TINY / family / "config.json").read_text()) | {
        "sliding_window": 512 if family == "mixtral" else 8
    }
    without = {key: value for key, value in config.items() if key not in keys}
    assert mkd.Model.random(without, backend="xla").config == open_checkpoint(Location(TINY / family)).config


OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """One repository with two commits, of which `main` is the one that the test sets."""
    commits, branch = {OLD: TINY / "qwen3", NEW: TINY / "mistral"}, {"main": OLD}
    files = ("config.json", "model.safetensors")

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].strip("/").split("/")
            is_api = parts[0] == "api"
            revision = ([*parts, "", "main"][5] if len(parts) in (4, 6) else "main") if is_api else parts[3]
            if (commit := branch.get(revision, revision)) not in commits:
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            if not is_api:
                headers = {"X-Repo-Commit": commit, "ETag": f'"{commit[:20]}{parts[-1].encode().hex()[:20]}"'}
                return self.answer(200, (commits[commit] / parts[-1]).read_bytes(), headers)
            if "tree" in parts:
                about = [
                    {
                        "type": "file",
                        "path": name,
                        "size": (commits[commit] / name).stat().st_size,
                        "oid": commit,
                    }
                    for name in files
                ]
            else:
                about = {
                    "id": "lab/model",
                    "sha": commit,
                    "siblings": [{"rfilename": name} for name in files],
                }
            return self.answer(200, json.dumps(about).encode(), {})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        files_at = root + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", root)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files_at)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", root)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        yield branch
        server.shutdown()


def test_a_revision_is_pinned_and_a_plan_does_not_strand_an_offline_load(hub, monkeypatch):
    def loaded(**options):
        llm = mkd.Engine.load("lab/model", backend="xla", max_context=64, **options)
        return llm.describe()["revision"], llm.model.config.family

    assert loaded() == (OLD, "qwen3")
    hub["main"] = NEW
    assert mkd.plan("lab/model").weight_bytes == mkd.plan(TINY / "mistral").weight_bytes
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert loaded() == (OLD, "qwen3")
    assert loaded() == (NEW, "mistral")
    assert loaded(revision=OLD) == (OLD, "qwen3") and Location(f"lab/model@{OLD}").commit == OLD
    with pytest.raises(mkd.CheckpointError, match="no revision 'v9'"):
        loaded(revision="v9")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert loaded() == (NEW, "mistral")
    with pytest.raises(mkd.OptionError, match="revision goes with a hub name"):
        mkd.Model.load(TINY / "llama", revision=OLD)
