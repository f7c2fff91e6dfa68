"""A step costs its real tokens, and trains as its samples would one by one.

The arena is filled with NaN before each step, so a row that is skipped and then read shows.
"""

import pytest
import torch
import transformers

import reference
import tuning
from harness import layout

EMULATED = "target=emulated:cuda:sm_90"


def start_of(project, family="llama", **changes):
    project.add_model(family, **changes)
    project.recipe.pop("micro_batch_size")
    return reference.load(project / "model")


def add_pairs(project, task, count=6, longest=40):
    """Each pair has a prompt in common, which is longer than either reply."""
    chosen, rejected = (tuning.draw_samples(count, longest // 2, seed) for seed in (1, 2))
    pairs = []
    for number, replies in enumerate(zip(chosen, rejected, strict=True)):
        prompt = torch.arange(3, 3 + longest // 2 - number)
        pairs.append(
            tuple(
                (torch.cat([prompt, ids]), torch.cat([torch.full_like(prompt, -100), ids]))
                for ids, _ in replies
            )
        )
    for side, name in enumerate(("chosen_", "rejected_")):
        tuning.write_samples(project / "tokens", [pair[side] for pair in pairs], name)
    project.configure(task=task, seq_length=longest + 8 - longest % 8, steps=2)
    return pairs


@pytest.mark.parametrize(
    ("family", "settings", "most_padding"),
    [
        ("llama", [], 0.001),
        ("mamba2", [], 0.001),
        ("qwen3_moe", [layout(dp=2, ep=2, pp=2)], 0.2),
        ("qwen2", [layout(tp=2, tp_slices=2)], 0.001),
        ("llama", [EMULATED], 0.6),
    ],
)
def test_short_samples_cost_their_own_tokens(project, family, settings, most_padding):
    model = start_of(project, family)
    rows = tuning.add_data(project, "sft", count=14, longest=60)
    project.configure(seq_length=256, global_batch_size=8, steps=2)
    if family == "qwen3_moe":
        project.configure(moe={"balance_loss": 0})
    project.train(*settings)
    tuning.assert_same_training(project, model, rows)
    lengths = [len(ids) - 1 for ids, _ in rows]
    assert project.metrics("input_tokens") == [sum(lengths[:8]), sum(lengths[8:])]
    assert max(project.metrics("padding")) < most_padding


def test_padding_that_is_computed_is_reported(project):
    """Ranks that share a row compute all of it, but a step still takes as few rows as it can."""
    start_of(project)
    tuning.add_data(project, "sft", count=8, longest=20)
    project.configure(seq_length=128, global_batch_size=8, steps=1, micro_batch_size=1)
    project.train(layout(cp=2))
    (tokens,), (padding,) = project.metrics("input_tokens"), project.metrics("padding")
    assert padding == pytest.approx(1 - tokens / (2 * 128), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "task", "longest", "settings"),
    [
        ("mistral", "dpo", 40, []),
        ("bloom", "dpo", 260, []),
        ("llama", "reward", 40, [layout(cp=2)]),
        ("llama", "dpo", 40, [EMULATED, "deterministic=true"]),
    ],
)
def test_pairs_that_share_a_prompt_train_as_they_would_apart(
    project, family, task, longest, settings
):
    model = start_of(project, family)
    pairs = add_pairs(project, task, longest=longest)
    if task == "reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            project / "model", num_labels=1, pad_token_id=0
        )
        model.save_pretrained(project / "model")
        model = tuning.load(project / "model", task)
    project.train(*settings)
    tuning.assert_same_training(project, model, pairs)


def test_a_shared_prompt_is_computed_once(project):
    """Under context parallelism all of a row is computed, so padding tells what was laid in it."""
    start_of(project)
    pairs = add_pairs(project, "dpo", count=1)
    project.configure(global_batch_size=1, steps=1)
    project.train(layout(cp=2))
    laid = project.metrics("input_tokens")[0] - 19  # the prompt's last token has two targets
    assert sum(len(ids) - 1 for ids, _ in pairs[0]) == laid + 19
    assert project.metrics("padding") == pytest.approx([1 - laid / (2 * 48)], abs=1e-3)


def test_routers_count_a_shared_prompt_for_both_replies(project):
    start_of(project, "mixtral")
    add_pairs(project, "dpo")
    project.configure(moe={"balance_loss": 0.1, "z_loss": 0.01})
    project.train()
    project.train("moe.capacity_factor=100", "output=apart")  # which drops nothing
    for key in ("grad_norm", "balance_loss", "z_loss", "busiest_expert"):
        assert project.metrics(key) == pytest.approx(project.metrics(key, "apart"), rel=1e-4)


def test_packed_pairs_keep_their_reference_across_a_resume(project):
    model = start_of(project)
    pairs = add_pairs(project, "dpo", count=7, longest=24)
    project.configure(seq_length=64, data={"path": "tokens", "shuffle": False, "pack": True})
    project.train("steps=1")
    project.train(layout(dp=2))
    tuning.assert_same_training(project, model, pairs)


def test_dropout_goes_by_a_tokens_place_in_the_batch(project):
    """test_formats.py ties these masks to those of padded rows."""
    start_of(project, "gpt2", attn_pdrop=0.2, embd_pdrop=0.1, resid_pdrop=0.1)
    tuning.add_data(project, "sft", count=8)
    project.configure(steps=2, seq_length=30)
    project.train("target=emulated:generic", "micro_batch_size=1", "output=one")
    for number, settings in enumerate([[], [layout(dp=2, tp=2)]]):
        project.train(*settings, f"output={number}")
        for key in ("loss", "grad_norm"):
            expected = project.metrics(key, "one")
            assert project.metrics(key, str(number)) == pytest.approx(expected, rel=1e-4)


def test_the_micro_batch_is_chosen_without_changing_the_step(project):
    start_of(project)
    del project.recipe["global_batch_size"]
    project.configure(seq_length=128)
    for settings, sizes in [
        ([], (4, 8)),
        (["global_batch_size=6"], (6, 6)),
        (["seq_length=256", layout(dp=3)], (3, 9)),
        ([layout(pp=2)], (1, 8)),
    ]:
        facts = project.inspect(*settings)
        assert (facts["micro_batch_size"], facts["global_batch_size"]) == sizes
    least = project.inspect("micro_batch_size=1")["peak_bytes"]
    facts = project.inspect(f"memory_limit={least + 4096}")
    assert (facts["micro_batch_size"], facts["recompute"]) == (1, "none")
