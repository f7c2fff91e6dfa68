"""Talks to the process that runs the compiled model, in JSON lines over its input and output.

The server speaks first, with the number of sequences that it takes at a time (`batch`) and the
input tokens that each holds (`length`). It answers each request with one line, and ends when its
input closes. It knows only ids: text, and when a sequence stops, are decided here.
"""

import contextlib
import json
import subprocess
from dataclasses import dataclass
from typing import Any

from lfc import InputError

SECONDS_TO_END = 10


class ServerError(OSError):
    """A failure while running."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # on the tokens so far, the prompt's too


class Server(contextlib.AbstractContextManager["Server"]):
    def __init__(self, command: list[str]) -> None:
        try:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            message = f"{command[0]} does not start: {error.strerror}; rebuild lfc"
            raise InputError(message) from error
        assert self.process.stdin and self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout
        try:
            line = self.answers.readline()
            if not line and self.process.wait() > 0:
                raise SystemExit(self.process.returncode)  # it has printed why
            limits = self.parse(line)
            self.batch: int = limits["batch"]
            self.length: int = limits["length"]
            self.takes_images: bool = limits["images"]
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.requests.close()
        try:
            self.process.wait(SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.answers.close()

    def parse(self, line: bytes) -> dict[str, Any]:
        if not line:
            status = self.process.wait()
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            raise ServerError(f"the model's process ended {how} before it answered")
        try:
            answer = json.loads(line)
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise ServerError(f"the model's process wrote {line[:200]!r}, which is no JSON object")
        if "error" in answer:
            raise ServerError(answer["error"])
        return answer

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):  # the missing answer reports it
            self.requests.write(json.dumps(request).encode() + b"\n")
            self.requests.flush()
        return self.parse(self.answers.readline())
