"""The kinds of step. Each returns a record with a `status` and a `detail`."""

import contextlib
import json
import os
import resource
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kit import KIT, LFC_RUN, Record, machine, verdicts
from kit.processes import Program, descendants, is_running

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
# A scheduler gives a job about this long between asking it to end and killing it.
MOST_SECONDS_TO_EXIT = 30


@dataclass
class Place:
    """Where one step works. What it leaves in `logs` goes back with the report."""

    name: str
    scratch: Path
    logs: Path
    cache: Path
    deadline: float
    variables: tuple[tuple[str, str], ...] = ()

    def start(self, command: Sequence[str | Path], ranks: int = 1) -> Program:
        variables = {"LFC_CACHE": str(self.cache), "NCCL_DEBUG": "WARN"} | dict(self.variables)
        if ranks > max(1, len(machine.ask_gpus("name"))):
            variables |= {"LFC_SHARE_GPUS": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return Program(command, self.logs / f"{self.name}.log", self.deadline, variables)

    def train(self, staged: Path, *arguments: str, ranks: int = 1) -> Program:
        output = f"output={json.dumps(str(self.scratch / 'run'))}"
        return self.start([LFC_RUN, staged, output, *arguments], ranks)

    def metrics(self) -> list[Record]:
        file = self.scratch / "run/metrics.jsonl"
        return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []

    def keep(self, file: str) -> str:
        text = (self.scratch / "run" / file).read_text()
        (self.logs / f"{self.name}.{file}").write_text(text)
        return text


def outcome(status: str, detail: str, **more: object) -> Record:
    return {"status": status, "detail": detail, **more}


def check_command(place: Place, name: str) -> list[str | Path]:
    return [LFC_RUN, "--check", KIT / "suite", "--only", name, "-o", place.scratch / "report.json"]


def check(place: Place, name: str, ranks: int) -> Record:
    with place.start(check_command(place, name), ranks) as program:
        program.wait()
    file = place.scratch / "report.json"
    report = json.loads(file.read_text()) if file.exists() else {}
    if not report.get("checks"):
        return outcome(FAILED, program.complaint())
    return outcome(report["checks"][0]["status"], report["checks"][0]["detail"], conformance=report)


def sanitize(place: Place, tool: str, name: str) -> Record:
    sanitizer = machine.find_sanitizer()
    if not sanitizer:
        return outcome(SKIPPED, "compute-sanitizer is neither on PATH nor in the CUDA toolkit")
    # Libraries probe the driver with calls that are meant to fail.
    options = ["--tool", tool, "--target-processes", "all", "--report-api-errors", "no"]
    options += ["--show-backtrace", "device", "--error-exitcode", "3"]
    # The first load would take a kernel that is so much slower for one that hangs.
    place = replace(place, variables=(("LFC_KERNEL_TIMEOUT", "600"),))
    with place.start([sanitizer, *options, *check_command(place, name)]) as program:
        status = program.wait()
    summaries = [line.strip("= ") for line in program.lines if " SUMMARY: " in line]
    if not summaries:
        return outcome(FAILED, f"it gave no summary; {program.complaint()}")
    own = [line for line in program.lines if line.startswith(f"{name} ")]
    return outcome(FAILED if status else PASSED, "; ".join([*summaries, *own]))


def fill(place: Place, fills: list[Record]) -> Record:
    total = machine.gpu_mib("total")
    fitting = [each for each in fills if total and each["bytes"] < total * 2**20]
    chosen = max(fitting, key=lambda each: each["bytes"], default=fills[0])
    free: list[int] = []

    def has_ended() -> bool:
        if total and (now := machine.gpu_mib("free")) is not None:
            free.append(now)
        return program.has_ended()

    with place.train(KIT / "staged" / chosen["name"]) as program:
        program.wait_until(has_ended)
        status = program.wait()
    planned, least = chosen["bytes"] // 2**20, min(free, default=None)
    detail = f"{planned} MiB planned for {chosen['gpu']}"
    if total and least is not None:
        rest = total - least - planned
        detail += f"; {least} of {total} MiB stayed free, so {rest} went to the rest"
    detail += "".join(f"; {line}" for line in program.lines if "GPU memory are free" in line)
    if status:
        detail += f"; {program.complaint()}"
    return outcome(FAILED if status else PASSED, detail, planned_mib=planned, least_free_mib=least)


def is_rank(process: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(f"/proc/{process}/exe", LFC_RUN)
    return False


def fail_a_rank(place: Place, name: str, count: int, how: str) -> Record:
    """Either one is `killed`, or the one that writes the metrics meets an `error` there."""
    settings = ["steps=1000000", "checkpoint.every=never"]
    with place.train(KIT / "suite" / name, *settings, ranks=count) as program:
        program.wait_until(lambda: len(place.metrics()) >= 2 or program.has_ended())
        ranks = list(filter(is_rank, descendants(program.process.pid)))
        if len(ranks) != count:
            return outcome(FAILED, f"{len(ranks)} of {count} ranks ran; {program.complaint()}")
        began = time.monotonic()
        if how == "killed":
            os.kill(ranks[-1], signal.SIGKILL)
        else:
            size = (place.scratch / "run/metrics.jsonl").stat().st_size
            for rank in ranks:
                resource.prlimit(rank, resource.RLIMIT_FSIZE, (size, size))
        status = program.wait()
        program.wait_until(lambda: not any(map(is_running, ranks)))
    seconds = time.monotonic() - began
    cause = "signal 9" if how == "killed" else "File too large"
    is_sound = status == 1 and seconds < MOST_SECONDS_TO_EXIT and cause in "".join(program.lines)
    detail = f"{count} ranks ended after {seconds:.1f} s, with {program.complaint()}"
    return outcome(PASSED if is_sound else FAILED, detail, seconds_to_exit=round(seconds, 2))


def time_steps(place: Place, benchmark: Record) -> Record:
    with place.train(KIT / "staged" / benchmark["name"]) as program:
        if program.wait():
            return outcome(FAILED, program.complaint())
    place.keep("metrics.jsonl")
    if failed := [line for line in program.lines if "failed its check" in line]:
        return outcome(FAILED, failed[0])
    steps = place.metrics()
    if skipped := [step["step"] for step in steps if step.get("skipped")]:
        return outcome(FAILED, f"the loss or a gradient was not finite in steps {skipped}")
    steady = steps[len(steps) // 3 :]
    seconds = sum(step["seconds"] for step in steady)
    figures = {"step_ms": 1e3 * statistics.median(step["seconds"] for step in steady)}
    if benchmark["predicted_seconds"]:
        figures["predicted_ms"] = 1e3 * benchmark["predicted_seconds"]
    rates = {"input_tokens": "input_tokens_per_second", "tokens": "targets_per_second"}
    for key, name in rates.items():
        if key in steady[0]:
            figures[name] = round(sum(step[key] for step in steady) / seconds)
    if "padding" in steady[0]:
        figures["padding_percent"] = 100 * statistics.mean(step["padding"] for step in steady)
    figures["peak_gib"] = max(step["device_bytes"] for step in steps) / 2**30
    figures = {name: round(value, 1) for name, value in figures.items()}
    return outcome(PASSED, ", ".join(f"{k} {v}" for k, v in figures.items()), figures=figures)


def sweep(place: Place, name: str) -> Record:
    """A first load checks and times each tile choice beside the library, at the real sizes."""
    place = replace(place, cache=place.scratch / "cache")
    with place.train(KIT / "staged" / name) as program:
        status = program.wait()
    found = verdicts.verdicts_in(place.cache)
    faults = verdicts.faults_of(found)
    faults += [line for line in program.lines if "failed its check" in line]
    if status:
        faults.insert(0, program.complaint())
    if not found and not faults:
        return outcome(SKIPPED, "no tensor-core kernel was tried")
    rates = verdicts.rates_against_library(found)
    detail = ", ".join(f"{kind} {rate}x" for kind, rate in rates.items()) or "nothing"
    detail = faults[0] if faults else f"{len(found)} kinds; against the library: {detail}"
    more = {"figures": rates, "verdicts": found, "profile": verdicts.table_of(found)}
    return outcome(FAILED if faults else PASSED, detail, **more)


def profile(place: Place, name: str) -> Record:
    with place.train(KIT / "staged" / name, "--profile") as program:
        if program.wait():
            return outcome(FAILED, program.complaint())
    place.keep("cluster.yaml")
    text = place.keep("profile.txt")
    return outcome(PASSED, text.partition("\n")[0], profile=text)


def compare(place: Place, benchmark: Record, peers: list[str]) -> Record:
    """compare.py times lfc again, since this slice may be on another GPU than the last."""
    name, is_tuning = benchmark["name"], benchmark["is_tuning"]
    peers = [peer for peer in peers if peer.startswith("trl") == is_tuning]
    if not peers:
        needed = "TRL with PEFT" if is_tuning else "PyTorch with transformers, or JAX"
        return outcome(SKIPPED, f"none of its peers is installed or chosen; they need {needed}")
    command = [sys.executable, f"{KIT}/bench/compare.py", f"{KIT}/bench/{name}.yaml"]
    command += ["--artifact", f"{KIT}/staged/{name}", "--bin", f"{KIT}/bin"]
    with place.start([*command, "--peers", ",".join(peers)]) as program:
        status = program.wait()
    figures = [json.loads(line) for line in program.lines if line.startswith('{"')]
    if status:
        return outcome(FAILED, program.complaint(), figures=figures)
    times = ", ".join(f"{side['peer']} {side['step_ms']} ms" for side in figures)
    return outcome(PASSED, f"{program.lines[-1].partition(': ')[2]}: {times}", figures=figures)
