"""Models, sizes, targets and settings drawn at random train as transformers does.

LFC_DRAWS sets how many are drawn. The sizes straddle the limits at which kernels change shape:
vector widths, a warp, a block, and the rows that are summed in strips.
"""

import os
import random

import pytest

import reference

ACTIVATIONS = ["gelu", "gelu_new", "quick_gelu", "relu2", "sigmoid", "silu"]
TARGETS = ["cpu", "cpu", "emulated:cuda:sm_90", "emulated:generic"]


def draw_model(pick):
    family = pick(["gpt2", "llama", "mistral", "qwen2", "qwen3"])
    kv_heads, size = pick([1, 2, 3]), pick([2, 6, 8, 16, 24, 64])
    heads, layers = kv_heads * pick([1, 2, 3]), pick([1, 2, 3])
    intermediate = pick([7, 24, 96, 130, 520, 1100])
    config = {"vocab_size": pick([257, 384, 1000, 5000, 17000])}
    config["tie_word_embeddings"] = pick([False, True])
    if family == "gpt2":
        return family, config | {
            "n_embd": heads * (size + pick([0, 0, 1])),
            "n_head": heads,
            "n_layer": layers,
            "n_inner": intermediate,
            "n_positions": 80,
            "activation_function": pick(ACTIVATIONS),
            "scale_attn_by_inverse_layer_idx": pick([False, True]),
        }
    if family == "llama":
        config |= {"attention_bias": pick([False, True]), "mlp_bias": pick([False, True])}
    if family == "mistral":
        config["sliding_window"] = pick([None, 2, 20])
    return family, config | {
        "hidden_size": heads * pick([5, 8, 16, 44]),
        "head_dim": size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "intermediate_size": intermediate,
        "hidden_act": pick(ACTIVATIONS),
        "pad_token_id": pick([None, 0, 256]),
    }


def check(project, family, config, **recipe):
    project.add_model(family, **config)
    project.configure(**recipe)
    tokens, start = project.add_tokens(), reference.load(project / "model")
    project.train()
    reference.assert_same_training(project, start, tokens)


@pytest.mark.parametrize("seed", range(int(os.environ.get("LFC_DRAWS", "8"))))
@pytest.mark.long("0", "1", "2")
def test_a_drawn_model(project, seed):
    pick = random.Random(seed).choice
    family, config = draw_model(pick)
    sequences = pick([1, 2, 3])
    check(
        project,
        family,
        config,
        target=pick(TARGETS),
        recompute=pick(["none", "selective", "full"]),
        seq_length=pick([3, 16, 33, 67]),
        micro_batch_size=sequences,
        global_batch_size=sequences * pick([1, 2, 3]),
        steps=2,
    )


def test_logits_in_several_chunks(project):
    config = {"vocab_size": 140000, "n_embd": 8, "n_layer": 1, "n_positions": 250}
    check(project, "gpt2", config, seq_length=250, steps=2)
    graph = project.lfc("compile", "--emit=expand-loss-head").stdout
    assert "tensor<256x140032xf32>" in graph
    assert "tensor<244x140032xf32>" in graph
