"""Trains a small model for a step with lfc, and compares it with PyTorch's own, unhooked.

AdamW's first step with a very large epsilon is a multiple of the gradient. So the checkpoint gives
the gradients, by way of transformers' own loading.
"""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from lfc.data.token_files import TokenWriter, publish
from lfc.frontend import UnsupportedError
from lfc.frontend.losses import Loss
from lfc.frontend.probing import probing_replaced_code

ROWS, LENGTH = 2, 40
EPSILON, STEP = 1e6, 16
# Of a tensor's gradient, of all gradients, and of a log-probability or a loss.
OF_TENSOR, OF_ALL, OF_SCORE = 5e-3, 2e-5, 2e-3


def scramble(model: torch.nn.Module) -> None:
    """No weight keeps its initial value, as a zero bias or a unit scale would hide a difference."""
    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.requires_grad or ("bias" in name and tensor.is_floating_point()):
                size = 0.5 / tensor.shape[-1] ** 0.5 if tensor.dim() > 1 else 0.1
                tensor += min(size, 0.1) * torch.randn_like(tensor)


def _require_close(what: str, error: float, allowed: float) -> None:
    if not error <= allowed:
        raise UnsupportedError(
            f"on a small copy, lfc's {what} differs from PyTorch's by {error:.3g}, where rounding "
            f"explains {allowed:.3g}; so this does something that lfc does not see"
        )


@dataclass
class Check:
    program: Path  # lfc
    folder: Path  # which has the model in `model`, and the compiler's cache in `cache`
    model: Any
    vocabulary: int
    settings: list[str]

    def __post_init__(self) -> None:
        self.stream = torch.randint(self.vocabulary, (ROWS * LENGTH + 1,))
        self.rows = self.stream.unfold(0, LENGTH + 1, LENGTH)

    def run(self, program: Path, *arguments: Any, given: str = "") -> str:
        # A launcher's variables would make the child a rank of the user's job.
        kept = ("PATH", "HOME", "LD_LIBRARY_PATH", "TMPDIR", "LFC_PYTHON", "HF_", "PYTHON", "XDG_")
        environment = {name: x for name, x in os.environ.items() if name.startswith(kept)}
        done = subprocess.run(
            [program, *map(str, arguments)],
            cwd=self.folder,
            env=environment | {"LFC_CACHE": str(self.folder / "cache")},
            input=given,
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            reason = done.stderr.strip().rpartition("error: ")[2]
            raise UnsupportedError(f"lfc cannot run a small copy of it: {reason}")
        return done.stdout

    def logits(self) -> torch.Tensor:
        return self.model(input_ids=self.rows[:, :-1], use_cache=False, return_dict=True).logits

    def compare_gradients(self, *settings: str, loss: Loss | None = None) -> None:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        with TokenWriter(self.folder / "tokens", np.int32) as writer:
            writer.add_documents([self.stream.numpy()])
            publish([writer])
        optimizer = {"lr": EPSILON * STEP, "eps": EPSILON, "schedule": "constant"}
        recipe = {"model": "./model", "output": "out", "target": "cpu", "precision": "f32"}
        recipe |= {"seq_length": LENGTH, "global_batch_size": ROWS, "micro_batch_size": ROWS}  # type: ignore[dict-item]
        more = {"steps": 1, "data": {"path": "tokens", "shuffle": False}, "recompute": "none"}
        more["optimizer"] = optimizer | {"weight_decay": 0, "clip_grad_norm": "none"}
        more["moe"] = {"balance_loss": 0, "bias_update_rate": 0}
        (self.folder / "recipe.yaml").write_text(json.dumps(recipe | more))
        self.run(self.program, "train", "recipe.yaml", *self.settings, *settings)

        self.model.train().zero_grad()
        held = {name: x.clone() for name, x in self.model.state_dict().items()}
        with probing_replaced_code(self.model):
            logits, targets = self.logits().flatten(0, 1), self.rows[:, 1:].flatten()
        for name, tensor in self.model.state_dict().items():
            if not torch.equal(tensor, held[name]):
                raise UnsupportedError(
                    f"the model changes its own {name} as it runs, and lfc cannot"
                )
        expected = loss(logits, targets).mean() if loss else F.cross_entropy(logits, targets)
        expected.backward()
        found = json.loads((self.folder / "out/metrics.jsonl").read_text())["loss"]
        _require_close("loss", abs(found - expected.item()), OF_SCORE * max(1, abs(found)) / 10)

        trained = type(self.model).from_pretrained(self.folder / "out/final", dtype=torch.float32)
        after, before = dict(trained.named_parameters()), dict(self.model.named_parameters())
        gradients = {
            n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in before.items()
        }
        whole = torch.stack([x.norm() for x in gradients.values()]).norm()
        for name, gradient in gradients.items():
            error = ((before[name] - after[name]) / STEP - gradient).norm()
            allowed = (
                OF_TENSOR * gradient.norm() + OF_ALL * whole + 1e-7 * before[name].norm() / STEP
            )
            _require_close(f"gradient of {name}", error.item(), allowed.item())

    def compare_predictions(self) -> None:
        """As in generating, so through the KV cache, and against the model's evaluation mode."""
        flags = ["--batch", ROWS, "--length", LENGTH + 1, "--compile-to", "scorer.lfc"]
        self.run(
            self.program,
            "generate",
            "./model",
            "target=cpu",
            "precision=f32",
            *self.settings,
            *flags,
        )
        request = json.dumps({"score": self.rows.tolist(), "from": [1] * ROWS})
        replies = self.run(
            self.program.with_name("lfc-run"),
            "scorer.lfc",
            "--serve",
            "model=./model",
            given=request,
        )
        found = torch.tensor(json.loads(replies.splitlines()[-1])["log_probabilities"])
        self.model.eval()
        with torch.no_grad():
            expected = self.logits().log_softmax(-1).gather(-1, self.rows[:, 1:, None])[..., 0]
        _require_close(
            "log-probability of a token", (found - expected).abs().max().item(), OF_SCORE
        )
