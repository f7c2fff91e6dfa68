"""Splits a Hugging Face folder's tensors into the files of Megatron's `torch` format."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from lfc.megatron.architecture import Architecture
from lfc.megatron.checkpoint import FUSED_NORMS, MOVED_FINAL_NORM
from lfc.megatron.layout import Layout
from lfc.megatron.rank_files import RANK_FILE
from lfc.megatron.settings import Values
from lfc.megatron.tensors import BF16, F32, Array
from lfc.megatron.torch_archives import Writer
from lfc.megatron.weights import EMBEDDING, FINAL_NORM, HEAD, Key, MegatronWeight, Piece

NamedShards = Iterator[tuple[str, list[Array]]]

_AROUND_MTP_BLOCK = ("enorm.", "hnorm.", "eh_proj.", "final_layernorm.")


def _padded(table: Array, rows: int) -> Array:
    """Megatron's softmax counts the padding too. Unlike zeros, a mean row never outscores all."""
    if rows == len(table):
        return table
    step = 1024
    total = sum(table[at : at + step].astype(F32).sum(0) for at in range(0, len(table), step))
    mean = np.asarray(total / len(table), F32)
    if table.dtype == BF16:  # rounded towards zero
        mean = (mean.view(np.uint32) & 0xFFFF0000).view(F32)
    mean = mean.astype(table.dtype)
    return np.concatenate([table, np.broadcast_to(mean, (rows - len(table), len(mean)))])


class Splitter:
    def __init__(
        self,
        model: Architecture,
        layout: Layout,
        weights: list[MegatronWeight],
        read_piece: Callable[[Piece], Array],
    ) -> None:
        self._model, self._layout, self._read_piece = model, layout, read_piece
        self._by_layer: dict[int | None, list[MegatronWeight]] = defaultdict(list)
        for weight in weights:
            self._by_layer[weight.key.layer].append(weight)
        self._local_experts = model.experts.count // layout.ep if model.experts else 1

    def _shards(self, weight: MegatronWeight) -> list[Array]:
        """Tensor rank n takes the one at n modulo their count."""
        layout, key = self._layout, weight.key
        count = layout.tp if key.expert is None else layout.expert_tp
        is_replicated = layout.spec == "te" and key.name.endswith("down_proj.weight")
        if weight.partition_dim is None or is_replicated:
            count = 1
        whole = weight.fusion_over(count).join([*map(self._read_piece, weight.fusion.pieces)])
        if key in (EMBEDDING, HEAD):
            whole = _padded(whole, layout.padded_vocabulary)
        return np.split(whole, count, weight.partition_dim or 0)

    def _name_in_block(self, key: Key) -> str:
        assert key.layer is not None
        if key.expert is not None:
            number, name = key.expert % self._local_experts, key.name.removeprefix("mlp.experts.")
            if self._layout.grouped_experts:
                return f"{key.name}{number}"
            return f"mlp.experts.local_experts.{number}.{name}"
        is_latent = self._model.latent is not None
        fuses = {
            "input_layernorm.": not is_latent,
            "pre_mlp_layernorm.": not self._model.has_experts(key.layer),
        }
        for own, fused in FUSED_NORMS.items() if self._layout.spec == "te" else ():
            if key.name.startswith(own) and fuses.get(own, is_latent):
                return key.name.replace(own, fused)
        return key.name

    def _name(self, key: Key, number: int, block: str) -> str:
        """`block` is the name of the layer's attention and MLP together."""
        if key.name.startswith("final_layernorm.") and self._layout.spec == "mindspeed":
            return f"mtp.final_layernorms.{number}.weight"
        if key.name.startswith(_AROUND_MTP_BLOCK):
            return f"mtp.layers.{number}.{key.name}"
        return block + self._name_in_block(key)

    def _packed(self, weights: list[MegatronWeight], is_first: bool) -> list[Array]:
        """[experts, inputs, outputs], saved under the shape of one wide or tall matrix."""
        shape = (self._model.hidden, -1) if is_first else (-1, self._model.hidden)
        return [
            np.stack([matrix.T for matrix in matrices]).reshape(shape)
            for matrices in zip(*map(self._shards, weights), strict=True)
        ]

    def _layer(self, layer: int, number: int, expert_rank: int) -> NamedShards:
        block = f"decoder.layers.{number}."
        if layer >= self._model.layers:
            inner = "transformer_layer" if self._layout.spec == "mindspeed" else "mtp_model_layer"
            block = f"mtp.layers.{number}.{inner}."
        packs = self._layout.grouped_experts and self._layout.spec != "te"
        packed: dict[bool, list[MegatronWeight]] = defaultdict(list)
        for weight in self._by_layer[layer]:
            expert = weight.key.expert
            if expert is not None and expert // self._local_experts != expert_rank:
                continue
            if expert is not None and packs:
                packed[weight.is_gated].append(weight)
            else:
                yield self._name(weight.key, number, block), self._shards(weight)
        for is_first, weights in packed.items():
            yield f"{block}mlp.experts.weight{2 - is_first}", self._packed(weights, is_first)

    def _stage(self, stage: int, expert_rank: int) -> NamedShards:
        model, sizes = self._model, self._layout.layers
        is_first, is_last = stage == 0, stage == len(sizes) - 1
        predictions = model.mtp_layers if is_last else 0
        for weight in self._by_layer[None]:
            name = weight.key.name
            if weight.key == FINAL_NORM and predictions and self._layout.spec == "mindspeed":
                name = MOVED_FINAL_NORM
            is_embedding = name.startswith("embedding.")
            if (is_first or predictions) if is_embedding else is_last:
                yield name, self._shards(weight)
            if weight.key == EMBEDDING and model.tied and is_last and not is_first:
                yield HEAD.name, self._shards(replace(weight, key=HEAD))
        for number in range(sizes[stage]):
            yield from self._layer(sum(sizes[:stage]) + number, number, expert_rank)
        for number in range(predictions):
            yield from self._layer(model.layers + number, number, expert_rank)

    def _write_tensor_ranks(
        self, folder: Path, pipeline_rank: int, expert_rank: int, header: Values
    ) -> None:
        """Their files grow together, so that each weight is put together once for all of them."""
        layout = self._layout
        with ExitStack() as stack:
            writers = {}
            for rank in layout.tensor_ranks(expert_rank):
                own = folder / layout.folder_name(rank, pipeline_rank, expert_rank)
                own.mkdir(parents=True)
                writers[rank] = stack.enter_context(Writer(own / RANK_FILE, "w"))
            labels = [f"model{n}" for n in range(layout.chunks)] if layout.chunks > 1 else ["model"]
            models: dict[int, Values] = {rank: {label: {} for label in labels} for rank in writers}
            for chunk, label in enumerate(labels):
                for name, shards in self._stage(chunk * layout.pp + pipeline_rank, expert_rank):
                    for rank, writer in writers.items():
                        models[rank][label][name] = writer.add(shards[rank % len(shards)])
            for rank, writer in writers.items():
                writer.finish(header | models[rank])

    def write(self, folder: Path, arguments: Values) -> None:
        header = {"args": Namespace(**arguments), "checkpoint_version": 3.0, "iteration": 0}
        for pipeline_rank in range(self._layout.pp):
            for expert_rank in range(self._layout.ep):
                self._write_tensor_ranks(folder, pipeline_rank, expert_rank, header)
