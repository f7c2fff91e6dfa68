"""Reads the flags by which other trainers say that a message, or a part of one, does not count."""

from collections.abc import Mapping
from typing import Any

from lfc.data.fields import folded
from lfc.data.records import RecordError, excerpt

# OpenAI's and ms-swift's flags apply only to replies. Axolotl's and LLaMA-Factory's apply to all.
REPLY_FLAGS = ("weight", "loss", "loss_scale")
ANY_ROLE_FLAGS = ("train", "training", "loss_weight")
DETAIL_KEYS = ("train_detail", "training_detail")
WORDS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

Pieces = list[tuple[str, bool]]  # a text in order, with whether each stretch counts


def as_flag(value: object, name: str, what: str) -> bool:
    flag = WORDS.get(folded(str(value)))
    if flag is None:
        raise RecordError(
            f"{what} has the {name} {excerpt(value)}; a token counts whole or not at all, so it "
            "must be 0 or 1, or false or true"
        )
    return flag


def read_flag(item: Mapping[str, Any], what: str, is_reply: bool = True) -> bool | None:
    """None if the message or part does not say."""
    flags = {
        key: as_flag(value, key, what)
        for key, value in item.items()
        if folded(key) in REPLY_FLAGS + ANY_ROLE_FLAGS and value is not None
    }
    said = [flag for key, flag in flags.items() if is_reply or folded(key) in ANY_ROLE_FLAGS]
    return all(said) if said else None


def detailed_pieces(text: str, details: list[Any], what: str) -> Pieces:
    """Axolotl's ranges of characters, which include their last. Only those marked true count."""
    pieces, done = [], 0
    for detail in details:
        match detail:
            case {"begin_offset": int(first), "end_offset": int(last), "train": flag} if (
                done <= first <= last and first < len(text)
            ):
                pieces.append((text[done:first], False))
                pieces.append((text[first : last + 1], as_flag(flag, "train", what)))
                done = last + 1
            case _:
                raise RecordError(
                    f"{what} has the train_detail {excerpt(detail)}; each needs a begin_offset and "
                    f"an end_offset, in order and within its {len(text)} characters, and train"
                )
    return [*pieces, (text[done:], False)]
