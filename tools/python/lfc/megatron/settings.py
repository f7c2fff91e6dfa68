"""Named values from a config.json or from Megatron's arguments, checked as they are read."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from lfc import InputError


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

    def either(self, *keys: str) -> str:
        """The first of these names for one setting that is present."""
        self.read.update(keys)
        return next((key for key in keys if self.has(key)), keys[0])

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.values[key] if self.has(key) else default

    def found(self, key: str) -> str:
        return repr(self.values[key]) if self.has(key) else "not set"

    def wrong(self, key: str, needed: str) -> InputError:
        found = self.found(key)
        return InputError(f"{self.source}: {self.spelled(key)} is {found}, but must be {needed}")

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**62) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
            limit = "up" if most == 2**62 else f"to {most}"
            raise self.wrong(key, f"a whole number from {least} {limit}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if (
            not isinstance(value, int | float)
            or isinstance(value, bool)
            or not 0 <= value < math.inf
        ):
            raise self.wrong(key, "a number from 0 up")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "one word")
        return value

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.wrong(key, "one of " + ", ".join(choices))
        return value

    def counts(self, key: str) -> list[int]:
        """A list of whole numbers, or a text with commas between them; empty if absent."""
        value = self.get(key, [])
        items = value if isinstance(value, list | tuple | set) else str(value).split(",")
        if not all(str(item).strip().isdecimal() for item in items):
            raise self.wrong(key, "a list of whole numbers")
        return [int(item) for item in items]
