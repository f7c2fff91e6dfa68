"""What the readers of JSON, CSV and Parquet files yield."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lfc import InputError


class RowError(InputError):
    """A fault of one row, which leaves the others usable. The message does not name the row."""


class Cell(str):
    """Text from a table, which has no other way than text to hold a list."""

    __slots__ = ()


@dataclass(frozen=True)
class Row:
    place: str  # the file and line, for messages
    fields: dict[str, Any]
    folder: Path = Path()  # which the paths of its images start from


@dataclass(frozen=True)
class BrokenRow:
    place: str
    reason: str


def excerpt(value: object, most: int = 60) -> str:
    """A value's start, on one line."""
    text = repr(value)
    return text if len(text) <= most else text[:most] + "…"


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"the text has {text[error.start]!r}, half of a surrogate pair, after "
            f"{text[max(error.start - 30, 0) : error.start]!r}; remove that escape"
        ) from error
