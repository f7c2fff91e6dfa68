"""Asks the server how likely continuations are, with as little repeated work as it allows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tqdm import tqdm

from lfc.generate.server import Server, ServerError


@dataclass(frozen=True)
class Span:
    """The ids from `start` on are scored, given all before them. `start` is at least 1."""

    ids: list[int]
    start: int


class Score(NamedTuple):
    log_probability: float
    greedy: bool


def rolling_spans(prefix: int, tokens: list[int], length: int) -> Iterator[Span]:
    """Scores each token once, in windows of `length`. The last one reaches back to be full."""
    ids = [prefix, *tokens]
    for done in range(0, len(tokens), length):
        end = min(done + length, len(tokens))
        first = max(end - length, 0)
        yield Span(ids[first : end + 1], done + 1 - first)


def total(log_probabilities: list[float | None]) -> float:
    numbers = [value for value in log_probabilities if value is not None and value == value]
    if len(numbers) < len(log_probabilities):
        raise ServerError(
            "the model gives a log-probability that is not finite; its weights may have diverged"
        )
    return sum(numbers)


def score_groups(server: Server, groups: list[list[Span]]) -> Iterator[list[Score]]:
    """The spans of a group differ only in their last id, so one pass scores them all."""
    request: dict[str, Any] = {
        "score": [group[0].ids[:-1] if len(group) > 1 else group[0].ids for group in groups],
        "from": [group[0].start for group in groups],
    }
    if any(len(group) > 1 for group in groups):
        request["choices"] = [
            [s.ids[-1] for s in group] if len(group) > 1 else None for group in groups
        ]
    answer = server.ask(request)
    for slot, group in enumerate(groups):
        shared, greedy = total(answer["log_probabilities"][slot]), answer["greedy"][slot]
        if len(group) == 1:
            yield [Score(shared, greedy)]
        else:
            likeliest = answer["likeliest"][slot]
            yield [
                Score(shared + total([last]), greedy and span.ids[-1] == likeliest)
                for span, last in zip(group, answer["choice_log_probabilities"][slot], strict=True)
            ]


def score(server: Server, spans: Sequence[Span], title: str = "scoring") -> list[Score]:
    """A slot of the server skips what a sequence shares with the one that it held before.

    So the sequences are sorted, and each slot works through one stretch of them.
    """
    alike: dict[tuple[tuple[int, ...], int], list[int]] = defaultdict(list)
    for number, span in enumerate(spans):
        alike[tuple(span.ids[:-1]), span.start].append(number)
    groups = [alike[key] for key in sorted(alike)]
    stretch = -(-len(groups) // server.batch)
    scores: dict[int, Score] = {}
    for step in tqdm(range(stretch), title, unit="batch", disable=None, leave=False):
        batch = groups[step::stretch]
        answers = score_groups(server, [[spans[number] for number in group] for group in batch])
        for group, answer in zip(batch, answers, strict=True):
            scores.update(zip(group, answer, strict=True))
    return [scores[number] for number in range(len(spans))]
