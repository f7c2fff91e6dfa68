"""A model's parameters, under the names that `save_pretrained` gives them."""

import itertools
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from lfc.frontend import UnsupportedError
from lfc.frontend.composites import Composite
from lfc.frontend.skeleton import Skeleton
from lfc.frontend.trace import Node, Shape

# What older checkpoints hold beside their weights.
IGNORED_SUFFIXES = ["rotary_emb.inv_freq", ".attention.bias", ".attn.bias", ".masked_bias"]


@dataclass(frozen=True)
class Piece:
    """Some of the rows of a saved tensor."""

    name: str
    shape: Shape  # of all of that
    start: int
    rows: int


class Parameters:
    def __init__(self, skeleton: Skeleton, stacks: dict[str, int]) -> None:
        """`stacks` has the experts' parameters, each with how many matrices an expert has in it."""
        self.skeleton, self.composite = skeleton, Composite(skeleton)
        self.stacking = ""
        plain = {name: torch.empty(x.shape, device="meta") for name, x in skeleton.stored.items()}
        plain = {name: x for name, x in plain.items() if name not in stacks}
        saved = {id(x): name for name, x in self.composite.saved(plain).items()}
        self.names = {name: saved[id(x)] for name, x in plain.items() if id(x) in saved}
        self.pieces = self._pieces_of({n: x for n, x in plain.items() if n not in self.names})
        self.matrices = {name: self._matrices_of(name, parts) for name, parts in stacks.items()}

    def _pieces_of(self, tensors: dict[str, torch.Tensor]) -> dict[str, list[Piece]]:
        """For those that are split or joined as they are saved. It saves rows that have their own
        numbers in them."""
        rows = [(name, row) for name, x in tensors.items() for row in range(len(x))]
        numbers = torch.arange(len(rows)).split([len(x) for x in tensors.values()] or [0])
        probes = {
            name: own.reshape(-1, *[1] * (x.dim() - 1)).expand(-1, *[2] * (x.dim() - 1))
            for (name, x), own in zip(tensors.items(), numbers, strict=False)
        }
        found: dict[str, dict[int, Piece]] = {name: {} for name in tensors}
        for saved, probe in self.composite.saved(probes).items() if probes else ():
            matrix, start = probe.reshape(len(probe), -1), 0
            for name, run in itertools.groupby(matrix[:, 0].tolist(), lambda n: rows[n][0]):
                own = [rows[number][1] for number in run]
                is_whole = (
                    probe.shape[1:] == probes[name].shape[1:] and (matrix == matrix[:, :1]).all()
                )
                if not is_whole or own != list(range(own[0], own[0] + len(own))):
                    raise UnsupportedError(f"transformers saves {name} in a form that lfc does not")
                shape = (len(probe), *tensors[name].shape[1:])
                found[name][own[0]] = Piece(saved, shape, start, len(own))
                start += len(own)
        return {name: [own[row] for row in sorted(own)] for name, own in found.items()}

    def _matrices_of(self, name: str, parts: int) -> list[str]:
        """It saves a stack in which each matrix is filled with its own number."""
        count = len(self.skeleton.stored[name]) * parts
        probe = torch.arange(count).reshape(-1, parts, 1).repeat_interleave(2, 1).repeat(1, 1, 3)
        saved = self.composite.saved({name: probe})
        self.names[name] = self.composite.name_of(name)
        if len(saved) == count and all(x.shape == (2, 3) for x in saved.values()):
            return sorted(saved, key=lambda each: int(saved[each][0, 0]))
        (self.names[name], whole), *others = saved.items()
        if others or not torch.equal(whole, probe):
            raise UnsupportedError(f"transformers saves {name} in a form that lfc does not")
        self.stacking = "output_major"
        kinds = ["gate", "up"][2 - parts :] if "down" not in name.rpartition(".")[2] else ["down"]
        owner = self.composite.name_of(name).rpartition(".")[0]
        return [
            f"{owner}.{n}.expert_{kind}.weight" for n in range(count // parts) for kind in kinds
        ]

    def saved_name(self, name: str) -> str:
        """Of a tied tensor's second name too."""
        return self.names.get(name) or next(iter(self.composite.saved({name: torch.empty(0)})))

    def describe(self, name: str, axes: list[str] | None, is_trained: bool) -> list[dict[str, Any]]:
        """The saved tensors that a parameter lies in."""
        tensor, start = self.skeleton.stored[name], self.skeleton.starts[name]
        if not tensor.is_floating_point():
            raise UnsupportedError(f"{name} holds {tensor.dtype}, and lfc imports only floats")
        shape, matrices = list(tensor.shape), self.matrices.get(name, [])
        if matrices and axes and len(axes) == 4:
            parts = len(matrices) // shape[0]
            shape[1:2] = [parts, shape[1] // parts]
        reach = start.stddev * math.sqrt(3)
        common = {
            "axes": axes if axes and name in self.names else ["whole"] * len(shape),
            "is_trained": is_trained,
            "matrices": matrices,
            "mean": start.mean,
            "stddev": start.stddev,
            "bounds": [start.mean - reach, start.mean + reach] if start.is_uniform else [],
            "zero_row": start.zero_row,
        }
        if name in self.names:
            return [{"name": self.names[name], "shape": shape} | common]
        return [{"name": piece.name, "shape": piece.shape} | common for piece in self.pieces[name]]

    def read_as_saved(self, node: Node) -> None:
        """Makes a weight's node read what checkpoints hold."""
        if (name := node.attributes["name"]) in self.names:
            node.attributes = {"name": self.names[name]}
            return
        for piece in self.pieces[name]:
            whole = replace(node, inputs=[], shape=piece.shape, attributes={"name": piece.name})
            rows = {
                "shape": (piece.rows, *piece.shape[1:]),
                "attributes": {"dim": 0, "start": piece.start},
            }
            node.inputs.append(replace(whole, op="slice", inputs=[whole], **rows))  # type: ignore[arg-type]
        node.op, node.attributes = "concat", {"dim": 0}

    def facts(self, unused: set[str]) -> dict[str, Any]:
        model = self.skeleton.model
        renamed = {  # from within a name, so that adapters do not follow
            "=".join(x.removeprefix(model.base_model_prefix) for x in (self.saved_name(own), alias))
            for alias, own in self.composite.aliases.items()
        }
        renamed |= {f".={part}" for part in self.composite.wrappers()}
        for name, saved in self.names.items():
            loaded = self.composite.name_of(name)
            (old, _, old_leaf), (new, _, new_leaf) = saved.rpartition("."), loaded.rpartition(".")
            if saved != loaded:
                is_module = old_leaf == new_leaf == "weight"  # which adapters are named after
                renamed.add(f"{old}.={new}." if is_module else f"{saved}={loaded}")
        patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or []
        texts = [re.sub(r"^\^|^\(\^\|\\\.\)|\.\*$|\\", "", pattern) for pattern in patterns]
        spare = unused | self.composite.others | {x for x in texts if re.fullmatch(r"[\w.]+", x)}
        return {
            "base_prefix": f"{model.base_model_prefix}." if model.base_model_prefix else "",
            "renamed": sorted(renamed),
            "stacking": self.stacking,
            "ignored_suffixes": IGNORED_SUFFIXES,
            "spare_prefixes": sorted(spare),
        }
