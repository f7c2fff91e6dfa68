"""Reads files as people save them: compressed or not, with any line end and byte order mark."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import cast

from xopen import xopen

from lfc import InputError

BLOCK_CHARACTERS = 1 << 16
LINE = re.compile(".*\n|.+")  # str.splitlines would break at U+2028 and its like too
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the surrogates stand for bytes that did not decode
CONVERT = (
    "if this is text in another encoding, convert it, as with `iconv -f WINDOWS-1252 -t UTF-8`"
)

OnRead = Callable[[float], None]


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[io.BufferedReader, Callable[[], int]]]:
    """The content, decompressed, and a function for how many of the file's bytes are read."""
    # With no name to go by, xopen goes by the content: a browser may unpack a file and keep `.gz`.
    with (
        path.open("rb", buffering=0) as file,
        open(file.fileno(), "rb", closefd=False) as nameless,
        xopen(nameless, "rb", threads=0) as stream,
    ):
        try:
            yield cast(io.BufferedReader, stream), file.tell
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            if stream is nameless:
                raise
            raise InputError(
                f"{path} cannot be decompressed: {error}; download or write it again"
            ) from error


def read_blocks(
    path: Path, on_read: OnRead = lambda _: None, whole_lines: bool = False
) -> Iterator[str]:
    """The file's text a block at a time, with no byte order mark and "\\n" for each line end.

    `on_read` is given each block's size in the file.
    """
    with open_bytes(path) as (stream, position):
        # Unlike any one codec, this takes the marks of UTF-8, UTF-16 and UTF-32.
        text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape")
        line, done = 1, 0
        try:
            while block := text.read(BLOCK_CHARACTERS):
                if whole_lines:
                    block += text.readline()
                if bad := NOT_TEXT.search(block):
                    line += block.count("\n", 0, bad.start())
                    byte = ord(bad[0]) & 0xFF
                    fault = f"the byte {byte:#04x} is not valid UTF-8; {CONVERT}"
                    if not byte:
                        fault = "a zero byte, so this is binary data; save it as UTF-8 text"
                    raise InputError(f"{path}:{line}: {fault}")
                line += block.count("\n")
                on_read(position() - done)
                done = position()
                yield block
        except UnicodeError as error:
            raise InputError(f"{path} is not valid text: {error}; save it as UTF-8") from error


def read_lines(path: Path, on_read: OnRead = lambda _: None) -> Iterator[str]:
    return chain.from_iterable(map(LINE.findall, read_blocks(path, on_read, whole_lines=True)))


def read_whole(what: str, path: Path) -> str:
    try:
        return "".join(read_blocks(path))
    except OSError as error:
        raise InputError(f"{what} is {path}, which cannot be read: {error.strerror}") from error


def shared_length(text: str, position: int, other: str) -> int:
    """For how many characters the text goes on, from the position, as `other` does."""
    if text.startswith(other, position):
        return len(other)
    rest = text[position : position + len(other)]
    return next((n for n, character in enumerate(rest) if character != other[n]), len(rest))
