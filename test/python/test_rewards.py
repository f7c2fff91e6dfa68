"""What a reward function is given, how rewards add up, and how their failures end a run."""

import json

import pytest
import torch
import transformers

from harness import CONFIGS, VOCABULARY
from policies import GRPO, REWARDS, add_policy, add_tokenizer, rollouts_of, write_rows

TEMPLATE = "{% for m in messages %}w021 {{ m.content }} w022 {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}w021 {% endif %}"


def add_rewards(project, source, *rewards):
    (project / "rewards.py").write_text(REWARDS + source)
    project.configure(grpo=GRPO | {"rewards": list(rewards)})


def test_functions_get_what_trl_gives_them(project):
    add_policy(project)
    (project / "model/chat_template.jinja").write_text(TEMPLATE)
    question = [{"role": "user", "content": "w050 w051"}]
    rows = [
        {"prompt": question, "divisor": 2, "answer": {"is": 7}},
        {"prompt": question, "divisor": 3},
    ]
    write_rows(project / "prompts.jsonl", rows)
    source = """
import json, numpy
async def record(trainer_state, log_metric, log_extra, **arguments):
    print("a reward may print")
    json.dump(arguments | {"step": trainer_state.global_step}, open("given.json", "w"))
    log_metric("seen", 3)
    log_extra("place", list(range(8)))
    return [None if answer is None else True for answer in arguments["answer"]]
def length(completion_ids):
    return numpy.array([len(ids) for ids in completion_ids])
"""
    add_rewards(
        project, source, "rewards.py:record", {"function": "rewards.py:length", "weight": -0.5}
    )
    assert "a reward may print" in project.train("steps=1")
    logged = rollouts_of(project)
    assert json.loads((project / "given.json").read_text()) == {
        "prompts": [question] * 8,
        "completions": [[{"role": "assistant", "content": each["completion"]}] for each in logged],
        "completion_ids": [each["completion_ids"] for each in logged],
        "divisor": [2] * 4 + [3] * 4,
        "answer": [{"is": 7}] * 4 + [None] * 4,
        "step": 0,
    }
    for place, each in enumerate(logged):
        assert each["prompt_ids"] == [21, 50, 51, 22, 21]
        assert each["reward"] == (place < 4) - 0.5 * len(each["completion_ids"])
        assert each["extra"] == {"place": str(place)}
    assert project.metrics("rewards/record") == [1] and project.metrics("logged/seen") == [3]


def test_a_tables_numbers_are_numbers_and_a_forked_child_can_be_ended(project):
    add_policy(project)
    (project / "prompts.csv").write_text(
        "prompt,whole,real,flag,text\nw040,48,1,True,7\nw041,,2.5,false,x\n"
    )
    source = """
import json, multiprocessing, time
def record(whole, real, flag, text):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
    child.start()
    time.sleep(0.2)
    child.terminate()
    child.join()
    json.dump([own[::4] for own in (whole, real, flag, text)], open("given.json", "w"))
    return [child.exitcode] * 8
"""
    add_rewards(project, source, "rewards.py:record")
    project.train("steps=1", "data.path=prompts.csv")
    assert (
        project / "given.json"
    ).read_text() == '[[48, null], [1.0, 2.5], [true, false], ["7", "x"]]'
    assert project.metrics("reward") == [-15]


def test_a_reward_model_scores_as_in_transformers(project):
    add_policy(project)
    keys = {"vocab_size": VOCABULARY, "num_labels": 1, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model("qwen2", **CONFIGS["qwen2"] | keys)
    judge = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    judge.save_pretrained(project / "judge")
    add_tokenizer(project / "judge")
    add_rewards(project, "", "rewards.py:multiples", {"model": "judge", "weight": 2})
    project.train("steps=1")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(project / "judge")
    for each in rollouts_of(project):
        ids = tokenizer(each["prompt"] + each["completion"]).input_ids
        score = judge(torch.tensor([ids])).logits.item()
        assert each["rewards"]["judge"] == pytest.approx(score, abs=1e-4)
        assert each["reward"] == pytest.approx(each["rewards"]["multiples"] + 2 * score, abs=2e-4)


FAULTS = {
    "raises": ("1 / 0", "raised ZeroDivisionError"),
    "hangs": ("time.sleep(600)", "did not return within"),
    "exits": ("os._exit(3)", "ended its process with status 3"),
    "nan": ("float('nan')", "returned nan"),
    "text": ("'1'", "neither a finite number nor None"),
}


@pytest.mark.parametrize(("value", "said"), FAULTS.values(), ids=FAULTS)
@pytest.mark.long("raises", "hangs", "nan")
def test_a_failure_names_the_completion_and_costs_no_step(project, value, said):
    add_policy(project)
    project.train("output=unbroken")
    victim = rollouts_of(project, "unbroken")[16 + 5]
    source = f"""
import os, time
def frail(completion_ids, **others):
    rewards = multiples(completion_ids, **others)
    return [{value} if ids == {victim["completion_ids"]} else reward
            for ids, reward in zip(completion_ids, rewards)]
"""
    add_rewards(project, source, "rewards.py:frail")
    message = project.train("timeout=2s", status=1)
    for part in (
        "rewards.py:frail",
        said,
        "completion 6 of 8",
        victim["completion"],
        "Step 2 is saved",
    ):
        assert part in message
    add_rewards(project, "", "rewards.py:multiples")
    project.train()
    assert project.tensor_files() == project.tensor_files("unbroken/final")


def test_a_wrong_count_and_a_function_that_does_not_load(project):
    add_policy(project)
    add_rewards(project, "def few(completions):\n    return [1, 2]\n", "rewards.py:few")
    assert "rewards.py:few returned 2 values for 8 completions" in project.train(status=1)
    assert "has no function many, but has: multiples, few" in project.train(
        "grpo.rewards=rewards.py:many", status=2
    )
    project.refuses_to_train(["grpo.rewards=lost.py:few"], "lost.py", "no file")
