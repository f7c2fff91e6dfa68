"""`lfc export --format megatron` and `lfc import`. test_megatron_core.py has Megatron's verdict."""

import argparse
import json
import os
import pickle
import re
import shutil
from collections import defaultdict
from dataclasses import asdict

import pytest
import torch
import torch.distributed.checkpoint
import transformers

import converted
import reference
from converted import assert_same_bits, tensors_of
from harness import BYTE_MODEL
from lfc import InputError
from lfc.megatron import hf_files
from lfc.megatron.configs import FAMILIES, read_config

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 4096,
    "mscale": 0.7,
    "mscale_all_dim": 0.9,
}
FOUR = {"num_hidden_layers": 4}
ROUND_TRIPS = [
    ("gpt2", {"n_layer": 4}, {"tp": 4, "pp": 2, "chunks": 2}),
    ("llama", FOUR | {"attention_bias": True, "mlp_bias": True}, {"pp": 3, "layers": [1, 3, 0]}),
    ("mistral", {}, {"tp": 2, "spec": "local", "padded_vocabulary": 512}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, {"tp": 2}),
    ("qwen3", {}, {"pp": 2, "spec": "mindspeed"}),
    ("ernie4_5", {}, {}),
    ("mixtral", {}, {"ep": 4, "grouped_experts": True}),
    ("qwen2_moe", {}, {"tp": 2, "pp": 2, "ep": 2, "spec": "local", "grouped_experts": True}),
    ("qwen3_moe", FOUR | {"mlp_only_layers": [2]}, {"tp": 2, "ep": 8, "expert_tp": 1}),
    ("deepseek_v2", {"rope_parameters": YARN}, {"tp": 4, "ep": 2, "expert_tp": 2}),
    ("deepseek_v3", {"num_experts_per_tok": 4}, {"tp": 2, "pp": 2, "ep": 2}),
    (
        "deepseek_v3",
        {"num_experts_per_tok": 4, "rope_parameters": YARN},
        {"tp": 2, "pp": 2, "spec": "mindspeed", "grouped_experts": True},
    ),
]


def rank_files(checkpoint):
    return sorted(checkpoint.glob("*/mp_rank_*/model_optim_rng.pt"))


def edit_ranks(checkpoint, edit):
    for file in rank_files(checkpoint):
        state = torch.load(file, weights_only=False)
        edit(state)
        torch.save(state, file)


@pytest.fixture
def exported(project):
    """A tied Llama on 2 x 2 ranks."""
    project.add_model("llama")
    return converted.export(project / "model", project / "megatron", tp=2, pp=2)


