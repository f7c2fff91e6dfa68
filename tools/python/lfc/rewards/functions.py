"""A reward function, in a process of its own that may fail in any way."""

import contextlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lfc import InputError
from lfc.rewards import Columns, RewardError, Scores, worker

SECONDS_TO_END = 2


def interpreters(lfc: Path) -> list[str]:
    """Those to try. A build's own environment has none of the user's packages."""
    other = None if os.environ.get("LFC_PYTHON") else shutil.which("python3")
    if not other or other == sys.executable:
        return [sys.executable]
    is_private = Path(sys.prefix) == lfc.parent.parent / "venv"
    return [other, sys.executable] if is_private else [sys.executable, other]


class RewardFunction:
    def __init__(self, file: str, name: str, timeout: float | None, lfc: Path) -> None:
        self.file, self.name, self.timeout = file, name, timeout
        self.title = f"{file}:{name}"
        for self.python in interpreters(lfc):
            if not (loaded := self._start()).get("lacks_module"):
                break
            self.close()
        if "fault" in loaded:
            advice = "\nInstall what it lacks, or set LFC_PYTHON" * loaded.get(
                "lacks_module", False
            )
            raise InputError(
                f"loading {self.title} in {self.python} {loaded['fault']}\n"
                f"{loaded.get('details', '')}{advice}".strip()
            )

    def _start(self) -> dict[str, Any]:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [self.python, "-B", worker.__file__, str(theirs.fileno()), self.file, self.name],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
            )
        self.began = time.monotonic()
        return self._answer(None if self.timeout is None else max(self.timeout, 120))

    def close(self) -> None:
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(SECONDS_TO_END)
        self.process.kill()
        self.process.wait()

    def _answer(self, limit: float | None) -> dict[str, Any]:
        left = None if limit is None else max(0, self.began + limit - time.monotonic())
        try:
            if self.connection.poll(left):
                answer: dict[str, Any] = json.loads(self.connection.recv_bytes())
                return answer
        except (EOFError, OSError):
            status = self.process.wait()
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            return {"fault": f"ended its process {how}", "kind": "end"}
        self.process.kill()
        self.process.wait()
        return {"fault": f"did not return within the `timeout` of {limit:g} s", "kind": "hang"}

    def begin(self, request: dict[str, Any]) -> None:
        self.request, self.began = request, time.monotonic()
        with contextlib.suppress(OSError):  # the missing answer reports it
            self.connection.send_bytes(json.dumps(request).encode())

    def finish(self) -> Scores:
        answer = self._answer(self.timeout)
        if "fault" not in answer:
            return Scores(answer["values"], answer["metrics"], answer["extra"])
        blamed = answer["completion"] if "completion" in answer else self._blame(answer["kind"])
        raise RewardError(answer["fault"], blamed, answer.get("details", ""))

    def _blame(self, kind: object) -> int | None:
        """The first completion that brings the same fault about on its own. The search may take
        as long again as the call did."""
        request = self.request
        columns: Columns = request["columns"]
        limit = None if self.timeout is None else self.timeout / 2
        deadline = None if limit is None else time.monotonic() + limit
        for index in range(len(columns["completions"])):
            if self.process.poll() is not None and "fault" in self._start():
                break
            self.begin(request | {"columns": {key: [own[index]] for key, own in columns.items()}})
            if self._answer(limit).get("kind") == kind:
                return index
            if deadline and time.monotonic() > deadline:
                break
        return None
