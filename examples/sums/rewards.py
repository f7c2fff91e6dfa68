"""A reward function takes lists with an entry for each completion, and returns one of rewards."""

import re

Chat = list[dict[str, str]]


def correct(completions: list[Chat], answer: list[int], **_: object) -> list[bool]:
    """The reply's last number is the sum."""
    numbers = [re.findall(r"\d+", chat[0]["content"]) for chat in completions]
    return [own[-1:] == [str(wanted)] for own, wanted in zip(numbers, answer, strict=True)]
