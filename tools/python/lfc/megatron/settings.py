"""Named values from a config.json or from Megatron's arguments, checked as they are read."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from lfc import InputError

Values = dict[str, Any]
Name = str | tuple[str, ...]  # of several names for one setting, the first that is present counts


class Settings:
    """A value of None counts as absent. Without a default, a value is required."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values = dict(values)
        self.source = source
        self.read: set[str] = set()

    def spelled(self, key: str) -> str:
        return key

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def key_of(self, name: Name) -> str:
        keys = (name,) if isinstance(name, str) else name
        self.read.update(keys)
        return next((key for key in keys if self.has(key)), keys[0])

    def get(self, name: Name, default: Any = None) -> Any:
        return self.values[key] if self.has(key := self.key_of(name)) else default

    def found(self, key: str) -> str:
        return repr(self.values[key]) if self.has(key) else "not set"

    def wrong(self, name: Name, needed: str) -> InputError:
        found = self.found(key := self.key_of(name))
        return InputError(f"{self.source}: {self.spelled(key)} is {found}, but must be {needed}")

    def flag(self, name: Name, default: bool = False) -> bool:
        if not isinstance(value := self.get(name, default), bool):
            raise self.wrong(name, "true or false")
        return value

    def count(
        self, name: Name, default: int | None = None, least: int = 1, most: int = 2**62
    ) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            limit = "up" if most == 2**62 else f"to {most}"
            raise self.wrong(name, f"a whole number from {least} {limit}")
        return int(value)

    def number(self, name: Name, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.wrong(name, "a number from 0 up")
        return float(value)

    def text(self, name: Name, default: str | None = None) -> str:
        if not isinstance(value := self.get(name, default), str):
            raise self.wrong(name, "one word")
        return value

    def choice(self, name: Name, choices: Collection[str], default: str | None = None) -> str:
        if not isinstance(value := self.get(name, default), str) or value not in choices:
            raise self.wrong(name, "one of " + ", ".join(choices))
        return value

    def counts(self, key: str) -> list[int]:
        """A list of whole numbers, or a text with commas between them; empty if absent."""
        value = self.get(key, [])
        items = value if isinstance(value, list | tuple | set) else str(value).split(",")
        if not all(str(item).strip().isdecimal() for item in items):
            raise self.wrong(key, "a list of whole numbers")
        return [int(item) for item in items]
