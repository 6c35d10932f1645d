"""What published checkpoints call each tensor."""

import itertools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from mkd.model.inventory import Tensor

# By mkd's name, every name that a tensor goes by, the most usual first. "{}" stands for an expert's number.
# A name that several share within a layer is one tensor, with their rows in the inventory's order.
Names = Mapping[str, tuple[str, ...]]

_PROJECTIONS = ("gate", "up", "down")


def expert_names(block: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Names:
    """A matrix for each expert."""
    modules = zip(_PROJECTIONS, (gate, up, down), strict=True)
    return {f"expert_{name}": (f"{block}.experts.{{}}.{module}.weight",) for name, module in modules}


def fused_names(gate_and_up: str, down: str) -> Names:
    """One tensor for all of a layer's experts."""
    return {"expert_gate": (gate_and_up,), "expert_up": (gate_and_up,), "expert_down": (down,)}


def any_of(*tables: Names) -> Names:
    names = {name for table in tables for name in table}
    return {name: tuple(one for table in tables for one in table.get(name, ())) for name in names}


_ONE_EACH = {
    "embedding": "embed_tokens.weight",
    "norm": "norm.weight",
    "head": "lm_head.weight",
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    **{name: f"self_attn.{name}_proj.weight" for name in "qkvo"},
    **{f"{name}_bias": f"self_attn.{name}_proj.bias" for name in "qkvo"},
    "q_norm": "self_attn.q_norm.weight",
    "k_norm": "self_attn.k_norm.weight",
    "q_down": "self_attn.q_a_proj.weight",
    "q_down_norm": "self_attn.q_a_layernorm.weight",
    "q_up": "self_attn.q_b_proj.weight",
    "kv_down": "self_attn.kv_a_proj_with_mqa.weight",
    "kv_down_norm": "self_attn.kv_a_layernorm.weight",
    "k_up": "self_attn.kv_b_proj.weight",
    "v_up": "self_attn.kv_b_proj.weight",
    "index_q": "self_attn.indexer.wq_b.weight",
    "index_k": "self_attn.indexer.wk.weight",
    "index_k_norm": "self_attn.indexer.k_norm.weight",
    "index_k_bias": "self_attn.indexer.k_norm.bias",
    "index_heads": "self_attn.indexer.weights_proj.weight",
    "router": "mlp.gate.weight",
    "router_bias": "mlp.gate.e_score_correction_bias",
    **{name: f"mlp.{name}_proj.weight" for name in _PROJECTIONS},
    **{f"shared_{name}": f"mlp.shared_experts.{name}_proj.weight" for name in _PROJECTIONS},
}
_USUAL = any_of(
    {name: (one,) for name, one in _ONE_EACH.items()},
    expert_names("mlp"),
    fused_names("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),  # as transformers 5 holds them
)


@dataclass(frozen=True)
class Naming:
    """The names under which one family's checkpoints may hold each tensor."""

    own: Names = field(default_factory=dict)  # tried before the usual ones
    bodies: tuple[str, ...] = ("model.", "")  # prefixes; a model saved without its head has none
    heads: tuple[str, ...] = ("",)
    layers: tuple[str, ...] = ("layers.{}.",)  # with the layer's number
    offsets_norms: bool = False  # most gains are stored less 1

    def candidates(self, tensor: Tensor) -> list[str]:
        layers = [""] if tensor.layer is None else [layer.format(tensor.layer) for layer in self.layers]
        prefixes = self.heads if tensor.name == "head" else self.bodies
        return list(map("".join, itertools.product(prefixes, layers, self._names(tensor.name))))

    def find(self, tensor: Tensor, exists: Callable[[str], bool]) -> str | None:
        return next((name for name in self.candidates(tensor) if exists(name.format(0))), None)

    def as_linear(self, tensor: Tensor) -> str:
        """The usual name under which each matrix is a module of its own."""
        return next(name for name in self.candidates(tensor) if "{}" in name or not tensor.is_expert)

    def _names(self, name: str) -> tuple[str, ...]:
        """A usual name does not count where this naming gives it to another tensor."""
        own = self.own.get(name, ())
        usual = _USUAL.get(name, ())
        return own + tuple(one for one in usual if not any(one in taken for taken in self.own.values()))


def _weights_of(modules: Mapping[str, str]) -> Names:
    return {name: (f"{module}.weight",) for name, module in modules.items()}


GRANITE = Naming(
    any_of(
        {"router": ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight")},
        fused_names("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        fused_names("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        expert_names("block_sparse_moe"),
    )
)
MIXTRAL = Naming(
    {"router": ("block_sparse_moe.gate.weight",), **expert_names("block_sparse_moe", "w1", "w3", "w2")}
)
BESIDE_VISION = Naming(
    bodies=("language_model.model.", "model.language_model."), heads=("language_model.", "")
)
_WITH_OR_WITHOUT_VISION = ("model.language_model.", "model.", "language_model.", "")

_KIMI_DELTA = {
    **_weights_of({name: f"self_attn.{name[-1]}_proj" for name in ("delta_q", "delta_k", "delta_v", "q")}),
    **_weights_of(dict.fromkeys(("delta_o", "o"), "self_attn.o_proj")),
    **_weights_of(dict.fromkeys(("delta_gate", "output_gate"), "self_attn.g_proj")),
    **_weights_of({f"{name}_conv": f"self_attn.{name}_conv1d" for name in "qkv"}),
    "delta_gate_down": ("self_attn.g_a_proj.weight",),
    "delta_gate_up": ("self_attn.g_b_proj.weight",),
    "delta_norm": ("self_attn.o_norm.weight",),
    "beta": ("self_attn.b_proj.weight",),
    "decay_down": ("self_attn.f_a_proj.weight",),
    "decay_up": ("self_attn.f_b_proj.weight",),
    "decay_bias": ("self_attn.dt_bias",),
    "decay_log_rate": ("self_attn.A_log",),
}
_BLOCK_READERS = {"attention": "self_attention", "mlp": "mlp", "last": "output_attn"}
KIMI_LINEAR = Naming(
    {
        **_KIMI_DELTA,
        **MIXTRAL.own,
        "router_bias": ("block_sparse_moe.gate.e_score_correction_bias",),
        # transformers saves a dense MLP under the second.
        **{n: (f"mlp.{n}_proj.weight", f"block_sparse_moe.{n}_proj.weight") for n in _PROJECTIONS},
        **_weights_of({f"shared_{n}": f"block_sparse_moe.shared_experts.{n}_proj" for n in _PROJECTIONS}),
        "routed_in": ("block_sparse_moe.routed_expert_down_proj.weight",),
        "routed_norm": ("block_sparse_moe.routed_expert_norm.weight",),
        "routed_out": ("block_sparse_moe.routed_expert_up_proj.weight",),
        **_weights_of({f"{ours}_blocks_norm": f"{its}_res_norm" for ours, its in _BLOCK_READERS.items()}),
        **_weights_of({f"{ours}_blocks_query": f"{its}_res_proj" for ours, its in _BLOCK_READERS.items()}),
    }
)
KIMI_K3 = Naming(KIMI_LINEAR.own, BESIDE_VISION.bodies, BESIDE_VISION.heads)
GLM5_NEXT = Naming(
    {
        **_KIMI_DELTA,
        **{
            f"{sublayer}_{ours}": (f"hc_{block}_{its}",)
            for sublayer, block in {"attention": "attn", "mlp": "ffn"}.items()
            for ours, its in {"mix": "fn", "mix_bias": "base", "mix_scales": "scale"}.items()
        },
        "index_pool": ("self_attn.indexer.index_kpool_compress_gate",),
        "index_pool_bias": ("self_attn.indexer.index_kpool_compress_ape",),
    },
    _WITH_OR_WITHOUT_VISION,
)
QWEN3_5 = Naming(
    {
        **_weights_of({f"delta_{name}": "linear_attn.in_proj_qkv" for name in "qkv"}),
        **_weights_of({f"{name}_conv": "linear_attn.conv1d" for name in "qkv"}),
        "delta_gate": ("linear_attn.in_proj_z.weight",),
        "delta_norm": ("linear_attn.norm.weight",),
        "delta_o": ("linear_attn.out_proj.weight",),
        "beta": ("linear_attn.in_proj_b.weight",),
        "decay": ("linear_attn.in_proj_a.weight",),
        "decay_bias": ("linear_attn.dt_bias",),
        "decay_log_rate": ("linear_attn.A_log",),
        **_weights_of({f"shared_{name}": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS}),
        "shared_output_gate": ("mlp.shared_expert_gate.weight",),
    },
    _WITH_OR_WITHOUT_VISION,
    offsets_norms=True,
)


def mtp_naming(target: Naming, layer: int) -> Naming:
    """All its tensors are those of one more layer of its target."""
    own = {"norm": "shared_head.norm", "token_norm": "enorm", "state_norm": "hnorm", "fuse": "eh_proj"}
    bodies = tuple(f"{body}layers.{layer}." for body in target.bodies)
    return Naming(any_of(_weights_of(own), target.own), bodies, layers=("",))


def eagle3_naming(taps: int) -> Naming:
    own = {"fuse": "fc", "state_norm": "input_norm", "token_norm": "input_layernorm"}
    own |= {f"tap_{tap}_norm": f"fc_norm.{tap}" for tap in range(taps)}
    names = {**_weights_of(own), "attention_norm": ("hidden_norm.weight",), "head_offsets": ("d2t",)}
    return Naming(names, bodies=("", "model."), layers=("midlayer.", "layers.0."))


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def is_quantised(name: str, stored: Container[str]) -> bool:
    """Every quantised format keeps one of these beside, or in place of, the weight."""
    return any(one in stored for one in (f"{name}_scale", f"{name}_scale_inv", f"{module_of(name)}.qweight"))
