"""DeepSeek-V4, against transformers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
import tuning
from harness import RECIPE, layout

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def add_model(project, **changes):
    project.add_model("deepseek_v4", **changes)
    project.configure(moe={"balance_loss": 0, "bias_update_rate": 0})
    return reference.load(project / "model")


# Changes to the config and to the recipe.
CASES = {
    "plain": ({}, {"seq_length": 37}),
    "shorter-than-a-run": ({}, {"seq_length": 6}),
    "all-entries": ({"index_topk": 64, "hc_mult": 3}, {"parallel": {"tp": 4, "tp_y": 2}}),
    "ring": ({}, {"seq_length": 36, "parallel": {"cp": 2, "tp": 2}}),
    "ulysses": ({}, {"parallel": {"cp": 2, "cp_mode": "ulysses"}}),
    "pipeline": ({}, {"parallel": {"pp": 2, "dp": 2, "ep": 2, "zero": 3}, "recompute": "full"}),
    "emulated": ({}, {"target": "emulated:cuda:sm_90", "steps": 1}),
}


@pytest.mark.long("plain", "ring")
@pytest.mark.parametrize("case", CASES)
def test_trains_as_transformers_does(project, case):
    config, recipe = CASES[case]
    model, tokens = add_model(project, **config), project.add_tokens()
    project.configure(**recipe)
    project.train()
    reference.assert_same_training(project, model, tokens)


@pytest.mark.long("sft")
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_runs_start_where_each_sample_does(project, task):
    targets = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "gate_proj"]
    model = tuning.add_adapter(project, add_model(project), targets=targets)
    records = tuning.add_data(project, task, count=6, longest=26)
    project.configure(data=RECIPE["data"] | {"pack": task == "sft"}, seq_length=56, steps=2)
    project.train(layout(cp=2) if task == "dpo" else layout())
    tuning.assert_same_training(project, model, records)


def test_generating_compresses_cached_tokens(project):
    model = add_model(project).eval()
    project.run("lfc", "generate", "model", "--batch", 2, "--length", 150, "--compile-to", "x.lfc")
    ids = project.add_tokens().tolist()
    texts, count = [ids[:131], ids[400:402]], 12
    replies = project.serve("x.lfc", [{"start": texts}, *[{"next": [True, True]}] * (count - 1)])
    model.generation_config.eos_token_id = None
    for sequence, text in enumerate(texts):
        expected = model.generate(torch.tensor([text]), max_new_tokens=count, do_sample=False)
        assert [reply["tokens"][sequence] for reply in replies] == expected[0, -count:].tolist()


def publish(project):
    """Writes `published` with DeepSeek's names, types and keys, and its values back to `model`."""
    saved, published = load_file(project / "model/model.safetensors"), {}
    for name, tensor in saved.items():
        own = name.removeprefix("model.").replace("embed_tokens", "embed")
        own = own.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
        published[own], scale = tensor, own.removesuffix("weight") + "scale"
        if ".experts." in name:
            codes = torch.randint(16, tensor.shape)
            powers = 2.0 ** -torch.randint(4, 7, (len(tensor), tensor.shape[1] // 32))
            saved[name] = FP4[codes] * powers.repeat_interleave(32, 1)
            published[own] = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().view(torch.int8)
            published[scale] = powers.to(torch.float8_e8m0fnu)
        elif re.search(r"attn\.w[qo]_", name):
            published[own] = (tensor * 64).to(torch.float8_e4m3fn)
            saved[name] = published[own].float() / 64
            published[scale] = torch.full((1, 1), 1 / 64).to(torch.float8_e8m0fnu)
    published["mtp.0.attn.wq_a.weight"] = torch.randn(8, 8)
    config = json.loads((project / "model/config.json").read_text())
    for key in ["layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"]:
        del config[key]
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "qk_rope_head_dim": 8}
    config["rope_scaling"] = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 16}
    (project / "model/config.json").write_text(json.dumps(config))
    save_file(saved, project / "model/model.safetensors")
    config["expert_dtype"] = "fp4"
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (project / "published").mkdir()
    (project / "published/config.json").write_text(json.dumps(config))
    save_file(published, project / "published/model.safetensors")
    return published


def test_the_published_files_train_and_export(project):
    add_model(project)
    published, tokens = publish(project), project.add_tokens()
    project.configure(model="published", steps=1)
    project.train()
    model = reference.load(project / "model")
    reference.assert_same_training(project, model, tokens, load=lambda f: reference.load(f, "mtp"))
    saved = load_file(project / "out/final/model.safetensors")
    assert saved["model.layers.0.mlp.gate.tid2eid"].dtype == torch.int64
    assert torch.equal(saved["mtp.0.attn.wq_a.weight"], published["mtp.0.attn.wq_a.weight"])

    project.train("lora.rank=4", "output=adapted", "steps=2")
    assert project.metrics("loss", "adapted")[0] == pytest.approx(project.metrics("loss")[0])
    project.run("lfc", "export", "adapted", "-o", "merged")
    project.train("lora={rank: 4, init: adapted}", "output=again")
    rows = reference.rows_of(tokens, RECIPE["seq_length"])[: RECIPE["global_batch_size"]]
    loss = reference.mean_loss(reference.load(project / "merged", "mtp"), rows).item()
    assert project.metrics("loss", "again") == pytest.approx([loss], rel=1e-4)
    assert loss < project.metrics("loss")[0] - 1e-3


def test_a_fresh_table_names_all_experts_and_resumes(project):
    add_model(project)
    project.add_tokens()
    project.configure(init="random", steps=1)
    project.train()
    project.train("steps=2")
    table = reference.load(project / "out/final").model.layers[0].mlp.gate.tid2eid
    assert table.unique().tolist() == list(range(8))


def test_a_table_that_names_no_expert_is_refused(project):
    add_model(project)
    project.add_tokens()
    tensors = load_file(project / "model/model.safetensors")
    tensors["model.layers.0.ffn.gate.tid2eid"][5, 1] = 8
    save_file(tensors, project / "model/model.safetensors")
    assert "holds 8, but needs whole numbers from 0 to 7" in project.train(status=2)


def test_tensor_ranks_cannot_share_a_group(project):
    add_model(project)
    project.add_tokens()
    assert "o_groups" in project.train("parallel.tp=4", status=2)
