"""Models and losses that come through the PyTorch front end."""

import copy
import json
import runpy
import shutil
import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import reference
import tuning
from harness import CONFIGS, RECIPE, ROOT, VOCABULARY, layout

GATE = "super().forward(x) * self.output_gate(x).sigmoid()"
PLAIN_EXPERTS = {"balance_loss": 0, "bias_update_rate": 0}
# Types that have no native family.
OTHERS = {
    "apertus": CONFIGS["llama"] | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "diffllama": CONFIGS["llama"],
    "gpt_neox": {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2},
    "mamba": {"hidden_size": 32, "state_size": 4, "num_hidden_layers": 2},
    "olmoe": CONFIGS["llama"] | {"num_experts": 4, "num_experts_per_tok": 2},
}
CASES = {
    "apertus": {"tp": 2, "cp": 2},
    "diffllama": {},
    "gpt_neox": {"tp": 2, "pp": 2},
    "mamba": {"tp": 2},
    "olmoe": {"dp": 2, "ep": 2, "zero": 3},
}


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setattr("harness.CONFIGS", CONFIGS | OTHERS)
    project.environment |= {"LFC_PYTHON": sys.executable}
    project.environment["HF_MODULES_CACHE"] = project.environment["LFC_CACHE"] + "/modules"
    return project


def add_own_model(project, gate=GATE):
    shutil.copytree(ROOT / "examples/own-model", project / "model", dirs_exist_ok=True)
    code = project / "model/gated.py"
    code.write_text(code.read_text().replace(GATE, gate))
    project.add_tokens()
    project.configure(init="random", trust_remote_code=True)


@pytest.mark.long("gpt_neox", "olmoe")
@pytest.mark.parametrize("kind", CASES)
def test_a_type_that_is_not_native_trains_as_in_transformers(project, kind):
    model, tokens = project.add_model(kind), project.add_tokens()
    project.configure(parallel=CASES[kind], moe=PLAIN_EXPERTS)
    project.train()
    reference.assert_same_training(project, model, tokens)


TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 16}
TWO_STACKS = {"vocab_size": VOCABULARY, "d_model": 32, "dropout": 0.0, "pad_token_id": 1} | {
    f"{stack}_{key}": size
    for stack in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}


def with_tower(text):
    return {"text_config": CONFIGS[text] | {"vocab_size": VOCABULARY}, "vision_config": TOWER}


COMPOSITES = {
    "Bart": TWO_STACKS,  # whose files hold the embeddings under another name
    "Qwen3_5": with_tower("qwen3_5_text"),
    "Qwen3_5Moe": with_tower("qwen3_5_moe_text"),
    "Whisper": TWO_STACKS | {"max_source_positions": 16},
}


@pytest.mark.long("Bart")
@pytest.mark.parametrize("name", COMPOSITES)
def test_files_may_hold_more_than_the_text_model(project, name):
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    torch.manual_seed(0)
    whole = kind(kind.config_class(**COMPOSITES[name]))
    whole.save_pretrained(project / "model")
    tokens = project.add_tokens()
    project.configure(frontend="torch", moe=PLAIN_EXPERTS)
    project.train()

    trained, report = kind.from_pretrained(project / "out/final", output_loading_info=True)
    assert not any(report.values())
    before = load_file(project / "model/model.safetensors")
    after = load_file(next((project / "out/final").glob("*.safetensors")))
    others = [key for key in before if ".visual." in key or ".encoder." in key]
    assert others and all(torch.equal(before[key], after[key]) for key in others)

    def text_model_of(model):
        text = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
        held = {key.replace("language_model.", ""): x for key, x in model.state_dict().items()}
        text.load_state_dict({key: held[key] for key in text.state_dict()})
        return text.eval()

    start = text_model_of(whole)
    reference.assert_same_training(project, start, tokens, load=lambda _: text_model_of(trained))


