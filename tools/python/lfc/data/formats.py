"""Tells a data file's format, and chooses the reader for its records."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from lfc import InputError
from lfc.data.csv_records import read_csv
from lfc.data.fields import FieldNames
from lfc.data.json_records import read_json
from lfc.data.records import BrokenRecord, Format, Record
from lfc.data.text import OnRead, open_bytes, read_blocks, read_lines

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


def ending_of(path: Path) -> str:
    return match[1] if (match := ENDING.search(path.name.lower())) else ""


def has_known_field(record: Record | BrokenRecord, names: FieldNames) -> bool:
    return isinstance(record, Record) and any(map(names.of_record, record.fields))


def format_by_records(path: Path, names: FieldNames, takes_text: bool, ending: str) -> Format:
    """Prose may open with a line of JSON or with the word "text", so two records must agree."""
    may_be_prose = takes_text and ending in ("txt", "md")
    with suppress(InputError):
        start = "".join(islice(chain.from_iterable(read_blocks(path)), START_CHARACTERS))
        if STARTS_AS_JSON.match(start):
            records = list(islice(read_json(path, read_blocks(path)), 2))
            sound = [isinstance(record, Record) for record in records]
            if has_known_field(records[0], names) and (all(sound) or not may_be_prose):
                return Format.JSON
            if not takes_text or (sound == [True, True] and not may_be_prose):
                return Format.JSON
        elif not may_be_prose:
            records = list(islice(read_csv(path, read_lines(path), names), 2))
            wide = [r for r in records if isinstance(r, Record) and len(r.fields) > 1]
            if records and wide == records and all(has_known_field(r, names) for r in records):
                return Format.CSV
    return Format.TEXT


def find_format(path: Path, names: FieldNames, takes_text: bool) -> Format:
    """By the file's signature, else its name, else its first records."""
    with open_bytes(path) as (stream, _):
        start = stream.read(8)
    for signature, form in SIGNATURES.items():
        if start.startswith(signature):
            return form
    if (ending := ending_of(path)) in ("xls", "xlsx"):
        raise InputError(f"{path}: lfc reads no .{ending} files; save it as JSONL, CSV or Parquet")
    return ENDINGS.get(ending) or format_by_records(path, names, takes_text, ending)


def read_records(
    path: Path, form: Format, names: FieldNames, on_read: OnRead
) -> Iterator[Record | BrokenRecord]:
    """`on_read` is given each count of bytes that were read."""
    if form is Format.JSON:
        return read_json(path, read_blocks(path, on_read))
    if form is Format.CSV:
        return read_csv(path, read_lines(path, on_read), names)
    from lfc.data.arrow_records import read_arrow  # Arrow is slow to load

    return read_arrow(path, form, on_read)
