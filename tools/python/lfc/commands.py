"""The commands that the `lfc` program calls.

Standard output carries the result, or with a status other than 0 the error's message. A library is
imported only by the command that needs it, which keeps each start short.
"""

import os
import sys
from pathlib import Path

from lfc import InputError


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
        case ["tokenize", model, prefix]:
            from lfc import tokenization

            names = sys.stdin.buffer.read().split(b"\0")[:-1]
            files = [Path(os.fsdecode(name)) for name in names]
            count = tokenization.tokenize_files(files, Path(model), Path(prefix))
            print(f"{count:,} tokens", file=sys.stderr)
        case _:
            raise InputError(f"lfc's Python package has no command {arguments}; rebuild lfc")
    return ""


def main(arguments: list[str]) -> int:
    try:
        status, output = 0, run(arguments)
    except InputError as error:
        status, output = 2, str(error)
    except ModuleNotFoundError as error:
        status = 2
        output = (
            f"{sys.executable} has no package {error.name}; run scripts/setup.sh, or set "
            "LFC_PYTHON to a Python that has huggingface_hub, tokenizers and numpy"
        )
    except OSError as error:
        status, output = 1, str(error)
    except KeyboardInterrupt:
        status, output = 1, "interrupted"
    sys.stdout.buffer.write(os.fsencode(output))
    return status
