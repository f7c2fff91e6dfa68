"""The families whose indexer chooses each query's keys, against transformers."""

import pytest
import torch

import reference
import tuning
from harness import RECIPE, layout

DEEPSEEK, GLM = "deepseek_v32", "glm_moe_dsa"


def add_model(project, family, **changes):
    project.add_model(family, **changes)
    project.configure(moe={"balance_loss": 0, "bias_update_rate": 0})
    return reference.load(project / "model")


# A family, and changes to its config and to the recipe.
CASES = {
    "plain": (DEEPSEEK, {}, {"seq_length": 37}),
    "shared-across-stages": (GLM, {}, {"parallel": {"tp": 2, "pp": 2, "layers": [1, 2]}}),
    "all-keys": (GLM, {"index_topk": 64}, {"parallel": {"pp": 2}}),
    "ring": (DEEPSEEK, {}, {"parallel": {"cp": 2, "tp": 2}}),
    "ulysses": (GLM, {}, {"parallel": {"cp": 2, "cp_mode": "ulysses", "dp": 2, "zero": 3}}),
    "bf16": (DEEPSEEK, {"index_topk": 28}, {"precision": "bf16", "recompute": "full"}),
    "emulated": (DEEPSEEK, {}, {"target": "emulated:cuda:sm_90", "steps": 1}),
}


@pytest.mark.long("plain", "shared-across-stages", "all-keys")
@pytest.mark.parametrize("case", CASES)
def test_trains_as_transformers_does(project, case):
    family, config, recipe = CASES[case]
    model, tokens = add_model(project, family, **config), project.add_tokens()
    project.configure(**recipe)
    project.train()
    reference.assert_same_training(project, model, tokens)


@pytest.mark.long("dpo")
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_a_sample_chooses_among_its_own_keys(project, task):
    targets = ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "wk"]
    model = tuning.add_adapter(project, add_model(project, DEEPSEEK), targets=targets)
    records = tuning.add_data(project, task, count=6, longest=20)
    project.configure(data=RECIPE["data"] | {"pack": task == "sft"}, seq_length=48, steps=2)
    project.train(layout(tp=2) if task == "sft" else layout())
    tuning.assert_same_training(project, model, records)


def test_generating_chooses_among_cached_keys(project):
    model = add_model(project, GLM).eval()
    project.run("lfc", "generate", "model", "--batch", 2, "--length", 150, "--compile-to", "x.lfc")
    ids = project.add_tokens().tolist()
    texts, count = [ids[:130], ids[400:402]], 8
    replies = project.serve("x.lfc", [{"start": texts}, *[{"next": [True, True]}] * (count - 1)])
    model.generation_config.eos_token_id = None
    for sequence, text in enumerate(texts):
        expected = model.generate(torch.tensor([text]), max_new_tokens=count, do_sample=False)
        assert [reply["tokens"][sequence] for reply in replies] == expected[0, -count:].tolist()
