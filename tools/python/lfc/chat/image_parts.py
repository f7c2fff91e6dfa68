"""Finds a record's images, however it names them, and leaves a numbered tag in the text for each.

All that reads conversations can thus take every message for text.
"""

import re
from typing import Any

from lfc.chat import Message
from lfc.data.cells import parse_cell
from lfc.data.fields import folded, is_blank
from lfc.data.records import Cell, RecordError
from lfc.data.report import counted

# These two are noncharacters, which Unicode keeps for a program's own use.
TAG = re.compile("\ufdd0([0-9]+)\ufdd1")
WRITTEN = "<image>"
LISTS = ("images", "image")


class RecordImages:
    """`fields` is the record with tags for its image parts, and without its list of images."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._values: list[object] = []  # by tag; None stands for the next of the list
        self._listed: list[object] = []
        for key, value in record.items():
            if folded(key) in LISTS and not is_blank(value):
                if isinstance(value, Cell) and (parsed := parse_cell(value)) is not None:
                    value = parsed
                self._listed += value if isinstance(value, list) else [value]
        self.fields = {k: self._tagged(v) for k, v in record.items() if folded(k) not in LISTS}

    def has_any(self) -> bool:
        return bool(self._listed) or any(value is not None for value in self._values)

    def _tag(self, value: object = None) -> str:
        self._values.append(value)
        return f"\ufdd0{len(self._values) - 1}\ufdd1"

    def _tagged(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._tagged(item) for item in value]
        if isinstance(value, dict) and value.get("type") in ("image", "image_url"):
            own = (value[key] for key in ("image", "image_url", "path", "url") if value.get(key))
            return {"type": "text", "text": self._tag(next(own, None))}
        if isinstance(value, dict):
            return {key: self._tagged(item) for key, item in value.items()}
        if isinstance(value, str) and TAG.search(value):
            raise RecordError("the text has the noncharacter U+FDD0, which lfc reserves; remove it")
        return value

    def place(self, messages: list[Message]) -> tuple[list[Message], list[object]]:
        """The messages, and their images in order. A list for which the record has no places at all
        goes at the start of the first user message. In a reply, <image> is only text."""
        messages = [dict(message) for message in messages]
        asking = [m for m in messages if m["role"] != "assistant" and m.get("content") is not None]
        for message in asking:
            message["content"] = re.sub(WRITTEN, lambda _: self._tag(), message["content"])
        if not self._values and (first := next((m for m in asking if m["role"] == "user"), None)):
            first["content"] = "".join(self._tag() for _ in self._listed) + first["content"]

        numbers = [int(number) for message in asking for number in TAG.findall(message["content"])]
        if sorted(numbers) != list(range(len(self._values))):
            raise RecordError("an image is in a reply, or in no message; put it in the user's")
        if (places := self._values.count(None)) != len(self._listed):
            raise RecordError(
                f"the record has {counted(places, 'place')} for images, such as {WRITTEN}, but "
                f"`images` lists {len(self._listed)}; make the two agree"
            )
        listed, values = iter(self._listed), (self._values[number] for number in numbers)
        return messages, [next(listed) if value is None else value for value in values]


def as_parts(text: str) -> list[dict[str, str]]:
    """As the templates of models with images take a message's content."""
    pieces = TAG.split(text)
    parts = [
        {"type": "image"} if n % 2 else {"type": "text", "text": piece}
        for n, piece in enumerate(pieces)
    ]
    return [part for part in parts if part.get("text") != ""] or parts
