"""Bad input gets status 2 and a message that names the cause, and touches no output."""

import platform

import pytest
from safetensors.torch import load_file, save_file

from token_files import write_tokens

UNKNOWN_ROPE = "{rope_type: cubic, rope_theta: 10000.0, factor: 2.0}"
staged_or_not = pytest.mark.parametrize("stage", [[], ["--stage", "job"]], ids=["run", "staged"])


@pytest.mark.parametrize(
    ("setting", "causes"),
    [
        ("optimizer.lrr=1", ["optimizer.lrr", "nearest is optimizer.lr"]),
        ("steps=many", ["steps", "many"]),
        ("optimizer={schedule: cosine, min_lr: 5}", ["optimizer.min_lr", "optimizer.lr"]),
        ("parallel.ep=2", ["parallel.ep"]),
        ("target=tpu", ["tpu", "cpu"]),
        ("target=cuda:sm_90", ["cuda"]),
        ("model=./nowhere", ["nowhere"]),
        ("model=no/where", ["no/where", "cache"]),
        ("model_overrides.model_type=7", ["7", "llama"]),
        ("model_overrides.model_type=bert", ["bert", "`lfc models` lists"]),
        ("model_overrides.hidden_act=prelu", ["hidden_act", "prelu"]),
        (f"model_overrides.rope_parameters={UNKNOWN_ROPE}", ["cubic", "dynamic"]),
        ("model_overrides.num_key_value_heads=3", ["num_key_value_heads"]),
        ("model_overrides.num_hiden_layers=3", ["num_hiden_layers"]),
        ("data.path=nowhere", ["data.path", "nowhere"]),
        ("data.validation=nowhere", ["data.validation", "nowhere"]),
        ("data.path=recipe.yaml", ["tokenizer.json"]),
        ("memory_limit=100KiB", ["memory_limit", "weights", "activations"]),
        ("from=model", ["from.checkpoint"]),
    ],
)
def test_a_bad_setting(llama, setting, causes):
    llama.refuses_to_train([setting], *causes)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["lfc", "trian"], "trian"),
        (["lfc", "modles"], "models"),
        (["lfc", "report", "out"], "has no metrics.jsonl"),
        (["lfc", "train"], "RECIPE"),
        (["lfc", "train", "missing.yaml"], "missing.yaml"),
        (["lfc", "train", "model"], "model"),
        (["lfc", "train", "tokens.bin"], "tokens.bin"),
        (["lfc", "train", "recipe.yaml", "--steps=3"], "--steps"),
        (["lfc", "train", "recipe.yaml", "--stage", "model"], "model"),
        (["lfc", "compile", "recipe.yaml"], "-o"),
        (["lfc", "compile", "recipe.yaml", "-o", "recipe.yaml"], "recipe"),
        (["lfc", "compile", "recipe.yaml", "--emit=nothing"], "nothing"),
        (["lfc", "prepare", "recipe.yaml", "-o", "copy/"], "a prefix"),
        (["lfc", "inspect", "tokens.bin"], "not an lfc artifact"),
        (["lfc-run", "tokens.bin"], "not an lfc artifact"),
        (["lfc-run", "recipe.yaml"], "lfc train"),
        (["lfc-run", "model"], "--stage"),
    ],
)
def test_a_bad_command(llama, command, cause):
    llama.refuses(command, cause)


@staged_or_not
def test_missing_weights(llama, stage):
    (llama / "model/model.safetensors").unlink()
    llama.refuses_to_train(stage, "safetensors", "init=random")


@staged_or_not
@pytest.mark.parametrize("damage", ["missing", "misshapen"])
def test_a_bad_tensor(llama, damage, stage):
    file, name = llama / "model/model.safetensors", "model.layers.1.mlp.up_proj.weight"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weight = tensors.pop(name)
    save_file(tensors | ({name: weight.T.contiguous()} if damage == "misshapen" else {}), file)
    llama.refuses_to_train(stage, name)


@staged_or_not
@pytest.mark.parametrize("token", [257, -1])
def test_a_token_outside_the_vocabulary(llama, token, stage):
    tokens = llama.add_tokens()
    tokens[3000] = token
    write_tokens(llama / "tokens", tokens)
    llama.refuses_to_train(stage, f"id {token}", "vocabulary")


@staged_or_not
def test_data_shorter_than_a_row(llama, stage):
    llama.add_tokens(count=32)
    llama.refuses_to_train(stage, "32 tokens", "seq_length")


@staged_or_not
def test_a_run_that_cannot_be_planned(llama, stage):
    llama.refuses_to_train(["data.path=random", "epochs=1", *stage], "no epochs")
    llama.refuses_to_train(["optimizer={schedule: wsd, decay_steps: 4}", *stage], "decay_steps")


def test_half_a_pair_of_token_files(llama):
    (llama / "tokens.idx").unlink()
    llama.refuses_to_train([], "tokens.idx")


def test_more_positions_than_were_learned(project):
    project.add_model("gpt2")
    project.add_tokens()
    project.refuses_to_train(["seq_length=65"], "seq_length", "65", "64")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("lora.rank=2", "lora was none"),
        ("model=other", "weights"),
        ("model_overrides.rms_norm_eps=0.1", "rms_norm_eps"),
        ("data.path=more", "data"),
        ("seed=1", "seed"),
        ("seq_length=16", "seq_length"),
        ("steps=2", "steps"),
    ],
)
def test_a_resume_of_another_run(llama, setting, cause):
    llama.add_model("llama", name="other", seed=1)
    llama.add_tokens("more", seed=1)
    llama.train()
    llama.refuses_to_train(["steps=5", setting], cause)


def test_a_truncated_artifact(llama):
    llama.lfc("compile", "-o", "x.lfc")
    whole = (llama / "x.lfc").read_bytes()
    (llama / "x.lfc").write_bytes(whole[: len(whole) // 2])
    llama.refuses(["lfc-run", "x.lfc"], "x.lfc", "truncated")


def test_an_artifact_for_other_instructions(llama):
    target, cause = ("cpu:aarch64", "aarch64")
    if platform.machine() == "aarch64":
        target, cause = ("cpu:x86-64-v3", "x86_64")
    llama.lfc("compile", f"target={target}", "-o", "x.lfc")
    llama.refuses(["lfc-run", "x.lfc"], cause)
