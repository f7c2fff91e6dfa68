"""The command that starts a script's training."""

from dataclasses import dataclass, field
from pathlib import Path

from lfc import InputError

TELLING_FLAGS = ("--num-layers", "--hidden-size")


@dataclass
class Launch:
    words: list[str]
    world_size: str
    folder: str  # that it runs in
    place: str = field(compare=False)
    notes: list[str] = field(default_factory=list)


def only_launch(launches: list[Launch], file: Path, hint: str) -> Launch:
    if not launches:
        raise InputError(
            f"no command in {file} has {' or '.join(TELLING_FLAGS)}; name a script that starts "
            "Megatron's or MindSpeed's training, with any arguments that it needs, or a file of "
            f"just the flags{hint}"
        )
    for other in launches:
        if other != launches[0]:
            raise InputError(
                f"{file} starts different commands that describe a model, {launches[0].place} and "
                f"{other.place}, but a recipe is one run; leave only one in the script"
            )
    return launches[0]
