"""Write tiny random drafters for the checkpoints in tiny/, each with the logits of three draft steps.

    pip install torch==2.13.0 transformers==5.27.1 openai datasets httpx pydantic-settings loguru psutil
    pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0
    python tests/reference/make_drafters.py [folder names]

mkd is not imported: MTP layers are run by transformers, and EAGLE-3 by speculators. At length n, step 1 reads
the pairs (target's state at t, token t + 1) for t < n. Later steps add the drafter's own state and token.
"""

import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import speculators
import torch
import transformers
from safetensors.torch import save_file
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers.masking_utils import create_causal_mask, create_compression_mask
from transformers.modeling_layers import MtpLayer
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

TINY, OUT = Path(__file__).with_name("tiny"), Path(__file__).with_name("drafters")
VOCAB, HIDDEN, LENGTHS, STEPS = 264, 64, (22, 33, 44), 3
MARGIN = 0.005  # by which a drafter's choices of tokens, experts and attended positions must be won

COMMON = {
    "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 8, "max_position_embeddings": 512, "hidden_act": "silu", "rms_norm_eps": 1e-5,
    "bos_token_id": None, "eos_token_id": 256, "tie_word_embeddings": False,
}  # fmt: skip
GQA = COMMON | {"num_key_value_heads": 4, "head_dim": 16, "rope_theta": 2000.0, "rope_scaling": None}
MLA = COMMON | {
    "num_key_value_heads": 8, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8, "v_head_dim": 8, "rope_theta": 500.0,
    "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32,
                     "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}  # fmt: skip
IDS = "eagle_aux_hidden_state_layer_ids"  # i is the stream going into layer i, or into the last norm
MTP = ("mtp_deepseek_v3", "mtp_deepseek_v32", "mtp_glm_moe_dsa", "mtp_glm4_moe")
EAGLES = {
    "eagle3_llama": ("deepseek_v3", GQA, {IDS: [0, 1, 2], "draft_vocab_size": 128}),
    "eagle3_speculators": ("qwen3_moe", GQA, {
        IDS: [0, 2], "draft_vocab_size": 128, "norm_before_residual": True, "norm_before_fc": True,
        "norm_output": True,
    }),
    "eagle3_latent": ("deepseek_v3", MLA, {
        IDS: [0, 1, 2], "draft_vocab_size": VOCAB, "fc_norm": True, "norm_output": True,
    }),
}  # fmt: skip


class Margins(torch.overrides.TorchFunctionMode):
    """Find the narrowest choice of any top-k at the last position. In one layer, only those reach logits."""

    least = np.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk):
            scores, k = args[0].flatten(0, -2)[-1].sort(descending=True).values, result[0].shape[-1]
            if k < len(scores):
                self.least = min(self.least, float(scores[k - 1] - scores[k]))
        return result


def fix_epsilon(model, epsilon):
    for name, module in model.named_modules():  # transformers fixes these at 1e-6; vLLM and SGLang do not
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = epsilon


def randomise(model, epsilon):
    for name, tensor in model.eval().state_dict().items():
        if tensor.is_floating_point():
            if tensor.ndim == 1:
                tensor.normal_(float("norm" in name and name.endswith("weight")), 0.3)
            else:  # attention averages its values, so its output needs the larger weights
                tensor.normal_(0, tensor.shape[-1] ** -0.5 * (2 if "o_proj" in name else 1))
            tensor.copy_(tensor.bfloat16())
    fix_epsilon(model, epsilon)


class Target:
    def __init__(self, name):
        self.name, self.streams = name, []
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            TINY / name, dtype=torch.float32, attn_implementation="eager"
        )
        self.config, self.body = self.model.config, self.model.model
        fix_epsilon(self.model, self.config.rms_norm_eps)
        for module in (*self.body.layers, self.body.norm):
            module.register_forward_pre_hook(lambda _, args: self.streams.append(args[0]))
        expected = np.load(TINY / name / "expected.npz")
        self.tokens = torch.tensor(expected["tokens"][None])
        self.states = self.body(self.tokens).last_hidden_state
        np.testing.assert_allclose(self.model.lm_head(self.states)[0], expected["logits"], atol=1e-4)


class Mtp:
    def __init__(self, name, target):
        self.target, self.shares_index = target, target.name == "glm_moe_dsa"
        config, body = target.config, target.body
        # Every target's last layer has experts, and in the sparse families an indexer.
        self.layer = MtpLayer(config, type(body.layers[-1]), type(body.norm), len(body.layers) - 1)
        self.layer.mtp_block.register_forward_hook(lambda _, __, y: y[0] if isinstance(y, tuple) else y)
        randomise(self.layer, config.rms_norm_eps)
        if self.shares_index:
            self.layer.mtp_block.self_attn.indexer.register_forward_hook(self.share_index)

    def share_index(self, _, __, selected):
        selected[:, self.length :] = selected[:, self.length - 1 : self.length]

    def step(self, states, tokens):
        """Logits and state at the last pair. Earlier pairs are run again, in place of a cache."""
        config, body = self.target.config, self.target.body
        embedded, positions = body.embed_tokens(tokens), torch.arange(tokens.shape[1])[None]
        create_mask = create_compression_mask if hasattr(config, "index_topk") else create_causal_mask
        mask = create_mask(config=config, inputs_embeds=embedded, attention_mask=None, cache=None)
        state = self.layer(embedded, states, body.rotary_emb(states, positions), mask, positions, None)
        return self.target.model.lm_head(state[0, -1]), state[:, -1:]

    def draft(self, length):
        self.length = length
        states, tokens = self.target.states[:, :length], self.target.tokens[:, 1 : length + 1]
        for _ in range(STEPS):
            logits, state = self.step(states, tokens)
            states, tokens = torch.cat([states, state], 1), torch.cat([tokens, logits.argmax().view(1, 1)], 1)
            yield logits

    def save(self, folder):
        tensors = {
            name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm"): tensor
            for name, tensor in self.layer.state_dict().items()
        }
        gates, ups = tensors.pop("mlp.experts.gate_up_proj").chunk(2, 1)
        for part, stack in {"gate": gates, "up": ups, "down": tensors.pop("mlp.experts.down_proj")}.items():
            tensors |= {f"mlp.experts.{i}.{part}_proj.weight": matrix for i, matrix in enumerate(stack)}
        if self.target.name == "deepseek_v3":
            tensors["embed_tokens.weight"] = self.target.body.embed_tokens.weight
            tensors["shared_head.head.weight"] = self.target.model.lm_head.weight
        prefix = f"model.layers.{self.target.config.num_hidden_layers}."
        tensors = {prefix + name: tensor.bfloat16() for name, tensor in tensors.items()}
        save_file(tensors, folder / "layer.safetensors", {"format": "pt"})
        shared = {"index_share_for_mtp_iteration": True} if self.shares_index else {}
        write_config(folder, {"num_nextn_predict_layers": 1} | shared)


