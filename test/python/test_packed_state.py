"""`optimizer.state: 8bit` trains as f32 state does, in 8 bytes a parameter."""

import numpy as np
import pytest
import torch

import muon
import one_rank
import reference
from harness import BYTE_MODEL, RECIPE, ROOT, layout
from token_files import write_tokens

PACKED = RECIPE["optimizer"] | {"state": "8bit"}
MUON = {"name": "muon", "lr": 0.02}
RULES = [
    {"match": "*.layers.0.mlp.*", "name": "frozen"},
    {"match": "*.up_proj.*", "name": "adamw", "lr_scale": 2, "weight_decay": 0},
]
UNBALANCED = {"moe": {"balance_loss": 0}}
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def packed(project):
    project.configure(precision="bf16", optimizer=PACKED)
    return project


# The family, the layout, the optimizer's keys, and the recipe's.
CASES = {
    "zero0": ("gpt2", {"dp": 2, "zero": 0}, {}, {}),
    "zero1-tied-stages": ("llama", {"dp": 2, "zero": 1, "pp": 2}, {}, {}),
    "zero2-offload": ("qwen2", {"dp": 2, "zero": 2}, {}, {"offload": ["optimizer"]}),
    "zero3-tp": ("llama", {"dp": 2, "zero": 3, "tp": 2}, {}, {}),
    "ep": ("qwen3_moe", {"dp": 2, "ep": 2}, {}, UNBALANCED),
    "muon-rules": ("qwen2", {"dp": 2}, MUON | {"groups": RULES}, {}),
    "muon-offload": ("llama", {}, MUON, {"offload": ["optimizer"]}),
    "emulated": ("llama", {}, {}, {"target": "emulated:cuda:sm_90"}),
    "fp8": ("llama", {}, {}, {"precision": "fp8"}),
}


@pytest.mark.long("zero1-tied-stages", "muon-rules", "emulated")
@pytest.mark.parametrize("case", CASES)
def test_trains_as_pytorch_does(packed, case):
    family, parallel, settings, keys = CASES[case]
    # With all experts chosen, rounding cannot send a token to another.
    config = {"num_experts_per_tok": 8} if "ep" in parallel else {}
    model, tokens = packed.add_model(family, **config), packed.add_tokens()
    settings = PACKED | {"name": "adamw"} | settings
    packed.configure(global_batch_size=8, parallel=parallel, optimizer=settings, **keys)
    packed.train()
    optimizer = muon.Optimizer(model, settings, {})
    reference.assert_same_training(packed, model.eval(), tokens, optimizer=optimizer)


def test_learns_text_as_pytorchs_adamw_does(packed):
    """The demo in small, with its usual epsilon, so that both moments matter."""
    model = packed.add_model("llama", num_hidden_layers=1)
    tokens = np.frombuffer((ROOT / "LICENSE").read_bytes(), np.uint8)[: 80 * 4 * 32 + 1].copy()
    write_tokens(packed / "tokens", tokens)
    packed.configure(steps=80, optimizer=PACKED | {"lr": 3e-3, "eps": 1e-8})
    packed.train()
    losses, _ = reference.train(model.eval(), tokens, packed.recipe)
    assert np.mean(losses[-10:]) < 0.6 * losses[0]
    assert np.mean(packed.metrics("loss")[-10:]) == pytest.approx(np.mean(losses[-10:]), rel=0.01)


def test_changes_below_the_gap_between_stored_values_add_up(packed):
    """One token comes in the first step alone, and another never, so their rows only decay."""
    steps, once, never, beta2, decay = 200, 200, 201, 0.999, 2e-6
    model = packed.add_model("llama", num_hidden_layers=1, tie_word_embeddings=False)
    tokens = np.random.default_rng(0).integers(0, once, steps * 8 + 1)
    tokens[0] = once
    write_tokens(packed / "tokens", tokens)
    settings = PACKED | {"betas": [0.9, beta2], "lr": 2e-5, "weight_decay": 0.1}
    packed.configure(seq_length=8, micro_batch_size=1, global_batch_size=1, optimizer=settings)

    def square():
        state = one_rank.tensors_in(packed / "out/final/optimizer")
        return state[f"{EMBEDDING}.exp_avg_sq"][once]

    packed.train("steps=1")
    first = square().clone()
    packed.train(f"steps={steps}")
    assert first.min() > 0
    # It falls by 18%, in gaps of up to 1.6%.
    torch.testing.assert_close(square(), first * beta2 ** (steps - 1), rtol=0.04, atol=0)
    # These fall by 4e-4, in gaps of up to 3e-5.
    expected = model.state_dict()[EMBEDDING][never].double() * (1 - decay) ** steps
    found = one_rank.tensors_in(packed / "out/final")[EMBEDDING][never].double()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


@pytest.mark.long("adamw")
@pytest.mark.parametrize(
    "settings",
    [[], ["optimizer.name=muon"], ["precision=f32"], ["lora={rank: 4}"]],
    ids=["adamw", "muon", "f32", "lora"],
)
def test_a_resumed_run_is_exact(llama, packed, settings):
    packed.train(*settings, "steps=4", "output=alone")
    packed.train(*settings, "steps=2")
    assert "resuming" in packed.train(*settings, "steps=4")
    assert packed.tensor_files() == packed.tensor_files("alone/final")


def test_a_run_resumes_with_either_setting_under_any_layout(llama, packed):
    start, tokens = reference.load(packed / "model"), packed.add_tokens()
    packed.train("steps=1", "optimizer.state=f32")
    assert "optimizer.state was f32, and is now 8bit" in packed.train("steps=2", layout(tp=2))
    assert "optimizer.state was 8bit, and is now f32" in packed.train("optimizer.state=f32")
    reference.assert_same_training(packed, start, tokens)


@pytest.mark.long
def test_fresh_weights_are_those_of_f32_state_rounded_in_any_layout(llama, packed):
    common = ["init=random", "steps=1", "optimizer.lr=0"]
    packed.train(*common, "output=wide", "optimizer.state=f32")
    packed.train(*common, "output=alone")
    packed.train(*common, layout(dp=2, zero=3, tp=2))
    found, alone, wide = (
        one_rank.tensors_in(packed / name / "final") for name in ("out", "alone", "wide")
    )
    torch.testing.assert_close(found, alone, rtol=0, atol=0)
    assert not torch.equal(found[EMBEDDING], wide[EMBEDDING])
    torch.testing.assert_close(found, wide, rtol=2**-16, atol=0)


@pytest.mark.long
def test_a_step_that_is_not_finite_changes_nothing(packed):
    """One token's embedding is so large that the second step, which alone has it, overflows."""
    model = packed.add_model("gpt2", tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.wte.weight[200] = 3e38
    model.save_pretrained(packed / "model")
    tokens = np.random.default_rng(0).integers(0, 200, 4000)
    tokens[4 * 32 + 5] = 200
    write_tokens(packed / "tokens", tokens)
    packed.train("steps=1", "output=alone")
    packed.train("steps=2")
    assert [bool(skipped) for skipped in packed.metrics("skipped")] == [False, True]
    assert packed.tensor_files() == packed.tensor_files("alone/final")


def test_a_parameter_takes_eight_bytes(packed):
    facts = packed.inspect(f"model={BYTE_MODEL}", "init=random")
    memory = facts["memory"]
    held = sum(memory[kind] for kind in ("weights", "gradients", "optimizer"))
    assert 8 <= held / facts["parameters"] < 8.5
    assert [group["state"] for group in facts["groups"]] == ["8bit", "f32"]
