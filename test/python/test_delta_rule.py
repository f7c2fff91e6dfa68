"""The families with a gated delta rule, against transformers."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import one_rank
import reference
import tuning
from harness import BYTE_MODEL, HAS_CUDA, RECIPE, layout

QWEN, SPARSE, NEXT, KIMI = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "kimi_linear"
ODD = {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "linear_conv_kernel_dim": 2,
}
EMULATED = {"target": "emulated:cuda:sm_90", "seq_length": 70, "global_batch_size": 2, "steps": 1}


def add_model(project, family, name="model", **changes):
    """Fresh heads forget within a token or two, which would hide what passes between chunks. These
    range from remembering hundreds of tokens to a decay whose inverse would overflow in a chunk."""
    model = project.add_model(family, name, **changes)
    for key, rates in model.named_parameters():
        if key.endswith("A_log"):
            slow = torch.linspace(-7, -2, rates.numel() - 1)
            rates.data = torch.cat([slow, torch.tensor([3.0])]).view_as(rates)
    model.save_pretrained(project / name)
    project.configure(moe={"balance_loss": 0, "bias_update_rate": 0})
    return model.eval()


# A family, and changes to its config and to the recipe.
CASES = {
    # Five chunks, of which the last is short, leave a step without a neighbour on two levels.
    "odd-sizes": (QWEN, ODD, {"seq_length": 270, "steps": 2}),
    "one-token": (KIMI, {}, {"seq_length": 1}),
    "channels": (KIMI, {}, {"seq_length": 150, "steps": 2, "parallel": {"tp": 2}}),
    "experts": (SPARSE, {}, {"parallel": {"tp": 2, "ep": 2}}),
    "interleaved": (NEXT, {"mlp_only_layers": [0]}, {"parallel": {"tp": 2, "sequence": False}}),
    "ring": (QWEN, {}, {"seq_length": 280, "steps": 2, "parallel": {"cp": 2, "tp": 2}}),
    "ring-of-two-axes": (KIMI, {}, {"seq_length": 24, "parallel": {"cp": 4, "ep": 2}}),
    "ulysses": (NEXT, {}, {"parallel": {"cp": 2, "cp_mode": "ulysses"}}),
    "zero3-pipeline-bf16": (
        QWEN,
        {},
        {"parallel": {"dp": 2, "zero": 3, "pp": 2}, "precision": "bf16", "recompute": "full"}
        | {"seq_length": 130},
    ),
    "channels-bf16": (
        KIMI,
        {"first_k_dense_replace": 2},
        {"seq_length": 130, "precision": "bf16", "steps": 2},
    ),
    "emulated": (QWEN, {}, EMULATED),
    "channels-emulated": (KIMI, {"first_k_dense_replace": 2}, EMULATED),
}


@pytest.mark.long("odd-sizes", "channels", "ring")
@pytest.mark.parametrize("case", CASES)
def test_trains_as_transformers_does(project, case):
    family, config, recipe = CASES[case]
    model, tokens = add_model(project, family, **config), project.add_tokens()
    project.configure(**recipe)
    project.train()
    reference.assert_same_training(project, model, tokens)


@pytest.mark.long("heads")
@pytest.mark.parametrize(
    ("family", "parallel"),
    [(QWEN, {}), (KIMI, {}), (QWEN, {"cp": 2})],
    ids=["heads", "channels", "ring"],
)
def test_packed_samples_train_as_they_would_alone(project, family, parallel):
    """They start anywhere in a chunk, and some are shorter than one, or span several."""
    model = add_model(project, family)
    records = tuning.add_data(project, "sft", longest=130)
    project.configure(data=RECIPE["data"] | {"pack": True}, seq_length=280, steps=2)
    project.train(layout(**parallel))
    tuning.assert_same_training(project, model, records)


@pytest.mark.long("cuda:sm_90-own")
@pytest.mark.parametrize(
    ("target", "parallel"),
    [
        ("cuda:sm_90", {}),
        ("rocm:gfx942", {"tp": 2}),
        ("musa:mp_22", {}),
        ("maca:xcore1000", {"pp": 2}),
    ],
    ids=lambda each: each if isinstance(each, str) else next(iter(each), "own"),
)
@pytest.mark.parametrize("family", [QWEN, KIMI])
def test_the_fused_kernels_train_as_transformers_does(project, family, target, parallel):
    """Samples start anywhere in a chunk, and a micro-batch ends wherever its last one does."""
    # In bf16 a router may choose otherwise.
    dense = {"mlp_layer_types": ["dense", "dense"]} if family == KIMI else {}
    model = add_model(project, family, **dense)
    records = tuning.add_data(project, "sft", longest=90)
    project.configure(data=RECIPE["data"] | {"pack": True}, seq_length=160, steps=2)
    project.configure(target=f"emulated:{target}", precision="bf16", parallel=parallel)
    commands = project.lfc("compile", "--emit=assign-libraries").stdout
    rules = [line for line in commands.splitlines() if "exec.scan" in line]
    assert rules
    assert all('"preferred"' in line and "delta" in line for line in rules)
    project.train()
    tuning.assert_same_training(project, model, records)


@pytest.mark.long()
def test_an_adapter_learns_preferences_as_in_peft(project):
    add_model(project, QWEN)
    records = tuning.add_data(project, "dpo", count=4)
    model = tuning.add_adapter(project, reference.load(project / "model"))
    project.configure(steps=2)
    project.train(layout(tp=2))
    tuning.assert_same_training(project, model, records)


@pytest.mark.long("heads")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (QWEN, ["parallel.tp=2"]),
        (KIMI, []),
        (SPARSE, []),
        (NEXT, ["target=emulated:cuda:sm_90", "precision=f32"]),
    ],
    ids=["heads", "channels", "experts", "emulated"],
)
def test_generating_carries_a_state(project, family, settings):
    model = add_model(project, family)
    flags = ["--batch", 2, "--length", 150, "--compile-to", "x.lfc"]
    project.run("lfc", "generate", "model", *settings, *flags)
    ids = project.add_tokens().tolist()
    # The first sequence goes on from its state, and the second starts again.
    scored = [
        {"score": [ids[:70], ids[200:203]], "from": [1, 2]},
        {"score": [ids[:140], ids[300:320]], "from": [80, 10]},
    ]
    texts, count = [ids[:130], ids[400:402]], 6
    requests = [*scored, {"start": texts}, *[{"next": [True, True]}] * (count - 1)]
    replies = project.serve("x.lfc", requests)

    for request, reply in zip(scored, replies, strict=False):
        for tokens, first, got in zip(*request.values(), reply["log_probabilities"], strict=True):
            scores = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1)
            expected = scores[range(first - 1, len(tokens) - 1), tokens[first:]]
            assert got == pytest.approx(expected.tolist(), abs=1e-3)
    model.generation_config.eos_token_id = None
    for sequence, text in enumerate(texts):
        expected = model.generate(torch.tensor([text]), max_new_tokens=count, do_sample=False)
        got = [reply["tokens"][sequence] for reply in replies[len(scored) :]]
        assert got == expected[0, len(text) :].tolist()


@pytest.mark.long()
@pytest.mark.parametrize("family", [QWEN, SPARSE])
def test_a_text_model_trains_beside_its_tower(project, family):
    text = add_model(project, family, "text")
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        family.removesuffix("_text"), text_config=text.config.to_dict(), vision_config=vision
    )
    start = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    start.model.language_model.load_state_dict(text.model.state_dict())
    start.lm_head.load_state_dict(text.lm_head.state_dict())
    start.save_pretrained(project / "model")
    # As published, one tensor holds all experts.
    spare = {"mtp.fc.weight": torch.randn(64, 128)}
    save_file(start.state_dict() | spare, project / "model/model.safetensors")
    project.add_tokens()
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
    close(trained.model.visual.state_dict(), start.model.visual.state_dict())
    close(one_rank.tensors_in(project / "exported")["mtp.fc.weight"], spare["mtp.fc.weight"])

    shutil.copy(BYTE_MODEL / "tokenizer.json", project / "exported")
    flags = ["-p", "Some text", "--max-tokens", 4, "--json"]
    new = json.loads(project.run("lfc", "generate", "exported", *flags).stdout)["ids"]
    logits = alone(torch.tensor([[*b"Some text", *new]])).logits[0]
    assert new == logits[8:-1].argmax(1).tolist()


@pytest.mark.long()
def test_a_text_model_may_keep_the_names_that_it_had_beside_a_tower(project):
    model, tokens = add_model(project, QWEN), project.add_tokens()
    file = project / "model/model.safetensors"
    tensors = load_file(file).items()
    save_file({key.replace("model.", "model.language_model."): x for key, x in tensors}, file)
    project.train()
    reference.assert_same_training(project, model, tokens)


def test_kimi_linear_reads_its_published_keys(project):
    add_model(project, KIMI)
    saved = project.lfc("compile", "--emit=model").stdout
    file = project / "model/config.json"
    config = json.loads(file.read_text())
    config = {key: config[key] for key in config if "linear_" not in key and "_types" not in key}
    config["linear_attn_config"] = {"head_dim": 16, "num_heads": 4, "short_conv_kernel_size": 4}
    config["linear_attn_config"] |= {"kda_layers": [1], "full_attn_layers": [2]}
    file.write_text(json.dumps(config))
    assert project.lfc("compile", "--emit=model").stdout == saved


@pytest.mark.long()
def test_fresh_rates_of_decay_are_uniform(project):
    heads = 256
    project.add_model(QWEN, linear_num_value_heads=heads, linear_value_head_dim=1)
    project.configure(init="random", steps=1, seq_length=2, data={"path": "random"})
    project.train("optimizer.lr=0")
    rates = one_rank.tensors_in(project / "out/final")["model.layers.0.linear_attn.A_log"].exp()
    # Kolmogorov and Smirnov's distance, whose bound a uniform sample keeps 999 times in 1,000.
    distance = (rates.sort().values / 16 - torch.arange(heads) / heads).abs().max()
    assert distance < 1.95 / heads**0.5


@pytest.mark.long()
def test_memory_is_linear_in_length_and_gpus_compile(project):
    project.add_model(KIMI, layer_types=["linear_attention"] * 2, first_k_dense_replace=2)
    target = "cuda:sm_90" if HAS_CUDA else "rocm:gfx942"
    short, long = (
        project.inspect(f"target={target}", "precision=bf16", f"seq_length={length}")["peak_bytes"]
        for length in (2048, 16384)
    )
    assert long < 8.1 * short


def test_what_cannot_work_is_refused(project):
    project.add_model(QWEN)
    project.add_tokens()
    for settings, *causes in [
        ([layout(tp=4)], "parallel.tp is 4", "2 key heads"),
        ([layout(tp=2, cp=2, cp_mode="ulysses")], "parallel.cp under ulysses is 4", "2 key heads"),
        ([layout(cp=8)], "seq_length is 32", "16 pieces", "3 tokens"),
        (["model_overrides.linear_num_key_heads=3"], "linear_num_key_heads is 3", "heads, 4"),
        (["model_overrides.attn_output_gate=false"], "attn_output_gate is false"),
    ]:
        project.refuses_to_train(settings, *causes)
