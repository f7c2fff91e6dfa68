"""The few files to take back from the machine."""

import json
import tarfile
from collections import Counter
from pathlib import Path

from kit import Record


def summary_of(results: dict[str, Record]) -> str:
    counts = Counter(result["status"] for result in results.values())
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "no steps"


def page_of(report: Record) -> str:
    results = report["steps"]
    lines = [f"# lfc {report['commit']} on {report['target']}", "", f"{summary_of(results)}."]
    if report["left"]:
        lines += ["", f"Still to run: {', '.join(report['left'])}."]
    lines.append("")
    for key, value in report["machine"].items():
        text = "; ".join(value) if isinstance(value, list) else value
        lines.append(f"- {key}: {text or 'none'}")
    lines += ["", "| Step | Status | Seconds | Detail |", "|---|---|---|---|"]
    for name, result in results.items():
        detail = " ".join(result["detail"].split()).replace("|", "\\|")
        lines.append(f"| `{name}` | {result['status']} | {result['seconds']:.0f} | {detail} |")
    for name, result in results.items():
        if "profile" in result:
            lines += ["", f"## {name}", "", "```", result["profile"].rstrip(), "```"]
    return "\n".join(lines) + "\n"


def write_report(folder: Path, report: Record, logs: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.md").write_text(page_of(report))
    results = {name: dict(result) for name, result in report["steps"].items()}
    parts = [result.pop("conformance") for result in results.values() if "conformance" in result]
    (folder / "report.json").write_text(json.dumps(report | {"steps": results}, indent=1) + "\n")
    if parts:
        whole = parts[0] | {"checks": [check for part in parts for check in part["checks"]]}
        (folder / "conformance.json").write_text(json.dumps(whole, indent=1) + "\n")
    with tarfile.open(folder / "logs.tar.gz", "w:gz") as archive:
        archive.add(logs, "logs")
