"""What the `lfc` program asks `prepare` for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lfc import InputError
from lfc.data.fields import FieldNames
from lfc.data.records import BrokenRecord
from lfc.data.report import Report
from lfc.data.token_files import KEYS


def one_of(setting: str, value: object, *choices: str) -> str:
    if value not in choices:
        raise InputError(f"{setting} is {value!r}, but must be one of {', '.join(choices)}")
    return str(value)


@dataclass(frozen=True)
class Request:
    key: str  # the recipe's key that named the files
    files: list[Path]
    model: Path
    prefix: Path
    task: str
    max_tokens: int | None
    seq_length: int | None
    too_long: str
    bad_rows: str
    fields: FieldNames
    template: Path | None
    template_arguments: dict[str, Any]
    config: dict[str, Any] | None  # of a model that takes images
    patch_budget: int | None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        return cls(
            key=given["key"],
            files=[Path(name) for name in given["files"]],
            model=Path(given["model"]),
            prefix=Path(given["prefix"]),
            task=one_of("task", given["task"], *KEYS),
            max_tokens=given.get("max_tokens"),
            seq_length=given.get("seq_length"),
            too_long=one_of("data.too_long", given["too_long"], "error", "drop", "cut"),
            bad_rows=one_of("data.bad_rows", given["bad_rows"], "error", "skip"),
            fields=FieldNames(given.get("fields") or {}),
            template=Path(given["template"]) if given.get("template") else None,
            template_arguments=given.get("template_arguments") or {},
            config=given.get("config"),
            patch_budget=given.get("patch_budget"),
        )

    def skip_or_refuse(self, record: BrokenRecord, report: Report) -> None:
        if self.bad_rows != "skip":
            raise InputError(
                f"{record.place}: {record.reason}. To skip such records, set data.bad_rows=skip"
            )
        report.note_broken(record)

    def nothing_left(self, lacking: str, findings: list[str]) -> InputError:
        others = " and the files beside it" if len(self.files) > 1 else ""
        reasons = "".join(f"\n  {line}" for line in findings) or " the data is empty"
        return InputError(f"no {lacking} to train on in {self.files[0]}{others}:{reasons}")
