"""lfc must give transformers' loss and gradient norm at each step, and its weights at the end."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
from token_files import write_tokens

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}
YARN_ROPE = LINEAR_ROPE | {"rope_type": "yarn", "original_max_position_embeddings": 64}
SLIDING_LAYERS = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
ODD_MODEL = {"hidden_size": 42, "intermediate_size": 101, "head_dim": 10}
ODD_MODEL |= {"num_attention_heads": 3, "num_key_value_heads": 1}
ODD_BATCH = {"seq_length": 19, "micro_batch_size": 3, "global_batch_size": 3}
WIDE_MODEL = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
BF16 = {"precision": "bf16"}

# The family, changes to its config, and changes to the recipe.
CASES = {
    "gpt2": ("gpt2", {}, {}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 80}, {}),
    "llama": ("llama", {}, {}),
    "mistral": ("mistral", {}, {}),
    "qwen2": ("qwen2", {}, {}),
    "qwen3": ("qwen3", {}, {}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": False}, {}),
    "linear-rope": ("llama", {"rope_parameters": LINEAR_ROPE}, {}),
    "yarn-rope": ("qwen2", {"rope_parameters": YARN_ROPE}, {}),
    "ernie": ("ernie4_5", {"use_bias": True, "pad_token_id": 7}, {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "padding-token": ("llama", {"pad_token_id": 7}, {}),
    "sliding-layers": ("qwen2", SLIDING_LAYERS, {}),
    "odd-sizes": ("llama", ODD_MODEL, ODD_BATCH),
    "long-rows": ("mistral", {"sliding_window": 100}, {"seq_length": 200}),
    "one-micro-batch": ("gpt2", {}, {"micro_batch_size": 4}),
    "six-micro-batches": ("qwen3", {}, {"micro_batch_size": 1, "global_batch_size": 6}),
    "recompute-none": ("llama", {}, {"recompute": "none"}),
    "recompute-selective": ("llama", {}, {"recompute": "selective"}),
    "recompute-full": ("llama", {}, {"recompute": "full"}),
    "gpt2-recompute-full": ("gpt2", {}, {"recompute": "full"}),
    "bf16": ("llama", WIDE_MODEL, BF16),
    "gpt2-bf16": ("gpt2", {}, BF16 | {"micro_batch_size": 4}),
}
EMULATED = ["gpt2", "qwen3", "sliding-layers", "padding-token", "odd-sizes", "bf16"]


def check(project, tokens):
    start = reference.load(project / "model")
    project.train()
    reference.assert_same_training(project, start, tokens)


@pytest.mark.parametrize(
    ("case", "target"),
    [(case, "cpu") for case in CASES] + [(case, "emulated:cuda:sm_90") for case in EMULATED],
)
def test_trains_as_transformers_does(project, case, target):
    family, config, recipe = CASES[case]
    project.add_model(family, **config)
    tokens = project.add_tokens()
    tokens[::5] = 7  # the padding token, and a row that many look-ups add their gradients to
    write_tokens(project / "tokens", tokens)
    project.configure(target=target, **recipe)
    check(project, tokens)


def test_the_top_levels_original_rope_length_wins(project):
    project.add_model("llama", rope_parameters=dict(LLAMA3_ROPE))
    file = project / "model/config.json"
    config = json.loads(file.read_text()) | {"original_max_position_embeddings": 200}
    file.write_text(json.dumps(config))
    check(project, project.add_tokens())


def test_a_short_last_batch_counts_only_its_own_rows(llama):
    check(llama, llama.add_tokens(count=5 * 32 + 1))


@pytest.mark.parametrize("code", [1, 2, 3, 5, 8])
def test_reads_every_integer_type_of_token(llama, code):
    tokens = llama.add_tokens() % 128
    write_tokens(llama / "tokens", tokens, code)
    check(llama, tokens)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_reads_sharded_weights(project, dtype):
    model = project.add_model("llama", name="whole")
    model.to(dtype).save_pretrained(project / "model", max_shard_size="50KB")
    assert len(list((project / "model").glob("*.safetensors"))) > 1
    check(project, project.add_tokens())


def test_reads_gpt2_as_it_was_published(project):
    """With no base-model prefix, and with the causal masks among the weights."""
    project.add_model("gpt2")
    tokens, start = project.add_tokens(), reference.load(project / "model")
    file = project / "model/model.safetensors"
    tensors = {name.removeprefix("transformer."): t for name, t in load_file(file).items()}
    tensors |= {f"h.{layer}.attn.bias": torch.ones(1, 1, 64, 64).tril() for layer in range(2)}
    file.unlink()  # `start` may have it mapped
    save_file(tensors, file)
    project.train()
    reference.assert_same_training(project, start, tokens)
