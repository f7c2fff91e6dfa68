"""The shapes of record that hold a conversation without being a list of messages."""

import re
from itertools import cycle
from typing import Any

from lfc.chat import Message
from lfc.chat.loss_flags import Pieces, as_flag
from lfc.chat.messages import COUNTS, as_list, as_text, turn
from lfc.data.cells import parse_cell
from lfc.data.fields import Fields, folded
from lfc.data.records import Cell, RecordError, excerpt

SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
REPLY_HEADER = "\n\nAssistant:"


def is_transcript(value: object) -> bool:
    """HH-RLHF's conversations, which are one string."""
    return isinstance(value, str) and value.lstrip().startswith("Human:") and REPLY_HEADER in value


def read_transcript(text: str) -> list[Message]:
    parts = SPEAKER.split(text)
    return [
        turn("user" if speaker == "Human" else "assistant", said)
        for speaker, said in zip(parts[1::2], parts[2::2], strict=True)
    ]


def as_texts(value: object, what: str) -> list[str]:
    """Takes one text for a list of one."""
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [as_text(item, f"an item of {what}") for item in items]


def holds_sources(fields: Fields) -> bool:
    """ERNIEKit's records have the user's turns in `src`, and the replies in `tgt`."""
    return fields.other("src") is not None and fields.other("tgt") is not None


def read_sources(fields: Fields, unanswered: int) -> list[Message]:
    """A pair's `src` has one turn more than its `tgt`."""
    asked, answered, labels = (fields.take_other(key) for key in ("src", "tgt", "label"))
    # In a table, replies are lists only if the questions are.
    if isinstance(asked, Cell) and isinstance(listed := parse_cell(asked), list):
        asked, answered, labels = listed, as_list(answered, "'tgt'"), as_list(labels, "'label'")
    asked, answered = as_texts(asked, "'src'"), as_texts(answered, "'tgt'")
    labels = labels if isinstance(labels, list) and labels else [1] * len(answered)
    if len(asked) != len(answered) + unanswered or len(labels) != len(answered):
        raise RecordError(
            f"'src' has {len(asked)} turns, 'tgt' {len(answered)} and 'label' {len(labels)}; "
            f"'tgt' and 'label' must each have {len(asked) - unanswered}"
        )
    messages = []
    for question, answer, label in zip(asked, answered, labels, strict=False):
        reply = turn("assistant", answer) | {COUNTS: as_flag(label, "label", "a reply in 'tgt'")}
        messages += [turn("user", question), reply]
    if unanswered:
        messages.append(turn("user", asked[-1]))
    if messages and as_flag(fields.take_other("is_system") or 0, "is_system", "the record"):
        messages[:2] = [turn("system", asked[0])]
    return messages


def read_ranked(fields: Fields) -> list[list[Message]]:
    """ERNIEKit's two responses, the one that `sort` ranks higher first. Each may have turns."""
    responses = as_list(fields.take("response"), "'response'")
    ranks: list[Any] = as_list(fields.take_other("sort"), "'sort'")
    match ranks:
        case [int() | float() as a, int() | float() as b] if a != b and len(responses) == 2:
            sides = [as_texts(side, "'response'") for side in responses[:: 1 if a > b else -1]]
            return [list(map(turn, cycle(("assistant", "user")), side)) for side in sides]
    raise RecordError(
        f"'response' has {len(responses)} replies and 'sort' is {excerpt(ranks)}; a pair needs two "
        "replies, and a higher number for the better one"
    )


def read_segments(fields: Fields) -> Pieces:
    """Axolotl's text for no template, in stretches that each say whether they count."""
    pieces = []
    for segment in as_list(fields.take_other("segments"), "'segments'"):
        if not isinstance(segment, dict) or not {"text", "label"} <= segment.keys():
            raise RecordError(f"a segment must have a text and a label, but is {excerpt(segment)}")
        text = as_text(segment["text"], "a segment")
        pieces.append((text, as_flag(segment["label"], "label", "a segment")))
    return pieces


def is_marked_bad(fields: Fields) -> bool:
    """KTO's records say whether their reply is one to learn from. A number is some other label."""
    for key in "label", "kto_tag":
        if (said := folded(str(fields.other(key)))) in ("true", "false"):
            fields.take_other(key)
            return said == "false"
    return False
