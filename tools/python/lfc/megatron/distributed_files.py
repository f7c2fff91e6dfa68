"""Reads Megatron's `torch_dist` format.

`.metadata` gives each tensor's whole shape and its blocks, and the place of each block's archive in
a `.distcp` file. Like layers are stacked along a first axis, and experts along the next.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lfc import InputError
from lfc.megatron import reading, torch_archives
from lfc.megatron.architecture import MOST_EXPERTS
from lfc.megatron.checkpoint import Checkpoint, Name, is_weight, parse_name, saved_arguments
from lfc.megatron.pickles import unpickle
from lfc.megatron.tensors import STORAGE_CLASSES, Array, DType, Shape, Tensor
from lfc.megatron.weights import Key

METADATA = ".metadata"

_Places = dict[tuple[str, Any], tuple[Path, range]]  # by name and start: an archive's file and span
_TYPES = {f"torch.{kind.name}": kind for kind in STORAGE_CLASSES}
_STACKED_EXPERTS = "mlp.experts.experts."
_OPTIMIZER = ("optimizer", "chained_")
_RUN_STATE = ("rng_state", "rerun_state_machine", "common_state")


@dataclass(frozen=True)
class _Block:
    start: Shape
    shape: Shape
    file: Path
    span: range  # of its archive in the file

    def read(self, kind: DType) -> Array:
        stored = torch_archives.load(self.file, self.span)
        found = (stored.type, math.prod(stored.shape)) if isinstance(stored, Tensor) else None
        if found != (kind, math.prod(self.shape)):
            raise InputError(f"{self.file} does not hold what {METADATA} says; copy both again")
        return np.reshape(stored.read(), self.shape)


def _check_cover(name: str, blocks: list[_Block], shape: Shape) -> None:
    """Megatron cuts along a grid, so distinct blocks inside the tensor do not overlap."""
    is_inside = all(
        0 <= start <= start + size <= limit
        for block in blocks
        for start, size, limit in zip(block.start, block.shape, shape, strict=True)
    )
    sizes = {block.start: math.prod(block.shape) for block in blocks}
    if not is_inside or sum(sizes.values()) != math.prod(shape):
        raise ValueError(f"the blocks of {name} do not make up its shape, {list(shape)}")


def _unstack(
    blocks: list[_Block], shape: Shape, depth: int, kind: DType
) -> Iterator[tuple[Shape, Tensor]]:
    """The part of a stack at each index of its first `depth` axes."""
    if max(shape[:depth], default=0) > MOST_EXPERTS:
        raise ValueError(f"a stack has the shape {list(shape)}")
    by_index: dict[Shape, list[_Block]] = defaultdict(list)
    for block in blocks:
        spans = zip(block.start[:depth], block.shape[:depth], strict=True)
        for index in itertools.product(*(range(start, start + size) for start, size in spans)):
            by_index[index].append(block)

    def read(index: Shape) -> Array:
        whole = np.empty(shape[depth:], kind)
        for block in by_index[index]:
            inner = tuple(at - start for at, start in zip(index, block.start, strict=False))
            spans = zip(block.start[depth:], block.shape[depth:], strict=True)
            whole[tuple(slice(at, at + size) for at, size in spans)] = block.read(kind)[inner]
        return whole

    for index in by_index:
        yield index, Tensor(shape[depth:], kind, partial(read, index))


def _read_places(folder: Path, storage: dict[Any, Any]) -> _Places:
    places, sizes = {}, {}
    for index, place in storage.items():
        name, fields = index.state["fqn"], place.state
        if name.startswith(_OPTIMIZER):
            continue
        if fields.get("transform_descriptors"):
            raise ValueError("its tensors are compressed or otherwise encoded")
        file, end = folder / Path(fields["relative_path"]).name, fields["offset"] + fields["length"]
        if file not in sizes:
            sizes[file] = file.stat().st_size
        if end > sizes[file]:
            raise InputError(f"{file} is shorter than {METADATA} says; copy it again")
        places[name, index.state.get("offset")] = file, range(fields["offset"], end)
    return places


def _read_tensors(
    stored: str, entry: dict[str, Any], places: _Places
) -> Iterator[tuple[Name, int | None, Tensor]]:
    """Each layer's, and in that each expert's."""
    spans = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry["chunks"]]
    blocks = [_Block(start, shape, *places[stored, start]) for start, shape in spans]
    _check_cover(stored, blocks, entry["size"])
    name = parse_name(stored)
    stacks_layers = name.stack is not None and name.number is None
    stacks_experts = name.within.startswith(_STACKED_EXPERTS)
    name = replace(name, within=name.within.replace(_STACKED_EXPERTS, "mlp.experts."))
    kind = _TYPES[entry["properties"].state[0].source]
    for index, tensor in _unstack(blocks, entry["size"], stacks_layers + stacks_experts, kind):
        own = replace(name, number=index[0]) if stacks_layers else name
        yield own, index[-1] if stacks_experts else None, tensor


def read_distributed_files(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(folder, None)
    tensors: list[tuple[Name, int | None, Tensor]] = []
    index = folder / METADATA
    with reading(index, "an index of torch_dist"), index.open("rb") as file:
        metadata = unpickle(file, {"torch.Size": tuple}).state
        places = _read_places(folder, metadata["storage_data"])
        for stored, entry in metadata["state_dict_metadata"].items():
            if stored.startswith(_OPTIMIZER):
                checkpoint.has_optimizer = True
            elif is_weight(stored) and not stored.startswith(_RUN_STATE):
                kind = entry.state["properties"].state[0] if entry.state else entry
                if kind.source not in _TYPES:
                    raise torch_archives.unreadable_weight(stored, kind.source, folder)
                tensors += _read_tensors(stored, entry.state, places)
        common = folder / "common.pt"
        place = (common, None) if common.exists() else places.get(("common_state/shard_0_1", None))
        if place:
            state = torch_archives.load(*place)
            state = state[0] if isinstance(state, list) else state
            checkpoint.arguments = saved_arguments(state, folder)

    # "decoder" sorts before "mtp".
    layers = sorted({(name.stack, name.number) for name, _, _ in tensors if name.stack})
    checkpoint.layers = sum(stack == "decoder" for stack, _ in layers)
    checkpoint.mtp_layers = len(layers) - checkpoint.layers
    for name, expert, tensor in tensors:
        layer = layers.index((name.stack, name.number)) if name.stack else None
        checkpoint.add(Key(name.within, layer, expert), [tensor])
    return checkpoint
