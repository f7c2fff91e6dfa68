"""What a first load found when it tried lfc's tensor-core kernels, as its cache holds it."""

import json
from pathlib import Path

from kit import Record


def verdicts_in(cache: Path) -> list[Record]:
    verdicts = [json.loads(file.read_text()) for file in (cache / "replacements").glob("*")]
    return sorted(verdicts, key=lambda verdict: verdict["kind"])


def faults_of(verdicts: list[Record]) -> list[str]:
    return [
        f"{verdict['name']}, tile choice {number}: {choice['fault']}"
        for verdict in verdicts
        for number, choice in enumerate(verdict["choices"], 1)
        if choice["fault"]
    ]


def best_seconds(verdict: Record) -> float | None:
    return min((each["seconds"] for each in verdict["choices"] if each["seconds"]), default=None)


def rates_against_library(verdicts: list[Record]) -> dict[str, float]:
    """For each kind of command, the library's time over that of the best tile choices."""
    sums: dict[str, list[float]] = {}
    for verdict in verdicts:
        if verdict["seconds"] and (own := best_seconds(verdict)):
            pair = sums.setdefault(verdict["name"].partition(" in ")[0], [0.0, 0.0])
            pair[0] += verdict["seconds"]
            pair[1] += own
    return {name: round(library / own, 2) for name, (library, own) in sorted(sums.items())}


def table_of(verdicts: list[Record]) -> str:
    def cell(seconds: float) -> str:
        return f"{1e6 * seconds:10.1f}" if seconds else f"{'-':>10}"

    lines = [f"{'GFLOP':>9}{'library':>10}  each tile choice, in microseconds"]
    for verdict in verdicts:
        times = [verdict["seconds"], *(choice["seconds"] for choice in verdict["choices"])]
        lines.append(f"{verdict['flops'] / 1e9:9.1f}{''.join(map(cell, times))}  {verdict['name']}")
    return "\n".join(lines)
