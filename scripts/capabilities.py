#!/usr/bin/env python3
"""Lays reports of `lfc targets --check` over the table in docs/capabilities.md.

capabilities.py REPORT.json...

Only hardware changes what hardware showed, and compiling does not replace emulation. Emulation
runs kernels as C++ source, so it is `emulated` only for a target that ships that source.
"""

import json
import sys
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parents[1] / "docs/capabilities.md"
HARDWARE, EMULATED, COMPILED = "run on hardware", "emulated", "only compiled"
STAND_IN, UNSUPPORTED, NOT_RUN = "stand-in", "unsupported", "not run"
SAME_IR = "same IR"
GENERATED = "generated, "

# By check, then by target.
Table = dict[str, dict[str, str]]


def read_table(lines: list[str]) -> Table:
    rows = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]
    return {row[0]: dict(zip(rows[0][1:], row[1:], strict=True)) for row in rows[2:]}


def cell_for(report: dict[str, Any], check: dict[str, Any]) -> str:
    on_hardware = report["how"] == "hardware"
    if check["status"] in (COMPILED, UNSUPPORTED):
        return str(check["status"])
    if check["status"] != "passed":
        return f"{UNSUPPORTED}: fails" + (" on hardware" if on_hardware else "")
    prefix = GENERATED if check["fallback"] else ""
    if on_hardware:
        return prefix + HARDWARE
    if check["calls_libraries"] and not check["fallback"]:
        return STAND_IN
    return prefix + (EMULATED if report["description"]["code.route"] == ["source"] else SAME_IR)


def strength_of(cell: str) -> int:
    return 3 if cell.endswith("on hardware") else {NOT_RUN: 0, COMPILED: 1}.get(cell, 2)


def add_report(table: Table, report: dict[str, Any]) -> None:
    for check in report["checks"]:
        row = table.setdefault(check["name"], {})
        cell = cell_for(report, check)
        strength = 3 if report["how"] == "hardware" and cell != COMPILED else strength_of(cell)
        if strength >= strength_of(row.get(report["target"], NOT_RUN)):
            row[report["target"]] = cell


def write_table(table: Table) -> list[str]:
    targets = list(dict.fromkeys(target for row in table.values() for target in row))
    rows = [["Check", *(f"`{target}`" for target in targets)], ["---"] * (len(targets) + 1)]
    rows += [[f"`{name}`", *(row.get(t, NOT_RUN) for t in targets)] for name, row in table.items()]
    return [f"| {' | '.join(row)} |" for row in rows]


def update(page: str, reports: list[dict[str, Any]]) -> str:
    """The table ends the page."""
    lines = page.splitlines()
    table = read_table([line for line in lines if line.startswith("|")])
    for report in reports:
        add_report(table, report)
    prose = [line for line in lines if not line.startswith("|")]
    return "\n".join([*prose, *write_table(table), ""])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    given = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    PAGE.write_text(update(PAGE.read_text(), given))
