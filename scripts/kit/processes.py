"""Runs a step's program, within its time, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kit import KIT


class OutOfTime(Exception):
    pass


def status_fields(process: int) -> list[str]:
    """Those of /proc/N/stat from the state on, or none if it is gone."""
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def is_running(process: int) -> bool:
    """A process's first thread may be a zombie while the others still hold the GPU."""
    fields = status_fields(process)
    return bool(fields) and (fields[0] != "Z" or int(fields[17]) > 1)


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := status_fields(int(name)):
            children.setdefault(int(fields[1]), []).append(int(name))
    found = [ancestor]
    for parent in found:
        found += children.get(parent, [])
    return found[1:]


class Program(contextlib.AbstractContextManager["Program"]):
    """It prints into a pipe, so that a limit on the size of its files hides no message."""

    def __init__(
        self, command: Sequence[str | Path], log: Path, deadline: float, variables: dict[str, str]
    ) -> None:
        libraries = [os.environ.get("LD_LIBRARY_PATH"), str(KIT / "lib")]
        own = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))}
        self.log, self.deadline, self.lines = log, deadline, list[str]()
        log.write_text(f"$ {' '.join(map(str, command))}\n")
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=variables | os.environ | own,
            start_new_session=True,
            restore_signals=False,  # so that a file which grows too large is an error, not a signal
        )
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self) -> None:
        with self.log.open("a", buffering=1) as log:
            for line in self.process.stdout or []:
                self.lines.append(line.rstrip())
                log.write(line)

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            # Ranks have sessions of their own.
            for process in [self.process.pid, *descendants(self.process.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if time.monotonic() > self.deadline:
                raise OutOfTime
            time.sleep(0.02)

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def wait(self) -> int:
        self.wait_until(self.has_ended)
        self.reader.join(2)
        return self.process.returncode

    def complaint(self) -> str:
        errors = [line for line in self.lines if "error" in line.lower()]
        said = errors[0] if errors else "".join(self.lines[-1:])
        return f"status {self.process.returncode}: {said[:600]}"
