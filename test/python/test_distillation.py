"""Distillation from data, against PyTorch; and on the student's completions, against TRL."""

import pytest
import torch

import reference
import tuning
from harness import layout
from policies import add_policy, add_tokenizer, assert_same_as_trl


def add_teacher(project, family, **changes):
    project.add_model(family, name="teacher", seed=1, **changes)
    return reference.load(project / "teacher")


def divergence_of(student, teacher, batch, beta, temperature):
    losses = []
    for ids, labels in batch:
        ours, theirs = (
            (model(ids[None, :-1], use_cache=False).logits[0] / temperature).softmax(1)
            for model in (student, teacher)
        )
        mixture = {0: ours, 1: theirs}.get(beta, beta * theirs + (1 - beta) * ours)
        weight = {0: 1, 1: 0}.get(beta, beta)
        terms = (
            weight * theirs * (theirs / mixture).log()
            + (1 - weight) * ours * (ours / mixture).log()
        )
        losses.append(terms.sum(1)[labels[1:] >= 0])
    return torch.cat(losses).mean()


CASES = {
    "deeper": ("llama", "qwen3_moe", {"num_hidden_layers": 3}, 0.3, [layout(pp=2, tp=2)]),
    "capped": ("phimoe", "gemma2", {"hidden_size": 96}, 1, [layout(dp=2, zero=3)]),
    "recurrent": ("gpt2", "mamba2", {}, 0, [layout(cp=2)]),
    "biased": ("qwen3", "phimoe", {}, 0.5, ["target=emulated:cuda:sm_90"]),
    "imported": ("llama", "qwen2", {}, 0, ["frontend=torch"]),
}


@pytest.mark.parametrize(
    ("ours", "theirs", "changes", "beta", "settings"), CASES.values(), ids=CASES
)
@pytest.mark.long("deeper")
def test_from_data(project, monkeypatch, ours, theirs, changes, beta, settings):
    project.add_model(ours)
    student, teacher = reference.load(project / "model"), add_teacher(project, theirs, **changes)
    rows = tuning.add_data(project, "sft")
    project.configure(task="distill", moe={"balance_loss": 0})
    project.configure(distill={"teacher": "teacher", "beta": beta, "temperature": 1.5})
    project.train(*settings)
    monkeypatch.setattr(
        tuning,
        "measure",
        lambda model, frozen, batch, _: (divergence_of(model, frozen, batch, beta, 1.5), None),
    )
    tuning.assert_same_training(project, student, rows, teacher)


@pytest.mark.parametrize("beta", [1, 0, 0.5])
@pytest.mark.long("0.5")
def test_on_policy_is_trls(project, beta):
    student = tuning.add_adapter(project, add_policy(project))
    teacher = add_teacher(project, "qwen2", hidden_size=96)
    del project.recipe["grpo"]
    keys = {"teacher": "teacher", "on_policy": True, "max_tokens": 12, "temperature": 0.8}
    project.configure(task="distill", distill=keys | {"beta": beta}, parallel={"dp": 2})
    project.train("steps=2")
    project.train("data.validation=prompts.jsonl")
    assert_same_as_trl(project, student, teacher)
    assert project.metrics("val_loss")[-1] > 0


def test_a_teacher_must_have_the_vocabulary_and_stay_the_same(llama):
    tuning.add_data(llama, "sft")
    llama.configure(task="distill", distill={"teacher": "teacher"})
    add_teacher(llama, "llama", vocab_size=300)
    llama.refuses_to_train([], "distill.teacher", "257", "300")
    add_teacher(llama, "llama")
    add_tokenizer(llama / "model")
    add_tokenizer(llama / "teacher", [f"v{number}" for number in range(257)])
    llama.refuses_to_train([], "distill.teacher", "another vocabulary")
    add_tokenizer(llama / "teacher")
    llama.train("steps=1")
    llama.add_model("llama", name="teacher", seed=2)
    assert "distill.teacher" in llama.train(status=2)
