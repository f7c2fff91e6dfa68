"""SFT, packing, DPO and reward models, against transformers."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

import reference
import tuning
from harness import VOCABULARY, layout
from token_files import write_sequences

PACKED = {"path": "tokens", "shuffle": False, "pack": True}


def start_of(project, family="llama", **changes):
    project.add_model(family, **changes)
    return reference.load(project / "model")


def test_sft_counts_only_replies_and_keeps_unanswered_rows(project):
    model = start_of(project)
    rows = tuning.add_data(project, "sft")
    rows[:2] = [(ids, torch.full_like(ids, -100)) for ids, _ in rows[:2]]
    tuning.write_samples(project / "tokens", rows)
    project.train(layout(dp=2))
    tuning.assert_same_training(project, model, rows)
    counts = [int((labels[1:] >= 0).sum()) for _, labels in rows]
    assert project.metrics("tokens") == [sum(counts[:4]), sum(counts[4:8]), sum(counts[8:])]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", [layout(cp=2)]),
        ("mistral", [layout(cp=2, cp_mode="ulysses", pp=2)]),
        ("llama", ["target=emulated:cuda:sm_90", layout(cp=2)]),
    ],
)
def test_packed_samples_train_as_they_would_alone(project, family, settings):
    model = start_of(project, family)
    rows = tuning.add_data(project, "sft", longest=16)
    project.configure(data=PACKED)
    project.train(*settings)
    tuning.assert_same_training(project, model, rows)


def test_packed_rows_longer_than_a_block_of_keys(project):
    model = start_of(project)
    rows = tuning.add_data(project, "sft", count=7, longest=150)
    project.configure(data=PACKED, seq_length=250, steps=2)
    project.train()
    tuning.assert_same_training(project, model, rows)


def test_packed_documents_do_not_see_each_other(project):
    model = start_of(project)
    tokens = torch.as_tensor(np.random.default_rng(0).integers(0, VOCABULARY, 129))
    ends = [5, 32, 33, 70, 129]
    write_sequences(project / "tokens", tokens.tensor_split(ends[:-1]))
    project.configure(data=PACKED, steps=1)
    project.train()
    cuts = sorted({0, 32, 64, 96, 128, *ends[:-1]})
    pieces = [tokens[begin : end + 1] for begin, end in pairwise(cuts)]
    loss = -torch.cat([tuning.log_probabilities(model, (ids, ids)) for ids in pieces]).mean()
    assert project.metrics("loss") == pytest.approx([loss.item()], rel=1e-4)


def test_rows_that_mindspeed_packed_are_taken_apart(project):
    model = start_of(project)
    rows = tuning.add_data(project, "sft", count=4, longest=12)
    joined = [[torch.cat([rows[0][n], rows[1][n], torch.tensor([0])]) for n in (0, 1)], *rows[2:]]
    tuning.write_samples(project / "tokens", joined)
    masks = [
        [1] * len(rows[0][0]) + [2] * len(rows[1][0]) + [0],
        *([1] * len(i) for i, _ in rows[2:]),
    ]
    write_sequences(project / "tokens_packed_attention_mask_document", masks)
    project.train()
    tuning.assert_same_training(project, model, rows)


def test_experts_are_reckoned_over_real_tokens(project):
    model = start_of(project, "mixtral")
    rows = tuning.add_data(project, "sft", count=3)
    project.configure(steps=1, moe={"balance_loss": 0.1, "capacity_factor": 1})
    project.train(layout(dp=2, ep=2))
    balance, dropped = [], []
    for ids, _ in rows:  # the first layer's choices decide what the second sees
        kept = []

        def drop(_module, _inputs, output, kept=kept):
            logits, weights, chosen = output
            flat = torch.nn.functional.one_hot(chosen.flatten(), 8)
            kept.append(((flat.cumsum(0) * flat).sum(1) <= -(-len(flat) // 8)).float())
            balance.append((flat.float().mean(0) * 8 * logits.softmax(1).mean(0)).sum().item())
            return logits, weights * kept[-1].view_as(weights), chosen

        hooks = [layer.mlp.gate.register_forward_hook(drop) for layer in model.model.layers]
        model(ids[None, :-1])
        dropped.append(1 - torch.cat(kept).mean().item())
        for hook in hooks:
            hook.remove()
    assert project.metrics("balance_loss") == pytest.approx([sum(balance) / 3], rel=1e-4)
    assert project.metrics("dropped_share") == pytest.approx([np.mean(dropped)], rel=1e-4)


def test_long_samples_are_refused_dropped_or_cut(project):
    model = start_of(project)
    rows = tuning.add_data(project, "sft", count=4, longest=20)
    long = torch.arange(3, 43)
    tuning.write_samples(project / "tokens", [*rows[:3], (long, long)])
    project.refuses_to_train([], "sample 4", "40 tokens", "data.too_long")
    assert "0 samples were cut and 1 dropped" in project.train(
        "data.too_long=drop", "output=dropped"
    )
    assert "1 samples were cut" in project.train("data.too_long=cut")
    tuning.assert_same_training(project, model, [*rows[:3], (long[:33], long[:33])])


@pytest.mark.parametrize(
    "dpo",
    [
        {"beta": 0.3, "label_smoothing": 0.1, "sft_loss": 0.5},
        {"loss": "hinge"},
        {"loss": "ipo", "beta": 0.5},
        {"loss": "simpo", "beta": 2},
    ],
    ids=lambda dpo: dpo.get("loss", "sigmoid"),
)
def test_preference_losses(project, dpo):
    model = start_of(project)
    rows = tuning.add_data(project, "dpo", count=3)
    project.configure(dpo=dpo)
    project.train(*([layout(dp=2, tp=2)] if "sft_loss" in dpo else []))
    tuning.assert_same_training(project, model, rows)


def test_dpo_keeps_its_reference_across_resumes(project):
    model = start_of(project)
    rows = tuning.add_data(project, "dpo", count=7)
    project.configure(steps=4)
    assert "scoring the pairs" in project.train("steps=1")
    assert "scoring the pairs" in project.train("steps=2")  # the second batch is new
    shutil.move(project / "model/model.safetensors", project / "elsewhere")
    assert "scoring the pairs" not in project.train(layout(pp=2))
    tuning.assert_same_training(project, model, rows)


def test_dpo_against_another_model_with_validation(project):
    model = start_of(project)
    project.add_model("llama", name="other", seed=1)
    frozen = reference.load(project / "other")
    rows = tuning.add_data(project, "dpo", count=8)
    project.configure(
        dpo={"reference": "other"}, data={"path": "tokens", "shuffle": False, "validation": 0.5}
    )
    project.train()
    tuning.assert_same_training(project, model, rows[:4], frozen)
    loss, margins = tuning.measure(model, frozen, rows[4:], project.recipe)
    assert project.metrics("val_loss")[-1] == pytest.approx(loss.item(), rel=1e-3)
    assert project.metrics("val_accuracy")[-1] == (margins > 0).float().mean()
    project.refuses_to_train(["dpo.reference=start", "steps=4"], "dpo.reference was")


def test_a_language_model_becomes_a_reward_model(project):
    project.add_model("qwen2", pad_token_id=2)
    rows = tuning.add_data(project, "reward", count=6)
    for pair in rows[::2]:  # transformers looks past a stop token that is also the padding
        pair[0][0][-1] = 2
    tuning.write_samples(project / "tokens", [pair[0] for pair in rows], "chosen_")
    assert "score.weight is new" in project.train("steps=1", "optimizer.lr=0", "output=start")
    config = json.loads((project / "start/final/config.json").read_text())
    assert config["architectures"] == ["Qwen2ForSequenceClassification"]
    model = tuning.load(project / "start/final", "reward")
    assert isinstance(model, transformers.Qwen2ForSequenceClassification)
    project.train(layout(tp=2, cp=2))
    tuning.assert_same_training(project, model, rows)
    project.train("model=start", "output=again")
    assert project.metrics("loss", "again") == pytest.approx(project.metrics("loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        (["task=dpo"], ["holds samples", "task is dpo"]),
        (["task=pretrain"], ["instruction or pair samples"]),
        (["task=dpo", "data.path=random"], ["random", "pairs"]),
        (["dpo.beta=0.2"], ["dpo.beta", "task is not dpo"]),
        (["task=dpo", "dpo.margin=1"], ["dpo.margin", "simpo"]),
        (["data.path=silent"], ["no token", "counts"]),
        (["data.path=uneven"], ["do not have the same samples"]),
    ],
)
def test_refusals(project, settings, causes):
    project.add_model("llama")
    rows = tuning.add_data(project, "sft")
    tuning.write_samples(project / "silent", [(ids, torch.full_like(ids, -100)) for ids, _ in rows])
    tuning.write_samples(project / "uneven", [(ids, labels[1:]) for ids, labels in rows])
    project.refuses_to_train(settings, *causes)
