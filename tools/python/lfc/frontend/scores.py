"""Attention that a model writes out itself: matmul, scale, transformers' mask, softmax, matmul."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from lfc.frontend import MixingError
from lfc.frontend.primitives import Call
from lfc.frontend.views import SEQUENCE, View
from lfc.frontend.whole_ops import Mask, attention_by_heads

UNCHANGING = ("alias", "clone", "contiguous", "slice", "to", "type_as", "_to_copy")


@dataclass(frozen=True)
class Scores:
    query: View
    key: View
    scale: float = 1
    mask: Mask | None = None
    is_normalized: bool = False
    dropout: float = 0

    def __str__(self) -> str:
        return "scores of queries with keys"


def begins_scores(name: str, operands: Any) -> Scores | None:
    if name != "matmul" or not all(isinstance(x, View) and len(x.dims) == 4 for x in operands):
        return None
    query, key = operands
    if query.dims[2] != (SEQUENCE,) or key.dims[3] != (SEQUENCE,):
        return None
    return Scores(query, key.with_dims([*key.dims[:2], key.dims[3], key.dims[2]]))


def continue_scores(call: Call, name: str, operands: Any) -> Any:
    """One of the operands is a `Mask` or `Scores`."""
    first, *others = operands
    if name in UNCHANGING and call.result.shape[-2:] == Mask.shape[-2:]:
        return first
    if not isinstance(first, Scores):
        raise MixingError
    if not first.is_normalized:
        other: Any = others[0] if others else None
        is_number = isinstance(other, int | float) or (
            torch.is_tensor(other) and other.numel() == 1
        )
        if name in ("mul", "div") and is_number:
            return replace(first, scale=first.scale * float(other) ** (1 if name == "mul" else -1))
        if name == "add" and isinstance(other, Mask) and not first.mask:
            return replace(first, mask=other)
        if name == "softmax" and other in (-1, 3) and first.mask:
            return replace(first, is_normalized=True)
    elif name == "dropout" and not first.dropout:
        return replace(first, dropout=others[0] * others[1])
    elif name == "matmul":
        settings = (first.scale, 0, first.dropout)
        return attention_by_heads(call, first.query, first.key, others[0], first.mask, *settings)
    raise MixingError
