"""Projects that train on their own completions, and TRL's trainers replaying those."""

import copy
import json
import runpy

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
import trl

import reference
import tuning
from harness import VOCABULARY

STOPS = list(range(2, 20))  # so many that most completions end early
GRPO = {"rewards": ["rewards.py:multiples"], "generations": 4, "max_tokens": 12}
REWARDS = """
def multiples(completion_ids, divisor, **_):
    return [sum(t % d == 0 for t in ids) / len(ids) for ids, d in zip(completion_ids, divisor)]
"""


def add_tokenizer(folder, words=None):
    words = words or [f"w{number:03}" for number in range(VOCABULARY)]
    model = tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, words[0])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def add_policy(project, family="llama", longest=18, **changes):
    """Sets the project up for GRPO, and returns the model."""
    project.add_model(family, eos_token_id=STOPS, **changes)
    add_tokenizer(project / "model")
    random = np.random.default_rng(0)
    prompts = [random.integers(30, VOCABULARY, random.integers(1, longest)) for _ in range(32)]
    write_rows(  # a divisor of 1 makes a group's rewards tie
        project / "prompts.jsonl",
        [
            {"prompt": " ".join(f"w{id:03}" for id in ids), "divisor": 1 + number % 3}
            for number, ids in enumerate(prompts)
        ],
    )
    (project / "rewards.py").write_text(REWARDS)
    project.configure(task="grpo", grpo=GRPO, global_batch_size=8)
    project.configure(data={"path": "prompts.jsonl", "shuffle": False})
    return reference.load(project / "model")


def rollouts_of(project, output="out"):
    return list(map(json.loads, (project / output / "rollouts.jsonl").read_text().splitlines()))


def replay(project, model, step):
    """The step's rollouts and their log-probabilities, which must be those of the sampler."""
    own = [each for each in rollouts_of(project) if each["step"] == step]
    temperature = project.recipe[project.recipe["task"]].get("temperature", 1.0)
    tolerance = 10 * reference.TOLERANCES[project.recipe["precision"]][0]
    scores = []
    for each in own:
        ids = torch.tensor(each["prompt_ids"] + each["completion_ids"])
        first = len(each["prompt_ids"])
        logits = model(ids[None, :-1], use_cache=False).logits[0, first - 1 :] / temperature
        scores.append(logits.log_softmax(1).gather(1, ids[first:, None]).flatten())
        torch.testing.assert_close(each["logprobs"], scores[-1].tolist(), rtol=0, atol=tolerance)
    return own, scores


def trained_weights(model):
    return [w for n, w in model.named_parameters() if w.requires_grad and "correction" not in n]


def assert_same_as_pytorch(project, model):
    """For the default loss. TRL pads prompts on the left, which changes some families' logits."""
    initial, weights = copy.deepcopy(model.state_dict()), trained_weights(model)
    settings = project.recipe["optimizer"]
    optimizer = reference.adamw(weights, settings)
    for step, norm in enumerate(project.metrics("grad_norm"), 1):
        own, scores = replay(project, model, step)
        optimizer.zero_grad()
        terms = [each["advantage"] * score for each, score in zip(own, scores, strict=True)]
        (-torch.cat(terms).mean()).backward()
        wanted = torch.nn.utils.clip_grad_norm_(weights, settings["clip_grad_norm"]).item()
        assert norm == pytest.approx(wanted, rel=1e-3), f"grad_norm is {norm}, not {wanted}"
        optimizer.step()
    trained = tuning.load_result(project).state_dict()
    reference.assert_same_weights(project, initial, model.state_dict(), trained)


def completions_for(trainer, project, prompt_ids):
    own, _ = replay(project, trainer.model, trainer.state.global_step + 1)
    assert [each["prompt_ids"] for each in own] == prompt_ids
    return [each["completion_ids"] for each in own]


def trainer_for(project, model, teacher):
    recipe, size = project.recipe, project.recipe["global_batch_size"]
    own = recipe[recipe["task"]]
    temperature = own.get("temperature", 1.0)
    settings = {"output_dir": project / "trl", "max_steps": recipe["steps"], "use_cpu": True}
    settings |= {"per_device_train_batch_size": size, "shuffle_dataset": False, "bf16": False}
    settings |= {"max_grad_norm": recipe["optimizer"]["clip_grad_norm"], "logging_steps": 1}
    settings |= {"gradient_checkpointing": False, "save_strategy": "no", "disable_tqdm": True}
    settings |= {"temperature": temperature, "max_completion_length": own["max_tokens"]}
    settings |= {"beta": own.get("beta", 0), "report_to": "none"}
    optimizer = reference.adamw(trained_weights(model), recipe["optimizer"])
    rows = map(json.loads, (project / "prompts.jsonl").read_text().splitlines())
    common = {
        "train_dataset": datasets.Dataset.from_list(list(rows)),
        "optimizers": (optimizer, transformers.get_constant_schedule(optimizer)),
        "processing_class": transformers.PreTrainedTokenizerFast.from_pretrained(
            project / "model", pad_token="w000", eos_token="w002"
        ),
    }

    class Distilling(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return completions_for(self, project, prompt_ids)

    class Reinforcing(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return completions_for(self, project, prompt_ids), None, None

    if teacher:
        return Distilling(model, teacher, trl.DistillationConfig(**settings), **common)
    config = trl.GRPOConfig(
        **settings,
        num_generations=own["generations"],
        loss_type=own.get("loss", "dapo"),
        importance_sampling_level=own.get("importance", "token"),
        num_iterations=own.get("iterations", 1),
        epsilon=own.get("epsilon", 0.2),
        epsilon_high=own.get("epsilon_high"),
        router_aux_loss_coef=0.0,
    )
    reward = runpy.run_path(project / "rewards.py")["multiples"]
    return Reinforcing(model, reward, config, **common)


def assert_same_as_trl(project, model, teacher=None):
    """Compares the run in the project's output with TRL's, and returns TRL's metrics."""
    of_loss, of_norm, _ = reference.TOLERANCES[project.recipe["precision"]]
    initial = copy.deepcopy(model.state_dict())
    trainer = trainer_for(project, model, teacher)
    trainer.train()
    steps = trainer.state.log_history[:-1]
    # A policy's loss lies near 0.
    assert project.metrics("loss") == pytest.approx(
        [step["loss"] for step in steps], rel=of_loss, abs=of_loss / 10
    )
    assert project.metrics("grad_norm") == pytest.approx(
        [step["grad_norm"] for step in steps], rel=of_norm
    )
    wanted = {name: model.state_dict()[name] for name in initial}
    reference.assert_same_weights(
        project, initial, wanted, tuning.load_result(project).state_dict()
    )
    return steps
