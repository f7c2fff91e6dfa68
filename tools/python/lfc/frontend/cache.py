"""Traces that have passed their checks, in files that all they depend on names."""

import hashlib
import importlib.metadata
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PACKAGES = ("torch", "transformers")


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in parts)).hexdigest()[:32]


def code_digest(folder: Path | None) -> str | None:
    if not folder:
        return None
    files = sorted(folder.glob("*.py"))
    return _digest(part for file in files for part in (os.fsencode(file.name), file.read_bytes()))


def _entry(cache: Path, *given: Any) -> Path:
    versions = [importlib.metadata.version(name) for name in PACKAGES]
    key = json.dumps([versions, code_digest(Path(__file__).parent), *given], sort_keys=True)
    return cache / f"{_digest([key.encode()])}.json"


def model_entry(cache: Path, config: dict[str, Any], code: Path | None) -> Path:
    return _entry(cache, config, code_digest(code))


def loss_entry(cache: Path, trace: dict[str, Any]) -> Path:
    return _entry(cache, trace)


def digests_of(files: Iterable[str]) -> dict[str, str]:
    return {file: _digest([Path(file).read_bytes()]) for file in sorted(files)}


def is_current(entry: Path) -> bool:
    """A model may be made of files outside its folder, which are known only once it is traced."""
    try:
        sources = json.loads(entry.read_bytes()).get("sources", {})
        return bool(sources == digests_of(sources))
    except (OSError, ValueError):
        return False


def store(entry: Path, trace: dict[str, Any]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=entry.parent, delete=False) as draft:
        json.dump(trace, draft, allow_nan=False)
    Path(draft.name).replace(entry)
