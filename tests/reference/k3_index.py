"""Account for every name in Kimi K3's index of tensors, with no weights downloaded.

    python tests/reference/k3_index.py config.json model.safetensors.index.json[.gz]

It writes sparse files with those names, and with the shapes that Moonshot's code gives them, and opens those
as a checkpoint. mkd refuses one that lacks a tensor, or has one that it neither reads nor skips by name.
"""

import gzip
import json
import math
import re
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from mkd.checkpoint import open_checkpoint
from mkd.checkpoint.files import Location

VISION = ("vision_tower.", "mm_projector.")
_BYTES = {"U8": 1, "BF16": 2, "F32": 4}
_IN_FLOAT32 = ("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "e_score_correction_bias")


def language_model(text):
    """The shape of each of its tensors, by name."""
    hidden = text["hidden_size"]
    body = {"embed_tokens.weight": (text["vocab_size"], hidden), "norm.weight": (hidden,)}
    body |= {"output_attn_res_norm.weight": (hidden,), "output_attn_res_proj.weight": (1, hidden)}
    for layer in range(text["num_hidden_layers"]):
        is_recurrent = layer + 1 in text["linear_attn_config"]["kda_layers"]
        own = _under("self_attn", _delta_attention(text) if is_recurrent else _latent_attention(text))
        if layer < text["first_k_dense_replace"]:
            own |= _under("mlp", _mlp(hidden, text["intermediate_size"]))
        else:
            own |= _under("block_sparse_moe", _experts(text))
        own |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
        for reader in ("self_attention", "mlp"):
            own |= {f"{reader}_res_norm.weight": (hidden,), f"{reader}_res_proj.weight": (1, hidden)}
        body |= _under(f"layers.{layer}", own)
    return _under("language_model", _under("model", body) | {"lm_head.weight": (text["vocab_size"], hidden)})


def _under(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{module}.weight": shape for module, shape in shapes.items()}


def _delta_attention(text):
    hidden, linear = text["hidden_size"], text["linear_attn_config"]
    heads, width = linear["num_heads"], linear["head_dim"]
    rows = heads * width
    return {"A_log": (width,), "dt_bias": (rows,)} | _weights(
        **{f"{name}_proj": (rows, hidden) for name in "qkvg"},
        **{f"{name}_conv1d": (rows, 1, linear["short_conv_kernel_size"]) for name in "qkv"},
        f_a_proj=(width, hidden),
        f_b_proj=(rows, width),
        b_proj=(heads, hidden),
        o_norm=(width,),
        o_proj=(hidden, rows),
    )


def _latent_attention(text):
    hidden, heads = text["hidden_size"], text["num_attention_heads"]
    q_rank, kv_rank = text["q_lora_rank"], text["kv_lora_rank"]
    plain, shared, value = text["qk_nope_head_dim"], text["qk_rope_head_dim"], text["v_head_dim"]
    return _weights(
        q_a_proj=(q_rank, hidden),
        q_a_layernorm=(q_rank,),
        q_b_proj=(heads * (plain + shared), q_rank),
        kv_a_proj_with_mqa=(kv_rank + shared, hidden),
        kv_a_layernorm=(kv_rank,),
        kv_b_proj=(heads * (plain + value), kv_rank),
        g_proj=(heads * value, hidden),
        o_proj=(hidden, heads * value),
    )


def _mlp(hidden, width):
    return _weights(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def _experts(text):
    hidden, latent = text["hidden_size"], text["routed_expert_hidden_size"]
    count, width = text["num_experts"], text["moe_intermediate_size"]
    shapes = {"gate.e_score_correction_bias": (count,)} | _weights(
        gate=(count, hidden),
        routed_expert_down_proj=(latent, hidden),
        routed_expert_norm=(latent,),
        routed_expert_up_proj=(hidden, latent),
    )
    matrices = {"w1": (width, latent), "w3": (width, latent), "w2": (latent, width)}
    for expert in range(count):
        for name, (rows, columns) in matrices.items():
            packed = {"weight_packed": (rows, columns // 2), "weight_scale": (rows, columns // 32)}
            shapes |= _under(f"experts.{expert}.{name}", packed)
    return shapes | _under("shared_experts", _mlp(hidden, width * text["num_shared_experts"]))


def vision_bytes(vision):
    width, merged = (
        vision["vt_hidden_size"],
        vision["vt_hidden_size"] * math.prod(vision["merge_kernel_size"]),
    )
    block = width * (4 * vision["qkv_hidden_size"] + 2 * vision["vt_intermediate_size"] + 2)
    patches = width * (
        vision["init_pos_emb_height"] * vision["init_pos_emb_width"] + 3 * vision["patch_size"] ** 2
    )
    projector = merged * merged + (merged + 1) * vision["text_hidden_size"]
    return (block * vision["vt_num_hidden_layers"] + width + patches + projector) * _BYTES["BF16"]


def _dtype(name):
    return "U8" if ".experts." in name else "F32" if name.endswith(_IN_FLOAT32) else "BF16"


def write_hollow(folder, weight_map, shapes):
    """Files of zeros, which take no room on the disk. A tensor of the vision tower has one value."""
    by_file = defaultdict(list)
    for name, file in weight_map.items():
        by_file[file].append(name)
    for file, names in by_file.items():
        header, end = {}, 0
        for name in names:
            shape = (1,) if name.startswith(VISION) else shapes[name]
            start, end = end, end + math.prod(shape) * _BYTES[_dtype(name)]
            header[name] = {"dtype": _dtype(name), "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(out.tell() + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def names_read(folder):
    return set(open_checkpoint(Location(folder)).open_source().names_taken())


def main(config_path, index_path):
    with (gzip.open if index_path.endswith(".gz") else open)(index_path, "rt") as file:
        index = json.load(file)
    config = json.loads(Path(config_path).read_text())
    shapes = language_model(config["text_config"])
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(config_path, Path(name) / "config.json")
        write_hollow(Path(name), index["weight_map"], shapes)
        read = names_read(Path(name))
    kinds = Counter((name in read, re.sub(r"\.\d+\.", ".N.", name)) for name in index["weight_map"])
    for (is_read, pattern), count in sorted(kinds.items()):
        print(f"{'read' if is_read else 'skipped':8}{count:7}  {pattern}")
    skipped = index["weight_map"].keys() - read
    size = sum(math.prod(shapes[name]) * _BYTES[_dtype(name)] for name in read)
    unexplained = index["metadata"]["total_size"] - size - vision_bytes(config["vision_config"])
    print(f"{len(read)} read, with {size} bytes, and {len(skipped)} skipped; {unexplained} bytes unexplained")
    if unexplained:
        sys.exit("the shapes do not add up to the index's total_size")
    if others := [name for name in skipped if not name.startswith(VISION)]:
        sys.exit(f"{others[0]} is neither read nor part of the vision tower")


if __name__ == "__main__":
    main(*sys.argv[1:])
