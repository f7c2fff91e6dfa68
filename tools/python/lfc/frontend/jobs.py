"""What the `lfc` program asks of the front end. A trace that is in the cache loads no PyTorch."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lfc import InputError, errors_at, note

Trace = dict[str, Any]
PACKAGES = ("torch", "transformers")


def require_pytorch() -> None:
    """If lfc's own Python has none and the one on the PATH does, that one takes this job over."""
    if all(map(importlib.util.find_spec, PACKAGES)):
        return
    other = None if os.environ.get("LFC_PYTHON") else shutil.which("python3")
    probe = f"import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, {PACKAGES})))"
    if other and subprocess.run([other, "-P", "-c", probe], capture_output=True).returncode == 0:
        os.execve(other, [other, *sys.argv], os.environ | {"LFC_PYTHON": other})
    raise InputError(
        f"importing a model or a loss needs PyTorch, which {sys.executable} lacks; set LFC_PYTHON "
        f"to a Python that has it, or install it with\n"
        f"    {sys.executable} -m pip install 'torch>=2.10' transformers"
    )


def _digest(texts: Iterable[str | bytes]) -> str:
    parts = (hashlib.sha256(x if isinstance(x, bytes) else x.encode()).digest() for x in texts)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def _python_in(folder: Path) -> list[bytes]:
    return [file.name.encode() + b"\n" + file.read_bytes() for file in sorted(folder.glob("*.py"))]


def _entry(cache: Path, *given: str | bytes) -> Path:
    """All that a trace depends on names its file."""
    versions = [importlib.metadata.version(name) for name in PACKAGES]
    return cache / f"{_digest([*versions, *_python_in(Path(__file__).parent), *given])}.json"


def _store(entry: Path, trace: Trace) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=entry.parent, delete=False) as draft:
        json.dump(trace, draft, allow_nan=False)
    Path(draft.name).replace(entry)


def _cached(entry: Path, what: str, make: Callable[[], Trace]) -> str:
    if not entry.is_file():
        note(f"importing {what} from PyTorch, and checking it")
        with contextlib.redirect_stdout(sys.stderr):  # the user's code may print
            _store(entry, make())
    return entry.read_text()


def trace_model(request: dict[str, Any]) -> str:
    cache, config = Path(request["cache"]), json.loads(request["config"])
    code = Path(request["folder"]) if request["trusted"] else None
    if code and code.match("models--*/snapshots/*"):
        from lfc import hub

        hub.fetch_code(code.parents[1].name.removeprefix("models--").replace("--", "/"), code.name)
    sources = _python_in(code) if code else []

    def entry(folder: Path, own: Any) -> Path:
        return _entry(folder, json.dumps(own, sort_keys=True), *sources)

    def seed(root: Path, model: Path, trace: Trace) -> None:
        own = json.loads((model / "config.json").read_text())
        _store(entry(root / cache.name, own), trace | {"code": None})

    def make() -> Trace:
        from lfc.frontend.importing import checked_model

        trace = checked_model(config, code, Path(request["program"]), seed)
        return trace | {"code": _digest(sources) if code else None}

    with errors_at(f"cannot import {request['folder']}"):
        return _cached(entry(cache, config), "the model", make)


def trace_loss(request: dict[str, Any]) -> str:
    """Its file may import others, so the function is traced each time, and only its check is kept."""
    cache, file, name = Path(request["cache"]), Path(request["file"]), request["name"]
    with errors_at(f"loss is {file}:{name}"), contextlib.redirect_stdout(sys.stderr):
        from lfc.frontend.importing import check_loss, traced_loss

        loss, trace = traced_loss(file, name, request["vocabulary"])
        text = json.dumps(trace)
        if not (entry := _entry(cache, text)).is_file():
            note("checking the loss against PyTorch")
            program = Path(request["program"])
            setting = "loss=" + json.dumps(f"{file}:{name}")
            check_loss(
                loss,
                request["vocabulary"],
                program,
                setting,
                lambda root: _store(root / cache.name / entry.name, trace),
            )
            _store(entry, trace)
    return text
