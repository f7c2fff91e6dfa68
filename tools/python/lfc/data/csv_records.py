"""Streams the records of a table that has a header, perhaps below a title."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from lfc import InputError
from lfc.data.fields import FieldNames
from lfc.data.records import BrokenRecord, Cell, Record

DELIMITERS = "\t;|,"  # a comma is the likeliest to be part of a column's name, so it comes last
DECLARED_DELIMITER = re.compile(r"sep=(.)\n")  # as Excel reads and writes it
TITLE_LINES = 20
SAMPLE_CHARACTERS = 4096
MAX_CELL_CHARACTERS = 1 << 27

Dialect = tuple[str, bool]  # the delimiter, and whether a space follows each

csv.field_size_limit(MAX_CELL_CHARACTERS)


def find_dialect(path: Path, line: str, delimiters: str) -> Dialect:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    try:
        dialect = sniffer.sniff(line[:SAMPLE_CHARACTERS], delimiters)
    except csv.Error:  # one column
        return "\t" if ".tsv" in path.name.lower() else delimiters[-1], False
    return dialect.delimiter, dialect.skipinitialspace


def find_header(path: Path, top: list[str], names: FieldNames) -> tuple[int, Dialect]:
    """Its index among the lines, and its dialect. It is the first line that names one of lfc's
    fields, if what is above is a title; and else the first line that is not blank."""
    delimiters, widest = DELIMITERS, 0
    header, is_named = None, False
    for index, line in enumerate(top):
        if header is None and (declared := DECLARED_DELIMITER.fullmatch(line)):
            delimiters = declared[1]
            continue
        dialect = find_dialect(path, line, delimiters)
        reader = csv.reader([line], delimiter=dialect[0], skipinitialspace=dialect[1])
        if not (cells := [cell for cell in next(reader) if cell.strip()]):
            continue
        known = sum(bool(names.of_record(cell)) for cell in cells)
        # A record may have the word "text" in a cell, but is no wider than the header above it.
        fits = known > 1 or (known and (widest < len(cells) or not top[index - 1].strip(",;\t\n")))
        if fits and len(cells) > 1:
            return index, dialect
        if is_named:  # a lone "Conversations" was no title, as no wider header came next
            break
        if fits or header is None:
            header, is_named = (index, dialect), bool(fits)
        widest = max(widest, len(cells))
    return header or (len(top), (",", False))


def read_cells(
    path: Path, lines: Iterable[str], skipped: int, dialect: Dialect
) -> Iterator[tuple[str, list[str]] | BrokenRecord]:
    """Each record's place and cells, after `skipped` lines. Blank records are left out."""
    reader = csv.reader(
        islice(lines, skipped, None), delimiter=dialect[0], skipinitialspace=dialect[1], strict=True
    )
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            reason = f"not valid CSV ({error}): close each quoted cell, and double quotes within it"
            if skipped + reader.line_num > line:
                raise InputError(
                    f"{path}:{line}: {reason}. The cell runs on to line "
                    f"{skipped + reader.line_num}, so no next record can be found; mend the file"
                ) from error
            yield BrokenRecord(f"{path}:{line}", reason)
            continue
        if any(cell.strip() for cell in cells):
            yield f"{path}:{line}", cells


def read_csv(
    path: Path, lines: Iterator[str], names: FieldNames
) -> Iterator[Record | BrokenRecord]:
    top = list(islice(lines, TITLE_LINES + 1))
    table = read_cells(path, chain(top, lines), *find_header(path, top, names))
    if (header := next(table, None)) is None:
        return
    if isinstance(header, BrokenRecord):
        raise InputError(f"{header.place}: the header is {header.reason}")
    columns = [name.strip() for name in header[1]]
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise InputError(f"{header[0]}: two columns are named {repeated[0]!r}; rename one")
    while not columns[-1]:
        columns.pop()

    for record in table:
        if isinstance(record, BrokenRecord):
            yield record
            continue
        place, cells = record
        if len(cells) < len(columns) or any(cell.strip() for cell in cells[len(columns) :]):
            yield BrokenRecord(
                place,
                f"the record has {len(cells)} cells, but the header at {header[0]} has "
                f"{len(columns)}. A cell that holds the delimiter or a line break must be quoted, "
                "a header below a title must have names that lfc knows or data.fields gives, and "
                "a first line such as `sep=,` sets the delimiter",
            )
        elif len(columns) == 1 or [cells[0].lstrip("\ufeff"), *cells[1:]] != header[1]:
            # Tables that were joined with `cat` repeat their header.
            yield Record(place, dict(zip(columns, map(Cell, cells), strict=False)))
