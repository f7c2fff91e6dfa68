"""Streams the records of Parquet and Arrow files."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from lfc import InputError
from lfc.data.records import Format, Record
from lfc.data.text import OnRead, open_bytes

RECORDS_AT_ONCE = 256
BUFFER_BYTES = 1 << 20


def without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, with null values."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def read_batches(source: IO[bytes], form: Format) -> Iterator[pyarrow.RecordBatch]:
    if form is Format.PARQUET:
        file = pyarrow.parquet.ParquetFile(source, buffer_size=BUFFER_BYTES, pre_buffer=False)
        yield from file.iter_batches(RECORDS_AT_ONCE, use_threads=False)
    elif form is Format.ARROW_FILE:
        file = pyarrow.ipc.open_file(source)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(source)


def read_arrow(path: Path, form: Format, on_read: OnRead) -> Iterator[Record]:
    number = done = 0
    with open_bytes(path) as (source, position):
        try:
            for batch in read_batches(source, form):
                on_read(position() - done)
                done = position()
                for first in range(0, batch.num_rows, RECORDS_AT_ONCE):
                    for fields in batch.slice(first, RECORDS_AT_ONCE).to_pylist():
                        number += 1
                        yield Record(f"{path}, record {number}", without_nulls(fields))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            after = f" after record {number}" if number else ""
            raise InputError(
                f"{path} cannot be read as {form.value}{after}: {error}; download or write it again"
            ) from error
