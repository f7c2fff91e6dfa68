"""Adapters, against PEFT; NF4 and LU-LoRA, against their definitions; and `lfc export`."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
import tuning
from harness import layout

NF4 = torch.tensor(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ]
)
IDS = torch.arange(3, 23)[None]


def adapted(project, family="llama", task="sft", **keys):
    project.add_model(family)
    rows = tuning.add_data(project, task, count=7)
    return tuning.add_adapter(project, reference.load(project / "model"), **keys), rows


def round_to_nf4(weight):
    blocks = weight.reshape(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    return (NF4[((blocks / scales)[..., None] - NF4).abs().argmin(2)] * scales).view_as(weight)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"parallel": {"tp": 2}}),
        ("llama", {"parallel": {"dp": 2, "zero": 3, "pp": 2}, "precision": "bf16"}),
        ("qwen3", {"parallel": {"tp": 4, "tp_y": 2}, "recompute": "full"}),
    ],
)
def test_adapters_train_as_in_peft(project, family, settings):
    model, rows = adapted(project, family)
    project.configure(**settings)
    project.train()
    tuning.assert_same_training(project, model, rows)


def test_adapters_keep_no_more_activations_than_full_tuning(project):
    project.add_model("llama", num_hidden_layers=16, hidden_size=256, intermediate_size=1024)
    project.configure(task="sft", seq_length=512, recompute="none")
    full, lora = (project.inspect(f"lora={value}") for value in ("none", "{rank: 4}"))
    assert lora["memory"]["activations"] < 1.1 * full["memory"]["activations"]


def test_dpo_is_against_the_starting_adapter_after_a_resume(project):
    model, rows = adapted(project, task="dpo", targets=["q_proj", "layers.1.mlp.down_proj"])
    project.train("steps=1")
    project.train(layout(dp=2))
    tuning.assert_same_training(project, model, rows)
    project.add_model("llama", seed=1)
    project.refuses_to_train(["steps=4"], "the adapter's base")


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_tied_head_takes_an_adapter_and_is_exported_untied(project):
    model, rows = adapted(project, targets=["lm_head", "o_proj"])
    project.train(layout(dp=2, tp=2, pp=2))
    tuning.assert_same_training(project, model, rows)
    project.run("lfc", "export", "out", "-o", "merged", "--dtype", "f32")
    merged = reference.load(project / "merged")
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def experts_with_adapters(model, tensors):
    """Makes a Qwen3-MoE's experts follow these tensors, which are named as in an adapter's file."""

    class Adapted(torch.nn.Module):
        def __init__(self, prefix, kinds):
            super().__init__()
            self.modules_of_experts = [[f"{prefix}.{n}.{kind}" for kind in kinds] for n in range(8)]

        def forward(self, stack):
            def change(module):
                return 2 * tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]

            return stack + torch.stack(
                [torch.cat([*map(change, own)]) for own in self.modules_of_experts]
            )

    for name, module in list(model.requires_grad_(False).named_modules()):
        if name.endswith(".experts"):
            for key, kinds in (
                ("gate_up_proj", ["gate_proj", "up_proj"]),
                ("down_proj", ["down_proj"]),
            ):
                torch.nn.utils.parametrize.register_parametrization(
                    module, key, Adapted(f"base_model.model.{name}", kinds)
                )
    model.adapters = torch.nn.ParameterList(tensors.values())
    return model


@pytest.mark.parametrize("parallel", [{"dp": 2, "tp": 2}, {"dp": 2, "ep": 2, "pp": 2}], ids=str)
def test_experts_take_adapters(project, parallel):
    project.add_model("qwen3_moe")
    rows = tuning.add_data(project, "sft")
    lora = tuning.LORA | {"targets": ["gate_proj", "up_proj", "down_proj"]}
    project.configure(lora=lora, moe={"balance_loss": 0})
    project.train("steps=1", "optimizer.lr=3", "output=start")
    initial = load_file(project / "start/final/adapter_model.safetensors")
    assert len(initial) == 2 * 8 * 3 * 2
    tensors = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in initial.items()}
    model = experts_with_adapters(reference.load(project / "model"), tensors)

    project.train("lora.init=start", layout(**parallel))
    metrics = tuning.train(model, rows, project.recipe, frozen=torch.nn.Identity())
    assert project.metrics("loss") == pytest.approx(metrics["loss"], rel=1e-4)
    assert project.metrics("grad_norm") == pytest.approx(metrics["grad_norm"], rel=1e-3)
    trained = load_file(project / "out/final/adapter_model.safetensors")
    reference.assert_same_weights(project, initial, tensors, trained)
    project.run("lfc", "export", "out", "-o", "merged", "--dtype", "f32")
    for result in reference.load(project / "merged"), tuning.load_result(project):
        torch.testing.assert_close(result(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings", [[layout(dp=2, zero=3, tp=2)], ["target=emulated:cuda:sm_90"]], ids=["cut", "gpu"]
)
def test_nf4_blocks_are_cut_from_whole_tensors(project, settings):
    model, rows = adapted(project, base="nf4")
    project.train(*settings)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "base_layer" in name:
                weight.copy_(round_to_nf4(weight))
    initial = {name: w.clone() for name, w in peft.get_peft_model_state_dict(model).items()}
    assert project.metrics("loss") == pytest.approx(
        tuning.train(model, rows, project.recipe)["loss"], rel=1e-4
    )
    trained = load_file(project / "out/final/adapter_model.safetensors")
    reference.assert_same_weights(project, initial, peft.get_peft_model_state_dict(model), trained)


def test_a_base_has_no_master_gradient_or_state(project):
    project.add_model("llama", hidden_size=512, intermediate_size=2048, head_dim=128)
    project.configure(precision="bf16", lora=tuning.LORA | {"rank": 1, "targets": ["q_proj"]})
    plain, quantized = project.inspect(), project.inspect("lora.base=nf4")
    assert plain["adapter_parameters"] == 2 * (512 + 512)
    assert plain["memory"]["weights"] == pytest.approx(2 * plain["parameters"], rel=0.03)
    assert plain["memory"]["gradients"] + plain["memory"]["optimizer"] < plain["parameters"] / 50
    assert quantized["memory"]["weights"] == pytest.approx(4.5 / 8 * plain["parameters"], rel=0.1)


def test_lu_lora_follows_each_rows_means(project):
    model, rows = adapted(project, targets=["v_proj", "down_proj"])
    rule = {"local_layers": 1, "local_lr": 0.01, "local_lr_ratio": 3}
    project.configure(steps=1, lora=project.recipe["lora"] | rule)
    project.train(layout(dp=2, tp=2))

    changes = {}

    def learn(matrix, x, y, rate):
        change = y.mean(0)[:, None] * x.mean(0) - y.square().mean(0)[:, None] * matrix
        changes[matrix] = changes.get(matrix, 0) + rate * change / change.norm(dim=0) / 4

    @torch.no_grad()
    def after(layer, inputs, _):
        first, second, x = layer.lora_A.default.weight, layer.lora_B.default.weight, inputs[0][0]
        thin = 2 * x @ first.T
        learn(first, x, thin, 0.01)
        learn(second, thin, thin @ second.T, 0.03)

    initial = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name, layer in model.named_modules():
        if ".layers.0." in name and isinstance(layer, peft.tuners.lora.Linear):
            layer.requires_grad_(False).register_forward_hook(after)
    metrics = tuning.train(model, rows, project.recipe, frozen=torch.nn.Identity())
    assert len(changes) == 4
    for matrix, change in changes.items():
        matrix -= change
    assert project.metrics("grad_norm") == pytest.approx(metrics["grad_norm"], rel=1e-3)
    reference.assert_same_weights(
        project, initial, model.state_dict(), tuning.load_result(project).state_dict()
    )


def test_dropout_and_fresh_adapters_ignore_the_layout(project):
    project.add_model("gpt2")
    tuning.add_data(project, "dpo")
    project.configure(lora=tuning.LORA | {"dropout": 0.3})
    project.train()
    project.train(layout(dp=2, tp=2), "micro_batch_size=1", "output=cut")
    project.train("lora.dropout=0", "output=plain")
    assert project.metrics("grad_norm", "cut") == pytest.approx(
        project.metrics("grad_norm"), rel=1e-3
    )
    assert project.metrics("grad_norm", "plain") != pytest.approx(
        project.metrics("grad_norm"), rel=1e-2
    )


def test_dpo_leaves_the_models_dropout_out(project):
    project.add_model("gpt2", attn_pdrop=0.2, resid_pdrop=0.2)
    tuning.add_data(project, "dpo")
    project.train("steps=1")
    assert project.metrics("margin") == pytest.approx([0], abs=1e-5)
    project.train("steps=1", "dpo.dropout=true", "output=noisy")
    assert project.metrics("margin", "noisy") != pytest.approx([0], abs=1e-3)


def test_a_new_reward_head_is_saved_with_the_adapter(project):
    project.add_model("qwen2")
    rows = tuning.add_data(project, "reward", count=4)
    project.configure(lora=tuning.LORA, data=project.recipe["data"] | {"validation": "tokens"})
    project.train()
    project.run("lfc", "export", "out", "-o", "alone", "--dtype", "f32", "--adapter")
    project.run("lfc", "export", "alone", "-o", "merged", "--dtype", "f32")
    for folder in "alone", "merged":
        project.refuses(["lfc", "generate", folder, "--prompt", "a"], "reward model")
    assert "is new" not in project.train("lora.init=alone", "output=later", "steps=1")
    opened = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        project / "out/final", num_labels=1
    )
    for model in tuning.load(project / "merged", "reward"), opened:
        loss, _ = tuning.measure(model, None, rows, project.recipe)
        assert project.metrics("val_loss")[-1] == pytest.approx(loss.item(), rel=1e-4)


def test_a_staged_run_takes_its_adapter_and_pairs_along(project):
    model, rows = adapted(project, task="dpo")
    project.train("--stage", "job")
    for moved in project / "adapter", *project.folder.glob("tokens_*"):
        shutil.move(moved, project / f"old-{moved.name}")
    project.run("lfc-run", "job", "output=out")
    tuning.assert_same_training(project, model, rows)


def test_export_merges_under_the_bases_own_names(project):
    adapted(project, "gpt2")
    weights = project / "model/model.safetensors"
    published = {name.removeprefix("transformer."): w for name, w in load_file(weights).items()}
    published["h.0.attn.bias"] = torch.ones(1, 1, 3, 3, dtype=torch.bool)
    save_file(published, weights, {"format": "pt"})
    project.train()
    base = type(reference.load(project / "model", spare=("h.0.attn.bias",))).from_pretrained(
        project / "model"
    )
    expected = peft.PeftModel.from_pretrained(base, project / "out/final").eval()(IDS).logits

    exported = {}
    for name in "f32", "bf16", "f16":
        project.run("lfc", "export", "out", "-o", name, "--dtype", name)
        exported[name] = load_file(project / name / "model.safetensors")
        assert {k: w.shape for k, w in exported[name].items()} == {
            k: w.shape for k, w in published.items()
        }
    merged = type(base).from_pretrained(project / "f32").eval()
    torch.testing.assert_close(merged(IDS).logits, expected, atol=1e-4, rtol=0)
    for name, dtype in ("bf16", torch.bfloat16), ("f16", torch.float16):
        assert json.loads((project / name / "config.json").read_text())["dtype"] == str(dtype)[6:]
        for key, weight in exported["f32"].items():
            assert torch.equal(
                exported[name][key], weight.to(dtype) if weight.is_floating_point() else weight
            )

    project.refuses(["lfc", "export", "out", "-o", "f16"], "no empty folder")
    project.refuses(["lfc", "export", "f32", "-o", "new", "--adapter"], "whole model")
    project.run("lfc", "export", "out", "-o", "alone", "--adapter")
    assert peft.PeftConfig.from_pretrained(project / "alone").r == 4
    assert (
        load_file(project / "alone/adapter_model.safetensors").keys()
        == load_file(project / "adapter/adapter_model.safetensors").keys()
    )
    save_file(published | {"ln_f.bias": torch.full([64], 7e4)}, weights, {"format": "pt"})
    project.refuses(["lfc", "export", "out", "-o", "new", "--dtype", "f16"], "ln_f.bias", "65504")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "keys",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head"], "bias": "all"},
    ],
    ids=["embedding", "biases"],
)
def test_export_takes_the_whole_tensors_that_peft_saves(project, keys):
    base = project.add_model("qwen2", tie_word_embeddings=True)
    model = peft.get_peft_model(base, peft.LoraConfig(**keys)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.08 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(project / "adapter")
    project.run("lfc", "export", "adapter", "--base", "model", "-o", "merged", "--dtype", "f32")
    merged = reference.load(project / "merged")
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_an_adapter_for_a_changed_base_is_refused(project):
    adapted(project)
    file = project / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": "pissa"}))
    project.refuses_to_train([], "init_lora_weights", "pissa")


def test_an_adapter_remembers_its_base(project):
    adapted(project)
    project.configure(model_overrides={"rms_norm_eps": 0.25}, steps=1)
    project.train()
    project.run("lfc", "export", "out", "-o", "alone", "--adapter")
    project.run("lfc", "export", "alone", "-o", "merged")
    assert json.loads((project / "merged/config.json").read_text())["rms_norm_eps"] == 0.25
    assert "other weights" not in project.train("lora.init=alone", "output=same")

    project.add_model("llama", seed=1)
    project.refuses(["lfc", "export", "alone", "-o", "new"], "other weights", "--base")
    assert (
        "other weights" in project.run("lfc", "export", "out", "-o", "new", "--base=model").stderr
    )
    for keys in ["lora.init=alone"], ["lora.init=none", "from=out"]:
        project.refuses_to_train([*keys, "output=other"], "other weights", "lfc_base.json")
    (project / "alone/lfc_base.json").unlink()
    project.train("lora.init=alone", "output=other")


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        (["lora.targets=[q_prog]"], ["q_prog", "q_proj"]),
        (["lora.alpha=16"], ["lora.init", "lora.alpha=8"]),
        (["lora.targets=[q_proj]"], ["no place for", "lora.targets"]),
        (["lora=none"], ["lora.init", "lora is none"]),
        (["lora.init=model"], ["no PEFT folder"]),
        (["lora.init=none", "model=adapter"], ["is an adapter", "lfc export"]),
        (["lora.base=nf4", "init=random"], ["nf4", "init=pretrained"]),
        (["lora.local_layers=3"], ["lora.local_layers", "2 layers"]),
        (['optimizer.groups=[{match: "*.norm.weight", lr_scale: 2}]'], ["under `lora`"]),
    ],
)
def test_refusals(project, settings, causes):
    adapted(project)
    project.refuses_to_train(settings, *causes)
