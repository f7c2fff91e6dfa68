"""Each family trains and generates as its reference does, on one rank and under a layout."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import published
import reference
import tuning
from harness import BYTE_MODEL, layout
from token_files import write_tokens


def long_rope(pairs, trained, **more):
    return {
        "rope_type": "longrope",
        "short_factor": [1 + i / 7 for i in range(pairs)],
        "long_factor": [2.0 + i for i in range(pairs)],
        "original_max_position_embeddings": trained,
    } | more


def phi3_rope(trained):
    rope = long_rope(6, trained, partial_rotary_factor=0.75)
    return {"rope_parameters": rope, "original_max_position_embeddings": trained}


def yarn(trained, **more):
    return {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": trained} | more


DYNAMIC = {"rope_type": "dynamic", "factor": 3.0}
EMULATED = {"target": "emulated:cuda:sm_90"}
LONG_SEQUENCES = {"seq_length": 200, "steps": 2}

# The family, changes to its config, and a layout.
IN_TRANSFORMERS = {
    "bloom": ("bloom", {}, {"tp": 2, "pp": 2}),
    "bloom-post-norm": ("bloom", {"apply_residual_connection_post_layernorm": True}, {"cp": 2}),
    "gemma": ("gemma", {"pad_token_id": 7}, {"pp": 2}),
    "gemma2": ("gemma2", {}, {"tp": 2, "cp": 2}),
    "glm": ("glm", {}, {"tp": 4}),
    "glm4": ("glm4", {"partial_rotary_factor": 0.25}, {"dp": 2, "zero": 3}),
    "gemma3": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, {"tp": 2}),
    "glm4_moe": ("glm4_moe", {}, {"tp": 2, "ep": 2}),
    "glm4_moe_lite": ("glm4_moe_lite", {}, {"pp": 2}),
    "lfm2": ("lfm2", {}, {"tp": 2, "cp": 2}),
    "minimax_m2": ("minimax_m2", {"partial_rotary_factor": 0.5}, {"tp": 4}),
    "ministral3": ("ministral3", {"rope_parameters": yarn(5, llama_4_scaling_beta=0.4)}, {"cp": 2}),
    "nemotron_h": ("nemotron_h", {}, {"pp": 2, "dp": 2, "ep": 2}),
    "nemotron_h-latent": ("nemotron_h", {"moe_latent_size": 24}, {"tp": 2}),
    "olmo2": ("olmo2", {}, {"tp": 2, "tp_y": 2}),
    "olmo3": ("olmo3", {"rope_scaling": yarn(16)}, {"tp": 2, "cp": 2}),
    "smollm3": ("smollm3", {"use_sliding_window": True, "sliding_window": 8}, {"pp": 2}),
    "hunyuan_v1_moe": (
        "hunyuan_v1_moe",
        {"rope_parameters": DYNAMIC | {"alpha": 50.0}},
        {"dp": 2, "ep": 2},
    ),
    "minicpm3": ("minicpm3", {"rope_parameters": long_rope(4, 16, factor=4.0)}, {"tp": 2}),
    "phi3": ("phi3", phi3_rope(16) | {"sliding_window": 8}, {"tp": 2}),
    "phi3-short-sequences": ("phi3", phi3_rope(32), None),
    "phimoe": (
        "phimoe",
        {"rope_parameters": long_rope(8, 16, short_mscale=1.1, long_mscale=1.3)},
        {"tp": 2, "ep": 2},
    ),
    "dynamic-rope": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 20}, None),
    "ernie-biases": ("ernie4_5_moe", {"use_bias": True}, None),
}
PUBLISHED_LAYOUTS = {
    "baichuan": {"tp": 2, "pp": 2},
    "chatglm": {"tp": 2},
    "gpt2_moe": {"dp": 2, "ep": 2},
    "grok-1": {"tp": 2},
    "hunyuan": {"pp": 2},
    "internlm2": {"tp": 2},
    "internlm3": {"cp": 2},
    "minicpm": {"pp": 2},
}


def add_tokens(project):
    tokens = project.add_tokens()
    tokens[::5] = 7  # the padding token, in the cases that have one
    write_tokens(project / "tokens", tokens)
    return tokens


def add_published(project, case):
    config = published.CONFIGS[case]
    torch.manual_seed(0)
    model = published.build(config)
    (project / "model").mkdir()
    (project / "model/config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), project / "model/model.safetensors")
    return load_published(project / "model")


def load_published(folder):
    model = published.build(json.loads((folder / "config.json").read_text()))
    model.load_state_dict(
        {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    )
    return model


def add_case(project, case):
    """Returns the model, and what loads one of its kind."""
    if case not in IN_TRANSFORMERS:
        model, load = add_published(project, case), load_published
    else:
        family, config, _ = IN_TRANSFORMERS[case]
        project.add_model(family, **json.loads(json.dumps(config)))
        model, load = reference.load(project / "model"), reference.load
    for name, weight in model.named_parameters():
        weight.requires_grad_("correction_bias" not in name)
    if any(".experts." in name for name in model.state_dict()):
        project.configure(moe={"balance_loss": 0, "bias_update_rate": 0})
    return model, load


def check(project, case, **recipe):
    start, load = add_case(project, case)
    project.configure(**recipe)
    tokens = add_tokens(project)
    project.train()
    reference.assert_same_training(project, start, tokens, load=load)


@pytest.mark.parametrize("case", [*IN_TRANSFORMERS, *published.CONFIGS])
def test_one_rank(project, case):
    check(project, case)


def first_case_of(family):
    return next(case for case, own in published.CONFIGS.items() if own["model_type"] == family)


@pytest.mark.parametrize(
    ("case", "parallel"),
    [(case, parallel) for case, (_, _, parallel) in IN_TRANSFORMERS.items() if parallel]
    + [(first_case_of(family), parallel) for family, parallel in PUBLISHED_LAYOUTS.items()]
    + [("hunyuan-four-layers", {"pp": 2, "layers": [1, 3]})],
    ids=str,
)
@pytest.mark.long(
    "gemma2-{'tp': 2, 'cp': 2}",
    "phimoe-{'tp': 2, 'ep': 2}",
    "chatglm3-{'tp': 2}",
    "bloom-{'tp': 2, 'pp': 2}",
    "hunyuan-a13b-{'pp': 2}",
)
def test_a_layout(project, case, parallel):
    check(project, case, parallel=parallel)


@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        ("bloom", LONG_SEQUENCES),
        ("bloom", EMULATED | {"seq_length": 72, "steps": 2, "parallel": {"tp": 2, "cp": 2}}),
        ("gemma2", EMULATED),
        ("gemma2", {"precision": "bf16", "recompute": "full"}),
    ],
    ids=str,
)
def test_slopes_and_caps_in_every_kind_of_kernel(project, case, recipe):
    check(project, case, **recipe)


@pytest.mark.parametrize("activation", ["gelu", "quick_gelu", "relu", "relu2", "sigmoid"])
def test_experts_take_any_activation(project, activation):
    project.add_model("mixtral", hidden_act=activation, num_hidden_layers=1)
    project.configure(moe={"balance_loss": 0})
    tokens, start = project.add_tokens(), reference.load(project / "model")
    project.train()
    reference.assert_same_training(project, start, tokens)


@pytest.mark.parametrize("case", ["bloom", "phi3-short-sequences", "lfm2", "ministral3"])
def test_packed_samples_with_adapters(project, case):
    model, _ = add_case(project, case)
    samples = tuning.add_data(project, "sft", count=6, longest=16)
    project.configure(data=project.recipe["data"] | {"pack": True})
    adapted = tuning.add_adapter(project, model)
    project.train(layout(tp=2))
    tuning.assert_same_training(project, adapted, samples)


def test_a_pair_shares_no_prompt_across_a_convolution(project):
    model, _ = add_case(project, "lfm2")
    samples = tuning.add_data(project, "dpo", count=8, longest=16)
    project.train()
    tuning.assert_same_training(project, model, samples)


def forget_lengths(model):
    """transformers' dynamic RoPE keeps the frequencies of the longest sequence that it has seen."""

    def reset(rotary, _):
        rotary.inv_freq = rotary.original_inv_freq
        rotary.max_seq_len_cached = rotary.original_max_seq_len

    model.model.rotary_emb.register_forward_pre_hook(reset)
    return model


