"""What the `lfc` program asks of the front end. A trace that is in the cache loads no PyTorch."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from lfc import InputError, errors_at, note
from lfc.frontend.cache import PACKAGES, is_current, loss_entry, model_entry, store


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


def trace_model(request: dict[str, Any]) -> str:
    config, folder = json.loads(request["config"]), Path(request["folder"])
    code = folder if request["trusted"] else None
    if code and code.match("models--*/snapshots/*"):
        from lfc import hub

        hub.fetch_code(code.parents[1].name.removeprefix("models--").replace("--", "/"), code.name)
    entry = model_entry(Path(request["cache"]), config, code)
    if not is_current(entry):
        note("importing the model from PyTorch, and checking it")
        # The user's code may print.
        with errors_at(f"cannot import {folder}"), contextlib.redirect_stdout(sys.stderr):
            from lfc.frontend.importing import checked_model
            from lfc.frontend.skeleton import Source

            store(entry, checked_model(Source(config, code), Path(request["program"])))
    return entry.read_text()


def trace_loss(request: dict[str, Any]) -> str:
    """Its file may import others, so it is traced each time, and only its check is kept."""
    file, name, vocabulary = Path(request["file"]), request["name"], request["vocabulary"]
    with errors_at(f"loss is {file}:{name}"), contextlib.redirect_stdout(sys.stderr):
        from lfc.frontend.importing import check_loss, traced_loss

        loss, trace = traced_loss(file, name, vocabulary)
        if not is_current(entry := loss_entry(Path(request["cache"]), trace)):
            note("checking the loss against PyTorch")
            setting = "loss=" + json.dumps(
                f"{file}:{name}".replace("${", "$${"), ensure_ascii=False
            )
            check_loss(loss, trace, vocabulary, Path(request["program"]), setting)
            store(entry, trace)
    return json.dumps(trace)