@pytest.mark.long
def test_a_text_model_that_was_taken_out_of_a_larger_one_loads(project):
    config = transformers.Qwen3_5Config(**COMPOSITES["Qwen3_5"])
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(project / "whole")
    model, tokens = reference.load(project / "whole"), project.add_tokens()
    model.save_pretrained(project / "model")
    assert "model.language_model.norm.weight" in load_file(project / "model/model.safetensors")
    project.train("frontend=torch")
    reference.assert_same_training(project, model, tokens)


@pytest.mark.long("qwen3_moe")
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3"])
def test_an_import_is_the_native_program(project, kind):
    """With the routers' losses and their biases' updates."""
    project.add_model(kind)
    project.add_tokens()
    project.configure(parallel={"tp": 2} if kind == "llama" else {"dp": 2, "ep": 2})
    if kind != "llama":
        project.configure(moe={"balance_loss": 0.1, "z_loss": 0.01, "capacity_factor": 1.5})
    for frontend in ("native", "torch"):
        project.train(f"frontend={frontend}", f"output={frontend}")
    for key in ("loss", "grad_norm", "balance_loss")[: 2 if kind == "llama" else 3]:
        assert project.metrics(key, "torch") == pytest.approx(project.metrics(key, "native"), 1e-4)

    def traffic(frontend):
        project.lfc("compile", f"frontend={frontend}", "target=cuda:sm_90", "-o", "x.lfc")
        lines = project.run("lfc", "inspect", "x.lfc").stdout.splitlines()
        return [line for line in lines if "GEMMs" in line or " over " in line]

    assert traffic("torch") == traffic("native") != []


@pytest.mark.long
def test_an_import_is_fine_tuned_on_packed_samples(project):
    project.add_model("olmoe")
    model = tuning.add_adapter(project, reference.load(project / "model"), targets=["q_proj"])
    records = tuning.add_data(project, "sft", count=6, longest=26)
    project.configure(data=RECIPE["data"] | {"pack": True}, seq_length=56, moe=PLAIN_EXPERTS)
    project.train()
    tuning.assert_same_training(project, model, records)
    project.run("lfc", "export", "out", "-o", "merged")
    reference.load(project / "merged")


@pytest.mark.long
def test_dropout_and_initial_weights_carry_over(project):
    project.add_model("gpt_neox", hidden_dropout=0.3, attention_dropout=0.2, initializer_range=0.05)
    project.add_tokens()
    project.configure(init="random", steps=1, optimizer=RECIPE["optimizer"] | {"lr": 1e-9})
    project.train()
    project.train("output=shared", layout(tp=2, pp=2))
    project.train("output=reseeded", "seeds.hidden_dropout=7")
    assert project.metrics("loss", "shared") == pytest.approx(project.metrics("loss"), 1e-5)
    assert project.metrics("loss", "reseeded") != pytest.approx(project.metrics("loss"), 1e-5)
    layer = reference.load(project / "out/final").gpt_neox.layers[0]
    assert layer.mlp.dense_h_to_4h.weight.std().item() == pytest.approx(0.05, 0.05)
    assert layer.input_layernorm.weight.mean().item() == pytest.approx(1)


