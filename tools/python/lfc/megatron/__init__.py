"""To and from Megatron and MindSpeed: their checkpoints and launch scripts. None needs PyTorch."""

import sys
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from lfc import InputError


def say(message: str) -> None:
    print(message, file=sys.stderr)


def some_of(names: Iterable[object]) -> str:
    first, *others = sorted(map(str, names))
    return first + (f" and {len(others)} more" if others else "")


def misfits(missing: Set[object], extra: Set[object], model: str) -> list[str]:
    """How the stored tensors' names differ from those that `model` needs."""
    lacks = [f"lacks {some_of(missing)}"] if missing else []
    return lacks + ([f"has {some_of(extra)}, for which {model} has no place"] if extra else [])


@contextmanager
def reading(file: Path, expected: str) -> Iterator[None]:
    """Turns whatever a malformed file raises in its reader into a message."""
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


def check_mismatches(findings: list[str], way_out: str, *, are_allowed: bool) -> None:
    """Each finding is a way in which the result would not compute or train as its source does."""
    if findings and not are_allowed:
        listed = "".join(f"\n  {finding}" for finding in findings)
        raise InputError(
            f"the result would differ from its source:{listed}\n{way_out}, or accept that with "
            "--allow-mismatch"
        )
    for finding in findings:
        say(f"warning: {finding}")
