"""How vLLM 0.36 and SGLang 1.0 read a compressed-tensors folder, restated from their source.

It shares nothing with mkd's export, and goes by the files alone. Kernels' limits on tile sizes are left out.
It is stricter in one way: a joined module must be a target by its own name, as only some families need.
"""

import json
import re
from collections import defaultdict

import numpy as np

from mkd.checkpoint.tensor_files import index_tensors

ENGINES = ("vllm", "sglang")
KNOWN_TO_TRANSFORMERS = {
    *("llama", "mistral", "qwen2", "qwen3", "granitemoe", "mixtral", "olmoe", "qwen3_moe", "glm4_moe"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"),
}
LINEAR = re.compile(r"(.*(?:_proj|_with_mqa|\.wq_b|\.wk|\.w[123])|lm_head)\.weight(?:_packed)?")
STACKED = re.compile(r"(.*)\.(?:input_linear\.weight|experts\.gate_up_proj)")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Folder:
    def __init__(self, path):
        self.path, self.config = path, json.loads((path / "config.json").read_text())
        self.family, self.settings = self.config["model_type"], self.config.get("quantization_config")
        self.tensors = index_tensors(path.glob("*.safetensors"))
        self.linears = sorted(found[1] for name in self.tensors if (found := LINEAR.fullmatch(name)))

    def scheme(self, engine, module):
        """None if it is loaded unquantised."""
        if (engine, self.family) == ("sglang", "mixtral"):
            module = module.removeprefix("model.")
        if any(_matches(one, module) for one in self.settings["ignore"]):
            return None
        groups = self.settings["config_groups"].values()
        found = [group for group in groups if any(_matches(one, module) for one in group["targets"])]
        assert found or not groups or engine == "vllm", f"SGLang finds no target for {module}"
        return found[0] if found else None


def _matches(target, module):
    return re.match(target[3:], module) if target.startswith("re:") else target == module


def check(path):
    folder = Folder(path)
    _check_metadata(folder)
    if not folder.settings:
        assert not any("scale" in name for name in folder.tensors)
        return
    for engine in ENGINES:
        for module, parts in _joined(folder, engine).items():
            _check_linear(folder, engine, module, parts)
        stacks = {found[1] for name in folder.tensors if (found := STACKED.fullmatch(name))}
        for block in stacks | {one.split(".experts.")[0] for one in folder.linears if ".experts." in one}:
            _check_experts(folder, engine, block)


def _check_metadata(folder):
    assert folder.family in KNOWN_TO_TRANSFORMERS, f"transformers does not know {folder.family}"
    assert folder.config["architectures"][0].endswith("ForCausalLM") and "auto_map" not in folder.config
    if (settings := folder.path / "tokenizer_config.json").exists():
        assert "auto_map" not in json.loads(settings.read_text()), "the tokenizer needs code"
        assert (folder.path / "tokenizer.json").exists()


def _joined(folder, engine):
    """Each module that the engine builds, but for routed experts, with the stored ones that fill it."""
    into = dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
    if "kv_lora_rank" not in folder.config:
        into |= dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
    elif folder.config.get("q_lora_rank"):
        name = "fused_qkv_a_proj" if engine == "vllm" else "fused_qkv_a_proj_with_mqa"
        into |= dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), name)
    modules = defaultdict(list)
    for last in [*into, None]:
        for stored in folder.linears:
            parent, _, own = stored.rpartition(".")
            if ".experts." not in stored and (own == last if last else own not in into):
                modules[f"{parent}.{into[own]}" if last else stored].append(stored)
    return modules


def _check_linear(folder, engine, module, parts):
    scheme = folder.scheme(engine, module)
    _check_parts(folder, scheme, parts)
    if not scheme:
        return
    weights = scheme["weights"]
    if module == "lm_head":
        assert weights["strategy"] != "block" and folder.family != "mixtral", "this head is not loaded"
    if engine == "sglang":
        assert weights["strategy"] != "block" or scheme["input_activations"], "no weight-only FP8 in blocks"
        assert not module.endswith(".wk") or weights.get("block_structure") == [128, 128]
        assert not ("fused_qkv_a" in module and weights["strategy"] == "tensor_group")


