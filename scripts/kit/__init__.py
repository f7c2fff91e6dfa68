"""What runs in a folder from scripts/pack_kit.py. It uses Python's standard library alone."""

from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parents[1]
LFC_RUN = KIT / "bin/lfc-run"

Record = dict[str, Any]
