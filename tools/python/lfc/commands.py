"""The commands that the `lfc` program calls.

Standard output carries the result, or with a status other than 0 the error's message. Only
`generate` and `eval` have the user's own standard streams, and `rewards` talks to `lfc-run`. A
library is imported only by the command that needs it, which keeps each start short.
"""

import ctypes
import io
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from typing import Any

from lfc import InputError, missing_package, note

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PR_SET_PDEATHSIG = 1


def _interrupt(*_: object) -> None:
    for number in ENDING_SIGNALS:  # a second one would cut the cleaning short
        signal.signal(number, lambda *_: None)
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
    raise KeyboardInterrupt


def interrupt_on_signals() -> None:
    """Ends a command with the `lfc` program, by an exception, so that it removes its drafts.
    A signal that is ignored, as under nohup, stays so."""
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def read_request() -> Any:
    """The JSON object on standard input. A path in it need not be valid UTF-8."""
    return json.loads(sys.stdin.buffer.read().decode(errors="surrogateescape"))


def run(arguments: list[str]) -> str:
    match arguments:
        case ["fetch-config", name]:
            from lfc import hub

            return str(hub.fetch_config(name))
        case ["fetch-tokenizer" | "fetch-all" as command, name, commit]:
            from lfc import hub

            hub.fetch_tokenizer(name, commit)
            if command == "fetch-all":
                hub.fetch_weights(name, commit)
        case ["prepare"]:
            from lfc.data.request import Request
            from lfc.preparation import prepare

            prepare(Request.parse(read_request()))
        case ["show"]:
            from lfc.data.showing import show

            given = read_request()
            return show(Path(given["model"]), Path(given["prefix"]), given["task"], given["count"])
        case ["merge"]:
            from lfc.data.merging import merge

            given = read_request()
            merge([Path(name) for name in given["prefixes"]], Path(given["prefix"]), given["task"])
        case ["count-patches"]:
            from lfc.generate.prompts import count_patches

            return str(count_patches(read_request()))
        case ["stop-ids"]:
            from lfc.chat.stopping import stop_ids

            return json.dumps(stop_ids(Path(read_request()["model"])))
        case ["token-ids"]:
            from lfc.data.vocabulary import token_ids

            given = read_request()
            return json.dumps(token_ids(Path(given["model"]), given["tokens"]))
        case ["trace-model" | "trace-loss" as job]:
            from lfc.frontend import jobs

            jobs.require_pytorch()
            return (jobs.trace_model if job == "trace-model" else jobs.trace_loss)(read_request())
        case ["import-checkpoint" | "import-script" | "check-export" | "export-checkpoint" as job]:
            from lfc.megatron.jobs import run_job

            run_job(job, read_request())
        case _:
            raise InputError(f"lfc's Python package has no command {arguments}; rebuild lfc")
    return ""


def infer(command: str, request: dict[str, Any]) -> None:
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(encoding="utf-8")
    if command == "generate":
        from lfc.generate.generation import main
    else:
        from lfc.eval.evaluation import main
    try:
        main(request)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def main(arguments: list[str]) -> int:
    if arguments == ["rewards"]:
        from lfc.rewards import judging

        judging.main()
        return 0
    is_inference = arguments[:1] in (["generate"], ["eval"])
    try:
        if is_inference:
            infer(arguments[0], json.loads(arguments[1]))
            return 0
        interrupt_on_signals()
        status, output = 0, run(arguments)
    except InputError as error:
        status, output = 2, str(error)
    except ModuleNotFoundError as error:
        status, output = 2, str(missing_package(error, "requirements.txt"))
    except OSError as error:
        status, output = 1, str(error)
    except KeyboardInterrupt:
        status, output = 1, "interrupted"
    if is_inference:
        note(output)
        return status
    try:
        sys.stdout.buffer.write(os.fsencode(output))
    except UnicodeEncodeError:  # text from the data, which the locale cannot write
        sys.stdout.buffer.write(output.encode(errors="backslashreplace"))
    if status:
        sys.stdout.flush()
        os._exit(status)  # with no wait for the threads of a pool or a download
    return status
