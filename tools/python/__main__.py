"""The `lfc` program starts this folder, which puts the package on Python's path."""

import sys

from lfc.commands import main

sys.exit(main(sys.argv[1:]))
