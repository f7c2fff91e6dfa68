"""To and from Megatron and MindSpeed: their checkpoints and launch scripts. None needs PyTorch."""

import sys
from collections.abc import Iterable

from lfc import InputError


def say(message: str) -> None:
    print(message, file=sys.stderr)


def some_of(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + (f" and {len(others)} more" if others else "")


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
