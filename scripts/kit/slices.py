"""Runs the kit's next steps, for one slice of time. The same command again goes on from there.

Exit status: 0 all done, 1 all done but some failed, 2 bad usage, 75 steps are left.
"""

import argparse
import fnmatch
import json
import os
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

from kit import KIT, Record
from kit.machine import describe_machine, installed_peers
from kit.plan import Step, plan_steps
from kit.processes import OutOfTime
from kit.report import summary_of, write_report
from kit.steps import FAILED, Place, outcome

TIMED_OUT = "timed out"
UNFINISHED = 75


def has_failed(result: Record) -> bool:
    return result["status"] in (FAILED, TIMED_OUT)


class Progress:
    """It is kept outside the kit, which may be read-only or copied afresh before each slice."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.logs, self.file = folder, folder / "logs", folder / "steps.json"
        self.logs.mkdir(parents=True, exist_ok=True)
        saved = json.loads(self.file.read_text()) if self.file.exists() else {}
        self.results: dict[str, Record] = saved.get("results", {})
        # Steps before a --from, which ran on another machine.
        self.elsewhere: list[str] = saved.get("elsewhere", [])

    def save(self) -> None:
        draft = self.file.with_suffix(".partial")
        draft.write_text(json.dumps({"results": self.results, "elsewhere": self.elsewhere}))
        draft.replace(self.file)

    def left_of(self, steps: list[Step]) -> list[Step]:
        return [step for step in steps if step.name not in {*self.results, *self.elsewhere}]

    def run(self, step: Step, slice_end: float, is_first: bool) -> bool:
        """Returns false if the slice ended first. The step then starts the next one."""
        began = time.monotonic()
        deadline = min(slice_end, began + step.most_seconds)
        # This stands if the step takes the machine down, so the next slice gets past it.
        self.results[step.name] = outcome(FAILED, "the kit was killed in this step", seconds=0)
        self.save()
        result = None
        try:
            with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as own:
                place = Place(step.name, Path(own), self.logs, self.folder / "cache", deadline)
                result = step.action(place)
        except OutOfTime:
            if is_first or deadline < slice_end:
                result = outcome(TIMED_OUT, f"it was ended after {deadline - began:.0f} s")
        except Exception as error:  # the GPU's time is better spent on the other steps
            result = outcome(FAILED, f"{type(error).__name__}: {error}")
        finally:
            del self.results[step.name]
            if result:
                self.results[step.name] = result | {"seconds": round(time.monotonic() - began, 1)}
            self.save()
        if result:
            print(f"{step.name:<31}{result['status']:<15}{result['detail']}", flush=True)
        return bool(result)


def make_parser(kit: Record) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--minutes", type=float, default=9, help="the slice's length; 9 by default")
    add("--from", dest="first", metavar="STEP", help="go on from there, on a fresh machine")
    add("--only", metavar="GLOBS", default="*", help="just these steps, with commas between")
    add("--skip", metavar="GLOBS", default="", help="all but these")
    add("--again", action="store_true", help="run them even if they have run")
    add("--retry", action="store_true", help="run those again that failed or timed out")
    add("--list", action="store_true", help="print the steps, and run none")
    add("--peers", help="for compare.py, with commas between; by default those installed")
    state = Path(tempfile.gettempdir(), f"lfc-kit-{kit['id']}")
    add("--state", type=Path, default=state, help="the folder that keeps progress between slices")
    out = Path(os.environ.get("OUT") or "kit-report")
    add("--out", type=Path, default=out, help="the report's folder; $OUT, or else kit-report")
    return parser


def main() -> int:
    began = time.monotonic()
    kit = json.loads((KIT / "kit.json").read_text())
    parser = make_parser(kit)
    args = parser.parse_args()
    peers = installed_peers() if args.peers is None else args.peers.split(",")
    plan = plan_steps(kit, list(filter(None, peers)))
    names = [step.name for step in plan]

    def matching(option: str, globs: str) -> set[str]:
        found = {glob: fnmatch.filter(names, glob) for glob in globs.split(",") if glob}
        if absent := [glob for glob, matches in found.items() if not matches]:
            parser.error(f"{option} names {absent[0]}, but the steps are {', '.join(names)}")
        return set().union(*found.values())

    chosen = matching("--only", args.only) - matching("--skip", args.skip)
    first = min(map(names.index, matching("--from", args.first or "")), default=None)
    if not args.minutes > 0:
        parser.error(f"--minutes is {args.minutes:g}, but must be above 0")
    steps = [step for step in plan if step.name in chosen]
    if args.list:
        print("\n".join(step.name for step in steps))
        return 0

    progress = Progress(args.state.resolve())
    if first is not None:
        progress.elsewhere = names[:first]
    elif args.again:
        progress.elsewhere = [name for name in progress.elsewhere if name not in chosen]
    for name in (chosen & set(progress.results)) - set(progress.elsewhere):
        if args.again or (args.retry and has_failed(progress.results[name])):
            del progress.results[name]
    progress.save()
    header = {key: kit[key] for key in ("commit", "target")} | {"machine": describe_machine()}

    def report() -> None:
        results = {name: progress.results[name] for name in names if name in progress.results}
        left = [step.name for step in progress.left_of(plan)]
        write_report(args.out, header | {"steps": results, "left": left}, progress.logs)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    end = began + 60 * args.minutes
    try:
        for number, step in enumerate(progress.left_of(steps)):
            report()
            fits = time.monotonic() + step.likely_seconds < end
            if (number > 0 and not fits) or not progress.run(step, end, is_first=number == 0):
                break
    except KeyboardInterrupt:
        pass
    report()

    results = {name: result for name, result in progress.results.items() if name in chosen}
    print(f"{summary_of(results)}; the report is {args.out / 'report.md'}")
    if left := progress.left_of(steps):
        print(
            f"{len(left)} steps are left. Run {shlex.quote(sys.argv[0])} again, without --again "
            f"or --retry. On a fresh machine, add: --from {left[0].name}"
        )
        return UNFINISHED
    return int(any(map(has_failed, results.values())))
