"""The families whose checkpoints hold a layer's experts as one tensor."""

import copy
import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import reference
import tuning
from harness import BYTE_MODEL, layout
from test_export import assert_exported, save_adapter
from test_families import add_tokens, edit_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHARING = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "enable_moe_block": False,
    "attention_k_eq_v": False,
}
CASES = {
    "gpt_oss": ("gpt_oss", {}),
    "gemma4": ("gemma4_text", {}),
    "gemma4-sharing": ("gemma4_text", SHARING),
    "granite": ("granitemoehybrid", {}),
    "granite-dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "llama4": ("llama4_text", {}),
    "llama4-alternating": ("llama4_text", {"interleave_moe_layer_step": 2, "use_qk_norm": False}),
    # Rounding changes some tokens' experts, unless each takes them all.
    "gpt_oss-no-choice": ("gpt_oss", {"num_local_experts": 4}),
    "gemma4-no-choice": ("gemma4_text", {"num_experts": 2}),
    "llama4-no-choice": ("llama4_text", {"num_local_experts": 1}),
}
STACKED = ["gpt_oss", "gemma4", "granite", "llama4"]
ATTENTION = ["q_proj", "o_proj"]
EXPERTS = ["expert_gate", "expert_up", "expert_down"]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def add_case(project, case, name="model"):
    family, changes = CASES[case]
    model = project.add_model(family, name, **copy.deepcopy(changes))
    for key, tensor in model.state_dict().items():
        if key.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        elif key.endswith("q_norm.weight"):  # Gemma 4's scores have no other scale
            tensor *= 0.25
        elif key.endswith("gate_up_proj_bias"):  # some of which pass the limit, on either side
            tensor[:, ::5] = 7 * tensor[:, ::5].sign()
    model.save_pretrained(project / name)
    if any(".experts." in key for key in model.state_dict()):
        project.configure(moe={"balance_loss": 0})
    return reference.load(project / name)


def weights_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("case", "recipe"),
    [(case, {}) for case in CASES if "no-choice" not in case]
    + [
        ("gpt_oss", {"parallel": {"tp": 2, "dp": 2, "ep": 2, "zero": 3}}),
        ("gpt_oss", {"parallel": {"tp": 2, "pp": 2}}),
        ("gpt_oss", {"parallel": {"dp": 2, "ep": 2, "ep_reserve": 1}}),
        ("gpt_oss", {"precision": "bf16", "recompute": "full"}),
        ("gpt_oss", {"target": "emulated:cuda:sm_90"}),
        ("gemma4", {"parallel": {"tp": 2, "cp": 2}}),
        ("gemma4", {"parallel": {"dp": 2, "ep": 2, "pp": 2}}),
        ("gemma4-sharing", {"parallel": {"pp": 4}}),
        ("gemma4-sharing", {"parallel": {"tp": 2}, "recompute": "full"}),
        ("gemma4-no-choice", {"precision": "bf16"}),
        ("gpt_oss-no-choice", {"precision": "fp8"}),
        ("llama4-no-choice", {"precision": "bf16", "target": "emulated:cuda:sm_90"}),
        ("granite", {"parallel": {"tp": 2, "ep": 2}}),
        ("llama4", {"parallel": {"tp": 2, "cp": 2, "ep": 2}}),
    ],
    ids=str,
)
@pytest.mark.long("gpt_oss-{}", "gemma4-{}", "granite-{}", "llama4-{}")
def test_training(project, case, recipe):
    start, tokens = add_case(project, case), add_tokens(project)
    project.configure(**recipe)
    project.train()
    reference.assert_same_training(project, start, tokens)
    shapes = [
        {name: tensor.shape for name, tensor in weights_in(project / folder).items()}
        for folder in ("model", "out/final")
        if (project / folder / "model.safetensors").exists()
    ]
    assert shapes[0] == shapes[-1]


@pytest.mark.parametrize("case", ["gpt_oss", "granite"])
@pytest.mark.long("gpt_oss")
def test_a_run_resumes_under_another_layout(project, case):
    start, tokens = add_case(project, case), add_tokens(project)
    project.train("steps=2", layout(dp=2, ep=2, zero=1))
    done = project.lfc("train", layout(tp=2))
    assert "resuming from" in done.stdout + done.stderr
    reference.assert_same_training(project, start, tokens)
    project.run("lfc", "export", "out", "-o", "exported")
    assert_equal(weights_in(project / "exported"), weights_in(project / "out/final"))