def test_a_folders_own_python_runs_only_if_trusted(project, monkeypatch, tmp_path_factory):
    add_own_model(project)
    project.refuses_to_train(["trust_remote_code=false"], "gated_llama", "trust_remote_code=true")
    verdict = project.run("lfc", "models", "model", "trust_remote_code=true").stdout
    assert verdict.startswith("imported: gated_llama, from the folder's own Python")
    project.train("--stage", "job")
    project.environment["LFC_PYTHON"] = "/nowhere"
    project.run("lfc-run", "job")
    project.environment["LFC_PYTHON"] = sys.executable

    shutil.rmtree(project / "model")
    shutil.copytree(project / "job/out/final", project / "model")
    flags = ["--batch", 1, "--length", 40, "--compile-to", "x.lfc"]
    project.refuses(["lfc", "generate", "model", *flags], "trust_remote_code=true")
    project.run("lfc", "generate", "model", "trust_remote_code=true", *flags)
    replies = project.serve("x.lfc", [{"start": [[5, 9, 200]]}, *[{"next": [True]}] * 11])
    modules = str(tmp_path_factory.mktemp("modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        project / "model", trust_remote_code=True
    )
    text = model.generate(torch.tensor([[5, 9, 200]]), max_new_tokens=12, eos_token_id=None)
    assert [reply["tokens"][0] for reply in replies] == text[0, 3:].tolist()


PLACE = ["gated.py:18", "model.layers.0.mlp"]
REFUSALS = {
    "mixing": ("super().forward(x).cumsum(1)", [*PLACE, "mixes different tokens"]),
    "branch": ("x if x.sum() > 0 else -x", [*PLACE, "branches on a tensor's values"]),
    "op": ("super().forward(x).lgamma()", [*PLACE, "lgamma"]),
    "unseen": ("super().forward(x) * x.shape[1]", ["differs from PyTorch's"]),
}


@pytest.mark.long("mixing", "unseen")
@pytest.mark.parametrize("case", REFUSALS)
def test_what_a_trace_cannot_say_is_refused(project, case):
    gate, causes = REFUSALS[case]
    add_own_model(project, gate)
    project.refuses_to_train([], *causes)


@pytest.mark.long
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_models_own_recomputing_keeps_its_gradients(project, is_reentrant):
    call = f"torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant={is_reentrant})"
    add_own_model(project, call)
    project.train("steps=1")  # after the check, which compares each gradient


@pytest.mark.long
def test_a_head_whose_weight_is_computed_is_refused(project):
    add_own_model(project)
    with (project / "model/gated.py").open("a") as code:
        code.write(
            "\nplain = GatedForCausalLM.__init__\n"
            "def with_a_doubled_head(self, config):\n"
            "    plain(self, config)\n"
            "    head = self.lm_head\n"
            "    head.forward = lambda x: torch.nn.functional.linear(x, 2 * head.weight)\n"
            "GatedForCausalLM.__init__ = with_a_doubled_head\n"
        )
    project.refuses_to_train([], "gated.py:", "the head's weight and bias must be parameters")


ADDITIONS = {
    "table": ("self.register_buffer('t', torch.linspace(0, 1, 128) ** 2)", "x * self.t", "init is"),
    "counter": ("self.register_buffer('n', torch.zeros(1))", "[x, self.n.add_(1)][0]", "its own"),
    "clamp": (
        "import transformers.models.llama.modeling_llama as m; m.plain = getattr(m, 'plain', "
        "m.eager_attention_forward); m.eager_attention_forward = lambda s, q, k, *a, **b: "
        "m.plain(s, q, k.clamp(-30, 30), *a, **b)",
        "x",
        "caps or clamps",
    ),
}


def add_to_mlp(project, statement, result):
    add_own_model(project, result)
    code, line = project / "model/gated.py", "self.output_gate = "
    code.write_text(code.read_text().replace(line, f"{statement}; {line}"))


@pytest.mark.long
@pytest.mark.parametrize("case", ADDITIONS)
def test_what_a_small_copys_numbers_would_hide_is_refused(project, case):
    *code, cause = ADDITIONS[case]
    add_to_mlp(project, *code)
    project.refuses_to_train([], cause)


@pytest.mark.long
def test_a_model_is_imported_again_when_a_file_that_it_uses_changes(project):
    scale = "self.s = torch.nn.Parameter(torch.randn(128) * 3); self.d = torch.nn.Dropout(0.1)"
    add_to_mlp(project, scale, "__import__('helper').act(self.d(x) * self.s)")
    project.environment |= {"PYTHONPATH": str(project.folder), "PYTHONDONTWRITEBYTECODE": "1"}
    for name in ("tanh", "sin"):
        (project / "helper.py").write_text(f"def act(x):\n    return x.{name}()\n")
        text = project.lfc("compile", "--emit=model").stdout
        assert f"math.{name}" in text and "3.000000e+00" in text
        assert ("math.tanh" in text) == (name == "tanh")


def test_without_pytorch_the_message_says_how_to_get_it(project):
    project.add_model("gpt_neox")
    project.environment["LFC_PYTHON"] = str(ROOT / "build/venv/bin/python")
    verdict = project.run("lfc", "models", "model").stdout
    assert verdict.startswith("unsupported: ") and "-m pip install 'torch" in verdict
    project.add_model("llama", "native")
    assert project.run("lfc", "models", "native").stdout.startswith("native: llama")


@pytest.mark.long("less_entropy")
@pytest.mark.parametrize("name", ["with_z_loss", "less_entropy"])
def test_a_loss_of_the_users_own(project, monkeypatch, name):
    def mean_loss(loss, model, rows):
        return loss(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).mean()

    file = ROOT / "examples/losses.py"
    monkeypatch.setattr(reference, "mean_loss", partial(mean_loss, runpy.run_path(file)[name]))
    model, tokens = project.add_model("llama"), project.add_tokens()
    project.configure(loss=f"{file}:{name}", parallel={"tp": 2})
    project.train()
    reference.assert_same_training(project, model, tokens)
    project.refuses_to_train(["loss=none", "steps=4"], "another run", "loss")


@pytest.mark.long
def test_functions_that_some_target_lacks_are_written_in_others(project):
    project.add_model("llama")
    (project / "mine.py").write_text(
        "def loss(x, y):\n"
        "    z, n = x.tanh(), y * 0.5 - 40\n"
        "    smooth = z.expm1() + (z / 2).log1p() + (z + 2) ** 1.5 + z**5 + (z + 2) ** -2 + 3**z\n"
        "    steps = n.floor() + n.round() + n.ceil() + n.long() + y // 7 + y % 7\n"
        "    return x.logsumexp(-1) + smooth.mean(-1) * (1 + steps / 300)\n"
    )
    for target in ("cuda:sm_90", "rocm:gfx942", "emulated:cuda:sm_80"):
        project.lfc("compile", "loss=mine.py:loss", f"target={target}", "-o", "x.lfc")


@pytest.mark.long("setting", "task")
@pytest.mark.parametrize(
    ("body", "settings", "causes"),
    [
        pytest.param("", ["loss=mine.py"], ["FILE.py:NAME"], id="setting"),
        pytest.param("", ["task=dpo"], ["only pretrain and sft"], id="task"),
        pytest.param("x", ["loss=mine.py:other"], ["no function other"], id="name"),
        pytest.param("F.cross_entropy(x, y)", [], ["one number for each token"], id="reduced"),
        pytest.param("x.logsumexp(-1) - x.mean()", [], ["mine.py:3", "mixes"], id="mixing"),
    ],
)
def test_a_bad_loss(project, body, settings, causes):
    project.add_model("llama")
    project.add_tokens()
    code = f"import torch.nn.functional as F\ndef loss(x, y):\n    return {body}\n"
    (project / "mine.py").write_text(code)
    project.refuses_to_train(["loss=mine.py:loss", *settings], *causes)


@pytest.mark.long
def test_an_override_must_mean_something_to_the_imported_config(project):
    project.add_model("gpt_neox")
    project.add_tokens()
    config = json.loads((project / "model/config.json").read_text())
    del config["use_parallel_residual"]
    (project / "model/config.json").write_text(json.dumps(config))
    project.lfc("compile", "model_overrides.use_parallel_residual=false", "-o", "x.lfc")
    project.refuses_to_train(["model_overrides.use_paralel_residual=false"], "use_paralel_residual")
