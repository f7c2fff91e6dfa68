"""A Megatron checkpoint as either format's reader gives it, and the names that both use."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lfc import InputError
from lfc.megatron.argument_reading import Arguments
from lfc.megatron.pickles import Record
from lfc.megatron.tensors import Tensor
from lfc.megatron.weights import FINAL_NORM, Key

# Transformer Engine keeps a norm inside the linear layer that follows it.
FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}
# MindSpeed moves it out of the decoder where there is multi-token prediction.
MOVED_FINAL_NORM = "final_layernorm.weight"

_LAYER = re.compile(
    r"(?P<stack>decoder|mtp)\.layers\.(?:(?P<number>\d+)\.)?"
    r"(?:mtp_model_layer\.|transformer_layer\.)?(?P<name>.+)"
)
_MTP_NORM = re.compile(r"^mtp\.final_layernorms\.(\d+)\.")


@dataclass(frozen=True)
class Name:
    """A stored name, taken apart. `torch_dist` leaves the number out where it stacks layers."""

    within: str
    stack: str | None = None  # decoder, mtp, or outside both
    number: int | None = None


def parse_name(stored: str) -> Name:
    stored = re.sub(r"^(module\.)+", "", stored)
    stored = _MTP_NORM.sub(r"mtp.layers.\1.final_layernorm.", stored)
    if not (match := _LAYER.fullmatch(stored)):
        return Name(FINAL_NORM.name if stored == MOVED_FINAL_NORM else stored)
    name = match["name"]
    for own, fused in FUSED_NORMS.items():
        name = name.replace(fused, own)
    return Name(name, match["stack"], int(match["number"]) if match["number"] else None)


def is_weight(stored: str) -> bool:
    return "_extra_state" not in stored


@dataclass
class Checkpoint:
    folder: Path
    arguments: Arguments | None
    layers: int = 0
    mtp_layers: int = 0
    # What each tensor rank holds: a part, or a copy.
    shards: dict[Key, list[Tensor]] = field(default_factory=dict)
    # A stage that predicts further tokens has the embedding again.
    embedding_copies: list[list[Tensor]] = field(default_factory=list)
    has_optimizer: bool = False

    def add(self, key: Key, shards: list[Tensor]) -> None:
        if self.shards.setdefault(key, shards) is not shards:
            raise InputError(f"{self.folder} holds {key} twice; keep one save's files in it")


def saved_arguments(state: dict[Any, Any], file: Path) -> Arguments | None:
    saved = state.get("args")
    values = saved.state if isinstance(saved, Record) else saved
    return Arguments(values, str(file)) if isinstance(values, dict) else None
