"""Runs `lfc generate` and `lfc eval`, which have the user's own standard input and output."""

import io
import json
import os
import sys

from lfc import InputError, missing_package, note
from lfc.generate.server import ServerError, ServerRefusal


def main(command: str, request: str) -> int:
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(encoding="utf-8")
    try:
        if command == "generate":
            from lfc.generate.generation import main as run
        else:
            from lfc.eval.evaluation import main as run
        run(json.loads(request))
        sys.stdout.flush()
    except ServerRefusal as refusal:
        return refusal.status
    except ModuleNotFoundError as error:
        note(str(missing_package(error, "requirements.txt")))
        return 2
    except InputError as error:
        note(str(error))
        return 2
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ServerError, OSError) as error:
        note(str(error))
        return 1
    except KeyboardInterrupt:
        note("interrupted")
        return 1
    return 0
