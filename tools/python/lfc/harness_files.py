"""Reads the rows of a benchmark's file, each with its place for messages."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from lfc import InputError
from lfc.csv_rows import find_dialect
from lfc.json_rows import read_json_rows
from lfc.rows import BrokenRow
from lfc.text import read_blocks

Row = dict[str, Any]
SUFFIXES = (".jsonl", ".json", ".csv", ".parquet", ".jsonl.gz")
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def json_rows(file: Path, text: str) -> Iterator[tuple[str, Row]]:
    for row in read_json_rows(file, iter([text])):
        if isinstance(row, BrokenRow):
            raise InputError(f"{row.place}: {row.reason}; mend the file")
        examples = row.fields.get("examples")
        if row.fields.keys() <= {"examples", "canary"} and isinstance(examples, list):  # BBH's form
            for number, example in enumerate(examples, 1):
                yield f"{file}, example {number}", example if isinstance(example, dict) else {}
        else:
            yield row.place, row.fields


def csv_records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter), 1
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield line, cells
        line = reader.line_num + 1


def csv_rows(file: Path, text: str, columns: list[str] | None) -> list[tuple[str, Row]]:
    records = list(csv_records(text, find_dialect(file, text, "\t;,")[0]))
    if records and (columns is None or set(columns) <= set(records[0][1])):
        columns = [name.strip() for name in records.pop(0)[1]]
    rows: list[tuple[str, Row]] = []
    for line, cells in records:
        assert columns
        if len(cells) != len(columns):
            raise InputError(
                f"{file}:{line}: the row has {len(cells)} fields, but needs {len(columns)} "
                f"({', '.join(columns)}); quote any field that holds the separator"
            )
        rows.append((f"{file}:{line}", dict(zip(columns, cells, strict=True))))
    # A label must be a number. Other cells stay as written, so that "1.50" and "None" survive.
    for column in columns or []:
        if all(INTEGER.fullmatch(str(row[column])) for _, row in rows):
            for _, row in rows:
                row[column] = int(row[column])
    return rows


def read_rows(file: Path, columns: list[str] | None = None) -> Iterator[tuple[str, Row]]:
    """`columns` names those of a CSV file that has no header."""
    try:
        if file.suffix == ".parquet":
            for number, row in enumerate(pyarrow.parquet.read_table(file).to_pylist(), 1):
                yield f"{file}, row {number}", row
            return
        text = "".join(read_blocks(file))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{file} cannot be read ({error}); copy it again") from error
    if file.suffix == ".csv":
        yield from csv_rows(file, text, columns)
    else:
        yield from json_rows(file, text)
