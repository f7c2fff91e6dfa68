"""GRPO against TRL, which replays lfc's completions; and the sampler's own promises."""

import collections
import contextlib
import json
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
import torch

import tuning
from harness import layout
from policies import (
    GRPO,
    STOPS,
    add_policy,
    assert_same_as_pytorch,
    assert_same_as_trl,
    replay,
    rollouts_of,
    write_rows,
)
from processes import RUN, await_end, start
from test_survival import KILLS, await_step, family_of, steps_taken

NARROW = {"iterations": 2, "epsilon": 0.02, "epsilon_high": 0.03}
LOSSES = {
    "dapo": NARROW | {"temperature": 0.7},
    "gspo": NARROW | {"loss": "grpo", "importance": "sequence", "beta": 0.2},
    "cispo": NARROW | {"loss": "cispo", "epsilon_high": 1.05},
    "cispo-on-policy": {"loss": "cispo", "beta": 0.2},
    "dr_grpo": {"loss": "dr_grpo", "beta": 0.2},
    "sequence-on-policy": {"importance": "sequence"},
}


@pytest.mark.parametrize("keys", LOSSES.values(), ids=LOSSES)
@pytest.mark.long("dapo", "gspo", "cispo")
def test_each_loss_is_trls(project, keys):
    model = add_policy(project)
    project.configure(grpo=GRPO | keys, steps=4)
    project.train()
    steps = assert_same_as_trl(project, model)
    stride = keys.get("iterations", 1)
    for ours, theirs in [("reward", "reward"), ("completion_length", "completions/mean_length")]:
        assert project.metrics(ours)[::stride] == pytest.approx(
            [s[theirs] for s in steps[::stride]]
        )
    assert project.metrics("entropy")[0] == pytest.approx(steps[0]["entropy"], rel=1e-4)
    if keys.get("beta"):
        assert project.metrics("kl") == pytest.approx([s["kl"] for s in steps], rel=1e-3, abs=1e-6)
    if stride > 1:
        assert min(project.metrics("clipped_share")[1::2]) > 0
    if stride > 1 and "importance" not in keys:
        name = "cispo_clip_ratio" if "loss" in keys else "clip_ratio/region_mean"
        assert project.metrics("clipped_share") == pytest.approx([s[name] for s in steps])


EMULATED = "target=emulated:cuda:sm_90"
FAMILIES = {
    "window": ("gemma3_text", ["sampling_batch_size=3"]),
    "recurrent": ("qwen3_5_text", [layout(dp=2, zero=3), "sampling_batch_size=3"]),
    "latent": ("deepseek_v3", [layout(dp=2, ep=2, tp=2, zero=2)]),
    "latent-emulated": ("deepseek_v2", [EMULATED]),
    "mamba": ("mamba2", [layout(tp=2)]),
    "positions": ("gpt2", [layout(dp=2, zero=0)]),
    "alibi": ("bloom", [layout(tp=2, sequence=False)]),
    "sinks": ("gpt_oss", [EMULATED]),
    "chunks": ("llama4_text", ["recompute=full"]),
    "convolution": ("lfm2", [layout(dp=4, zero=2)]),
    "channels": ("kimi_linear", []),
    "sparse": ("deepseek_v32", []),
    "compressed": ("deepseek_v4", []),
    "tensor-2d": ("qwen3", [layout(tp=4, tp_y=2)]),
    "imported": ("qwen2", ["frontend=torch"]),
}


@pytest.mark.parametrize(("family", "settings"), FAMILIES.values(), ids=FAMILIES)
@pytest.mark.long("window", "recurrent", "latent")
def test_families_and_layouts(project, family, settings):
    model = add_policy(project, family)
    project.configure(steps=2, moe={"balance_loss": 0})
    project.train(*settings)
    assert_same_as_pytorch(project, model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", [layout(dp=2, zero=3)]),
        ("deepseek_v2", []),
        ("llama", [EMULATED, "precision=bf16"]),
    ],
    ids=["zero3", "latent", "bf16"],
)
@pytest.mark.long("zero3")
def test_the_reference_under_lora_is_the_starting_adapter(project, family, settings):
    targets = ["q_proj", "o_proj", "kv_b_proj" if "deepseek" in family else "v_proj"]
    model = tuning.add_adapter(project, add_policy(project, family), targets=targets)
    project.configure(grpo=GRPO | {"beta": 0.5}, moe={"balance_loss": 0})
    project.configure(precision="bf16" if "precision=bf16" in settings else "f32")
    project.train(*settings)
    assert_same_as_trl(project, model)
    assert project.metrics("kl")[0] == pytest.approx(0, abs=1e-6) and project.metrics("kl")[2] > 0


