"""`lfc eval`: the perplexity of texts, and the tasks of lm-evaluation-harness."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lfc import InputError, missing_package
from lfc.data.text import read_whole
from lfc.data.vocabulary import Vocabulary
from lfc.eval import perplexity
from lfc.generate import Request
from lfc.generate.prompts import refuse_chat_settings
from lfc.generate.server import Server

if TYPE_CHECKING:
    from lfc.eval.harness_run import Benchmark

TASK_FLAGS = {
    "data": "--data",
    "task_folder": "--include",
    "shots": "--shots",
    "limit": "--limit",
    "run_code": "--run-code",
    "chat": "--chat",
}


def check_settings(request: Request) -> None:
    if not request["tasks"]:
        if not request["perplexity"]:
            raise InputError("there is nothing to score; give --perplexity FILE or --tasks NAME")
        for key, flag in TASK_FLAGS.items():
            if request[key] is not None and request[key] is not False:
                raise InputError(f"{flag} applies only to tasks; add --tasks NAME, or drop it")
    if not request["chat"]:
        refuse_chat_settings(request)
    for key, least in ("shots", 0), ("limit", 1):
        if request[key] is not None and request[key] < least:
            raise InputError(f"--{key} is {request[key]}; make it at least {least}")
    for key in "data", "task_folder":
        if request[key] is not None and not Path(request[key]).is_dir():
            raise InputError(
                f"{TASK_FLAGS[key]} is {request[key]}, but must be a folder that exists"
            )
    if request["output"] is not None:
        check_output(Path(request["output"]))


def check_output(path: Path) -> None:
    """Hours of scoring should not end at a file that cannot be written."""
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        raise InputError(f"--output is {path}, where no file can be written; name another file")


def read_texts(names: list[str]) -> dict[str, str]:
    texts = {name: read_whole("--perplexity", Path(name)) for name in names}
    for name, text in texts.items():
        if not text:
            raise InputError(f"--perplexity is {name}, which is empty; give a file with text")
    return texts


def find_tasks(request: Request) -> "Benchmark":
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent
    try:
        from lfc.eval.harness_run import Benchmark
    except ModuleNotFoundError as error:
        raise missing_package(error, "requirements-eval.txt") from error
    return Benchmark(request)


def main(request: Request) -> None:
    check_settings(request)
    vocabulary = Vocabulary(Path(request["model"]))
    texts = read_texts(request["perplexity"])
    benchmark = find_tasks(request) if request["tasks"] else None
    with Server(request["server"]) as server:
        report: dict[str, Any] = {"length": server.length, "perplexity": {}}
        if benchmark:
            benchmark.load(server.length)
        for name, text in texts.items():
            report["perplexity"][name] = found = perplexity.measure(server, vocabulary, name, text)
            print(perplexity.describe(name, found), flush=True)
        if benchmark:
            report |= benchmark.run(server, vocabulary)
    if request["output"] is not None:
        output = Path(request["output"])
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", "utf-8")
    if benchmark:
        print(benchmark.table(report))
