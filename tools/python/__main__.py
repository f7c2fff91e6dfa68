"""The `lfc` program starts this folder, which puts the package on Python's path."""

import sys

from lfc import commands

# transformers loads PyTorch wherever it is installed, which takes seconds that no tokenizer needs.
if sys.argv[1:2] in (["prepare"], ["show"], ["stop-ids"], ["token-ids"], ["generate"], ["rewards"]):
    sys.modules["torch"] = None  # type: ignore[assignment]

sys.exit(commands.main(sys.argv[1:]))
