"""Reads the records of a benchmark's file, each with its place for messages."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import pyarrow
import pyarrow.parquet

from lfc import InputError
from lfc.data.csv_records import TITLE_LINES, find_header, read_cells
from lfc.data.fields import FieldNames
from lfc.data.json_records import read_json
from lfc.data.records import BrokenRecord, Record
from lfc.data.text import read_blocks, read_lines

SUFFIXES = (".jsonl", ".json", ".csv", ".parquet", ".jsonl.gz")
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

Item = TypeVar("Item")


def unbroken(items: Iterable[Item | BrokenRecord]) -> Iterator[Item]:
    for item in items:
        if isinstance(item, BrokenRecord):
            raise InputError(f"{item.place}: {item.reason}; mend the file")
        yield item


def read_examples(file: Path) -> Iterator[Record]:
    for record in unbroken(read_json(file, read_blocks(file))):
        examples = record.fields.get("examples")
        if record.fields.keys() <= {"examples", "canary"} and isinstance(examples, list):  # BBH's
            for number, one in enumerate(examples, 1):
                yield Record(f"{file}, example {number}", one if isinstance(one, dict) else {})
        else:
            yield record


def read_table(file: Path, columns: list[str]) -> list[Record]:
    lines = list(read_lines(file))

    def misfit(delimiter: str) -> int:
        return sum(abs(len(c) - len(columns)) for c in csv.reader(lines, delimiter=delimiter))

    # With no header, only the number of columns tells a delimiter from punctuation.
    skipped, dialect = (
        (0, (min(",;\t", key=misfit), False))
        if columns
        else find_header(file, lines[: TITLE_LINES + 1], FieldNames({}))
    )
    table = list(unbroken(read_cells(file, lines, skipped, dialect)))
    if table and set(columns) <= set(table[0][1]):
        columns = [name.strip() for name in table.pop(0)[1]]
    records: list[Record] = []
    for place, cells in table:
        if len(cells) != len(columns):
            raise InputError(
                f"{place}: the record has {len(cells)} fields, but needs {len(columns)} "
                f"({', '.join(columns)}); quote any field that holds the delimiter"
            )
        records.append(Record(place, dict(zip(columns, cells, strict=True))))
    # A label must be a number. Other cells stay as written, so that "1.50" and "None" survive.
    for column in columns:
        if all(INTEGER.fullmatch(str(record.fields[column])) for record in records):
            for record in records:
                record.fields[column] = int(record.fields[column])
    return records


def read_split(file: Path, columns: list[str]) -> list[Record]:
    """`columns` names those of a CSV file that may have no header."""
    try:
        if file.suffix == ".parquet":  # unlike training, a task's prompt may print a null
            found = pyarrow.parquet.read_table(file).to_pylist()
            return [Record(f"{file}, record {n}", fields) for n, fields in enumerate(found, 1)]
        return read_table(file, columns) if file.suffix == ".csv" else list(read_examples(file))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{file} cannot be read ({error}); copy it again") from error
