"""Chooses the reader for a file of records."""

from collections.abc import Iterator
from pathlib import Path

from lfc.csv_rows import read_csv_rows
from lfc.fields import FieldNames
from lfc.formats import Format
from lfc.json_rows import read_json_rows
from lfc.rows import BrokenRow, Row
from lfc.text import OnRead, read_blocks


def read_rows(
    path: Path, form: Format, names: FieldNames, on_read: OnRead
) -> Iterator[Row | BrokenRow]:
    """`on_read` is given each count of bytes that were read."""
    if form is Format.JSON:
        return read_json_rows(path, read_blocks(path, on_read))
    if form is Format.CSV:
        return read_csv_rows(path, read_blocks(path, on_read), names)
    from lfc.arrow_rows import read_arrow_rows  # Arrow is slow to load

    return read_arrow_rows(path, form, on_read)
