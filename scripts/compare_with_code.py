#!/usr/bin/env python3
"""Trains a small model for three steps with lfc, and with its folder's own Python, and prints the
largest relative difference in the loss, in the gradient's norm and in a tensor's change.

The folder has a config.json with an auto_map, the Python that names, and weights as safetensors.
That Python is run, so it must be trusted. It may need an older transformers, on PYTHONPATH.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tools/python"))

STEPS, ROWS, LENGTH, CLIP = 3, 4, 32, 0.5
# Epsilon is large, so that an update follows its gradient's size and not only its sign.
ADAMW = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 0.1, "weight_decay": 0}
TOLERANCES = {"loss": 1e-4, "grad_norm": 1e-3, "change": 3e-3}
# Of a weight's own size: what storing it as f32 loses over a few steps.
ROUNDING = 3e-7

Metrics = list[dict[str, float]]


def weights_in(folder: Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def load_model(folder: Path) -> Any:
    """Not by `from_pretrained`, which asks for the packages of code that training never runs."""
    package = sys.modules["own"] = ModuleType("own")
    package.__path__ = [str(folder)]
    config = json.loads((folder / "config.json").read_text())

    def class_for(key: str) -> Any:
        module, name = config["auto_map"][key].rpartition("--")[2].rsplit(".", 1)
        return getattr(importlib.import_module(f"own.{module}"), name)

    settings = class_for("AutoConfig")(**config, attn_implementation="eager")
    model = class_for("AutoModelForCausalLM")(settings).float()
    missing, unexpected = model.load_state_dict(weights_in(folder), strict=False)
    if wrong := [*unexpected, *set(missing) & set(dict(model.named_parameters()))]:
        sys.exit(f"the files and the code disagree on {', '.join(wrong)}")
    return model.train()


def train_in_pytorch(model: Any, tokens: Any) -> Metrics:
    import torch

    optimizer, metrics = torch.optim.AdamW(model.parameters(), **ADAMW), []
    for rows in tokens.unfold(0, LENGTH + 1, LENGTH).split(ROWS):
        for weight in model.parameters():  # an expert that no token chose still has its momentum
            weight.grad = torch.zeros_like(weight)
        logits = model(input_ids=rows[:, :-1], use_cache=False, return_dict=True).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        metrics.append({"loss": loss.item(), "grad_norm": norm.item()})
    return metrics


def train_in_lfc(folder: Path, tokens: Any, settings: list[str]) -> tuple[Metrics, dict[str, Any]]:
    import numpy as np

    from lfc.data.token_files import TokenWriter, publish

    recipe: dict[str, Any] = {"model": str(folder), "target": "cpu", "precision": "f32"}
    recipe |= {"seq_length": LENGTH, "global_batch_size": ROWS, "steps": STEPS, "output": "out"}
    recipe["data"] = {"path": "tokens", "shuffle": False}
    recipe["optimizer"] = ADAMW | {"clip_grad_norm": CLIP, "schedule": "constant"}
    recipe["moe"] = {"balance_loss": 0, "bias_update_rate": 0}
    program = Path(os.environ.get("LFC_BIN", ROOT / "build/bin")).resolve() / "lfc"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        with TokenWriter(scratch / "tokens", np.int32) as writer:
            writer.add_documents([tokens.numpy()])
            publish([writer])
        (scratch / "recipe.yaml").write_text(json.dumps(recipe))
        command = [str(program), "train", "recipe.yaml", *settings]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr.strip())
        lines = (scratch / "out/metrics.jsonl").read_text().splitlines()
        return list(map(json.loads, lines)), weights_in(scratch / "out/final")


def differences(folder: Path, settings: list[str]) -> dict[str, float]:
    import torch

    model, initial = load_model(folder), weights_in(folder)
    torch.manual_seed(0)
    tokens = torch.randint(len(model.get_input_embeddings().weight), (STEPS * ROWS * LENGTH + 1,))
    tokens[::5] = model.config.pad_token_id or 0
    found, trained = train_in_lfc(folder, tokens, settings)
    expected = train_in_pytorch(model, tokens)

    def of_change(name: str) -> float:
        wanted, start = model.state_dict()[name], initial[name]
        floor = ROUNDING * start.norm() / TOLERANCES["change"] + 1e-12
        return float((trained[name] - wanted).norm() / ((wanted - start).norm() + floor))

    errors = {
        key: [abs(a[key] / b[key] - 1) for a, b in zip(found, expected, strict=True)]
        for key in ("loss", "grad_norm")
    } | {"change": list(map(of_change, initial))}
    return {key: torch.tensor(each).max().item() for key, each in errors.items()}  # keeps a NaN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for lfc's recipe")
    arguments = parser.parse_args()
    found = differences(arguments.folder.resolve(), arguments.settings)
    print(", ".join(f"{key} {value:.1e}" for key, value in found.items()))
    return not all(found[key] <= allowed for key, allowed in TOLERANCES.items())


if __name__ == "__main__":
    sys.exit(main())
