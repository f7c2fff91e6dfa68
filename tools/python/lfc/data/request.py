"""What the `lfc` program asks `prepare` for. The recipe's reader has checked the values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lfc import InputError
from lfc.data.fields import FieldNames
from lfc.data.records import BrokenRecord
from lfc.data.report import Report


@dataclass(frozen=True)
class Request:
    key: str  # the recipe's key that named the files
    files: list[Path]
    model: Path
    prefix: Path
    task: str
    too_long: str
    bad_rows: str
    fields: FieldNames
    template: Path | None
    template_arguments: dict[str, Any]
    max_tokens: int | None = None
    seq_length: int | None = None
    config: dict[str, Any] | None = None  # of a model that takes images
    patch_budget: int | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        given = given | {k: Path(given[k]) for k in ("model", "prefix", "template") if given[k]}
        given |= {"files": list(map(Path, given["files"])), "fields": FieldNames(given["fields"])}
        return cls(**given)

    def skip_or_refuse(self, place: str, reason: str, report: Report) -> None:
        if self.bad_rows != "skip":
            raise InputError(f"{place}: {reason}. To skip such records, set data.bad_rows=skip")
        report.note_broken(BrokenRecord(place, reason))

    def nothing_left(self, lacking: str, findings: list[str]) -> InputError:
        others = " and the files beside it" if len(self.files) > 1 else ""
        reasons = "".join(f"\n  {line}" for line in findings) or " the data is empty"
        return InputError(f"no {lacking} to train on in {self.files[0]}{others}:{reasons}")