@pytest.mark.long
def test_latents_of_the_published_width_on_tensor_cores(project):
    model = add_policy(
        project, "deepseek_v2", first_k_dense_replace=2, kv_lora_rank=512, qk_rope_head_dim=64
    )
    project.configure(steps=1, precision="bf16", moe={"balance_loss": 0})
    project.train(EMULATED, "kernels=own")
    replay(project, model, 1)


def test_a_step_of_ties_computes_one_group_and_still_updates(project):
    model = add_policy(project)
    write_rows(project / "prompts.jsonl", [{"prompt": "w040", "divisor": d} for d in (2, 3, 1, 1)])
    project.configure(steps=2, grpo=GRPO | {"loss": "grpo"}, parallel={"dp": 2})
    project.train()
    assert_same_as_trl(project, model)
    lengths = [len(each["completion_ids"]) for each in rollouts_of(project)[8:]]
    assert project.metrics("tokens")[1] == sum(lengths)
    assert project.metrics("input_tokens")[1] == sum(lengths[4:])


def test_a_groups_prompt_is_computed_once(project):
    add_policy(project)
    assert "gaps = true" in project.lfc("compile", "--emit=model").stdout


def test_the_base_is_not_copied_for_the_reference(project):
    add_policy(project)
    project.configure(lora={"rank": 1})
    plain, held = (project.inspect(f"grpo.beta={beta}")["memory"]["weights"] for beta in (0, 1))
    assert plain < held < 1.1 * plain


def test_qlora_samples_from_the_model_that_it_trains(project):
    add_policy(project)
    # With two iterations, the first step's ratios are the trainer's against the sampler's.
    narrow = {"iterations": 2, "epsilon": 1e-4}
    project.configure(grpo=GRPO | narrow, lora={"rank": 4, "base": "nf4"}, steps=4)
    project.train("optimizer.lr=1")
    shares = project.metrics("clipped_share")
    assert shares[::2] == [0, 0] and min(shares[1::2]) > 0


def test_draws_depend_on_the_seed_and_not_on_the_batch_or_the_layout(project):
    add_policy(project)
    project.configure(steps=1)

    def drawn(output, *settings):
        project.train(f"output={output}", *settings)
        return [each["completion_ids"] for each in rollouts_of(project, output)]

    plain = drawn("plain")
    assert len({tuple(ids) for ids in plain}) == len(plain)
    assert drawn("spread", layout(dp=2), "sampling_batch_size=1") == plain
    assert drawn("seeded", "seeds.sampling=5") != plain
    assert drawn("larger", "global_batch_size=16")[:8] == plain


def test_first_tokens_follow_the_softmax(project):
    model = add_policy(project)
    write_rows(project / "prompts.jsonl", [{"prompt": "w040 w041", "divisor": 2}])
    project.configure(grpo=GRPO | {"generations": 256, "max_tokens": 1, "temperature": 0.5})
    project.train("global_batch_size=256", "steps=40", "optimizer.lr=0")
    counts = collections.Counter(each["completion_ids"][0] for each in rollouts_of(project))
    logits = model(torch.tensor([[40, 41]])).logits[0, -1].detach()
    expected = (logits / 0.5).softmax(0).numpy() * counts.total()
    seen = np.array([counts[token] for token in range(len(expected))])
    common = expected > 5
    statistic = ((seen - expected) ** 2 / expected)[common].sum()
    assert abs(statistic - common.sum()) < 4 * (2 * common.sum()) ** 0.5


def test_validation_reports_a_reward_and_leaves_training_alone(project):
    add_policy(project)
    project.configure(grpo=GRPO | {"iterations": 2}, steps=4)
    project.train("output=plain")
    project.train("data.validation=prompts.jsonl", "eval={every: 1, batches: 3}")
    assert all(0 < reward < 1 for reward in project.metrics("val_reward"))
    assert project.tensor_files() == project.tensor_files("plain/final")
    cut = [each["completion_ids"][-1] not in STOPS for each in rollouts_of(project)[:8]]
    assert project.metrics("cut_short_share")[0] == sum(cut) / 8


