"""Turns whatever a malformed file raises in its reader into a message."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lfc import InputError


@contextmanager
def reading(file: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # unpickling has no fixed set of them
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        raise InputError(
            f"{file} is damaged, or is not {expected} ({type(error).__name__}: {error}); copy or "
            "save it again"
        ) from error
