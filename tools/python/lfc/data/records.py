"""What the readers of JSON, CSV and Parquet files yield."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from lfc import InputError


class Format(Enum):
    TEXT = "text"
    JSON = "JSON"
    CSV = "CSV"
    PARQUET = "Parquet"
    ARROW_FILE = "an Arrow file"
    ARROW_STREAM = "an Arrow stream"


class RecordError(InputError):
    """A fault of one record, which leaves the others usable. The message has no place."""


class Cell(str):
    """Text from a table, which has no other way than text to hold a list."""

    __slots__ = ()


@dataclass(frozen=True)
class Record:
    place: str  # the file and line, for messages
    fields: dict[str, Any]
    folder: Path = Path()  # which the paths of its images start from


@dataclass(frozen=True)
class BrokenRecord:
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
        raise RecordError(
            f"the text has {text[error.start]!r}, half of a surrogate pair and not a character, "
            f"after {text[max(error.start - 30, 0) : error.start]!r}; remove it, and use UTF-8"
        ) from error