def _check_experts(folder, engine, block):
    stored = ("w1", "w3", "w2") if folder.family == "mixtral" else PROJECTIONS
    asked = stored if engine == "vllm" else PROJECTIONS
    scheme, *others = (folder.scheme(engine, f"{block}.experts.0.{name}") for name in asked)
    assert others == [scheme, scheme], f"{block}'s experts have several schemes"
    experts = {one.rpartition(".")[0] for one in folder.linears if one.startswith(f"{block}.experts.")}
    assert experts or not scheme, "stacked experts load only unquantised"
    if engine == "sglang" and f"{block}.shared_experts.up_proj" in folder.linears:
        shared = folder.scheme(engine, f"{block}.shared_experts.up_proj")
        if folder.family == "glm4_moe" or (shared is None) == (scheme is None):
            experts.add(f"{block}.shared_experts")  # which it then loads as one more routed expert
    for expert in experts:
        _check_parts(folder, scheme, [f"{expert}.{name}" for name in stored[:2]])
        _check_parts(folder, scheme, [f"{expert}.{stored[2]}"])
    if scheme and scheme["weights"]["type"] == "int":
        assert engine == "vllm" or folder.settings["format"] == "pack-quantized", folder.settings["format"]
    elif scheme and scheme["weights"]["num_bits"] == 8:
        assert scheme["input_activations"], "no weight-only FP8 experts"


def _check_parts(folder, scheme, parts):
    """The parts of one module hold just the tensors that its scheme makes room for."""
    for part in parts:
        found = {
            name.removeprefix(f"{part}.weight"): entry
            for name, entry in folder.tensors.items()
            if name.startswith(f"{part}.weight")
        }
        if not scheme:
            assert found.keys() == {""} and found[""].dtype in ("BF16", "F16", "F32"), f"{part} is quantised"
            continue
        weights, inputs = scheme["weights"], scheme["input_activations"]
        if weights["type"] == "int":
            zeros = set() if weights["symmetric"] else {"_zero_point"}
            assert found.keys() == {"_packed", "_scale", "_shape", *zeros}, f"{part} has another scheme"
            assert scheme["format"] == "pack-quantized" and not inputs
            assert weights.get("group_size") in (None, 32, 64, 128)
            rows, words = found["_packed"].shape
            columns = words * 32 // weights["num_bits"]
            assert found["_scale"].shape == (rows, columns / (weights.get("group_size") or columns)), part
        elif weights["num_bits"] == 4:
            assert found.keys() == {"_packed", "_scale", "_global_scale"}, f"{part} has another scheme"
            first = folder.tensors[f"{parts[0]}.weight_global_scale"].read()
            assert np.array_equal(found["_global_scale"].read(), first), f"{part} has its own global scale"
        else:
            assert found.keys() == {"", "_scale"} and found[""].dtype == "F8_E4M3", f"{part} is not FP8"
            rows, columns = found[""].shape
            high, wide = weights.get("block_structure") or (1, columns)
            assert found["_scale"].shape == (-(-rows // high), columns / wide), part
            assert part == parts[-1] or rows % high == 0, f"a block spans {part} and the next matrix"
            if inputs:
                by_block = {"strategy": "group", "group_size": wide}
                wanted = by_block if weights["strategy"] == "block" else {"strategy": "token"}
                assert inputs.items() >= (wanted | {"type": "float", "num_bits": 8, "dynamic": True}).items()


def sglang_key_scale(path, layer):
    """What SGLang's FP8 cache divides a layer's keys by, or None if it keeps them unquantised."""
    folder, attention = Folder(path), f"model.layers.{layer}.self_attn."
    if not (folder.settings and folder.settings["kv_cache_scheme"]):
        return None
    if folder.family in ("qwen3", "qwen3_moe", "glm4_moe"):
        return 1.0
    assert folder.family != "olmoe" or f"{attention}k_scale" not in folder.tensors, "an unknown tensor"
    if "kv_lora_rank" in folder.config:
        name = "k_proj.k_scale"
    else:
        name = "k_scale" if folder.family in ("llama", "mistral") else "attn.k_scale"
    entry = folder.tensors.get(attention + name)
    return entry.read().item() if entry else 1.0
