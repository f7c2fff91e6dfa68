"""Reads Megatron's `torch` format, which has a file for each rank.

The layout is taken from the files rather than from the saved arguments. That covers any way of
dealing out layers, since a stage numbers its own from 0 and stages follow each other.
"""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lfc import InputError
from lfc.megatron import torch_archives
from lfc.megatron.checkpoint import Checkpoint, Name, is_weight, parse_name, saved_arguments
from lfc.megatron.pickles import Record
from lfc.megatron.tensors import Tensor
from lfc.megatron.weights import EMBEDDING, FINAL_NORM, Key

RANK_FILE = "model_optim_rng.pt"

_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?")
_SEQUENTIAL = re.compile(r"mlp\.experts\.local_experts\.(?P<number>\d+)\.(?P<name>.+)")
_GROUPED = re.compile(r"mlp\.experts\.(?P<name>linear_fc\d\.(?:weight|bias))(?P<number>\d+)")
_PACKED = {"mlp.experts.weight1": "linear_fc1.weight", "mlp.experts.weight2": "linear_fc2.weight"}
_DEGREES = ("tensor", "pipeline", "expert")

Chunk = dict[Name, Tensor]


@dataclass
class _Rank:
    file: Path
    chunks: list[Chunk]
    place: tuple[int, ...]  # along each of _DEGREES

    def ends_model(self) -> bool:
        return Name(FINAL_NORM.name) in self.chunks[-1]


def _chunks(state: Any, file: Path) -> list[Chunk]:
    keys = state if isinstance(state, dict) else {}
    names = [name for name in ("model", *(f"model{n}" for n in range(len(keys)))) if name in keys]
    if not names or not all(isinstance(state[name], dict) for name in names):
        raise InputError(f"{file} holds no model; it must be a file that Megatron saved")
    if "language_model" in state[names[0]]:
        raise InputError(
            f"{file} holds a model of megatron.legacy, but lfc reads Megatron Core's; convert it "
            "with Megatron's tools/checkpoint/convert.py"
        )
    chunks: list[Chunk] = [{} for _ in names]
    for chunk, name in zip(chunks, names, strict=True):
        for stored, value in state[name].items():
            if value is None or not is_weight(str(stored)):
                continue
            if not isinstance(value, Tensor):
                kind = value.source if isinstance(value, Record) else type(value).__name__
                raise torch_archives.unreadable_weight(stored, kind, file)
            chunk[parse_name(str(stored))] = value
    return chunks


def _read_ranks(checkpoint: Checkpoint) -> list[_Rank]:
    ranks = []
    for folder in sorted(checkpoint.folder.iterdir()):
        if match := _FOLDER.fullmatch(folder.name):
            file = folder / RANK_FILE
            state = torch_archives.load(file)
            place = tuple(int(number) for number in match.groups() if number)
            ranks.append(_Rank(file, _chunks(state, file), place))
            checkpoint.arguments = checkpoint.arguments or saved_arguments(state, file)
            checkpoint.has_optimizer |= bool(state.get("optimizer"))
    if len({(len(rank.place), len(rank.chunks)) for rank in ranks}) != 1:
        raise InputError(
            f"{checkpoint.folder} must hold the folders mp_rank_NN of one layout; keep one save's "
            "files in it"
        )
    # A folder's name leaves out the degrees that are 1, so a lone second number may be either.
    is_one_stage = all(rank.ends_model() for rank in ranks)
    for rank in ranks:
        if len(rank.place) == 2 and is_one_stage:
            rank.place = (rank.place[0], 0, rank.place[1])
        rank.place = (*rank.place, 0, 0)[:3]
    return ranks


def _count_ranks(checkpoint: Checkpoint, ranks: list[_Rank]) -> list[int]:
    """Not every combination has a file, where experts are cut in another way than the rest."""
    sizes = [1 + max(rank.place[axis] for rank in ranks) for axis in range(3)]
    for axis, degree in enumerate(_DEGREES):
        saved = checkpoint.arguments and checkpoint.arguments.get(f"{degree}_model_parallel_size")
        if isinstance(saved, int):
            sizes[axis] = max(sizes[axis], saved)
    for axis in (0, 2):
        present = {(rank.place[1], rank.place[axis]) for rank in ranks}
        for stage in range(sizes[1]):
            for number in range(sizes[axis]):
                if (stage, number) not in present:
                    raise InputError(
                        f"{checkpoint.folder} has no file for {_DEGREES[axis]} rank {number} of "
                        f"pipeline rank {stage}; copy all of its mp_rank folders"
                    )
    return sizes


