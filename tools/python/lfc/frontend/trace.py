"""A computation for one token, which the compiler writes out for any micro-batch.

A node that is `per_token` has a value of its `shape` for each token. No op can name the batch or
the sequence, so tokens meet only inside the whole ops, whatever the model's code does. Numbers are
f32, indices too. `models/imported/Replay.h` lists the ops.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]

COMPARISONS = ("less", "equal")
LARGEST_F32 = 3.4028234e38
# A concatenation of so many parts is computed part by part, as RoPE's halves are.
MOST_PIECES = 4


@dataclass(eq=False)
class Node:
    op: str
    inputs: list["Node"]
    shape: Shape
    per_token: bool
    attributes: dict[str, Any] = field(default_factory=dict)
    module: str = ""
    layer: int | None = None
    number: int = 0  # in the order of the model's code

    @property
    def is_flag(self) -> bool:
        if self.op in ("broadcast", "reshape", "slice"):
            return self.inputs[0].is_flag
        return self.op in COMPARISONS


def finite(value: float) -> float:
    """JSON has no infinity."""
    return max(-LARGEST_F32, min(LARGEST_F32, float(value)))


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def reachable(results: Iterable[Node]) -> list[Node]:
    """Those nodes and all that they need: each after its inputs, and otherwise by number."""
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.inputs
    ordered: dict[Node, None] = {}

    def place(node: Node) -> None:
        if node not in ordered:
            for each in node.inputs:
                place(each)
            ordered[node] = None

    for node in sorted(found, key=lambda node: node.number):
        place(node)
    return list(ordered)


class Trace:
    """Makes nodes, in their simplest form and once for each layer.

    A fusion ends at a concatenation, whose parts are computed straight into their places. So
    arithmetic on one is done on its parts, and the concatenation moves on to what needs the whole.
    """

    def __init__(self) -> None:
        self.module = ""
        self.layer: int | None = None
        self.known: dict[Any, Node] = {}

    def add(
        self, op: str, inputs: Sequence[Node], shape: Shape, per_token: bool = False, **more: Any
    ) -> Node:
        per_token |= any(each.per_token for each in inputs)
        key = (op, *inputs, shape, per_token, repr(more), self.layer)
        if key not in self.known:
            place = (self.module, self.layer, len(self.known))
            self.known[key] = Node(op, list(inputs), shape, per_token, more, *place)
        return self.known[key]

    def constant(self, value: float, shape: Shape = (), per_token: bool = False) -> Node:
        return self.add("constant", [], shape, per_token, value=finite(value))

    def reshape(self, x: Node, shape: Shape) -> Node:
        assert math.prod(shape) == math.prod(x.shape)
        if x.op == "reshape":
            x = x.inputs[0]
        if x.op == "constant":
            return self.constant(x.attributes["value"], shape, x.per_token)
        return x if x.shape == shape else self.add("reshape", [x], shape)

    def broadcast(self, x: Node, dims: Sequence[int], shape: Shape, per_token: bool) -> Node:
        """Dimension i becomes `dims[i]`."""
        per_token |= x.per_token
        if list(dims) == list(range(len(shape))) and per_token == x.per_token:
            return x
        if x.op == "constant":
            return self.constant(x.attributes["value"], shape, per_token)
        if x.op == "broadcast":
            inner = [dims[dim] for dim in x.attributes["dims"]]
            return self.broadcast(x.inputs[0], inner, shape, per_token)
        if x.op == "concat" and len(x.inputs) <= MOST_PIECES and len(shape) > len(x.shape):
            own = x.attributes["dim"]
            parts = [
                self.broadcast(part, dims, resized(shape, dims[own], part.shape[own]), per_token)
                for part in x.inputs
            ]
            return self.concat(parts, dims[own])
        return self.add("broadcast", [x], shape, per_token, dims=list(dims))

    def slice(self, x: Node, dim: int, start: int, size: int, depth: int = 2) -> Node:
        """It goes before up to `depth` products, such as a norm's, which then share its kernel."""
        shape = resized(x.shape, dim, size)
        if shape == x.shape:
            return x
        if x.op == "constant":
            return self.constant(x.attributes["value"], shape, x.per_token)
        if x.op == "broadcast":
            dims, source = x.attributes["dims"], x.inputs[0]
            if dim in dims:
                source = self.slice(source, dims.index(dim), start, size, depth)
            return self.broadcast(source, dims, shape, x.per_token)
        if x.op == "concat" and x.attributes["dim"] == dim:
            parts = []
            for part in x.inputs:
                first, end = max(start, 0), min(start + size, part.shape[dim])
                if first < end:
                    parts.append(self.slice(part, dim, first, end - first, depth))
                start -= part.shape[dim]
            return self.concat(parts, dim)
        if x.op == "mul" and x.layer == self.layer and depth > 0:
            factors = [self.slice(each, dim, start, size, depth - 1) for each in x.inputs]
            return self.elementwise("mul", factors)
        return self.add("slice", [x], shape, dim=dim, start=start)

    def concat(self, parts: Sequence[Node], dim: int) -> Node:
        flat: list[Node] = []
        for part in parts:
            is_nested = part.op == "concat" and part.attributes["dim"] == dim
            flat += part.inputs if is_nested else [part]
        if len(flat) == 1:
            return flat[0]
        size = sum(part.shape[dim] for part in flat)
        return self.add("concat", flat, resized(flat[0].shape, dim, size), dim=dim)

    def elementwise(self, op: str, operands: Sequence[Node]) -> Node:
        """The operands have one shape, and all or none of them are `per_token`."""
        for own, other in (operands, operands[::-1]) if op in ("add", "mul") else ():
            if other.op == "constant" and other.attributes["value"] == (op == "mul"):
                return own
        joined = [x for x in operands if x.op == "concat" and len(x.inputs) <= MOST_PIECES]
        if not joined or op in COMPARISONS:
            return self.add(op, operands, operands[0].shape)
        dim, start, parts = joined[0].attributes["dim"], 0, []
        for size in (part.shape[dim] for part in joined[0].inputs):
            parts.append(self.elementwise(op, [self.slice(x, dim, start, size) for x in operands]))
            start += size
        return self.concat(parts, dim)

    def reduce(self, kind: str, x: Node, dims: Sequence[int]) -> Node:
        shape = tuple(size for dim, size in enumerate(x.shape) if dim not in dims)
        return self.add("reduce", [x], shape, kind=kind, dims=sorted(dims)) if dims else x
