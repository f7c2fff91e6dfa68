"""Runs tasks of lm-evaluation-harness, and puts their results in order."""

import contextlib
import json
import logging
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.utils import handle_non_serializable, make_table

from lfc import InputError, note
from lfc.data.tokenizer_files import open_tokenizer
from lfc.data.vocabulary import Vocabulary
from lfc.eval.harness_data import local_copies
from lfc.eval.harness_model import Model
from lfc.eval.harness_tasks import Catalog, Factory, count_shots
from lfc.generate import Request
from lfc.generate.prompts import load_template
from lfc.generate.server import Server

# RULER reports its usual length as -1 when it runs at another.
UNUSED_LENGTH = "4096"


@contextlib.contextmanager
def bare_tokenizer(model: Path) -> Iterator[Path]:
    """Tasks that make their own text open a tokenizer with trust_remote_code=True.

    They get a folder with the tokenizer's data alone, so no code of the model's folder can run.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        open_tokenizer(model).backend.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        yield folder


def brief(sample: dict[str, Any]) -> dict[str, Any]:
    """A question's answers and scores, without its text."""
    keys = ["doc_id", "prompt_hash", "filter", "resps", "filtered_resps", *sample["metrics"]]
    return {key: sample[key] for key in keys}


class Benchmark:
    """Names are checked before the model loads. Tasks are built after, as some need its length."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.data = None if request["data"] is None else Path(request["data"])
        self.template = load_template(request) if request["chat"] else None
        logging.basicConfig(format="%(name)s: %(message)s")
        # It says of every task with data of its own how to pass a flag that lfc does not have.
        logging.getLogger("lm_eval.api.task").addFilter(lambda r: "--metadata" not in str(r.msg))
        os.environ["HF_ALLOW_CODE_EVAL"] = "1" if request["run_code"] else "0"
        self.catalog = Catalog(request)

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        run_code = self.request["run_code"]
        copies = local_copies(self.data, run_code) if self.data else contextlib.nullcontext()
        with contextlib.redirect_stdout(sys.stderr), copies:
            yield

    def build(self, name: str, factory: Factory) -> list[Any]:
        try:
            return self.catalog.build(name, factory)
        except InputError:
            raise
        except Exception as error:  # a task is a program, and may raise anything
            cause = error.__cause__ if isinstance(error, ImportError) and error.__cause__ else error
            if isinstance(cause, ModuleNotFoundError):
                raise InputError(
                    f"{name} needs the package {cause.name}; install it with "
                    f"`{sys.executable} -m pip install`"
                ) from error
            way_out = "or if its data cannot be downloaded, give --data FOLDER"
            raise InputError(
                f"{name} does not load ({type(error).__name__}: {error}); check its definition, "
                + ("and the fields of its data" if self.data else way_out)
            ) from error

    def load(self, length: int) -> None:
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        with self.surroundings(), bare_tokenizer(Path(self.request["model"])) as tokenizer:
            factory = Factory(self.request, tokenizer, length)
            built = [item for name in self.catalog.names for item in self.build(name, factory)]
        try:
            self.loaded = self.catalog.manager.load(built)
        except ValueError as error:
            raise InputError(f"--tasks names a task twice ({error}); drop one") from error
        for name, task in self.loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                factory.require_run_code(name)
            if getattr(task, "MULTIMODAL", False):
                raise InputError(f"{name} needs images or sound, and lfc reads only text; drop it")
            self.set_shots(name, task)
        self.missing = factory.missing
        if self.missing:
            note(
                f"{len(self.missing)} tasks are left out, so their groups' scores cover only the "
                f"others: {', '.join(self.missing)}. For the first, "
                f"{next(iter(self.missing.values()))}"
            )

    def set_shots(self, name: str, task: Any) -> None:
        asked = self.request["shots"]
        shots = count_shots(task.get_config("num_fewshot"), asked)
        if asked and not shots:
            note(f"{name} is defined to take no examples, so --shots {asked} does not apply to it")
        task.set_config(key="num_fewshot", value=shots)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
        if shots and shots > (count := len(task.sampler.df) if hasattr(task, "sampler") else 0):
            raise InputError(
                f"{name} is to be shown {shots} examples, but has {count}; give --shots {count}"
            )

    def run(self, server: Server, vocabulary: Vocabulary) -> dict[str, Any]:
        model = Model(server, vocabulary, self.template)
        try:
            with self.surroundings():
                results = evaluate(
                    lm=model,
                    task_dict=self.loaded,
                    limit=self.request["limit"],
                    log_samples=self.request["output"] is not None,
                    apply_chat_template=self.request["chat"],
                    fewshot_as_multiturn=True,
                    confirm_run_unsafe_code=self.request["run_code"],
                )
        except jinja2.TemplateError as error:
            raise InputError(
                f"a task's prompt does not fit a record of its data ({error}); check the fields"
            ) from error
        for concession, count in model.concessions.items():
            note(f"{count:,} requests {concession}")
        for scores in [*results["results"].values(), *results.get("groups", {}).values()]:
            if scores.get(f"{UNUSED_LENGTH},none") == -1:
                del scores[f"{UNUSED_LENGTH},none"]
                scores.pop(f"{UNUSED_LENGTH}_stderr,none", None)
        results["samples"] = {
            name: list(map(brief, samples)) for name, samples in results.get("samples", {}).items()
        }
        results |= {"missing": self.missing, "lm_eval_version": version("lm_eval")}
        return dict(json.loads(json.dumps(results, default=handle_non_serializable)))

    @staticmethod
    def table(report: dict[str, Any]) -> str:
        return str(make_table(report)).rstrip()
