"""Stands local files in for the data sets and metrics that the harness's tasks would download.

A task asks for a data set by its name on the hub, so all variants of a benchmark share one copy.
Files in the form of a benchmark's own release are given the fields that the hub's copy has.
"""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import evaluate

from lfc import InputError
from lfc.data.records import Record
from lfc.eval.harness_files import SUFFIXES, read_split

LETTERS = ["A", "B", "C", "D"]
FOLDERS = {"ceval-exam": "ceval", "mmlu_no_train": "mmlu", "openai_humaneval": "humaneval"}
OWN_FILES = ("arrow", "csv", "json", "parquet", "text")  # loaders that a task gives its own files
WHOLE_SET = (None, "", "default", "main")
SPLIT_FILES = {"validation": ("validation", "val", "dev"), "val": ("val", "validation")}
MMLU_COLUMNS = ["question", *LETTERS, "answer"]
FIELDS = {
    "bbh": ["input", "target"],
    "boolq": ["passage", "question", "label"],
    "ceval": ["question", *LETTERS, "answer"],
    "cmmlu": ["Question", *LETTERS, "Answer"],
    "gsm8k": ["question", "answer"],
    "humaneval": ["prompt", "test", "entry_point"],
    "mmlu": ["question", "choices", "answer"],
}


class MissingData(InputError):
    """A group goes on without the task."""


def letter(place: str, answer: object) -> str:
    if (found := str(answer).strip().upper()) not in LETTERS:
        raise InputError(f"{place}: the answer is {answer!r}, but must be A, B, C or D")
    return found


def conform(benchmark: str, subset: str | None, given: Record) -> dict[str, Any]:
    place, record = given.place, given.fields
    if benchmark == "mmlu" and all(key in record for key in MMLU_COLUMNS):
        record = {
            "question": record["question"],
            "subject": subset,
            "choices": [str(record[key]) for key in LETTERS],
            "answer": LETTERS.index(letter(place, record["answer"])),
        }
    if benchmark == "boolq":
        label = record.get("label", record.get("answer"))
        if label not in (0, 1):
            raise InputError(
                f"{place}: `label` (or `answer`) is {label!r}, but must be true or false"
            )
        record = record | {"label": int(label)}
    if absent := [key for key in FIELDS.get(benchmark, []) if record.get(key) is None]:
        raise InputError(
            f"{place}: the record has no `{absent[0]}`; {benchmark} needs "
            f"{', '.join(FIELDS[benchmark])}"
        )
    if benchmark in ("ceval", "cmmlu"):
        key = FIELDS[benchmark][-1]
        record = record | {key: letter(place, record[key])}
    return record


class Splits(dict[str, Any]):
    """One subset of a data set. A split is read when a task first asks for it."""

    def __init__(self, folder: Path, subset: str | None, data_files: Any) -> None:
        super().__init__()
        self.folder, self.subset, self.data_files = folder, subset, data_files

    def stems(self, split: str) -> Iterator[str]:
        subset = self.subset
        for name in SPLIT_FILES.get(split, [split]):
            if subset in (*WHOLE_SET, self.folder.name):
                yield from (name, f"data/{name}")
            if subset:
                if split == "validation" and name == "dev" and subset != self.folder.name:
                    continue  # beside subjects, `dev` holds the examples
                yield from (f"{subset}/{name}", f"{name}/{subset}_{name}", f"{name}/{subset}")
        if split == "test" and self.folder.name in ("bbh", "humaneval"):
            yield subset or "HumanEval"

    def named_files(self, split: str) -> list[Path]:
        """For a task that picks files out of its data set, whose copy must then have them."""
        named = self.data_files if isinstance(self.data_files, dict) else {"train": self.data_files}
        patterns = named.get(split) or split
        patterns = [patterns] if isinstance(patterns, str) else patterns
        found = [sorted(glob.glob(pattern, root_dir=self.folder)) for pattern in patterns]
        if not all(found):
            raise MissingData(
                f"there is no {patterns[found.index([])]} in {self.folder}; put it there"
            )
        return [self.folder / name for names in found for name in names]

    def files(self, split: str) -> list[Path]:
        if self.data_files:
            return self.named_files(split)
        for stem in self.stems(split):
            for suffix in SUFFIXES:
                if (file := self.folder / f"{stem}{suffix}").is_file():
                    return [file]
                if shards := sorted(self.folder.glob(f"{glob.escape(stem)}-[0-9]*{suffix}")):
                    return shards
        raise MissingData(
            f"there is no `{split}` split in {self.folder}; put it there as "
            f"{next(self.stems(split))}.jsonl, .json, .csv or .parquet"
        )

    def __missing__(self, split: str) -> Any:
        benchmark, files = self.folder.name, self.files(split)
        columns = MMLU_COLUMNS if benchmark == "mmlu" else []
        given = (record for file in files for record in read_split(file, columns))
        records = [conform(benchmark, self.subset, record) for record in given]
        if not records:
            raise InputError(f"{files[0]} has no records; fill it, or remove it")
        keys = dict.fromkeys(key for record in records for key in record)
        values = {key: [record.get(key) for record in records] for key in keys}
        try:
            self[split] = datasets.Dataset.from_dict(values)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{files[0]}: a field has several types in its records ({error}); give it one"
            ) from error
        return self[split]


@contextlib.contextmanager
def local_copies(data: Path, run_code: bool) -> Iterator[None]:
    """Tasks call these two functions from code of their own too, so no setting could do this."""
    download_set, download_metric = datasets.load_dataset, evaluate.load

    def load_set(path: str, name: str | None = None, **options: Any) -> Any:
        if path in OWN_FILES or (path.startswith((".", "/")) and Path(path).exists()):
            return download_set(path, name, **options)
        folder = path.rpartition("/")[2]
        folder = "boolq" if name == "boolq" else FOLDERS.get(folder, folder)
        splits = Splits(data / folder, name, options.get("data_files"))
        return splits[options["split"]] if options.get("split") else splits

    def load_metric(path: str, *arguments: Any, **options: Any) -> Any:
        copy = data / "metrics" / path
        if not copy.is_dir():
            try:
                return download_metric(path, *arguments, **options)
            except FileNotFoundError as error:
                raise InputError(
                    f"the hub does not give the metric {path}; check the connection, or copy the "
                    f"folder metrics/{path} of Hugging Face's `evaluate` repository to {copy}"
                ) from error
        if not run_code:
            raise InputError(f"the metric in {copy} is a program; add --run-code to allow it")
        return download_metric(str(copy.resolve()), *arguments, **options)

    with patch("datasets.load_dataset", load_set), patch("evaluate.load", load_metric):
        yield