@pytest.mark.long
def test_muon_takes_each_experts_matrices_and_no_bias(project):
    add_case(project, "gpt_oss")
    add_tokens(project)
    project.train("optimizer.name=muon", "steps=1", layout(dp=2, ep=2))
    state = {n for f in (project / "out/final").rglob("state*.safetensors") for n in load_file(f)}
    experts = "model.layers.0.mlp.experts."
    assert {experts + "gate_up_proj_bias.exp_avg_sq", experts + "down_proj_bias.exp_avg_sq"} < state
    assert sum(name.startswith(experts + "3.expert_up.") for name in state) == 1


def test_stacks_may_have_the_names_that_transformers_loads_them_under(project):
    add_case(project, "granite").save_pretrained(project / "loaded", save_original_format=False)
    assert any(name.endswith(".gate_up_proj") for name in weights_in(project / "loaded"))
    add_tokens(project)
    project.train()
    project.train("model=./loaded", "output=same")
    assert project.tensor_files("same/final") == project.tensor_files()


@pytest.mark.parametrize("case", [*STACKED, "gemma4-sharing"])
@pytest.mark.long("gpt_oss")
def test_packed_samples_with_adapters(project, case):
    model = add_case(project, case)
    samples = tuning.add_data(project, "sft", count=6, longest=16)
    project.configure(data=project.recipe["data"] | {"pack": True})
    # PEFT's all-linear takes these two families' routers, and then fails on Llama 4's.
    listed = {"gemma4": [*ATTENTION, "k_proj", "router.proj"], "llama4": [*ATTENTION, "gate_proj"]}
    targets = listed.get(case, "all-linear")
    adapted = tuning.add_adapter(project, model, targets=targets)
    project.train(layout(tp=2))
    tuning.assert_same_training(project, adapted, samples)


@pytest.mark.parametrize("case", STACKED)
@pytest.mark.long
def test_pairs_that_share_a_prompt(project, case):
    model = add_case(project, case)
    project.configure(task="dpo", seq_length=40)
    chosen = tuning.draw_samples(8, 36, seed=0)
    rejected = [
        (ids.where(labels < 0, ids.flip(0)), labels.where(labels < 0, ids.flip(0)))
        for ids, labels in chosen
    ]
    tuning.write_samples(project / "tokens", chosen, "chosen_")
    tuning.write_samples(project / "tokens", rejected, "rejected_")
    project.train()
    tuning.assert_same_training(project, model, list(zip(chosen, rejected, strict=True)))


@pytest.mark.parametrize("base", ["none", "nf4"])
@pytest.mark.parametrize("case", STACKED)
@pytest.mark.long("gpt_oss-nf4")
def test_adapters_on_the_experts_merge_into_the_stacks(project, case, base):
    start, tokens = add_case(project, case), add_tokens(project)
    project.configure(lora={"rank": 4, "alpha": 64, "targets": EXPERTS, "base": base})
    assert "PEFT does not load" in project.train("steps=2")
    project.run("lfc", "export", "out", "-o", "merged")
    project.train("steps=3")
    batch = reference.rows_of(tokens, 32)[8:12]
    merged = reference.mean_loss(reference.load(project / "merged"), batch).item()
    assert merged == pytest.approx(project.metrics("loss")[2], rel=1e-5)
    assert merged != pytest.approx(reference.mean_loss(start, batch).item(), rel=1e-5)


@pytest.mark.parametrize("case", STACKED)
@pytest.mark.long
def test_pefts_adapters_on_stacks(project, case):
    keys = {"target_modules": ATTENTION, "target_parameters": ["experts.down_proj"]}
    adapted = save_adapter(project, add_case(project, case), **keys)
    if case in ("gemma4", "granite"):
        assert_exported(project, adapted)
    else:
        export = ["lfc", "export", "adapter", "--base", "model", "-o", "merged"]
        project.refuses(export, "input-major", "PEFT")


def quantize_experts(project, model):
    """Replaces the experts with random MXFP4, in the file and in `model`."""
    tensors = weights_in(project / "model")
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, shape, dtype=torch.uint8)
            tensors |= {name + "_blocks": blocks, name + "_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, project / "model/model.safetensors")
    edit_config(project / "model/config.json", quantization_config={"quant_method": "mxfp4"})
    return tensors


def test_mxfp4_experts(project):
    model, tokens = add_case(project, "gpt_oss"), add_tokens(project)
    tensors = quantize_experts(project, model)
    project.run("lfc", "export", "model", "-o", "widened")
    assert_equal(reference.load(project / "widened").state_dict(), model.state_dict())
    project.train(layout(tp=2))
    reference.assert_same_training(project, model, tokens)

    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, project / "model/model.safetensors")
    project.refuses_to_train([layout(tp=2), "output=other"], "down_proj_scales", "MXFP4")


