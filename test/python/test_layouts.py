"""Any layout trains the model that one rank does, and one that cannot work is refused."""

import re

import pytest
import torch

import one_rank
import reference
from harness import layout
from token_files import write_tokens

DEEP = {"num_hidden_layers": 4}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
DROPOUT = {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}
BF16 = {"precision": "bf16"}
EMULATED = {"target": "emulated:cuda:sm_90"}

# The family, changes to its config, the layout, and other changes to the recipe.
CASES = {
    "zero0": ("llama", {}, {"dp": 2, "zero": 0}, {}),
    "zero1": ("qwen2", {}, {"dp": 2, "zero": 1}, {}),
    "zero2": ("gpt2", {}, {"dp": 2, "zero": 2}, {}),
    "zero3": ("llama", {}, {"dp": 3, "zero": 3}, {"global_batch_size": 12}),
    "tp": ("gpt2", {}, {"tp": 2, "sequence": False}, {}),
    "tp-sequence": ("qwen3", {}, {"tp": 2}, {}),
    "tp-replicated-kv-heads": ("llama", {"pad_token_id": 7}, {"tp": 4}, {}),
    "tp-2d": ("qwen2", {}, {"tp": 4, "tp_y": 2}, {}),
    "tp-slices": ("gpt2", {}, {"tp": 2, "tp_slices": 2}, {}),
    "gpipe": ("gpt2", {}, {"pp": 2, "schedule": "gpipe"}, {}),
    "1f1b": ("llama", {"num_hidden_layers": 5}, {"pp": 3}, {}),
    "interleaved": ("llama", DEEP, {"pp": 2, "schedule": "interleaved", "chunks": 2}, {}),
    "zero-bubble": ("qwen2", {}, {"pp": 2, "schedule": "zero-bubble"}, {}),
    "dualpipev": ("llama", DEEP, {"pp": 2, "schedule": "dualpipev"}, {}),
    "empty-stages": ("llama", {}, {"pp": 4, "layers": [0, 2, 0, 0]}, {}),
    "ring": ("gpt2", {}, {"cp": 2}, {}),
    "double-ring": ("llama", {}, {"cp": 4, "cp_window": 2}, {}),
    "ring-with-a-window": ("mistral", {}, {"cp": 3}, {"seq_length": 36}),
    "ulysses": ("llama", {}, {"cp": 2, "cp_mode": "ulysses"}, {}),
    "eight-ranks": ("llama", {}, {"dp": 2, "tp": 2, "pp": 2}, {"recompute": "full"}),
    "bf16-tp-zero3": ("llama", WIDE, {"dp": 2, "zero": 3, "tp": 2}, BF16),
    "bf16-ring-pipeline": ("llama", WIDE, {"cp": 2, "pp": 2}, BF16),
    "emulated-tp-pipeline": ("llama", {}, {"tp": 2, "pp": 2}, EMULATED),
    "emulated-ring-zero2": ("mistral", {}, {"cp": 2, "dp": 2, "zero": 2}, EMULATED),
}


@pytest.mark.parametrize("case", CASES)
def test_trains_as_transformers_does(project, case):
    family, config, parallel, recipe = CASES[case]
    project.add_model(family, **config)
    tokens = project.add_tokens()
    tokens[::5] = 7  # the padding token, and a row that every rank adds gradients to
    write_tokens(project / "tokens", tokens)
    project.configure(**{"global_batch_size": 8, "parallel": parallel} | recipe)
    start = reference.load(project / "model")
    project.train()
    reference.assert_same_training(project, start, tokens)


@pytest.mark.parametrize(
    ("parallel", "target"),
    [
        ({"dp": 2, "tp": 2, "pp": 2}, "cpu"),
        ({"cp": 2, "cp_mode": "ulysses"}, "cpu"),
        ({"cp": 2, "tp": 2}, "cpu"),
        ({"cp": 2, "dp": 2}, "emulated:generic"),
    ],
    ids=str,
)
def test_dropout_masks_ignore_the_layout(project, parallel, target):
    project.add_model("gpt2", **DROPOUT)
    project.add_tokens()
    project.train("output=alone")
    project.train(layout(**parallel), f"target={target}", "deterministic=true")
    one_rank.assert_same_run(project)


