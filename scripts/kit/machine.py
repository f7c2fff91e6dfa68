"""What the machine has."""

import importlib.util
import os
import platform
import shutil
import subprocess

from kit import Record


def ask_gpus(field: str) -> list[str]:
    """An answer for each GPU; none without nvidia-smi. Memory is in MiB."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()


def gpu_mib(kind: str) -> int | None:
    """The `free` or `total` memory of the GPU that a rank alone takes."""
    answers = ask_gpus(f"memory.{kind}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
    index = int(visible) if visible.isdigit() and int(visible) < len(answers) else 0
    return int(answers[index]) if answers and answers[index].strip().isdigit() else None


def find_sanitizer() -> str | None:
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(f"{each}/bin" for each in toolkits if each)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def installed_peers() -> list[str]:
    needs = {"torch-compile": ["torch", "transformers", "yaml"], "jax": ["jax", "yaml"]}
    needs["trl"] = [*needs["torch-compile"], "trl", "peft", "datasets"]
    needs["trl-liger"] = [*needs["trl"], "liger_kernel"]
    return [peer for peer, modules in needs.items() if all(map(importlib.util.find_spec, modules))]


def describe_machine() -> Record:
    return {
        "gpus": ask_gpus("name,memory.total,driver_version"),
        "system": platform.platform(),
        "processors": len(os.sched_getaffinity(0)),
        "sanitizer": find_sanitizer(),
        "peers": installed_peers(),
    }
