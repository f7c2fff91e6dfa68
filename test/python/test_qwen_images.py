"""Qwen3-VL and Qwen3.5, with images and without, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
    Qwen2VLImageProcessorPil,
    smart_resize,
)

import tuning
from lfc.data.images import ImageProcessor
from towers import (
    END,
    TOKEN_IDS,
    add_model_and_images,
    assert_greedy,
    check_training,
    generate,
    inputs_of,
    load,
    logits_of,
    row_of,
    write_records,
)

TEXT = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": END}
ROPE = {"rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
VISION = {"hidden_size": 24, "intermediate_size": 40, "depth": 3, "num_heads": 2, "patch_size": 4}
VISION |= {"num_position_embeddings": 25, "out_hidden_size": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID["rope_parameters"] = ROPE | {"partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]}
TAPS = {"deepstack_visual_indexes": [0, 1]}
FAMILIES = {
    "qwen3_vl": ({"rope_parameters": ROPE}, TAPS),
    "qwen3_vl_moe": ({"rope_parameters": ROPE} | EXPERTS, TAPS),
    "qwen3_5": (HYBRID, {}),
    "qwen3_5_moe": (HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}, {}),
}


def add_family(project, family):
    text, vision = FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=TEXT | text, vision_config=VISION | vision, **TOKEN_IDS
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    add_model_and_images(project, model, Qwen2VLImageProcessorPil)
    if "num_experts" in text:
        project.configure(moe={"balance_loss": 0})
    return load(project / "model")


@pytest.mark.parametrize(
    ("family", "data", "recipe"),
    [
        ("qwen3_vl", {}, {}),
        ("qwen3_vl", {"patch_budget": 80}, {"parallel": {"tp": 2, "pp": 3}}),
        ("qwen3_vl_moe", {"pack": True}, {"recompute": "full", "seq_length": 128}),
        ("qwen3_5", {"pack": True}, {"seq_length": 128}),
        ("qwen3_5_moe", {}, {"parallel": {"dp": 2, "ep": 2}}),
    ],
)
def test_trains_as_transformers_does(project, monkeypatch, family, data, recipe):
    model = add_family(project, family)
    project.configure(data=project.recipe["data"] | data, **recipe)
    check_training(project, model, monkeypatch)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_adapters_train_as_in_peft_and_generate(project, monkeypatch, family):
    model = tuning.add_adapter(project, add_family(project, family))
    check_training(project, model, monkeypatch)
    [new] = generate(project, "out", "--image", "data/page.png", "-p", "Read")
    assert_greedy(project, model, "Read", ["page.png"], new)
    project.run("lfc", "export", "out", "-o", "merged", "--dtype", "f32")
    inputs = inputs_of(project, "?", ["line.png"])
    torch.testing.assert_close(
        logits_of(load(project / "merged"), inputs), logits_of(model, inputs), atol=1e-3, rtol=0
    )


def test_data_without_images_leaves_the_tower_as_it_was(project):
    before = add_family(project, "qwen3_5").state_dict()
    write_records(project, [row_of("Why?", [], "So.")])
    project.train()
    for name, weight in load(project / "out/final").state_dict().items():
        assert torch.equal(weight, before[name]) == name.startswith("model.visual."), name


def test_experts_load_in_the_order_in_which_they_were_published(project):
    add_family(project, "qwen3_vl_moe")
    project.train("steps=1", "output=saved")
    file = project / "model/model.safetensors"
    weights = {k: v.mT.contiguous() if ".experts." in k else v for k, v in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})
    project.train("steps=1")
    assert project.metrics("loss") == project.metrics("loss", "saved")


def test_sizes_are_those_of_transformers(tmp_path):
    vision = {"patch_size": 14, "spatial_merge_size": 2}
    config = TOKEN_IDS | {"model_type": "qwen3_vl", "vision_config": vision}
    processor = ImageProcessor(tmp_path, config)
    for height, width in np.random.default_rng(0).integers(10, 2000, (2000, 2)).tolist():
        assert processor.size_for(height, width) == smart_resize(height, width)
