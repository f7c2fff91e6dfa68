#!/usr/bin/env python3
"""Imports a small copy of each causal language model that transformers has, and holds lfc to
PyTorch's gradients on one rank and under each kind of parallelism, and to its predictions.

It prints a line of JSON for each model type. `--table` makes docs/models.md's table of those.
It needs PyTorch, and about ten seconds for each type.
"""

import argparse
import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tools/python"))

LAYOUTS = (
    ("micro_batch_size=1", "parallel={tp: 2, pp: 2}"),
    ("micro_batch_size=1", "parallel={cp: 2, dp: 2, zero: 3}"),
)
REASONS = {
    "mixes different tokens": "it mixes tokens in a way of its own",
    "attention mask|not causal": "its mask is not causal, by default, or follows its inputs",
    "attention takes no": "its attention takes chosen keys or a bias",
    "branches on": "it branches on data",
    "the head must|the logits must|only experts": "its head or its experts have another form",
    "differs from PyTorch": "it fails the check",
}


def sweep(kind: str, config: dict[str, Any] | None, program: Path) -> dict[str, Any]:
    import transformers

    from lfc import InputError
    from lfc.frontend import importing
    from lfc.frontend.skeleton import Source

    importing.be_quiet()
    result: dict[str, Any] = {"type": kind, "transformers": transformers.__version__}
    source = Source((config or {}) | {"model_type": kind})
    try:
        copy = importing.small_copy(source, importing.skeleton_of(source))
    except InputError as error:
        return result | {"unbuilt": str(error)}
    try:
        with importing.check_of(*copy, program) as check:
            check.compare_gradients()
            check.compare_predictions()
            for layout in LAYOUTS:
                try:
                    check.compare_gradients(*layout)
                except InputError as error:
                    result[layout[-1]] = str(error)
    except InputError as error:
        result["refused"] = str(error)
    return result


def table(results: list[dict[str, Any]]) -> str:
    groups = defaultdict(list)
    for each in sorted(results, key=lambda each: each["type"]):
        verdict = "Imported"
        if "unbuilt" in each:
            verdict = "Not tried: the default config gives no model that runs"
        elif message := each.get("refused"):
            found = (reason for pattern, reason in REASONS.items() if re.search(pattern, message))
            verdict = f"Refused: {next(found, 'it uses an op that lfc lacks')}"
        elif layouts := [key for key in each if key.startswith("parallel")]:
            verdict = f"Imported, but not under `{'` or `'.join(layouts)}`"
        groups[verdict].append(f"`{each['type']}`")
    ordered = sorted(groups.items(), key=lambda item: -len(item[1]))
    rows = [f"| {verdict} | {len(kinds)} | {', '.join(kinds)} |" for verdict, kinds in ordered]
    header = f"| In transformers {results[0]['transformers']} | Types | `model_type` |"
    return "\n".join([header, "|---|---|---|", *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="all by default")
    parser.add_argument("--lfc", type=Path, default=ROOT / "build/bin/lfc")
    parser.add_argument(
        "--configs", type=Path, help="JSON: by type, a config for the default's place"
    )
    parser.add_argument("--table", type=Path, help="a file of results, to print as Markdown")
    arguments = parser.parse_args()
    if arguments.table:
        print(table([json.loads(line) for line in arguments.table.read_text().splitlines()]))
        return
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    os.environ["LFC_PYTHON"] = sys.executable
    configs = json.loads(arguments.configs.read_text()) if arguments.configs else {}
    for kind in arguments.types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        print(json.dumps(sweep(kind, configs.get(kind), arguments.lfc.resolve())), flush=True)


if __name__ == "__main__":
    main()
