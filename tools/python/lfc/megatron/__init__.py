"""To and from Megatron and MindSpeed: their checkpoints and launch scripts. None needs PyTorch."""

import sys
from collections.abc import Iterable


def say(message: str) -> None:
    print(message, file=sys.stderr)


def some_of(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + (f" and {len(others)} more" if others else "")