class Eagle:
    def __init__(self, name, target):
        self.target, (_, self.shape, self.options) = target, EAGLES[name]
        self.native = name == "eagle3_speculators"
        verifier = speculators.VerifierConfig.from_config(target.config, f"tiny/{target.name}")
        self.model = model = speculators.Eagle3DraftModel(speculators.Eagle3SpeculatorConfig(
            transformer_layer_config=transformers.LlamaConfig(**GQA, attn_implementation="eager"),
            speculators_config=speculators.SpeculatorsConfig(
                algorithm="eagle3", default_proposal_method="greedy", verifier=verifier,
                proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=STEPS)],
            ),
            **self.options,
        ))  # fmt: skip
        if self.shape is MLA:
            config = transformers.DeepseekV3Config(**json.loads(json.dumps(MLA)), attn_implementation="eager")
            model.rotary_emb = deepseek.DeepseekV3RotaryEmbedding(config)
            model.layers[0].self_attn = attention = deepseek.DeepseekV3Attention(config, 0)
            for part in ("q_a_proj", "kv_a_proj_with_mqa"):
                width = getattr(attention, part).out_features
                setattr(attention, part, torch.nn.Linear(2 * HIDDEN, width, bias=False))
        randomise(model, COMMON["rms_norm_eps"])
        if not self.native:
            model.embed_tokens = target.body.embed_tokens
        self.kept = torch.randperm(VOCAB)[: model.draft_vocab_size].sort().values
        offsets = self.kept - torch.arange(len(self.kept))
        model.load_vocab_mappings(torch.isin(torch.arange(VOCAB), self.kept), offsets)

    def draft(self, length):
        """speculators unrolls draft steps at every position, each on the token that follows in its input."""
        streams = torch.cat([self.target.streams[i][:, :length] for i in self.options[IDS]], -1)
        tokens, seen = self.target.tokens[:, 1 : length + 1], []
        with self.model.lm_head.register_forward_hook(lambda _, __, y: seen.append(y[0, length - 1])):
            for step in range(STEPS):
                padded = torch.nn.functional.pad(streams, (0, 0, 0, step))
                self.model(padded, tokens, torch.zeros_like(tokens), ttt_steps=step + 1)
                logits = torch.full((VOCAB,), -torch.inf).index_copy(0, self.kept, seen[-1])
                tokens = torch.cat([tokens, logits.argmax().view(1, 1)], 1)
                yield logits

    def save(self, folder):
        (folder / "target.txt").write_text(self.target.name + "\n")
        if self.native:
            self.model.to(torch.bfloat16).save_pretrained(folder)
            for source in folder.glob("*.py"):  # speculators copies its own code beside the weights
                source.unlink()
            return
        latent, options = self.shape is MLA, dict(self.options)
        tensors = {
            name if latent else name.replace("layers.0", "midlayer"): t.bfloat16() if "weight" in name else t
            for name, t in self.model.state_dict().items()
            if not name.startswith(("verifier", "embed_tokens"))
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = {
            "architectures": ["Eagle3DeepseekV2ForCausalLM" if latent else "LlamaForCausalLMEagle3"],
            "model_type": "kimi_k2" if latent else "llama", "torch_dtype": "bfloat16",
            "eagle_config": {IDS: options.pop(IDS), "use_aux_hidden_state": True},
        }  # fmt: skip
        write_config(folder, config | self.shape | options)


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def choose(name):
    """The first random drafter that meets no near tie, and its logits."""
    target = Target(name.removeprefix("mtp_") if name in MTP else EAGLES[name][0])
    for seed in itertools.count():
        torch.manual_seed(seed)
        drafter = (Mtp if name in MTP else Eagle)(name, target)
        with Margins() as margins:
            logits = torch.stack([torch.stack(list(drafter.draft(length))) for length in LENGTHS])
        if min(margins.least, -logits.topk(2).values.diff().max()) > MARGIN:
            return drafter, logits.numpy()


@torch.no_grad()
def main(names):
    for name in names:
        drafter, logits = choose(name)
        folder = OUT / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        drafter.save(folder)
        np.savez(folder / "expected.npz", lengths=LENGTHS, logits=logits, drafts=logits.argmax(-1))


if __name__ == "__main__":
    main(sys.argv[1:] or (*MTP, *EAGLES))
