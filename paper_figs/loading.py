"""Loading a stand-in for Kimi K2.6 from the page cache, beside plain copies of its files: python loading.py.

The stand-in has Kimi's names, widths and packing, with fewer layers, experts and tokens, and random values.
Each timing is in a new process, after its imports, and all kinds take turns.
"""

import itertools
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

import mkd
from mkd.bench import machine, shapes

SHAPE = shapes.KIMI_K2_6 | {"num_hidden_layers": 3, "n_routed_experts": 96, "vocab_size": 8192}
GROUP, REPEATS, PIECE_BYTES = 32, 5, 64 << 20
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "num_bits": 4,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": GROUP,
            },
        }
    },
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}

Tensors = Iterator[tuple[str, np.ndarray]]
_random = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return ((_random.random(shape, np.float32) - 0.5) / 16).astype(ml_dtypes.bfloat16)


def mlp_shapes(width: int) -> dict[str, tuple[int, int]]:
    hidden = SHAPE["hidden_size"]
    return {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}


def attention() -> Tensors:
    hidden, heads = SHAPE["hidden_size"], SHAPE["num_attention_heads"]
    q_rank, kv_rank = SHAPE["q_lora_rank"], SHAPE["kv_lora_rank"]
    nope, rope, value = SHAPE["qk_nope_head_dim"], SHAPE["qk_rope_head_dim"], SHAPE["v_head_dim"]
    yield "q_a_proj.weight", floats(q_rank, hidden)
    yield "q_a_layernorm.weight", np.ones(q_rank, ml_dtypes.bfloat16)
    yield "q_b_proj.weight", floats(heads * (nope + rope), q_rank)
    yield "kv_a_proj_with_mqa.weight", floats(kv_rank + rope, hidden)
    yield "kv_a_layernorm.weight", np.ones(kv_rank, ml_dtypes.bfloat16)
    yield "kv_b_proj.weight", floats(heads * (nope + value), kv_rank)
    yield "o_proj.weight", floats(hidden, heads * value)


def experts() -> Tensors:
    count = SHAPE["n_routed_experts"]
    yield "gate.weight", floats(count, SHAPE["hidden_size"])
    yield "gate.e_score_correction_bias", floats(count)
    for name, (rows, columns) in mlp_shapes(SHAPE["moe_intermediate_size"]).items():
        yield f"shared_experts.{name}.weight", floats(rows, columns)
        for expert in range(count):
            prefix = f"experts.{expert}.{name}.weight"
            yield f"{prefix}_packed", _random.integers(-(2**31), 2**31, (rows, columns // 8), np.int32)
            yield f"{prefix}_scale", floats(rows, columns // GROUP)
            yield f"{prefix}_shape", np.array([rows, columns])


def layer(index: int) -> Tensors:
    for norm in ("input_layernorm", "post_attention_layernorm"):
        yield f"{norm}.weight", np.ones(SHAPE["hidden_size"], ml_dtypes.bfloat16)
    yield from ((f"self_attn.{name}", array) for name, array in attention())
    if index < SHAPE["first_k_dense_replace"]:
        for name, shape in mlp_shapes(SHAPE["intermediate_size"]).items():
            yield f"mlp.{name}.weight", floats(*shape)
    else:
        yield from ((f"mlp.{name}", array) for name, array in experts())


def ends() -> Tensors:
    yield "model.embed_tokens.weight", floats(SHAPE["vocab_size"], SHAPE["hidden_size"])
    yield "model.norm.weight", np.ones(SHAPE["hidden_size"], ml_dtypes.bfloat16)
    yield "lm_head.weight", floats(SHAPE["vocab_size"], SHAPE["hidden_size"])


def write_stand_in(folder: Path) -> None:
    """A file for each layer, as Kimi has."""
    parts = {"": ends()} | {f"model.layers.{n}.": layer(n) for n in range(SHAPE["num_hidden_layers"])}
    owners = {}
    for number, (prefix, part) in enumerate(parts.items()):
        tensors = {f"language_model.{prefix}{name}": array for name, array in part}
        file = f"model-{number:05d}.safetensors"
        safetensors.numpy.save_file(tensors, folder / file)
        owners |= dict.fromkeys(tensors, file)
    text = SHAPE | {"dtype": "bfloat16", "quantization_config": QUANTIZATION}
    config = {"model_type": "kimi_k25", "tie_word_embeddings": False, "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    os.sync()


def copy(folder: Path, by_mapping: bool) -> list[np.ndarray]:
    """Every byte into new memory, on every core. Which way is the faster depends on the kernel."""
    copies = {path: np.empty(path.stat().st_size, np.uint8) for path in folder.glob("*.safetensors")}

    def copy_piece(path: Path, start: int) -> None:
        piece = copies[path][start : start + PIECE_BYTES]
        with path.open("rb") as file:
            if by_mapping:
                mapped = mmap.mmap(file.fileno(), len(piece), prot=mmap.PROT_READ, offset=start)
                piece[...] = np.frombuffer(mapped, np.uint8)
            elif os.preadv(file.fileno(), [piece.data], start) != len(piece):
                raise OSError(f"{path} was read only in part")

    pieces = [(path, start) for path, array in copies.items() for start in range(0, len(array), PIECE_BYTES)]
    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        list(pool.map(copy_piece, *zip(*pieces, strict=True)))
    return list(copies.values())


WAYS = {
    "read": lambda folder: copy(folder, by_mapping=False),
    "mapped": lambda folder: copy(folder, by_mapping=True),
    "mkd": lambda folder: mkd.Model.load(folder, progress=False),
}

# A virtual machine's host takes back free memory, and getting it again can cost more than the copy. To leave
# that out, as much is first used and freed. Only the second such pass is quick enough to stay.
PASSES_OVER_MEMORY = {"as_found": 0, "just_used": 2}


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def timed(memory: str, way: str, folder: Path) -> dict:
    for _ in range(PASSES_OVER_MEMORY[memory]):
        np.empty(weight_bytes(folder), np.uint8)[:: mmap.PAGESIZE] = 1
    began, cpu_began = time.perf_counter(), time.process_time()
    result = WAYS[way](folder)
    seconds = {"wall_s": time.perf_counter() - began, "cpu_s": time.process_time() - cpu_began}
    del result  # only now, since freeing it takes time too
    return seconds | {"peak_bytes": machine.describe()["peak_host_bytes"]}


def in_new_process(memory: str, way: str, folder: str) -> dict:
    return json.loads(subprocess.check_output([sys.executable, __file__, memory, way, folder]))


def main() -> None:
    kinds = list(itertools.product(PASSES_OVER_MEMORY, WAYS))
    with tempfile.TemporaryDirectory() as folder:
        write_stand_in(Path(folder))
        size = weight_bytes(Path(folder))
        rounds = [{kind: in_new_process(*kind, folder) for kind in kinds} for _ in range(1 + REPEATS)]
    runs = {  # the first round fills the caches
        memory: {way: [one[memory, way] for one in rounds[1:]] for way in WAYS}
        for memory in PASSES_OVER_MEMORY
    }
    print(json.dumps({"bytes": size, "runs": runs, "machine": machine.describe()}))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(timed(sys.argv[1], sys.argv[2], Path(sys.argv[3]))))
