"""Counts what happens to the records, for the few lines that the user sees."""

from collections import Counter
from enum import Enum

from lfc.data.fields import RECORD_FIELDS, FieldNames, Fields
from lfc.data.records import BrokenRecord, excerpt

NAMED_BROKEN_RECORDS = 5
NAMED_FIELDS = 12


class Event(Enum):
    """Each value is a line of the report, with the noun that is counted."""

    CUT = "cut to {limit:,} tokens: {count}", "{sample}"
    TOO_LONG = "dropped for having more than {limit:,} tokens: {count}", "{sample}"
    CUT_TO_NOTHING = "dropped since cutting left no reply: {count}", "{sample}"
    CUT_TO_SAME = "dropped since cutting made chosen and rejected the same: {count}", "pair"
    SAME = "dropped since chosen and rejected are the same: {count}", "pair"
    NOTHING_COUNTS = "dropped since the template left no reply: {count}", "{sample}"
    MARKED_OFF = "dropped since the record marks no reply as one to train on: {count}", "{sample}"
    SPLIT = "split, since the template keeps only the latest thinking: {count}", "conversation"
    THINKING_REMOVED = (
        "not counted, since the template has no place for thinking (data.template gives another): "
        "{count}",
        "reply",
    )
    REPLY_LEFT_OUT = "the model is to write the last reply of {count}", "conversation"
    NO_TEMPLATE = (
        "as text, which takes no chat template, went {count} (for a chat, write messages, or set "
        "data.template)",
        "prompt",
    )
    EMPTY_TEXT = "dropped for having no text: {count}", "record"
    EMPTY_REPLY = "only the stop token counts in {count}", "empty reply"
    REPLY_CHANGED = "the template removed or rewrote text of {count}", "reply"
    REPLY_TRIMMED = "the template trimmed white space from {count}", "reply"
    CALL_REMOVED = "the template removed {count}", "tool call"
    MESSAGE_REMOVED = "the template left out {count}", "system, user or tool message"
    TOOLS_REMOVED = "the template takes no tools, and left out those of {count}", "{sample}"


def counted(count: int, noun: str) -> str:
    if count != 1:
        noun = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
    return f"{count:,} {noun}"


class Report:
    """Its size does not grow with the data. Those of batches add up, in order, to the whole's."""

    def __init__(self) -> None:
        # Of records, broken ones, samples, tokens, counted tokens, images and patches.
        self.totals: Counter[str] = Counter()
        self.most_patches = 0
        self.longest = (0, "")  # before any cut, with the place
        self.events: Counter[Event] = Counter()
        self.first: dict[Event, str] = {}
        self.broken: list[BrokenRecord] = []
        self.unused_fields: dict[str, None] = {}
        self.used_mappings: set[str] = set()

    def note(self, event: Event, example: str, count: int = 1) -> None:
        self.events[event] += count
        self.first.setdefault(event, example)

    def note_length(self, length: int, place: str) -> None:
        if length > self.longest[0]:
            self.longest = length, place

    def note_broken(self, record: BrokenRecord) -> None:
        self.totals["broken"] += 1
        self.broken = [*self.broken, record][:NAMED_BROKEN_RECORDS]

    def note_fields(self, fields: Fields) -> None:
        self._note_unused(fields.unused())
        self.used_mappings |= fields.mapped_and_taken()

    def _note_unused(self, names: list[str]) -> None:
        for name in names:
            if len(self.unused_fields) < NAMED_FIELDS:
                self.unused_fields[name] = None

    def add(self, later: "Report") -> None:
        self.totals.update(later.totals)
        self.most_patches = max(self.most_patches, later.most_patches)
        self.note_length(*later.longest)
        for event, count in later.events.items():
            self.note(event, later.first[event], count)
        self.broken = (self.broken + later.broken)[:NAMED_BROKEN_RECORDS]
        self._note_unused(list(later.unused_fields))
        self.used_mappings |= later.used_mappings

    def findings(self, sample: str, limit: int | None) -> list[str]:
        """The lines for all that was cut, dropped, removed or skipped."""
        lines = []
        for event in Event:
            if self.events[event]:
                line, noun = event.value
                count = counted(self.events[event], noun.format(sample=sample))
                lines.append(f"{line.format(count=count, limit=limit)}, as at {self.first[event]}")
        if self.broken:
            lines.append(f"skipped: {counted(self.totals['broken'], 'broken record')}")
            lines += [f"  {record.place}: {record.reason}" for record in self.broken]
            if more := self.totals["broken"] - len(self.broken):
                lines.append(f"  and {more:,} more")
        return lines

    def field_findings(self, names: FieldNames) -> list[str]:
        lines = [
            f"data.fields.{name} is {value!r}, but no such field was used"
            for name, value in names.mapping.items()
            if name in RECORD_FIELDS and name not in self.used_mappings
        ]
        if self.unused_fields:
            lines.append(f"fields not used: {', '.join(map(excerpt, self.unused_fields))}")
        return lines