@pytest.mark.parametrize(
    ("case", "task", "pack", "recipe"),
    [
        ("phi3", "sft", True, {"parallel": {"tp": 2, "cp": 2}}),
        ("dynamic-rope", "sft", False, EMULATED),
        ("dynamic-rope", "dpo", False, {}),
    ],
    ids=str,
)
def test_a_sample_has_the_frequencies_of_its_own_length(project, case, task, pack, recipe):
    model, _ = add_case(project, case)
    samples = tuning.add_data(project, task, count=8, longest=30)
    project.configure(
        data=project.recipe["data"] | {"pack": pack}, seq_length=64, steps=2, **recipe
    )
    project.train()
    tuning.assert_same_training(project, forget_lengths(model), samples)


@pytest.mark.parametrize(("case", "tp"), [("phi3", 2), ("dynamic-rope", 1)])
def test_a_request_has_the_frequencies_of_its_own_length(project, case, tp):
    model = forget_lengths(add_case(project, case)[0])
    flags = ["--batch", 2, "--length", 100, "--compile-to", "x.lfc"]
    project.run("lfc", "generate", "model", f"parallel.tp={tp}", *flags)
    ids = project.add_tokens().tolist()
    # Each sequence's KV cache holds the start of its next request, at another length.
    scored = [[ids[:first], ids[:second]] for first, second in ((10, 80), (40, 12), (60, 17))]
    requests = [
        {"score": batch, "from": [len(sequence) - 4 for sequence in batch]} for batch in scored
    ]
    texts = [ids[100:114], ids[200:205]]  # the first grows past LongRoPE's 16 tokens
    requests += [{"start": texts}, *[{"next": [True, True]}] * 5]
    replies = project.serve("x.lfc", requests)

    def scores_of(tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1)

    for batch, reply in zip(scored, replies, strict=False):
        for sequence, found in zip(batch, reply["log_probabilities"], strict=True):
            expected = scores_of(sequence[:-1])[range(-4, 0), sequence[-4:]]
            assert found == pytest.approx(expected.tolist(), abs=1e-4)
    for reply in replies[len(scored) :]:
        for text, token in zip(texts, reply["tokens"], strict=True):
            assert token == scores_of(text)[-1].argmax()
            text.append(token)


