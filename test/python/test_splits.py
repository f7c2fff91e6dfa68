"""Which files of a folder `lfc prepare` takes."""

import json

import pytest

from harness import BYTE_MODEL
from token_files import read_documents

CARD = "---\nlicense: mit\n---\n"
SUBSETS = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: "main/**/fit-*"}
  - {split: test, path: [main/held.jsonl]}
- {config_name: other, data_files: other/*.jsonl%s}
---
"""
OF_SUBSETS = "main/fit-0.jsonl main/held.jsonl other/all.jsonl"


def fill(project, names, card=None):
    """Each file's text is its own name."""
    for name in names.split():
        file = project / "set" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"text": name}) if ".json" in name else name)
    if card:
        (project / "set/README.md").write_text(card)


def taken(project, *arguments):
    prefix = project.lfc("prepare", f"model={BYTE_MODEL}", *arguments).stdout.split()[-1]
    return " ".join(bytes(n for n in ids if n < 256).decode() for ids in read_documents(prefix))


@pytest.mark.parametrize(
    ("chosen", "others", "card"),
    [
        ("data/train-0.jsonl data/train-1.jsonl", "data/test-0.jsonl LICENSE load.py", CARD),
        ("train/eval_tasks.jsonl", "test/a.jsonl train/state.json train/dataset_info.json", None),
        ("all.jsonl", "README.md all_dev.jsonl logo.png", None),
        ("more.jsonl train.jsonl", "", None),
        ("wiki.train.raw", "wiki.test.raw wiki.valid.raw", None),
        ("train.txt", "test.txt vocab.txt", None),
        ("README.md a_test.txt emma.txt the-train.txt", "", None),
        ("a_test.txt emma.txt more.jsonl the-train.txt", "", None),
        ("train.jsonl", "CHANGES.md test.jsonl", None),
        ("emma.txt", "", CARD),
        ("main/fit-0.jsonl", "main/held.jsonl", SUBSETS % ""),
        ("other/all.jsonl", OF_SUBSETS, SUBSETS % ", default: true"),
    ],
)
def test_a_folder_gives_its_train_split(project, chosen, others, card):
    fill(project, f"{chosen} {others}", card)
    assert taken(project, "data.path=set") == chosen


def test_validation_takes_a_held_out_split_and_a_glob_all_its_matches(project):
    fill(project, "test.jsonl train.jsonl")
    assert taken(project, "data.path=set", "data.validation=set/") == "test.jsonl"
    assert taken(project, "data.path=set/*") == "test.jsonl train.jsonl"
    fill(project, "dev.jsonl")
    assert taken(project, "data.path=set", "data.validation=set/") == "dev.jsonl"


def test_validation_is_not_the_train_split_and_chance_words_choose_none(project):
    command = ["lfc", "prepare", "recipe.yaml", f"model={BYTE_MODEL}", "data.path=set"]
    fill(project, "a.jsonl model_training_tips.jsonl")
    project.refuses([*command, "data.validation=set/"], "no validation or test split")
    fill(project, "unit_test_gen.jsonl")
    project.refuses(command, "by chance")
    fill(project, "sums_train.jsonl")
    assert "sums_train.jsonl" in taken(project, "data.path=set")


def test_a_runs_output_is_not_its_data(project):
    fill(project, "a.txt run/metrics.jsonl")
    assert taken(project, "data.path=set", "output=set/run") == "a.txt"


@pytest.mark.parametrize(
    ("names", "card", "message"),
    [
        ("test.jsonl", None, "no train split"),
        ("train_sft-0-of-1.jsonl train_gen-0-of-1.jsonl", None, "train_gen, train_sft"),
        (OF_SUBSETS, SUBSETS % "", "2 subsets"),
    ],
)
def test_a_folder_with_no_one_train_split_is_refused(project, names, card, message):
    fill(project, names, card)
    project.refuses(
        ["lfc", "prepare", "recipe.yaml", f"model={BYTE_MODEL}", "data.path=set"], message
    )
