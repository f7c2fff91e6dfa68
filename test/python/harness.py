"""A folder with a recipe, a model and data, in which tests run lfc as a user would."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml

import makers
from token_files import write_tokens

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("LFC_BIN", ROOT / "build/bin")).resolve()
HAS_CUDA = (PROGRAMS.parent / "test/device/mock/mock_cuda").exists()
BYTE_MODEL = ROOT / "examples/bytes"
VOCABULARY = 257

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": None,
}
_EXPERTS = _LLAMA | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEPSEEK = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 256,
}
_SIGMOID_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = _HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
# With few heads, many scores would tie at 0, and PyTorch breaks ties in no stated order.
_INDEXED = _DEEPSEEK | {"q_lora_rank": 32, "n_group": 1, "topk_group": 1}
_INDEXED |= {"index_topk": 6, "index_n_heads": 32, "index_head_dim": 12}
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_COMPRESSED = _SIGMOID_EXPERTS | {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
_COMPRESSED |= {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "partial_rotary_factor": 0.5}
_COMPRESSED |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention", _SPARSE, _HEAVY]}
_COMPRESSED |= {"compress_rates": {_SPARSE: 3, _HEAVY: 8}, "sliding_window": 5}
_COMPRESSED |= {"index_topk": 3, "index_n_heads": 32, "index_head_dim": 12, "num_hash_layers": 1}
_COMPRESSED |= {"hc_sinkhorn_iters": 3, "swiglu_limit": 0.7}
CONFIGS = {
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 32, "n_group": 4, "topk_group": 2},
    "deepseek_v32": _INDEXED,
    "deepseek_v4": _COMPRESSED,
    "glm_moe_dsa": _INDEXED | {"num_hidden_layers": 3, "index_topk_pattern": "FSF"},
    "ernie4_5": _LLAMA,
    "ernie4_5_moe": _LLAMA | {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 32},
    "mixtral": _LLAMA | {"num_local_experts": 8},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 48},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
    | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "llama": _LLAMA | {"tie_word_embeddings": True},
    # Steps are long, so that the scan weighs as much as what goes round it.
    "mamba2": {"hidden_size": 64, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 16}
    | {"state_size": 16, "n_groups": 2, "chunk_size": 8}
    | {"time_step_min": 0.01, "time_step_max": 0.5},
    "mistral": _LLAMA | {"sliding_window": 8},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 32},
    "qwen3_5_text": _LLAMA | _DELTA_NET,
    "qwen3_5_moe_text": _EXPERTS | _DELTA_NET | {"shared_expert_intermediate_size": 48},
    "qwen3_next": _EXPERTS | _DELTA_NET | {"shared_expert_intermediate_size": 48},
    "kimi_linear": {key: _DEEPSEEK[key] for key in list(_DEEPSEEK)[:9]}
    | _HYBRID
    | {"num_experts": 8, "num_experts_per_token": 2, "moe_intermediate_size": 32}
    | {"linear_num_heads": 4, "linear_head_dim": 16, "pad_token_id": 0},
    "bloom": {"hidden_size": 96, "n_layer": 2, "n_head": 6},
    "gemma": _LLAMA,
    "gemma2": _LLAMA
    | {"sliding_window": 8, "query_pre_attn_scalar": 3}
    | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "glm": _LLAMA,
    "glm4": _LLAMA,
    "gemma3_text": _LLAMA
    | {"sliding_window": 8, "query_pre_attn_scalar": 3, "sliding_window_pattern": 2},
    "glm4_moe": _LLAMA | _SIGMOID_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": {key: _DEEPSEEK[key] for key in list(_DEEPSEEK)[:9]}
    | _SIGMOID_EXPERTS
    | {"q_lora_rank": 32},
    "lfm2": _LLAMA | {"full_attn_idxs": [1], "block_multiple_of": 16, "conv_bias": True},
    "minimax_m2": _LLAMA | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "ministral3": _LLAMA,
    "nemotron_h": {key: _LLAMA[key] for key in _LLAMA if key != "num_hidden_layers"}
    | _SIGMOID_EXPERTS
    | {"hybrid_override_pattern": "ME*-", "moe_shared_expert_intermediate_size": 40}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
    | {"chunk_size": 8, "time_step_min": 0.01, "time_step_max": 0.5},
    "olmo2": _LLAMA,
    "olmo3": _LLAMA | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2, "pad_token_id": None},
    "gpt_oss": _LLAMA | {"num_local_experts": 8, "num_experts_per_tok": 4, "sliding_window": 8},
    "gemma4_text": _LLAMA
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "global_head_dim": 32, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
    | {"sliding_window": 8, "final_logit_softcapping": 2.0, "pad_token_id": 7},
    "granitemoehybrid": _LLAMA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 40}
    | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 8}
    | {"embedding_multiplier": 3, "logits_scaling": 2}
    | {"residual_multiplier": 0.7, "attention_multiplier": 0.2},
    "llama4_text": _LLAMA
    | {"intermediate_size_mlp": 48, "num_local_experts": 8, "no_rope_layer_interval": 2}
    | {"attention_chunk_size": 12, "floor_scale": 5, "attn_scale": 0.4},
    "hunyuan_v1_moe": _LLAMA | {"num_experts": 8, "moe_topk": 2},
    "minicpm3": {key: _DEEPSEEK[key] for key in list(_DEEPSEEK)[:9]}
    | {"q_lora_rank": 32, "scale_emb": 3, "dim_model_base": 16},
    "phi3": _LLAMA,
    "phimoe": _LLAMA
    | {"num_local_experts": 8, "attention_bias": True, "lm_head_bias": True}
    | {"router_jitter_noise": 0.0, "router_aux_loss_coef": 0.0},
}

# Adam's epsilon is large, so that an update follows its gradient's size and not only its sign.
RECIPE = {
    "model": "./model",
    "target": "cpu",
    "precision": "f32",
    "seq_length": 32,
    "micro_batch_size": 2,
    "global_batch_size": 4,
    "steps": 3,
    "data": {"path": "tokens", "shuffle": False},
    "optimizer": {
        "lr": 0.1,
        "betas": [0.9, 0.95],
        "eps": 0.1,
        "weight_decay": 0.01,
        "clip_grad_norm": 0.5,
        "schedule": "constant",
    },
    "output": "out",
}


def layout(**keys):
    """The argument that sets these `parallel` keys."""
    return f"parallel={json.dumps(keys)}"


def snapshot(folder):
    """Every entry below a folder, with what would show that it was touched."""
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


class Project:
    def __init__(self, folder, cache):
        self.folder = folder
        self.recipe = dict(RECIPE)
        self.environment = os.environ | {
            "LFC_CACHE": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "LFC_POISON": "1",
        }
        self.configure()

    def __truediv__(self, name):
        return self.folder / name

    def configure(self, **keys):
        self.recipe |= keys
        (self / "recipe.yaml").write_text(yaml.safe_dump(self.recipe))

    def add_model(self, family, name="model", seed=0, **changes):
        """No weight keeps its initial value, as a zero bias or a unit scale would hide faults."""
        keys = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(family, **keys | CONFIGS[family] | changes)
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        with torch.no_grad():
            for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
                if "correction_bias" in key:
                    tensor += 0.02 * torch.randn_like(tensor)
                elif key.endswith("tid2eid"):  # some rows name an expert twice
                    tensor.random_(config.n_routed_experts)
                elif tensor.requires_grad:
                    tensor += 0.08 * torch.randn_like(tensor)
        model.save_pretrained(self / name)
        return makers.corrected(model)

    def add_tokens(self, name="tokens", count=4000, seed=0):
        tokens = np.random.default_rng(seed).integers(0, VOCABULARY, count)
        write_tokens(self / name, tokens)
        return tokens

    def run(self, program, *arguments, status=0, stdin=None):
        done = subprocess.run(
            [PROGRAMS / program, *map(str, arguments)],
            input=stdin,
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, f"status {done.returncode}: {done.stderr}"
        return done

    def lfc(self, command, *arguments, status=0):
        return self.run("lfc", command, "recipe.yaml", *arguments, status=status)

    def train(self, *arguments, status=0):
        """Returns the messages."""
        return self.lfc("train", *arguments, status=status).stderr

    def serve(self, artifact, requests, *settings):
        """Returns the replies, without the server's greeting."""
        lines = "\n".join(map(json.dumps, requests))
        settings = f"model={self / 'model'}", *settings
        done = self.run("lfc-run", artifact, "--serve", *settings, stdin=lines)
        return list(map(json.loads, done.stdout.splitlines()[1:]))

    def inspect(self, *arguments):
        """Compiles x.lfc, and returns what `lfc inspect --json` says of it."""
        self.lfc("compile", *arguments, "-o", "x.lfc")
        return json.loads(self.run("lfc", "inspect", "x.lfc", "--json").stdout)

    def refuses(self, command, *causes):
        """The command must exit with 2, name each cause, and leave the folder as it was."""
        before = snapshot(self.folder)
        message = self.run(*command, status=2).stderr.rpartition("error: ")[2]
        for cause in causes:
            assert cause in message
        assert snapshot(self.folder) == before

    def refuses_to_train(self, settings, *causes):
        self.refuses(["lfc", "train", "recipe.yaml", *settings], *causes)

    def metrics(self, key, output="out"):
        lines = (self / output / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line).get(key) for line in lines]

    def tensor_files(self, checkpoint="out/final"):
        """The bytes of the weights and of the optimizer's state."""
        files = {p.name: p.read_bytes() for p in (self / checkpoint).rglob("*.safetensors")}
        assert len(files) >= 2
        return files