def edit_config(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_gemma_takes_the_tanh_gelu_and_says_so(project):
    model, tokens = project.add_model("gemma").eval(), project.add_tokens()
    edit_config(project / "model/config.json", hidden_act="gelu")
    project.train()
    reference.assert_same_training(project, model, tokens)
    saved = json.loads((project / "out/final/config.json").read_text())
    assert saved["hidden_act"] == "gelu_pytorch_tanh"

    def graph(*settings):
        return project.run("lfc", "compile", "recipe.yaml", "--emit=model", *settings).stdout

    published_graph = graph()
    assert published_graph == graph("model_overrides.hidden_act=gelu_pytorch_tanh")
    assert published_graph != graph("model_overrides.hidden_act=gelu")


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("baichuan-13b", "alibi"),
        ("baichuan-7b", "norm_head"),
        ("chatglm2-32k", "rope_ratio_scales"),
    ],
)
def test_an_ambiguous_variant_is_asked_for(project, case, key):
    add_case(project, case)
    project.add_tokens()
    edit_config(project / "model/config.json", **{key: None})
    project.refuses_to_train([], f"model_overrides.{key}")


@pytest.mark.parametrize(
    ("case", "stored", "settings"),
    [
        ("gemma", {"hidden_act": "gelu"}, []),
        ("gemma", {"hidden_act": "gelu"}, ["model_overrides.hidden_act=gelu"]),
        ("baichuan-13b", {}, []),
    ],
)
def test_a_run_that_stored_the_published_config_resumes(project, case, stored, settings):
    add_case(project, case)
    project.add_tokens()
    project.train("steps=1")
    file = project / "out/final/lfc_state.json"
    state = json.loads(file.read_text())
    config = state["config"] | stored
    config.pop("alibi", None)
    state.pop("checksum", None)  # which the first release did not write
    file.write_text(json.dumps(state | {"config": config}))
    done = project.run("lfc", "train", "recipe.yaml", "steps=2", *settings)
    assert "resuming from" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("case", "published_form"),
    [
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "layer_types": None}),
        ("olmo3", {"rope_scaling": yarn(16), "rope_theta": 500000}),
        ("minimax_m2", {"rotary_dim": 8, "partial_rotary_factor": None}),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "ME*-"}),
        ("lfm2", {"layer_types": None, "block_ff_dim": 96, "intermediate_size": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_published_config_gives_the_model_that_its_saved_form_does(project, case, published_form):
    add_case(project, case)
    saved = project.run("lfc", "compile", "recipe.yaml", "--emit=model").stdout
    edit_config(project / "model/config.json", rope_parameters=None, **published_form)
    assert project.run("lfc", "compile", "recipe.yaml", "--emit=model").stdout == saved


def add_model_with_tower(project, family):
    text_family, changes, _ = IN_TRANSFORMERS[
        {"gemma3": "gemma3", "mistral3": "ministral3"}[family]
    ]
    text = project.add_model(text_family, name="text", **json.loads(json.dumps(changes)))
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(project / "model")
    return model.eval()


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_a_text_model_trains_beside_its_tower(project, family):
    start = add_model_with_tower(project, family)
    add_tokens(project)
    project.train()
    project.train("model=./text", "output=alone")
    assert project.metrics("loss") == project.metrics("loss", "alone")
    project.run("lfc", "export", "out", "-o", "exported")
    trained, report = transformers.AutoModelForImageTextToText.from_pretrained(
        project / "exported", output_loading_info=True
    )
    assert type(trained) is type(start) and not any(report.values())
    alone = reference.load(project / "alone/final")
    close = partial(torch.testing.assert_close, rtol=0, atol=0)
    close(trained.model.language_model.state_dict(), alone.model.state_dict())
    close(trained.lm_head.weight, alone.lm_head.weight)
    close(trained.model.vision_tower.state_dict(), start.model.vision_tower.state_dict())

    shutil.copy(BYTE_MODEL / "tokenizer.json", project / "exported")
    flags = ["-p", "Some text", "--max-tokens", 4, "--json"]
    new = json.loads(project.run("lfc", "generate", "exported", *flags).stdout)["ids"]
    logits = alone(torch.tensor([[*b"Some text", *new]])).logits[0]
    assert new == logits[8:-1].argmax(1).tolist()


def test_fp8_weights_may_have_one_scale_each(project):
    model, tokens = add_case(project, "ministral3")[0], add_tokens(project)
    tensors = load_file(project / "model/model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scale = weight.data.abs().max() / 448
            tensors[name] = (weight.data / scale).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = scale
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
            weight.data = tensors[name].float() * scale
    save_file(tensors, project / "model/model.safetensors")
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_config(project / "model/config.json", quantization_config=quantization)
    project.train()
    reference.assert_same_training(project, model, tokens)


def test_rope_keys_that_transformers_ignores_are_ignored(project):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    rope |= {"attn_factor": 0.88, "finetuned": True, "mscale": 1, "mscale_all_dim": 0}
    model, tokens = project.add_model("llama", rope_parameters=rope), project.add_tokens()
    project.train()
    reference.assert_same_training(project, model.eval(), tokens)


@pytest.mark.parametrize(
    ("case", "tp"),
    [
        ("bloom", 2),
        ("gemma2", 1),
        ("glm", 1),
        (first_case_of("baichuan"), 2),
        ("hunyuan-large", 1),
        ("gemma3", 1),
        ("lfm2", 2),
        ("ministral3", 1),
        ("nemotron_h", 1),
    ],
)
def test_scores_from_a_cache(project, case, tp):
    model, _ = add_case(project, case)
    shutil.copy(BYTE_MODEL / "tokenizer.json", project / "model")
    prompt = "A prompt that is longer than one chunk, so that its end finds its start in the cache"
    flags = ["-p", prompt, "--max-tokens", 8, "--length", 100, "--json"]
    done = project.run("lfc", "generate", "model", f"parallel.tp={tp}", *flags)
    new = json.loads(done.stdout)["ids"]
    logits = model(torch.tensor([[*prompt.encode(), *new]])).logits[0]
    assert new == logits[len(prompt) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize(("family", "loadable"), [("phimoe", "q_proj"), ("mamba2", "in_proj")])
def test_adapters_that_peft_cannot_load_are_named(project, family, loadable):
    (project / "model").mkdir()
    sizes = {"num_hidden_layers": 1, "vocab_size": 257}
    (project / "model/config.json").write_text(json.dumps({"model_type": family} | sizes))
    project.configure(task="sft", memory_limit="none")
    for targets, notes in (("all-linear", 1), (f"[{loadable}]", 0)):
        found = project.inspect(f"lora.targets={targets}")["fallbacks"]
        assert sum("PEFT does not load" in note for note in found) == notes


def test_an_export_merges_adapters_into_matrices_of_either_orientation(project):
    add_case(project, first_case_of("gpt2_moe"))
    tuning.add_data(project, "sft")
    targets = ["c_attn", "c_proj", "up_proj", "down_proj", "lm_head"]
    project.train(
        f"lora={{rank: 4, targets: {targets}}}", "optimizer.eps=1e-8", "optimizer.lr=0.01"
    )
    project.run("lfc", "export", "out", "-o", "merged", "--dtype", "f32")
    project.train(f"lora={{rank: 4, targets: {targets}, init: out}}", "output=adapted", "steps=1")
    project.train("model=./merged", "output=whole", "steps=1")
    assert project.metrics("loss", "whole") == pytest.approx(
        project.metrics("loss", "adapted"), rel=1e-5
    )
    assert project.metrics("loss", "whole")[0] < project.metrics("loss")[0] - 0.05


LATER = ["deepseek_v32", "gemma3_text", "gemma4_text", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"]
LATER += ["gpt_oss", "granitemoehybrid", "kimi_linear", "lfm2", "llama4_text", "minimax_m2"]
LATER += ["ministral3", "nemotron_h", "olmo3", "qwen3_5_moe_text", "qwen3_next", "smollm3"]
LATER += ["deepseek_v4"]


@pytest.mark.long
@pytest.mark.parametrize("family", LATER)
def test_a_qlora_run_on_pairs_exports_the_model_that_it_trained(project, family):
    project.add_model(family)
    tuning.add_data(project, "dpo", count=4)
    project.configure(steps=1, lora={"rank": 4, "base": "nf4"})
    project.train()
    assert project.metrics("loss") == pytest.approx([0.6931], abs=1e-3)
    project.run("lfc", "export", "out", "-o", "merged")
    project.run("lfc", "generate", "out", "--batch", 1, "--length", 32, "--compile-to", "x.lfc")
    ids = torch.randint(10, 200, (20,), generator=torch.Generator().manual_seed(0)).tolist()
    [reply] = project.serve("x.lfc", [{"score": [ids], "from": [1]}], "lora.init=out/final")
    merged = reference.load(project / "merged").eval()
    scores = merged(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(1)
    expected = scores[range(len(ids) - 1), ids[1:]].tolist()
    assert reply["log_probabilities"][0] == pytest.approx(expected, abs=2e-3)
