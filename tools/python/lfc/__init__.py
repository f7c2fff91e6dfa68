"""What lfc leaves to Python's libraries: the hub, data sets, tokenizers, templates, benchmarks."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(Exception):
    """Bad input. The message names the file, what was found, and the way out."""


@contextmanager
def errors_at(place: str, kind: type[InputError] = InputError) -> Iterator[None]:
    """Puts the place before the message of an error of that kind."""
    try:
        yield
    except kind as error:
        raise InputError(f"{place}: {error}") from error


def note(message: str) -> None:
    print(f"lfc: {message}", file=sys.stderr, flush=True)


def missing_package(error: ModuleNotFoundError, requirements: str) -> InputError:
    started = Path(sys.argv[0]).resolve()  # the folder, wherever the package is installed
    return InputError(
        f"{sys.executable} has no package {error.name}; set LFC_PYTHON to a Python that has it, or "
        f"install it with\n    {sys.executable} -m pip install -r {started / requirements}"
    )
