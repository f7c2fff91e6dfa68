"""Layouts drawn at random, with models and optimizers that suit them, give one rank's gradients.

LFC_DRAWS sets how many are drawn. The harness sets LFC_POISON, so memory that no rank has written
holds NaN.
"""

import json
import math
import os
import random

import pytest

import one_rank
import tuning
from harness import layout

MOST_RANKS = 8
SCHEDULES = ["1f1b", "gpipe", "interleaved", "zero-bubble", "dualpipev"]
# The keys for the count of experts, for those that a token takes, and for their width.
EXPERTS = {
    "qwen3_moe": ("num_experts", "num_experts_per_tok", "moe_intermediate_size"),
    "ernie4_5_moe": ("moe_num_experts", "moe_k", "moe_intermediate_size"),
}
FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", *EXPERTS, *EXPERTS]
STACKED = {
    "gemma4_text": ("num_experts", "top_k_experts", "moe_intermediate_size"),
    "gpt_oss": ("num_local_experts", "num_experts_per_tok", "intermediate_size"),
    "llama4_text": ("num_local_experts", "num_experts_per_tok", "intermediate_size"),
}
EXPERTS |= STACKED
ROUTED = ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
EXPERTS |= {"deepseek_v4": ROUTED, "glm4_moe": ROUTED, "qwen3_5_moe_text": EXPERTS["qwen3_moe"]}
LATER = ["qwen3_5_text", "qwen3_5_moe_text", "glm4_moe", "gemma3_text", "lfm2", "olmo3", "smollm3"]
TARGETS = ["cpu"] * 4 + ["emulated:cuda:sm_90", "emulated:generic"]


def draw_layout(pick, layers):
    dp = tp = pp = cp = 1
    while not 1 < dp * tp * pp * cp <= MOST_RANKS or pp > layers + 2:
        dp, tp, pp, cp = (pick([1, 1, 1, 2, 2, 3, 4]) for _ in range(4))
    keys = {"dp": dp, "tp": tp, "pp": pp, "cp": cp, "zero": pick([0, 1, 2, 3])}
    if tp > 1:
        keys["sequence"] = pick([True, False])
        keys["tp_y"] = pick([1, 2]) if tp == 4 else 1
        keys["tp_slices"] = pick([1, 1, 2, 4])
    if pp > 1:
        keys["schedule"] = pick(SCHEDULES)
        stages = pp * (2 if keys["schedule"] == "dualpipev" else 1)
        if keys["schedule"] == "interleaved":
            keys["chunks"] = pick([2, 3])
            stages *= keys["chunks"]
        if pick([False, True]):
            places = [pick(range(stages)) for _ in range(layers)]
            keys["layers"] = [places.count(stage) for stage in range(stages)]
    if cp > 1:
        keys["cp_mode"] = pick(["ring", "ring", "ulysses"])
        if cp == 4 and keys["cp_mode"] == "ring":
            keys["cp_window"] = pick([None, 2])
    return keys