def _stages(ranks: list[_Rank], pipeline_size: int) -> list[dict[tuple[int, int], Chunk]]:
    """In the model's order, each with its chunks by expert rank and tensor rank."""
    count = len(ranks[0].chunks)
    turns_back = count == 2 and ranks[0].ends_model()  # DualPipeV
    return [
        {
            (rank.place[2], rank.place[0]): rank.chunks[chunk]
            for rank in sorted(ranks, key=lambda rank: rank.place[::-1])
            if rank.place[1] == stage
        }
        for chunk in range(count)
        for stage in range(pipeline_size)[:: -1 if turns_back and chunk == 1 else 1]
    ]


def _unpack(packed: Tensor, name: str, count: int, hidden: int) -> list[Tensor]:
    """These are [experts, inputs, outputs], whatever shape they were saved in."""
    width = math.prod(packed.shape) // (count * hidden)
    shape = (hidden, width) if name == "linear_fc1.weight" else (width, hidden)

    def expert(number: int) -> Tensor:
        return Tensor(shape[::-1], packed.type, lambda: packed.read().reshape(-1, *shape)[number].T)

    return [expert(number) for number in range(count)]


class _StageReader:
    def __init__(self, checkpoint: Checkpoint, chunks: dict[tuple[int, int], Chunk]) -> None:
        self.checkpoint, self.chunks = checkpoint, chunks
        self.names = dict.fromkeys(name for chunk in chunks.values() for name in chunk)
        self.layers: dict[tuple[str | None, int | None], int] = {}
        # MindSpeed's empty layers leave gaps in the numbers.
        for stack in ("decoder", "mtp"):
            for number in sorted({n.number or 0 for n in self.names if n.stack == stack}):
                self.layers[stack, number] = checkpoint.layers + checkpoint.mtp_layers
                checkpoint.layers += stack == "decoder"
                checkpoint.mtp_layers += stack == "mtp"

    def _shards(self, name: Name, chunks: list[Chunk]) -> list[Tensor]:
        if any(name not in chunk for chunk in chunks):
            raise InputError(
                f"only some ranks in {self.checkpoint.folder} have {name.within}; keep one save's "
                "files in it"
            )
        return [chunk[name] for chunk in chunks]

    def _expert_holders(self) -> list[list[Chunk]]:
        """For each block of experts in turn, the ranks that share it."""
        arguments = self.checkpoint.arguments
        if arguments and arguments.flag("moe_tp_extend_ep"):
            return [[chunk] for chunk in self.chunks.values()]
        holders: dict[int, list[Chunk]] = {}
        for (expert_rank, _), chunk in self.chunks.items():
            holders.setdefault(expert_rank, []).append(chunk)
        return list(holders.values())

    def _add_experts(self, name: Name, layer: int | None) -> bool:
        router = next(iter(self.chunks.values())).get(replace(name, within="mlp.router.weight"))
        match = _SEQUENTIAL.fullmatch(name.within) or _GROUPED.fullmatch(name.within)
        if not router or len(router.shape) != 2 or not (match or name.within in _PACKED):
            return False
        holders = self._expert_holders()
        count = max(1, router.shape[0] // len(holders))
        for block, chunks in enumerate(holders):
            shards = self._shards(name, chunks)
            if match:
                part, experts = match["name"], {int(match["number"]): shards}
            else:
                part = _PACKED[name.within]
                ranks = [_unpack(shard, part, count, router.shape[1]) for shard in shards]
                experts = {number: [rank[number] for rank in ranks] for number in range(count)}
            for number, own in experts.items():
                self.checkpoint.add(Key(f"mlp.experts.{part}", layer, block * count + number), own)
        return True

    def read(self) -> None:
        # Expert ranks are replicas of all but the experts.
        by_tensor_rank = {place[1]: chunk for place, chunk in reversed(self.chunks.items())}
        chunks = [by_tensor_rank[number] for number in sorted(by_tensor_rank)]
        for name in self.names:
            key = Key(name.within, self.layers.get((name.stack, name.number)))
            if key == EMBEDDING and key in self.checkpoint.shards:
                self.checkpoint.embedding_copies.append(self._shards(name, chunks))
            elif not self._add_experts(name, key.layer):
                self.checkpoint.add(key, self._shards(name, chunks))


def read_rank_files(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(folder, None)
    ranks = _read_ranks(checkpoint)
    for chunks in _stages(ranks, _count_ranks(checkpoint, ranks)[1]):
        _StageReader(checkpoint, chunks).read()
    return checkpoint
