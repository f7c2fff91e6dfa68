"""Streams the objects of a JSON file, be they one to a line, laid out, or within an array.

The layout is told from the text and not from the file's name. Only one record is held at a time.
The parser is the standard library's. Streaming ones such as ijson give no line numbers, cannot go
on after a bad record, refuse pandas' NaN, and turn half a surrogate pair into "?".
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from lfc import InputError
from lfc.data.records import BrokenRecord, Record, excerpt

# pandas writes NaN for a missing value.
DECODER = json.JSONDecoder(parse_constant=lambda _: None)
NOT_BETWEEN_RECORDS = re.compile(r"[^\s,\ufeff]")
LAID_OUT = re.compile(r"\{[ \t]*\n")
# A cut in a literal or an escape is reported up to this many characters before the text's end.
LONGEST_LITERAL = 16
LONGEST_INDENT = 256


class Window:
    """The unread text is `text[position:]`. Enough before it is kept to see its line's indent."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks, self.text, self.position, self.line = blocks, "\n", 1, 1

    def extend(self) -> bool:
        """At least doubles the unread text, so that a long record is parsed only a few times."""
        kept = min(self.position, LONGEST_INDENT)
        parts, added = [self.text[self.position - kept :]], 0
        for block in self.blocks:
            parts.append(block)
            if (added := added + len(block)) > len(parts[0]) - kept:
                break
        if added:
            self.text, self.position = "".join(parts), kept
        return added > 0

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def indent(self) -> str | None:
        """None if the unread text does not start its line."""
        start = self.text.rfind("\n", max(self.position - LONGEST_INDENT, 0), self.position) + 1
        return None if not start or (before := self.text[start : self.position]).strip() else before

    def seek(self, pattern: re.Pattern[str]) -> str:
        """Moves to the next character that matches, or to the file's end, where it gives none."""
        while not (match := pattern.search(self.text, self.position)):
            self.advance(len(self.text))
            if not self.extend():
                return ""
        self.advance(match.start())
        return match[0]

    def decode(self) -> object:
        """Moves past the value, unless it is broken."""
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                near_end = len(self.text) - error.pos <= LONGEST_LITERAL
                if (near_end or error.msg.startswith("Unterminated")) and self.extend():
                    continue
                raise
            if end < len(self.text) or not self.extend():
                self.advance(end)
                return value

    def describe(self, error: Exception) -> str:
        if not isinstance(error, json.JSONDecodeError):
            return f"not valid JSON: {error}"
        read = self.text[self.position : error.pos].rstrip()
        lines = read.count("\n")
        where = f" on line {self.line + lines}" if lines else ""
        start = self.text[self.position : self.position + 30].partition("\n")[0]
        where += f" after {read[-30:]!r}" if read else f" at {start!r}"
        return f"not valid JSON{where}: {error.msg.removesuffix(' at').removesuffix(' starting')}"


def read_json(path: Path, blocks: Iterator[str]) -> Iterator[Record | BrokenRecord]:
    window = Window(blocks)
    in_array, number = False, 0
    may_open_array = True  # among records that are one to a line, a bracket is a broken record
    while character := window.seek(NOT_BETWEEN_RECORDS):
        if character == ("]" if in_array else "[") and may_open_array:
            in_array = not in_array
            window.advance(window.position + 1)
            continue
        may_open_array = in_array
        number += 1
        indent = window.indent()
        place = f"{path}:{window.line}" + (f", record {number}" if indent is None else "")
        try:
            value = window.decode()
        except (ValueError, RecursionError) as error:
            reason = window.describe(error)
            is_laid_out = in_array or LAID_OUT.match(window.text, window.position)
            window.advance(window.position + 1)
            if not is_laid_out:
                window.seek(re.compile("\n"))
            elif indent is None:
                raise InputError(
                    f"{place}: {reason}. The record does not start a line, so the next one cannot "
                    "be found and it cannot be skipped; mend the file"
                ) from error
            elif not window.seek(re.compile(rf"(?<=\n{indent})\{{")):
                reason += "; no record was found after it"
                in_array = False
            yield BrokenRecord(place, reason)
            continue
        if isinstance(value, dict):
            yield Record(place, value)
        else:
            yield BrokenRecord(
                place, f"a record must be a JSON object, but this is {excerpt(value)}"
            )
    if in_array:
        yield BrokenRecord(
            f"{path}:{window.line}", "the array has no closing ], so the file is cut"
        )