@pytest.mark.parametrize("keys", [{}, {"dp": 2, "tp": 2}], ids=["one", "four"])
@pytest.mark.long("one")
def test_a_killed_run_ends_as_an_unbroken_one(project, keys):
    steps, draw = 40, random.Random(0)
    add_policy(project)
    project.configure(grpo=GRPO | {"iterations": 2, "beta": 0.1}, checkpoint={"every": 3})
    project.configure(steps=steps, data={"path": "prompts.jsonl"}, parallel=keys)
    project.train("--stage", "staged")
    project.run("lfc-run", "staged", "output=unbroken")
    for _ in range(0, KILLS, 5):
        shutil.rmtree(project / "out", ignore_errors=True)
        for step in sorted(draw.sample(range(steps - 8), 5)):
            with start(project, RUN, "staged", "output=out") as process:
                await_step(project, process, min(max(step, steps_taken(project)) + 1, steps))
                time.sleep(draw.random() * 0.005)
                family = family_of(process.pid)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(draw.choice(family), signal.SIGKILL)
                process.communicate(timeout=120)
            await_end(family)
            if (project / "out/final").exists():
                break
        project.run("lfc-run", "staged", "output=out")
        assert project.tensor_files() == project.tensor_files("unbroken/final")
        assert rollouts_of(project) == rollouts_of(project, "unbroken")


def test_a_resume_refuses_another_reference(project):
    add_policy(project)
    project.configure(grpo=GRPO | {"beta": 0.1})
    project.train("steps=1")
    project.add_model("llama", seed=1, eos_token_id=STOPS)
    assert "starting weights" in project.train(status=2)


def test_the_reference_stays_while_its_own_run_goes_on(project):
    add_policy(project)
    project.configure(grpo=GRPO | {"beta": 0.1}, checkpoint={"every": 1, "keep": 1})
    project.train("output=source", "steps=1")
    project.train("from=source", "output=unbroken")
    project.train("from=source", "steps=1")
    project.train("output=source")
    assert "checkpoint-1, which it began with" in project.train("from=source")
    assert project.tensor_files() == project.tensor_files("unbroken/final")


def test_what_cannot_sample_is_refused(project):
    add_policy(project)
    project.refuses_to_train([layout(pp=2)], "parallel.pp is 2", "parallel.dp=2")
    project.refuses_to_train(["lora={rank: 4, dropout: 0.1}"], "lora.dropout")
    project.refuses_to_train(["global_batch_size=6"], "grpo.generations")
    project.refuses_to_train(["grpo.max_tokens=32"], "seq_length")
    project.refuses_to_train(["grpo.max_tokens=30"], "prompt", "data.too_long")
    project.refuses_to_train(["grpo.rewards=[]"], "grpo.rewards")
    project.refuses_to_train(["task=sft"], "task is not grpo")
    (project / "out").mkdir()
    shutil.copy(project / "prompts.jsonl", project / "out/rollouts.jsonl")
    project.refuses_to_train([], "rollouts.jsonl", "would overwrite")


def test_caches_take_the_place_of_activations(project):
    add_policy(project, "mistral")
    project.configure(seq_length=256, grpo=GRPO | {"max_tokens": 128})
    window = project.inspect()
    whole = project.inspect("model_overrides.sliding_window=null")
    keys_and_values = 8 * 2 * 2 * 2 * 16 * 4
    assert window["sampling"]["cache_bytes"] == 8 * keys_and_values
    assert whole["sampling"]["cache_bytes"] == 256 * keys_and_values
    assert whole["peak_bytes"] - window["peak_bytes"] < 0.1 * whole["sampling"]["cache_bytes"]


def test_plans_can_sample_and_count_the_time_for_it(project):
    add_policy(project)
    for plan in json.loads(project.lfc("plan", "--devices", 4, "--top", 2, "--json").stdout):
        predicted = project.inspect(*plan["overrides"])["predicted"]
        assert predicted["step_seconds"] == pytest.approx(plan["step_seconds"])
        assert predicted["seconds"]["sampling"] > 0
