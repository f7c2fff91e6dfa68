"""The rewards of `task: grpo`, in processes beside the runtime."""

from dataclasses import dataclass, field
from typing import Any

Columns = dict[str, list[Any]]  # a reward function's arguments, each with a value a completion


@dataclass
class Scores:
    values: list[float | None]
    metrics: dict[str, float] = field(default_factory=dict)
    extra: Columns = field(default_factory=dict)


class RewardError(Exception):
    """What a reward did, to follow its name; and the completion that it did it for, if one did."""

    def __init__(self, deed: str, completion: int | None, details: str = "") -> None:
        self.deed, self.completion, self.details = deed, completion, details