@pytest.mark.parametrize("parallel", [{}, {"tp": 2, "dp": 2, "ep": 2, "zero": 3}], ids=str)
@pytest.mark.long("{}")
def test_mxfp4_experts_stay_in_four_bits_under_lora(project, parallel):
    model = add_case(project, "gpt_oss")
    shutil.copytree(project / "model", project / "wide")
    quantize_experts(project, model)
    experts = sum(w.numel() for name, w in model.named_parameters() if name.endswith("_proj"))
    samples = tuning.add_data(project, "sft")
    adapted = tuning.add_adapter(project, model)
    project.train(layout(**parallel))
    widened = "model_overrides.quantization_config=null"
    arenas = [project.inspect(*settings)["memory"]["weights"] for settings in ([], [widened])]
    assert arenas[1] - arenas[0] == pytest.approx(experts * (32 - 5) / 8, rel=0.1)

    shutil.copy(project / "model/config.json", project / "wide")
    project.refuses_to_train(["model=./wide", "output=other"], "MXFP4", widened)
    project.run("lfc", "export", "out", "-o", "merged")
    project.run("lfc", "export", "model", "-o", "widened")
    (project / "model").rename(project / "published")
    (project / "widened").rename(project / "model")
    tuning.assert_same_training(project, adapted, samples)
    ids = samples[0][0][None]
    merged = reference.load(project / "merged")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)


def assert_generates_as(project, folder, model, *settings):
    shutil.copy(BYTE_MODEL / "tokenizer.json", project / folder)
    prompt = "A prompt that is longer than one chunk, so that its end finds its start in the cache"
    flags = ["-p", prompt, "--max-tokens", 14, "--length", 100, "--json"]
    new = json.loads(project.run("lfc", "generate", folder, *settings, *flags).stdout)["ids"]
    logits = model(torch.tensor([[*prompt.encode(), *new]]), use_cache=False).logits[0]
    assert len(new) == 14
    assert new == logits[len(prompt) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("case", [*STACKED, "gemma4-sharing"])
@pytest.mark.long("llama4")
def test_generating_past_a_window_and_a_chunk(project, case):
    model = add_case(project, case)
    assert_generates_as(project, "model", model, f"parallel.tp={2 if case == 'gpt_oss' else 1}")

    # Greedy tokens of a random model may repeat whatever the scores, so those are compared too.
    project.run("lfc", "generate", "model", "--length", 100, "--compile-to", "x.lfc")
    ids = project.add_tokens().tolist()[:90]
    (reply,) = project.serve("x.lfc", [{"score": [ids], "from": [1]}])
    scores = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0].log_softmax(1)
    expected = scores[range(89), ids[1:]].tolist()
    assert reply["log_probabilities"][0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("case", ["gemma4", "llama4"])
@pytest.mark.long
def test_a_text_model_trains_beside_its_tower(project, case):
    text = add_case(project, case, "text")
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    vision |= {"image_size": 28, "position_embedding_size": 4, "vision_output_dim": 32}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32}
    config = transformers.AutoConfig.for_model(
        case, text_config=text.config.to_dict(), vision_config=vision
    )
    start = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)

    def text_of(model):
        return model.model.language_model if case == "gemma4" else model.language_model

    def counterpart(model):
        return model.model if case == "gemma4" else model

    text_of(start).load_state_dict(counterpart(text).state_dict())
    start.save_pretrained(project / "model")
    add_tokens(project)
    project.train()
    project.train("model=./text", "output=alone")
    project.run("lfc", "export", "out", "-o", "exported")
    trained, report = transformers.AutoModelForImageTextToText.from_pretrained(
        project / "exported", output_loading_info=True
    )
    assert type(trained) is type(start) and not any(report.values())
    alone = reference.load(project / "alone/final")
    text_of(start).load_state_dict(counterpart(alone).state_dict())
    assert_equal(trained.state_dict(), start.state_dict())
    assert_generates_as(project, "exported", alone)


def test_gemmas_published_keys_give_the_model_that_its_saved_ones_do(project):
    add_case(project, "gemma4")
    saved = project.lfc("compile", "--emit=model").stdout
    edit_config(
        project / "model/config.json",
        per_layer_config=None,
        rope_parameters=None,
        global_head_dim=32,
        num_global_key_value_heads=1,
    )
    assert project.lfc("compile", "--emit=model").stdout == saved


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("gpt_oss", "swiglu_limit", 3),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"0": {"head_dim": 32}}),
        ("gemma4", "per_layer_config", {"1": {"intermediate_size": 32}}),
        ("gemma4", "num_kv_shared_layers", 1),
        ("granite", "mamba_n_groups", 2),
        ("llama4", "num_experts_per_tok", 2),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(project, case, key, value):
    add_case(project, case)
    edit_config(project / "model/config.json", **{key: value})
    project.refuses(["lfc", "compile", "recipe.yaml", "--emit=model"], key)