@pytest.mark.parametrize(("family", "changes", "layout"), ROUND_TRIPS)
def test_a_round_trip_keeps_every_bit(project, family, changes, layout):
    model = project.add_model(family, **changes)
    if family == "deepseek_v3":
        converted.add_prediction_layer(project / "model", 2)
    checkpoint = converted.export(project / "model", project / "megatron", **layout)
    back = converted.import_(checkpoint, project / "back", project / "model")
    assert_same_bits(back, tensors_of(project / "model"))

    # The saved arguments describe the same model, and keep the vocabulary's padding.
    derived = reference.load(converted.import_(checkpoint, project / "derived"), "model.layers.2.")
    written = json.loads((project / "derived/config.json").read_text())
    assert read_config(written, written, "").model == converted.config_of(project / "derived").model
    tokens = torch.arange(24).view(1, -1)
    with torch.no_grad():
        logits = derived(tokens).logits[..., : model.config.vocab_size]
        torch.testing.assert_close(logits, model.eval()(tokens).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_keep_their_bits(project, dtype):
    project.add_model("gpt2")
    wanted = {name: tensor.to(dtype) for name, tensor in tensors_of(project / "model").items()}
    converted.replace_tensors(project / "model", wanted)
    checkpoint = converted.export(project / "model", project / "megatron", tp=2)
    assert_same_bits(converted.import_(checkpoint, project / "back", project / "model"), wanted)
    modes = {file.stat().st_mode for file in (project / "back").iterdir()}
    assert len(modes) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(tmp_path, family):
    keys = {"num_hidden_layers": 5} | ({"num_experts_per_tok": 4} if "v2" in family else {})
    transformers.AutoConfig.for_model(family, **keys).save_pretrained(tmp_path / "full")
    (tmp_path / "config.json").write_text(json.dumps(keys | {"model_type": family}))
    bare, full = (converted.config_of(folder).model for folder in (tmp_path, tmp_path / "full"))
    assert asdict(bare) == asdict(full)


def test_the_commands_take_a_run_to_megatron_and_back(llama):
    shutil.copy(BYTE_MODEL / "tokenizer.json", llama / "model")
    llama.train("steps=1")
    llama.run("lfc", "export", "out", "-o", "megatron", "--format=megatron", "--tp=2", "--pp=2")
    assert len(rank_files(llama / "megatron")) == 4
    assert not list((llama / "megatron").rglob("*.safetensors"))

    messages = llama.run("lfc", "import", "megatron", "-o", "back").stderr
    assert "rows that pad the vocabulary are left out" in messages
    trained = tensors_of(llama / "out/final")
    assert_same_bits(llama / "back", trained)
    assert (llama / "back/tokenizer.json").exists()
    reference.load(llama / "back")

    llama.run("lfc", "import", "megatron/release", "-o", "derived")
    llama.train("model=./derived", "steps=1", "output=again")
    assert llama.metrics("loss", "again")[0] < llama.metrics("loss")[0]


def test_transformer_engine_gets_its_own_names(project):
    project.add_model("deepseek_v3", num_experts_per_tok=4)
    converted.export(project / "model", project / "megatron", tp=2, ep=2, grouped_experts=True)
    stored = torch.load(rank_files(project / "megatron")[-1], weights_only=False, mmap=True)[
        "model"
    ]
    for name, shape in {
        "0.input_layernorm.weight": [64],
        "0.mlp.linear_fc1.layer_norm_weight": [64],
        "1.pre_mlp_layernorm.weight": [64],
        "1.self_attention.linear_q_down_proj.weight": [32, 64],
        "1.self_attention.linear_kv_up_proj.layer_norm_weight": [24],
        "1.mlp.experts.linear_fc1.weight3": [32, 64],
    }.items():
        assert list(stored[f"decoder.layers.{name}"].shape) == shape


def test_packed_experts_are_reinterpreted_and_may_spread_over_tensor_ranks(project):
    project.add_model("mixtral")
    wanted = tensors_of(project / "model")
    checkpoint = converted.export(project / "model", project / "megatron", tp=2, ep=2)

    def matrix(layer, expert, kind):
        return wanted[f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{kind}.weight"].T

    for file in rank_files(checkpoint):
        tensor_rank, expert_rank = map(int, file.parent.name.split("_")[2:])
        own = range(first := 2 * (2 * expert_rank + tensor_rank), first + 2)
        state = torch.load(file, weights_only=False)
        state["args"].moe_tp_extend_ep = True
        state["model"] = {k: v for k, v in state["model"].items() if ".experts." not in k}
        for layer in range(2):
            gate_up = [torch.cat([matrix(layer, e, "w1"), matrix(layer, e, "w3")], 1) for e in own]
            down = [matrix(layer, expert, "w2") for expert in own]
            name = f"decoder.layers.{layer}.mlp.experts.weight"
            state["model"][f"{name}1"] = torch.stack(gate_up).view(64, -1)
            state["model"][f"{name}2"] = torch.stack(down).view(-1, 64)
        state["model"] = defaultdict(dict, state["model"])  # as MindSpeed's converter saves it
        torch.save(state, file, pickle_protocol=4)
    assert_same_bits(converted.import_(checkpoint, project / "back", project / "model"), wanted)


def test_stages_may_turn_back_and_have_empty_layers(project):
    project.add_model("qwen2", **FOUR)
    checkpoint = converted.export(project / "model", project / "megatron", pp=2, chunks=2)
    states = [torch.load(file, weights_only=False) for file in rank_files(checkpoint)]
    states[0]["model1"], states[1]["model1"] = states[1]["model1"], states[0]["model1"]
    states[1]["model0"] = {k.replace(".0.", ".1."): v for k, v in states[1]["model0"].items()}
    for state, file in zip(states, rank_files(checkpoint), strict=True):
        torch.save(state, file)
    back = converted.import_(checkpoint, project / "back", project / "model")
    assert_same_bits(back, tensors_of(project / "model"))


def test_norms_that_are_centred_on_zero_gain_one(project, exported, capsys):
    def edit(state):
        state["args"].apply_layernorm_1p = True
        state["optimizer"] = {"state": {0: {"exp_avg": torch.zeros(3)}}}

    edit_ranks(exported, edit)
    back = converted.import_(exported, project / "back", project / "model")
    stored = tensors_of(project / "model")
    assert_same_bits(back, {k: v + 1 if "norm" in k else v for k, v in stored.items()})
    assert "optimizer's state" in capsys.readouterr().err


def test_a_large_model_gets_shards_and_an_index(project, exported, monkeypatch):
    monkeypatch.setattr(hf_files, "SHARD_BYTES", 100_000)
    back = converted.import_(exported, project / "back", project / "model")
    assert len(list(back.glob("*.safetensors"))) > 2
    reference.load(back)


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_no_code_from_a_rank_file_runs(project, exported):
    edit_ranks(exported, lambda state: setattr(state["args"], "hook", Trap(project / "trap")))
    converted.import_(exported, project / "back")
    assert not (project / "trap").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
def test_no_code_from_torch_dist_runs_and_older_ones_have_common_pt(project):
    project.add_model("qwen2")
    state = torch.load(
        rank_files(converted.export(project / "model", project / "megatron"))[0], weights_only=False
    )
    folder = project / "dist"
    torch.distributed.checkpoint.save(state["model"], checkpoint_id=folder, no_dist=True)
    torch.save({"args": state["args"], "hook": Trap(project / "trap")}, folder / "common.pt")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.planner_data = Trap(project / "trap")
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same_bits(converted.import_(folder, project / "back"), tensors_of(project / "model"))
    assert not (project / "trap").exists()

    os.truncate(folder / "__0_0.distcp", 5000)
    with pytest.raises(InputError, match=r"__0_0\.distcp is shorter"):
        converted.import_(folder, project / "short")


def in_model(edit):
    return lambda checkpoint: edit_ranks(checkpoint, lambda state: edit(state["model"]))


def with_arguments(**values):
    return lambda checkpoint: edit_ranks(
        checkpoint, lambda state: vars(state["args"]).update(values)
    )


PROJECTION = "decoder.layers.0.self_attention.linear_proj.weight"
FIRST_NORM = "decoder.layers.0.self_attention.linear_qkv.layer_norm_weight"
FAULTS = {
    "no file for tensor rank 1 of pipeline rank 0": lambda c: shutil.rmtree(
        rank_files(c)[2].parent
    ),
    "model_optim_rng.pt is damaged": lambda c: os.truncate(rank_files(c)[1], 999),
    "iter_0000005, which is missing": lambda c: next(c.glob("latest*")).write_text("5\n"),
    "lacks self_attention.linear_proj.weight of layer 0": in_model(lambda m: m.pop(PROJECTION)),
    "has rm_head.weight, for which": in_model(
        lambda m: "output_layer.weight" in m and m.update({"rm_head.weight": torch.ones(1)})
    ),
    "output_layer.weight that differs": in_model(
        lambda m: m.get("output_layer.weight", torch.ones(1)).add_(1)
    ),
    "is a torch.CharStorage": in_model(lambda m: m.update({PROJECTION: m[PROJECTION].char()})),
    "copies of input_layernorm.weight of layer 0 differ": in_model(
        lambda m: "output_layer.weight" in m or m[FIRST_NORM].normal_()
    ),
    "megatron.legacy": in_model(lambda m: m.update(language_model={})),
    "[48, 64] on each of 2 ranks": lambda c: in_model(
        lambda m: m.update({PROJECTION: torch.ones(48, 64)})
    )(c),
    "--rotary-percent as 0.5": with_arguments(rotary_percent=0.5),
    "norm is LayerNorm in Megatron, but RMSNorm in llama": with_arguments(
        normalization="LayerNorm"
    ),
    "--hidden-size is 'wide'": with_arguments(hidden_size="wide"),
    "lacks the arguments": lambda c: edit_ranks(c, lambda s: s.update(args=argparse.Namespace())),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_checkpoint_is_refused(project, exported, cause):
    FAULTS[cause](exported)
    with pytest.raises(InputError, match=re.escape(cause)):
        converted.import_(exported, project / "back")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen2", {"rope_parameters": YARN}, "rope.scaling is yarn in model, but default"),
        ("deepseek_v2", {"rms_norm_eps": 1e-5}, "latent.epsilon is 1e-06 in model, but 1e-05"),
        ("deepseek_v3", {"num_experts_per_tok": 2}, "scores_summed_in_group is 2 in model, but 1"),
        ("deepseek_v2", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
    ],
)
def test_a_difference_that_no_tensor_shows_is_refused(project, family, changes, cause):
    project.add_model(family, **changes)
    model, refusal = project / "model", f"(?s){cause}.*--allow-mismatch"
    with pytest.raises(InputError, match=refusal):
        converted.export(model, project / "megatron")
    checkpoint = converted.export(model, project / "megatron", allows_mismatch=True)
    with pytest.raises(InputError, match=refusal):
        converted.import_(checkpoint, project / "back", model)
    back = converted.import_(checkpoint, project / "back", model, allows_mismatch=True)
    assert_same_bits(back, tensors_of(model))


def test_the_commands_go_on_past_a_mismatch_only_if_told(project):
    project.add_model("qwen2", rope_parameters=YARN)
    for command in (
        ["export", "model", "--format=megatron", "-o", "a"],
        ["import", "a", "-o", "b"],
    ):
        project.refuses(["lfc", *command], "rope.scaling is yarn", "--allow-mismatch")
        assert "warning: rope.scaling" in project.run("lfc", *command, "--allow-mismatch").stderr


def test_an_export_refuses_damaged_and_quantized_files(project):
    project.add_model("llama")
    tensors = tensors_of(project / "model")
    converted.replace_tensors(project / "model", {k: v.char() for k, v in tensors.items()})
    with pytest.raises(InputError, match="is I8, but"):
        converted.export(project / "model", project / "quantized")
    os.truncate(project / "model/model.safetensors", 9000)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        converted.export(project / "model", project / "short")


def test_an_export_drops_no_tensor(project):
    project.add_model("llama")
    tensors = tensors_of(project / "model") | {"model.extra.weight": torch.ones(2)}
    converted.replace_tensors(project / "model", tensors)
    with pytest.raises(InputError, match=r"has model\.extra\.weight, for which"):
        converted.export(project / "model", project / "megatron")


def test_the_commands_refuse_bad_input_and_leave_nothing(project, exported):
    export = ["lfc", "export", "model", "-o", "new"]
    project.refuses([*export, "--tp=2"], "--tp", "--format megatron")
    export.append("--format=megatron")
    project.refuses([*export, "--tp=4"], "--tp is 4", "KV heads, 2")
    project.refuses([*export, "--pp=2", "--layers=2,1"], "--layers", "add up to 2")
    project.refuses(["lfc", "import", "model", "-o", "new"], "Hugging Face folder")
    project.refuses(["lfc", "import", "-o", "new"], "--args")

    config = json.loads((project / "model/config.json").read_text())
    (project / "model/config.json").write_text(json.dumps(config | {"model_type": "ernie4_5_moe"}))
    project.refuses(export, "ernie4_5_moe", "llama, mistral")
    (project / "model/config.json").write_text(json.dumps(config | {"attention_bias": True}))
    project.refuses(export, "output_bias is True in model, but False in Megatron")
    (project / "other.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    command = ["lfc", "import", "megatron", "--model=other.json", "-o", "new"]
    project.refuses(command, "layers is 3 in other.json, but 2")
    project.refuses([*command, "--allow-mismatch"], "2 layers")