def draw_model(pick, families, parallel, layers, length):
    """For a model with experts, it also draws how `parallel` shares them."""
    # The ranks that share the heads, outermost first. KV heads may run out after any of them.
    tp_y = parallel.get("tp_y", 1)
    degrees = [parallel["tp"] // tp_y, tp_y]
    degrees.append(parallel["cp"] if parallel.get("cp_mode") == "ulysses" else 1)
    groups = pick([1, 2])
    heads = math.prod(degrees) * groups * pick([1, 1, 3])
    kv_heads = pick([1, degrees[0], math.prod(degrees) * groups])
    size, intermediate = pick([2, 6, 8, 16]), degrees[0] * pick([5, 8, 24, 130])
    dropout = pick([0.0, 0.1])

    family = pick(families)
    config = {"vocab_size": pick([257, 384, 1001]), "tie_word_embeddings": pick([False, True])}
    if family == "gpt2":
        config |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
        return family, config | {
            "n_embd": heads * max(size, 6),
            "n_head": heads,
            "n_layer": layers,
            "n_inner": intermediate,
            "n_positions": length + pick([0, 7]),
        }
    if family == "llama":
        config |= {"attention_bias": pick([False, True]), "mlp_bias": pick([False, True])}
    if family in EXPERTS:
        count, chosen, width = EXPERTS[family]
        ranks = parallel["dp"] * parallel["cp"] * parallel["tp"]
        parallel["ep"] = pick([ep for ep in range(1, ranks + 1) if ranks % ep == 0] + [ranks])
        parallel["ep_reserve"] = pick(["all", 1, 1.5])
        config[count] = max(2, parallel["ep"] * pick([1, 2, 3]))
        config |= {chosen: pick([1, 2]), width: parallel["tp"] * pick([3, 8])}
    if family == "ernie4_5_moe":
        config["moe_layer_start_index"] = min(1, layers - 1)
    if family == "mistral":
        config["sliding_window"] = pick([None, 2, 7, 20])
    if family == "llama4_text":
        config |= {"num_experts_per_tok": 1, "attention_chunk_size": pick([3, 8, 20])}
        config["intermediate_size_mlp"] = intermediate
    if family.startswith("qwen3_5"):
        config["layer_types"] = [
            pick(["linear_attention", "full_attention"]) for _ in range(layers)
        ]
        config["layer_types"][-1] = "full_attention"  # for the optimizer's rules to match
        config |= {"linear_num_key_heads": math.prod(degrees), "linear_num_value_heads": heads}
        config |= {"linear_conv_kernel_dim": 2, "partial_rotary_factor": 1.0}
    if family == "glm4_moe":
        config |= {"first_k_dense_replace": min(1, layers - 1), "partial_rotary_factor": 1.0}
    if family == "deepseek_v4":
        kinds = ["sliding", "compressed_sparse", "heavily_compressed"]
        config["layer_types"] = [pick(kinds) + "_attention" for _ in range(layers)]
        config |= {"o_groups": degrees[0] * groups, "index_topk": pick([2, 100])}
        config |= {"partial_rotary_factor": 1.0, "index_head_dim": 16, "hc_mult": pick([2, 4])}
        kv_heads, dropout, config["intermediate_size"] = 1, 0.0, config["moe_intermediate_size"]
    if family == "lfm2":
        config |= {"full_attn_idxs": [layers - 1], "conv_L_cache": 2}
        config["block_auto_adjust_ff_dim"] = False
    if family == "gemma4_text":
        config |= {"global_head_dim": 2 * size, "num_global_key_value_heads": kv_heads}
        config["hidden_size_per_layer_input"] = pick([0, 12])
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    return family, config | {
        "hidden_size": heads * pick([5, 8, 16]),
        "head_dim": size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "intermediate_size": config.get("intermediate_size", intermediate),
        "attention_dropout": dropout,
        "pad_token_id": pick([None, 0, 256]),
    }


def draw_optimizer(pick, family, config):
    """AdamW or Muon, with rules that each match parameters of their own."""
    muon = pick([False, True, True])
    if family == "gpt2":
        table, query, key = "*.wte.weight", "*.c_attn.weight", "*.c_fc.weight"
        output, inputs = "*.attn.c_proj.weight", config["n_embd"]
    elif family == "deepseek_v4":
        table, query, key = "*.embed_tokens.weight", "*_attn.q_b_proj.weight", "*.q_a_proj.weight"
        output, inputs = "*.o_b_proj.weight", config["o_groups"] * 16
    else:
        table, query, key = "*.embed_tokens.weight", "*.q_proj.weight", "*.k_proj.weight"
        output = "*.self_attn.out_proj.weight" if family == "lfm2" else "*.o_proj.weight"
        inputs = config["num_attention_heads"] * config["head_dim"]
    choices = {
        table: [{}, {"name": "frozen"}, {"name": "muon"}],
        key: [{}, {"name": "frozen"}, {"name": "adamw", "lr_scale": 0.5}, {"color": "own"}],
    }
    if muon:
        halves = [{"slice": {"split": side, "parts": 2}} for side in ("out", "in")]
        choices[query] = [{}, {"slice": "heads"}, halves[0]]
        choices[output] = [{}, halves[1], {"slice": {"split": "in", "sizes": [1, inputs - 1]}}]
        if family == "gemma4_text":  # whose layers have heads of two sizes
            choices[output].pop()
        if inputs % 2:
            choices[query].remove(halves[0])
            choices[output].remove(halves[1])
    if family in EXPERTS:
        down = "w2" if family == "deepseek_v4" else "down*"
        choices[f"*.experts.*{down}.weight"] = [{}, {}, {"name": "frozen"}]
    choices["*.h.0.*" if family == "gpt2" else "*.layers.0.*"] = [{}, {}, {}, {"name": "frozen"}]
    rules = [{"match": glob} | rule for glob, each in choices.items() if (rule := pick(each))]
    if not muon and {"match": table, "name": "muon"} not in rules:
        return {"groups": rules}
    name = "muon" if muon else "adamw"
    return {"name": name, "groups": rules, "lr": 0.01, "ns_matmul_dtype": "f32"}


def add_pretraining(project, pick, _family, _layers):
    batch, length = project.recipe["global_batch_size"], project.recipe["seq_length"]
    project.add_tokens(count=(batch + pick([1, batch])) * length + 1)  # the second may be short


def add_tuning(project, pick, family, layers):
    task, batch = pick(["sft", "sft", "dpo", "reward"]), project.recipe["global_batch_size"]
    tuning.add_data(project, task, count=2 * batch - 1, longest=project.recipe["seq_length"] + 5)
    data = {"too_long": "cut", "pack": task == "sft" and pick([False, True, True])}
    project.configure(data=project.recipe["data"] | data)
    if task == "dpo":
        project.configure(dpo={"loss": pick(["sigmoid", "ipo", "simpo"]), "sft_loss": pick([0, 1])})
    if pick([False, True, True]):
        lora = {"rank": pick([1, 4, 16])}
        if family not in EXPERTS:
            lora |= {"dropout": pick([0, 0.2]), "local_layers": pick([0, 0, layers - 1])}
        project.configure(lora=lora)


@pytest.mark.parametrize("add_task", [add_pretraining, add_tuning])
@pytest.mark.parametrize("seed", range(int(os.environ.get("LFC_DRAWS", "8"))))
@pytest.mark.long("0-add_pretraining", "0-add_tuning", "1-add_pretraining", "1-add_tuning")
def test_a_drawn_layout(project, seed, add_task):
    check_a_draw(project, seed, add_task, FAMILIES)


@pytest.mark.parametrize("add_task", [add_pretraining, add_tuning])
@pytest.mark.parametrize("seed", range(int(os.environ.get("LFC_DRAWS", "8"))))
@pytest.mark.long
def test_a_drawn_layout_of_stacked_experts(project, seed, add_task):
    check_a_draw(project, seed, add_task, list(STACKED))


@pytest.mark.parametrize("add_task", [add_pretraining, add_tuning])
@pytest.mark.parametrize("seed", range(int(os.environ.get("LFC_DRAWS", "4"))))
@pytest.mark.long
def test_a_drawn_layout_of_the_later_families(project, seed, add_task):
    check_a_draw(project, seed + 100, add_task, LATER)


def check_a_draw(project, seed, add_task, families):
    pick = random.Random(seed if add_task is add_pretraining else -1 - 1000 * seed).choice
    layers = pick([1, 2, 3, 5])
    parallel = draw_layout(pick, layers)
    pieces = parallel["cp"] * math.lcm(2, parallel["tp"] * parallel.get("tp_slices", 1))
    length = pieces * pick([1, 3, 4, 7])
    family, config = draw_model(pick, families, parallel, layers, length)
    rows, micro_batches = pick([1, 2, 3]), pick([1, 2, 3, 5])
    if parallel.get("schedule") == "dualpipev":
        micro_batches += 2 * parallel["pp"] - 1
    batch = rows * micro_batches * parallel["dp"]
    project.add_model(family, **config)
    project.configure(
        seq_length=length,
        micro_batch_size=rows,
        global_batch_size=batch,
        steps=2,
        deterministic=True,
        data={"path": "tokens", "validation": "tokens"},
        eval={"batches": 1},
    )
    add_task(project, pick, family, layers)
    settings = [layout(**parallel), f"target={pick(TARGETS)}"]
    settings.append(f"recompute={pick(['none', 'selective', 'full'])}")
    if "lora" not in project.recipe:
        optimizer = project.recipe["optimizer"] | draw_optimizer(pick, family, config)
        project.configure(optimizer=optimizer)
    settings.append(f"offload={pick(['none', 'none', 'optimizer', '[optimizer, activations]'])}")
    # pytest shows this if the draw fails.
    print(family, json.dumps(config), (project / "recipe.yaml").read_text(), *settings, sep="\n")

    project.train("output=alone")
    project.train(*settings)
    one_rank.assert_same_run(project)


@pytest.mark.parametrize("add_task", [add_pretraining, add_tuning])
@pytest.mark.parametrize("seed", range(int(os.environ.get("LFC_DRAWS", "2"))))
@pytest.mark.long
def test_a_drawn_layout_of_compressed_attention(project, seed, add_task):
    check_a_draw(project, seed + 200, add_task, ["deepseek_v4"])
