"""A model's weights under transformers' names and under Megatron's.

The two sides fuse matrices differently, so each is described in terms of the same *pieces*, such
as a layer's queries. Converting is splitting one side's weights into pieces, and joining those as
the other side does. A piece is a vector, or a matrix of [outputs, inputs].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lfc.megatron.architecture import Architecture, Experts, Mla
from lfc.megatron.tensors import Array, Shape

ROWS, COLUMNS = 0, 1


@dataclass(frozen=True)
class Piece:
    name: str
    shape: Shape


@dataclass(frozen=True)
class Fusion:
    """The pieces' rows, dealt into `groups`: the first share of each piece, then the second, …"""

    pieces: tuple[Piece, ...]
    groups: int = 1

    @property
    def shape(self) -> Shape:
        return (sum(piece.shape[0] for piece in self.pieces), *self.pieces[0].shape[1:])

    def join(self, pieces: Sequence[Array]) -> Array:
        if len(pieces) == 1:
            return pieces[0]
        shares = [piece.reshape(self.groups, -1, *piece.shape[1:]) for piece in pieces]
        return np.concatenate(shares, 1).reshape(self.shape)

    def take(self, whole: Array, piece: Piece) -> Array:
        edges = [0, *accumulate(each.shape[0] // self.groups for each in self.pieces)]
        at = self.pieces.index(piece)
        shares = whole.reshape(self.groups, -1, *whole.shape[1:])
        return shares[:, edges[at] : edges[at + 1]].reshape(piece.shape)


class Key(NamedTuple):
    """Megatron's name under its local layer spec, less what depends on the layout.

    Layers for multi-token prediction are numbered on from the model's own.
    """

    name: str
    layer: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        layer = "" if self.layer is None else f" of layer {self.layer}"
        return self.name + layer + ("" if self.expert is None else f", expert {self.expert}")


EMBEDDING = Key("embedding.word_embeddings.weight")
FINAL_NORM = Key("decoder.final_layernorm.weight")
HEAD = Key("output_layer.weight")


@dataclass(frozen=True)
class MegatronWeight:
    key: Key
    fusion: Fusion
    partition_dim: int | None = None  # the axis that tensor ranks share
    is_gated: bool = False

    def fusion_over(self, ranks: int) -> Fusion:
        """Of the ranks' shards side by side. Each has its own gate rows, and then its up rows."""
        return replace(self.fusion, groups=ranks) if self.is_gated else self.fusion


@dataclass(frozen=True)
class HfWeight:
    name: str
    fusion: Fusion
    is_transposed: bool = False
    is_copy: bool = False  # of another weight, which Megatron stores once

    @property
    def shape(self) -> Shape:
        return self.fusion.shape[:: -1 if self.is_transposed else 1]


Weight = MegatronWeight | HfWeight


@dataclass(frozen=True)
class _Scope:
    """Describes the weights of one layer or expert, or those outside the layers."""

    model: Architecture
    family: str
    # MindSpeed joins latent attention's first two matrices, and may split the next two.
    joins_down: bool
    splits_up: bool
    prefix: str = ""  # of transformers' names
    layer: int | None = None
    expert: int | None = None

    def piece(self, name: str, *shape: int) -> Piece:
        return Piece(self.prefix + name, shape)

    def in_megatron(
        self, name: str, pieces: Sequence[Piece], partition_dim: int | None = None, groups: int = 1
    ) -> MegatronWeight:
        is_gated = len(pieces) == 2 and "linear_fc1" in name
        key = Key(name, self.layer, self.expert)
        return MegatronWeight(key, Fusion(tuple(pieces), groups), partition_dim, is_gated)

    def in_hf(self, name: str, pieces: Sequence[Piece], groups: int = 1) -> HfWeight:
        is_transposed = self.family == "gpt2" and self.layer is not None
        return HfWeight(self.prefix + name, Fusion(tuple(pieces), groups), is_transposed)

    def plain(
        self, name: str, hf_name: str, shape: Shape, partition_dim: int | None = None
    ) -> list[Weight]:
        pieces = [self.piece(hf_name, *shape)]
        return [self.in_megatron(name, pieces, partition_dim), self.in_hf(hf_name, pieces)]

    def norm(self, name: str, hf_name: str, size: int) -> Iterator[Weight]:
        for end in _endings(self.model.norm == "LayerNorm"):
            yield from self.plain(name + end, hf_name + end, (size,))

    def column_parallel(
        self, name: str, rows: dict[str, int], biased: bool, groups: int = 1
    ) -> Iterator[Weight]:
        """Linear layers on the residual stream, which Megatron fuses."""
        for end in _endings(biased):
            columns = [self.model.hidden] if end == ".weight" else []
            pieces = [self.piece(part + end, count, *columns) for part, count in rows.items()]
            yield self.in_megatron(name + end, pieces, ROWS, groups)
            if self.family == "gpt2" and len(pieces) == 3:
                yield self.in_hf("attn.c_attn" + end, pieces)
            else:
                for part, piece in zip(rows, pieces, strict=True):
                    yield self.in_hf(part + end, [piece])

    def row_parallel(self, name: str, hf_name: str, inputs: int, biased: bool) -> Iterator[Weight]:
        hidden = self.model.hidden
        yield from self.plain(f"{name}.weight", f"{hf_name}.weight", (hidden, inputs), COLUMNS)
        if biased:
            yield from self.plain(f"{name}.bias", f"{hf_name}.bias", (hidden,))

    def mlp(self, name: str, hf_names: Sequence[str], width: int) -> Iterator[Weight]:
        rows = dict.fromkeys(hf_names[:-1], width)
        yield from self.column_parallel(f"{name}.linear_fc1", rows, self.model.mlp_bias)
        yield from self.row_parallel(f"{name}.linear_fc2", hf_names[-1], width, self.model.mlp_bias)


def _endings(biased: bool) -> list[str]:
    return [".weight", ".bias"] if biased else [".weight"]


def _gated(module: str) -> list[str]:
    return [f"{module}.{part}_proj" for part in ("gate", "up", "down")]


def _attention(scope: _Scope) -> Iterator[Weight]:
    model = scope.model
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    rows = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    yield from scope.column_parallel(
        "self_attention.linear_qkv", rows, model.qkv_bias, model.kv_heads
    )
    output = "attn.c_proj" if scope.family == "gpt2" else "self_attn.o_proj"
    yield from scope.row_parallel("self_attention.linear_proj", output, queries, model.output_bias)
    for part in "qk" if model.qk_norm else "":
        name = f"self_attention.{part}_layernorm"
        yield from scope.norm(name, f"self_attn.{part}_norm", model.head_dim)


def _latent_attention(scope: _Scope, latent: Mla) -> Iterator[Weight]:
    heads, hidden = scope.model.heads, scope.model.hidden

    def up(name: str, hf_name: str, sizes: dict[str, int], inputs: int) -> Iterator[Weight]:
        pieces = [scope.piece(part, heads * size, inputs) for part, size in sizes.items()]
        yield scope.in_hf(f"self_attn.{hf_name}.weight", pieces, heads)
        if scope.splits_up:
            for part, piece in zip(sizes, pieces, strict=True):
                yield scope.in_megatron(f"self_attention.{part}.weight", [piece], ROWS)
        else:
            yield scope.in_megatron(f"self_attention.{name}.weight", pieces, ROWS, heads)

    rank, kv_rank = latent.q_lora_rank, latent.kv_lora_rank
    nope, rope = latent.qk_nope_head_dim, latent.qk_rope_head_dim
    query = ("linear_q_down_proj", "q_a_proj", rank) if rank else None
    pieces = []
    for name, hf_name, rows in (
        query or ("linear_q_proj", "q_proj", heads * (nope + rope)),
        ("linear_kv_down_proj", "kv_a_proj_with_mqa", kv_rank + rope),
    ):
        pieces.append(scope.piece(hf_name, rows, hidden))
        yield scope.in_hf(f"self_attn.{hf_name}.weight", pieces[-1:])
        if not scope.joins_down:
            yield scope.in_megatron(f"self_attention.{name}.weight", pieces[-1:], ROWS)
    if scope.joins_down:
        yield scope.in_megatron("self_attention.linear_qkv.weight", pieces)

    if rank:
        yield from scope.norm("self_attention.q_layernorm", "self_attn.q_a_layernorm", rank)
        sizes = {"linear_qk_nope": nope, "linear_qk_rope": rope}
        yield from up("linear_q_up_proj", "q_b_proj", sizes, rank)
    yield from scope.norm("self_attention.kv_layernorm", "self_attn.kv_a_layernorm", kv_rank)
    sizes = {"linear_kv_nope": nope, "linear_v": latent.v_head_dim}
    yield from up("linear_kv_up_proj", "kv_b_proj", sizes, kv_rank)
    inputs = heads * latent.v_head_dim
    yield from scope.row_parallel("self_attention.linear_proj", "self_attn.o_proj", inputs, False)


def _experts(scope: _Scope, experts: Experts) -> Iterator[Weight]:
    family, hidden = scope.family, scope.model.hidden
    module = "block_sparse_moe" if family == "mixtral" else "mlp"
    yield from scope.plain("mlp.router.weight", f"{module}.gate.weight", (experts.count, hidden))
    if experts.correction_bias:
        name = "mlp.gate.e_score_correction_bias"
        yield from scope.plain("mlp.router.expert_bias", name, (experts.count,))
    for expert in range(experts.count):
        own = f"{module}.experts.{expert}"
        names = [f"{own}.w{n}" for n in (1, 3, 2)] if family == "mixtral" else _gated(own)
        yield from replace(scope, expert=expert).mlp("mlp.experts", names, experts.width)
    if experts.shared_width:
        shared = "mlp.shared_expert" if family == "qwen2_moe" else "mlp.shared_experts"
        yield from scope.mlp("mlp.shared_experts", _gated(shared), experts.shared_width)
    if experts.gates_shared:
        name = "mlp.shared_expert_gate.weight"
        yield from scope.plain("mlp.shared_experts.gate_weight", name, (1, hidden))


def _layer(scope: _Scope, has_experts: bool) -> Iterator[Weight]:
    model, is_gpt2 = scope.model, scope.family == "gpt2"
    norms = ("ln_1", "ln_2") if is_gpt2 else ("input_layernorm", "post_attention_layernorm")
    yield from scope.norm("input_layernorm", norms[0], model.hidden)
    yield from _latent_attention(scope, model.latent) if model.latent else _attention(scope)
    yield from scope.norm("pre_mlp_layernorm", norms[1], model.hidden)
    if model.experts and has_experts:
        yield from _experts(scope, model.experts)
    else:
        names = ["mlp.c_fc", "mlp.c_proj"] if is_gpt2 else _gated("mlp")
        yield from scope.mlp("mlp", names, model.intermediate)


def _mtp(scope: _Scope, embedding: Piece, head: Piece) -> Iterator[Weight]:
    hidden = scope.model.hidden
    yield from scope.norm("enorm", "enorm", hidden)
    yield from scope.norm("hnorm", "hnorm", hidden)
    yield from scope.plain("eh_proj.weight", "eh_proj.weight", (hidden, 2 * hidden), ROWS)
    yield from scope.norm("final_layernorm", "shared_head.norm", hidden)
    yield replace(scope.in_hf("embed_tokens.weight", [embedding]), is_copy=True)
    yield replace(scope.in_hf("shared_head.head.weight", [head]), is_copy=True)


def _model(outer: _Scope) -> Iterator[Weight]:
    model = outer.model
    base, words, layers, norm = "model", "embed_tokens", "layers", "norm"
    if outer.family == "gpt2":
        base, words, layers, norm = "transformer", "wte", "h", "ln_f"
    table = (model.vocabulary, model.hidden)
    ends = outer.plain(EMBEDDING.name, f"{base}.{words}.weight", table, ROWS)
    if not model.tied:
        ends += outer.plain(HEAD.name, "lm_head.weight", table, ROWS)
    yield from ends
    if model.learned_positions:
        shape = (model.learned_positions, model.hidden)
        yield from outer.plain("embedding.position_embeddings.weight", f"{base}.wpe.weight", shape)
    yield from outer.norm("decoder.final_layernorm", f"{base}.{norm}", model.hidden)
    for layer in range(model.layers + model.mtp_layers):
        scope = replace(outer, prefix=f"{base}.{layers}.{layer}.", layer=layer)
        yield from _layer(scope, model.has_experts(layer))
        if layer >= model.layers:
            yield from _mtp(scope, ends[0].fusion.pieces[0], ends[-1].fusion.pieces[0])


def describe_weights(
    model: Architecture, family: str, joins_down: bool, splits_up: bool = False
) -> tuple[list[MegatronWeight], list[HfWeight]]:
    weights = list(_model(_Scope(model, family, joins_down, splits_up)))
    return (
        [weight for weight in weights if isinstance(weight, MegatronWeight)],
        [weight for weight in weights if isinstance(weight, HfWeight)],
    )
