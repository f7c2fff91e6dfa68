"""Runs one reward function: `python worker.py SOCKET FILE NAME`.

It runs in the user's Python, which need not have lfc's packages, so it uses the standard library
alone. Messages are JSON. A fault has a `kind`, which is the same wherever its cause is.
"""

from __future__ import annotations

import asyncio
import ctypes
import importlib.util
import inspect
import json
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

PR_SET_PDEATHSIG = 1
LARGEST = 3.4e38


def outlast_stop_signals() -> None:
    """A scheduler signals all of a job's processes, and the runtime then still finishes its step.
    The processes that a reward starts or forks can be ended as usual."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
    usual = {number: signal.signal(number, lambda *_: None) for number in numbers}
    os.register_at_fork(after_in_child=lambda: [signal.signal(*each) for each in usual.items()])
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def describe(error: BaseException) -> dict[str, Any]:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and not frame.filename.startswith("<frozen")
    ]
    said = "".join(traceback.format_exception_only(type(error), error)).strip()
    return {
        "fault": f"raised {said}",
        "kind": [type(error).__name__, frames[-1].lineno if frames else 0],
        "details": "".join(traceback.format_list(frames)).rstrip(),
    }


def load(file: Path, name: str) -> Callable[..., Any]:
    sys.path[0] = str(file.parent)  # as for a script, so that it finds the modules beside it
    module_name = f"lfc_reward_{file.stem}" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(module_name, file)
    assert spec and spec.loader
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] = getattr(module, name, None)  # type: ignore[assignment]
    if not callable(function):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise LookupError(f"the file has no function {name}, but has: {', '.join(own) or 'none'}")
    return function


def as_number(value: Any) -> float | None:
    """None for what is no finite number."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if abs(number) <= LARGEST and not isinstance(value, (str, bytes)) else None


def check(result: Any, count: int) -> dict[str, Any]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, (list, tuple)):
        fault = f"returned {result!r:.60}, but must return a list with a number for each completion"
        return {"fault": fault, "kind": "type"}
    if len(result) != count:
        return {"fault": f"returned {len(result)} values for {count} completions", "kind": "count"}
    for index, value in enumerate(result):
        if value is not None and as_number(value) is None:
            fault = f"returned {value!r:.60}, which is neither a finite number nor None"
            return {"fault": fault, "completion": index}
    return {"values": [None if value is None else as_number(value) for value in result]}


def call(function: Callable[..., Any], request: dict[str, Any]) -> dict[str, Any]:
    logged: dict[str, list[float]] = {}
    extra: dict[str, list[Any]] = {}
    arguments = {
        **request["columns"],
        "trainer_state": SimpleNamespace(**request["state"]),
        "log_metric": lambda name, value: logged.setdefault(str(name), []).append(float(value)),
        "log_extra": lambda column, values: extra.setdefault(str(column), []).extend(values),
    }
    count = len(arguments["completions"])
    parameters = inspect.signature(function).parameters
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        arguments = {key: value for key, value in arguments.items() if key in parameters}
    # So that a resumed run draws what an unbroken one would.
    random.seed(request["seed"])
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(request["seed"])
    if torch := sys.modules.get("torch"):
        torch.manual_seed(request["seed"])
    result = function(**arguments)
    if inspect.isawaitable(result):
        result = asyncio.get_event_loop().run_until_complete(result)
    means = {name: as_number(sum(values) / len(values)) for name, values in logged.items()}
    return {
        **check(result, count),
        "metrics": {name: mean for name, mean in means.items() if mean is not None},
        "extra": {column: values for column, values in extra.items() if len(values) == count},
    }


def main(socket: str, file: str, name: str) -> None:
    outlast_stop_signals()
    asyncio.set_event_loop(asyncio.new_event_loop())
    connection = Connection(int(socket))

    def answer(message: dict[str, Any]) -> None:
        sys.stdout.flush()
        connection.send_bytes(json.dumps(message, default=str).encode())

    try:
        function = load(Path(file), name)
    except BaseException as error:
        return answer({**describe(error), "lacks_module": isinstance(error, ModuleNotFoundError)})
    answer({})
    while True:
        try:
            request = json.loads(connection.recv_bytes())
        except EOFError:
            return None
        try:
            answer(call(function, request))
        except BaseException as error:
            answer(describe(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
