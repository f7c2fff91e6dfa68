"""The `lfc` program starts this folder, which puts the package on Python's path."""

import sys

from lfc import commands, inference

# transformers loads PyTorch wherever it is installed, which takes seconds that no tokenizer needs.
if sys.argv[1:2] in (["prepare"], ["show"], ["stop-ids"], ["token-ids"], ["generate"]):
    sys.modules["torch"] = None  # type: ignore[assignment]

match sys.argv[1:]:
    case ["generate" | "eval" as command, request]:
        sys.exit(inference.main(command, request))
    case arguments:
        sys.exit(commands.main(arguments))
