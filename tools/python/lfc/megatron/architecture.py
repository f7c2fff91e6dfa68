"""What a model computes, in terms that belong to neither transformers nor Megatron.

Both sides are translated to these classes and from them. A translation is checked by translating it
back: whatever a side cannot say shows as a difference.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

MOST_LAYERS = 1024
MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Rope:
    theta: float
    interleaved: bool = False
    scaling: str = "default"  # or linear, llama3, yarn
    # The scaling's numbers, by transformers' names, with every default filled in.
    numbers: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Mla:
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    epsilon: float  # of the norms on the low-rank projections


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...]
    count: int
    top_k: int
    width: int
    shared_width: int = 0
    gates_shared: bool = False
    scoring: str = "softmax"  # or sigmoid
    renormalizes: bool = False
    scale: float = 1.0
    correction_bias: bool = False
    groups: int = 1
    kept_groups: int = 1
    scores_summed_in_group: int = 1
    aux_loss: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class Architecture:
    """The fields that are not compared matter only to training."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int  # 0 with latent attention
    intermediate: int  # 0 if every layer has experts
    vocabulary: int
    tied: bool
    norm: str  # RMSNorm or LayerNorm
    epsilon: float
    activation: str  # as transformers names it
    gated: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope: Rope | None
    learned_positions: int = 0
    qk_norm: bool = False
    window: int = 0
    sliding_layers: tuple[int, ...] = ()
    latent: Mla | None = None
    experts: Experts | None = None
    mtp_layers: int = field(default=0, compare=False)
    max_positions: int = field(default=0, compare=False)
    init_std: float = field(default=0.02, compare=False)
    attention_dropout: float = field(default=0.0, compare=False)
    hidden_dropout: float = field(default=0.0, compare=False)

    def has_experts(self, layer: int) -> bool:
        """A layer for multi-token prediction is like the last of the model's own."""
        return self.experts is not None and min(layer, self.layers - 1) in self.experts.layers


def _shown(value: object) -> object:
    return "present" if is_dataclass(value) else "absent" if value is None else value


def differences(first: Any, here: str, second: Any, there: str) -> Iterator[str]:
    """Each starts with its field's name. `here` and `there` say where the two come from."""
    for member in fields(first):
        name, one, other = member.name, getattr(first, member.name), getattr(second, member.name)
        if is_dataclass(one) and is_dataclass(other):
            yield from (f"{name}.{each}" for each in differences(one, here, other, there))
        elif member.compare and one != other:
            yield f"{name} is {_shown(one)} in {here}, but {_shown(other)} in {there}"
