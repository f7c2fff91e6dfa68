"""Tells how a data file is to be read."""

import re
from contextlib import suppress
from enum import Enum
from itertools import chain, islice
from pathlib import Path

from lfc import InputError
from lfc.csv_rows import read_csv_rows
from lfc.fields import FieldNames
from lfc.json_rows import read_json_rows
from lfc.rows import BrokenRow, Row
from lfc.text import open_bytes, read_blocks


class Format(Enum):
    TEXT = "text"
    JSON = "JSON"
    CSV = "CSV"
    PARQUET = "Parquet"
    ARROW_FILE = "an Arrow file"
    ARROW_STREAM = "an Arrow stream"


SIGNATURES = {
    b"PAR1\x15": Format.PARQUET,
    b"ARROW1\0": Format.ARROW_FILE,
    b"\xff\xff\xff\xff": Format.ARROW_STREAM,
}
ENDINGS = {
    "json": Format.JSON,
    "jsonl": Format.JSON,
    "ndjson": Format.JSON,
    "csv": Format.CSV,
    "tsv": Format.CSV,
    "parquet": Format.PARQUET,
    "arrow": Format.ARROW_STREAM,
}
# A shard's number and a codec may follow, as in train.jsonl.00003-of-00008.gz.
ENDING = re.compile(r"\.([a-z]+)(?:[-_.]?(?:\d|of|part|gz|zstd?|bz2|xz))*$")
START_CHARACTERS = 256
STARTS_AS_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"')


def has_known_field(row: Row | BrokenRow, names: FieldNames) -> bool:
    return isinstance(row, Row) and any(map(names.of_row, row.fields))


def format_by_rows(path: Path, names: FieldNames, takes_text: bool, ending: str) -> Format:
    """Prose may open with a line of JSON or with the word "text", so the second row counts too."""
    may_be_prose = takes_text and ending in ("txt", "md")
    with suppress(InputError):
        start = "".join(islice(chain.from_iterable(read_blocks(path)), START_CHARACTERS))
        if STARTS_AS_JSON.match(start):
            rows = list(islice(read_json_rows(path, read_blocks(path)), 2))
            sound = [isinstance(row, Row) for row in rows]
            if has_known_field(rows[0], names) and (all(sound) or not may_be_prose):
                return Format.JSON
            if not takes_text or (sound == [True, True] and not may_be_prose):
                return Format.JSON
        elif not may_be_prose:
            rows = list(islice(read_csv_rows(path, read_blocks(path), names), 2))
            if rows and all(
                isinstance(row, Row) and len(row.fields) > 1 and has_known_field(row, names)
                for row in rows
            ):
                return Format.CSV
    return Format.TEXT


def find_format(path: Path, names: FieldNames, takes_text: bool) -> Format:
    """By the file's signature, else its name, else its first rows."""
    with open_bytes(path) as (stream, _):
        start = stream.read(8)
    for signature, form in SIGNATURES.items():
        if start.startswith(signature):
            return form
    ending = match[1] if (match := ENDING.search(path.name.lower())) else ""
    if ending in ("xls", "xlsx"):
        raise InputError(f"{path}: lfc reads no .{ending} files; save it as JSONL, CSV or Parquet")
    return ENDINGS.get(ending) or format_by_rows(path, names, takes_text, ending)
