"""Builds the harness's tasks from its own definitions, less those whose data is missing."""

import difflib
from pathlib import Path
from typing import Any

import yaml
from lm_eval.api.group import Group
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._yaml_loader import load_yaml

from lfc import InputError
from lfc.eval.harness_data import MissingData
from lfc.generate import Request

Config = dict[str, Any]


def count_shots(own: int | None, asked: int | None) -> int:
    """As in the harness, a task that is defined with no examples never gets any."""
    return (own or 0) if asked is None or own == 0 else asked


class Factory(TaskFactory):
    """`missing` gets the tasks that were left out, and why. In a group each is None at first."""

    def __init__(self, request: Request, tokenizer: Path, length: int) -> None:
        super().__init__(meta={"tokenizer": str(tokenizer)})
        self.request, self.length = request, length
        self.missing: dict[str, str] = {}

    def _load_full_config(self, entry: Any, overrides: Config | None = None) -> Config:
        config: Config = super()._load_full_config(entry, overrides)
        if "group" in config:
            return config
        # RULER's tasks make their own text, of a length that they are given.
        if "ruler" in Path(str((entry.cfg or {}).get("custom_dataset", ""))).parts[-2:-1]:
            config["metadata"].setdefault("max_seq_lengths", [self.length])
        shots = count_shots(config.get("num_fewshot"), self.request["shots"])
        scored = config.get("test_split") or config.get("validation_split")
        fewshot = config.get("fewshot_config") or {}
        own_examples = {"split", "samples", "process_docs"} & set(fewshot)
        if self.request["data"] is not None and scored and not shots and not own_examples:
            config["fewshot_split"] = scored  # the harness opens that split even to take none
        return config

    def _build_task(self, entry: Any, overrides: Config | None) -> Any:
        if ((entry.cfg or {}) | (overrides or {})).get("unsafe_code"):
            self.require_run_code(entry.name)  # before its module, which tries the code runner
        try:
            return super()._build_task(entry, overrides)
        except MissingData as error:
            self.missing[entry.name] = str(error)
            return None

    def require_run_code(self, task: str) -> None:
        if not self.request["run_code"]:
            raise InputError(
                f"{task} runs code that the model writes, with your rights; add --run-code to "
                "allow that, best inside a container"
            )

    def _build_group_members(self, *arguments: Any) -> list[Any]:
        return present(super()._build_group_members(*arguments))


def present(built: list[Any]) -> list[Any]:
    return [one for one in built if (len(one) if isinstance(one, Group) else one is not None)]


class Catalog:
    """The harness's tasks, groups and tags, with the user's own laid over them."""

    def __init__(self, request: Request) -> None:
        folder = request["task_folder"]
        for file in sorted(Path(folder).rglob("*.yaml")) if folder else []:
            try:  # the harness passes over a broken file in silence
                load_yaml(file, resolve_func=False)
            except (yaml.YAMLError, OSError, ValueError) as error:
                raise InputError(f"{file} is not a task's definition: {error}") from error
        self.manager = TaskManager(include_path=folder)
        self.names = list(dict.fromkeys(n for text in request["tasks"] for n in self.match(text)))

    def match(self, pattern: str) -> list[str]:
        if names := self.manager.match_tasks([pattern]):
            return list(names)
        known = [name for name in self.manager.all_groups if name.startswith(f"{pattern}-")]
        nearest = known[:3] or difflib.get_close_matches(pattern, self.manager.all_tasks)
        hint = f"try {' or '.join(nearest)}, or " if nearest else ""
        raise InputError(
            f"--tasks has {pattern}, which the harness does not know; {hint}define it in a .yaml "
            "file under --include FOLDER"
        )

    def build(self, name: str, factory: Factory) -> list[Any]:
        """The tasks or the group of that name."""
        index = self.manager.task_index
        earlier = len(factory.missing)
        built = factory.build(index[name], registry=index)
        if found := present(built if isinstance(built, list) else [built]):
            return found
        reasons = list(factory.missing.values())
        if not reasons:
            raise InputError(
                f"--tasks has {name}, a group with no task; list some under its `task`"
            )
        raise InputError(f"{name} has no data: {reasons[min(earlier, len(reasons) - 1)]}")