def test_short_batches_and_validation_count_only_their_own_rows(llama):
    """Five rows leave the second replica with none in the second batch."""
    llama.add_tokens(count=5 * 32 + 1)
    llama.add_tokens("held", count=7 * 32 + 1, seed=1)
    common = ["data.validation=held", "eval.every=1"]
    llama.train(*common, "output=alone")
    llama.train(*common, layout(dp=2, pp=2, cp=2))
    assert all(llama.metrics("val_loss"))
    one_rank.assert_same_run(llama)


@pytest.mark.parametrize(
    ("family", "parallel"),
    [("gpt2", {"tp": 2, "pp": 2}), ("llama", {"dp": 2, "zero": 3, "tp": 4, "tp_y": 2})],
    ids=str,
)
def test_fresh_weights_ignore_the_layout(project, family, parallel):
    project.add_model(family)
    project.add_tokens()
    common = ["init=random", "steps=1", "optimizer.lr=0"]
    project.train(*common, "output=alone")
    project.train(*common, layout(**parallel))
    found, expected = (one_rank.tensors_in(project / name / "final") for name in ("out", "alone"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_run_resumes_under_other_layouts(llama):
    llama.train("steps=4", "output=alone")
    llama.train("steps=2", layout(tp=2, pp=2))
    assert "resuming" in llama.train("steps=3", layout(dp=2, zero=3))
    assert "resuming" in llama.train("steps=4")
    one_rank.assert_same_run(llama)


def test_each_layout_has_its_own_artifact_in_the_cache(llama):
    llama.environment["LFC_CACHE"] = str(llama / "cache")
    for number, layers in enumerate([[1, 1], [2, 0], [1, 1]]):
        messages = llama.train(layout(pp=2, layers=layers), "--stage", f"job{number}")
        assert ("compiled" in messages) == (number < 2)


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        ([layout(dp=3)], ["global_batch_size is 4", "parallel.dp (3)", "such as 6"]),
        ([layout(tp=3)], ["parallel.tp is 3", "4 attention heads"]),
        ([layout(tp=4, tp_y=3)], ["parallel.tp_y is 3", "4"]),
        ([layout(tp=2, cp=4, cp_mode="ulysses")], ["is 8", "4 attention heads"]),
        ([layout(tp=2), "seq_length=31"], ["seq_length is 31", "2 equal pieces"]),
        ([layout(cp=3)], ["seq_length is 32", "6 equal pieces"]),
        ([layout(cp=4, cp_window=3)], ["parallel.cp_window is 3", "4"]),
        ([layout(cp=2, cp_window=2, cp_mode="ulysses")], ["parallel.cp_window", "ulysses"]),
        ([layout(pp=8)], ["parallel.pp is 8", "2 layers"]),
        ([layout(pp=2, chunks=2)], ["parallel.chunks is 2", "1f1b"]),
        ([layout(pp=2, layers=[2])], ["parallel.layers has 1", "2 stages"]),
        ([layout(pp=2, layers=[2, 1])], ["adds up to 3", "2 layers"]),
    ],
    ids=" ".join,
)
def test_a_layout_that_cannot_work(llama, settings, causes):
    llama.refuses_to_train(settings, *causes)


def test_the_layout_that_a_refusal_suggests_compiles(llama):
    message = llama.lfc("compile", layout(tp=8), "-o", "x.lfc", status=2).stderr
    suggestions = re.findall(r"(?:parallel\.\w+=\w+ ?)+", message)
    assert suggestions, message
    for suggestion in suggestions:
        assert llama.inspect(layout(tp=8), *suggestion.split())["ranks"] == 8
