"""Finds lfc's fields in a record, by their usual names or by those in data.fields."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from lfc import InputError
from lfc.data.records import RecordError

RECORD_FIELDS = {
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction"),
    "input": ("input",),
    "response": ("response", "output", "completion"),
    "system": ("system",),
    "history": ("history",),
    "tools": ("tools",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
# Other trainers' names, which serve only in a record that has none of those above.
SECOND_NAMES = {
    "query": "prompt",
    "question": "prompt",
    "system_prompt": "system",
    "chosen_response": "chosen",
    "chosen_messages": "chosen",
    "rejected_response": "rejected",
    "rejected_messages": "rejected",
}
MESSAGE_FIELDS = {"role": ("role", "from"), "content": ("content", "value")}
ROLES = {
    "system_role": ("system", "developer"),
    "user_role": ("user", "human"),
    "assistant_role": ("assistant", "gpt", "model", "bot"),
    "call_role": ("function_call", "tool_call"),
    "tool_role": (
        "tool",
        "observation",
        "function",
        "ipython",
        "tool_response",
        "function_response",
    ),
}
NAMES = [*RECORD_FIELDS, *MESSAGE_FIELDS, *ROLES]


def folded(name: str) -> str:
    return name.strip().casefold()


def is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


class FieldNames:
    """`records`, `messages` and `roles` each map a file's name, folded, to lfc's."""

    def __init__(self, mapping: Mapping[str, object]) -> None:
        self.mapping: dict[str, str] = {}
        for name, value in mapping.items():
            if name not in NAMES:
                near = difflib.get_close_matches(name, NAMES, 1)
                raise InputError(
                    f"data.fields.{name} is not one of lfc's fields"
                    + (f"; did you mean {near[0]}?" if near else ".")
                    + " Write lfc's name and then the file's, as in {prompt: question}. "
                    f"lfc's names are {', '.join(NAMES)}"
                )
            if not isinstance(value, str) or not value.strip():
                raise InputError(f"data.fields.{name} is {value!r}, but must be a name in the file")
            self.mapping[name] = value
        self.records = self._by_name_in_file(RECORD_FIELDS, replaces=True)
        self.messages = self._by_name_in_file(MESSAGE_FIELDS, replaces=False)
        self.roles = self._by_name_in_file(ROLES, replaces=False)

    def of_record(self, key: str) -> str | None:
        """lfc's name for a record's field."""
        return self.records.get(folded(key)) or SECOND_NAMES.get(folded(key))

    def _by_name_in_file(
        self, usual: Mapping[str, Sequence[str]], replaces: bool
    ) -> dict[str, str]:
        mapped: dict[str, str] = {}
        for name in usual:
            if name in self.mapping:
                other = mapped.setdefault(folded(self.mapping[name]), name)
                if other != name:
                    raise InputError(
                        f"data.fields.{other} and data.fields.{name} are both "
                        f"{self.mapping[name]!r}; each needs a name of its own"
                    )
        kept = [name for name in usual if not (replaces and name in self.mapping)]
        return {alias: name for name in kept for alias in usual[name]} | mapped


class Fields:
    """One record's values under lfc's names. It remembers which of them were taken."""

    def __init__(self, record: Mapping[str, Any], names: FieldNames) -> None:
        self.names = names
        self._record = record
        self._keys: dict[str, list[str]] = {}
        self._taken: set[str] = set()
        for key, value in record.items():
            if value is not None and (name := names.records.get(folded(key))):
                self._keys.setdefault(name, []).append(key)
        self._others = {folded(key): key for key in record if folded(key) not in names.records}
        self._taken_others: set[str] = set()
        for second, name in SECOND_NAMES.items():
            if not (is_blank(self.other(second)) or self.filled(name) or name in names.mapping):
                self._keys[name] = [self._others[second]]

    def other(self, key: str) -> Any:
        """The value under a name that is none of lfc's fields, or None."""
        return self._record[self._others[key]] if key in self._others else None

    def take_other(self, key: str) -> Any:
        self._taken_others.add(self._others.get(key, key))
        return self.other(key)

    def has(self, name: str) -> bool:
        """True of an empty value too, though not of null."""
        return name in self._keys

    def filled(self, name: str) -> bool:
        return any(not is_blank(self._record[key]) for key in self._keys.get(name, ()))

    def key(self, name: str) -> str:
        """The file's name for a field that the record has."""
        keys = self._keys[name]
        filled = [key for key in keys if not is_blank(self._record[key])] or keys
        if any(self._record[key] != self._record[filled[0]] for key in filled[1:]):
            raise RecordError(
                f"either of the fields {filled[0]!r} and {filled[1]!r} could be the {name}; "
                f"choose one, as with data.fields.{name}={filled[0]}"
            )
        return filled[0]

    def peek(self, name: str) -> Any:
        return self._record[self.key(name)] if self.has(name) else None

    def take(self, name: str) -> Any:
        self._taken.add(name)
        return self.peek(name)

    def unused(self) -> list[str]:
        """The file's names for the values that went nowhere."""
        used = {key for name in self._taken for key in self._keys.get(name, ())}
        used |= self._taken_others
        return [
            key for key, value in self._record.items() if key not in used and not is_blank(value)
        ]

    def mapped_and_taken(self) -> set[str]:
        return self._taken & self._keys.keys() & self.names.mapping.keys()

    def lacks(self, name: str, need: str) -> RecordError:
        """The error for a record without the field `name`. `need` says what would do."""
        present = [
            repr(key) + (" (null)" if value is None else " (empty)" if is_blank(value) else "")
            for key, value in self._record.items()
        ]
        listed = ", ".join(present[:12]) + ", …" * (len(present) > 12)
        found = f"the record has the fields {listed}" if present else "the record has no fields"
        if name in self.names.mapping:
            return RecordError(f"data.fields.{name} is {self.names.mapping[name]!r}, but {found}")
        return RecordError(
            f"{found}, but {need}. If one of them is the {name}, name it in data.fields.{name}"
        )
