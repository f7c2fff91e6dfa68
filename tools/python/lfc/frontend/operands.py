"""Numbers and PyTorch's constants as views, and arithmetic on any of those."""

import math
from dataclasses import replace
from typing import Any

import torch

from lfc.frontend import UnsupportedError
from lfc.frontend.trace import Node, Trace, finite
from lfc.frontend.views import LENGTH, SEQUENCE, View, elementwise

LARGEST_TABLE = 1 << 23


class Arithmetic:
    """An operand is a view, a number, or a tensor that depends on no weight and no token."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.longest: int | None = None  # sequence that the model has positions for

    def positions(self) -> View:
        return View.of(self.trace, self.trace.add("positions", [], (), True), [(SEQUENCE,)])

    def view(self, x: Any) -> View:
        if isinstance(x, View):
            return x
        if isinstance(x, int | float):
            return View.of(self.trace, self.trace.constant(x))
        if not isinstance(x, torch.Tensor) or x.numel() == 0 or x.is_complex():
            raise UnsupportedError(f"lfc cannot compute with {_kind_of(x)}")
        least = x.double()
        for dim in range(x.dim()):
            if (least == least.narrow(dim, 0, 1)).all():
                least = least.narrow(dim, 0, 1)
        if least.numel() == 1:
            return self.view(least.item()).expanded(x.shape)
        if (least.flatten().diff() == 1).all():
            count = least.numel()
            counting = View.of(self.trace, self.trace.add("iota", [], (count,)))
            own = self.each(
                "add", self.positions() if count == LENGTH else counting, least.min().item()
            )
            return own.reshaped(least.shape).expanded(x.shape)
        if least.numel() > LARGEST_TABLE:
            raise UnsupportedError(
                f"a constant has {least.numel()} elements, but may have {LARGEST_TABLE}; make it a "
                "persistent buffer"
            )
        values = [finite(value) for value in least.flatten().tolist()]
        table = self.trace.add("table", [], tuple(least.shape), values=values)
        return View.of(self.trace, table).expanded(x.shape)

    def number(self, x: Any) -> View:
        """A comparison's result becomes 0 or 1."""
        x = self.view(x)
        return self.where(x, 1, 0) if x.node.is_flag else x

    def flag(self, x: Any) -> View:
        x = self.view(x)
        return x if x.node.is_flag else self.each("less", 0, self.each("abs", x))

    def each(self, op: str, *operands: Any) -> View:
        return elementwise(op, [self.number(x) for x in operands])

    def where(self, condition: Any, if_true: Any, if_false: Any) -> View:
        operands = [self.flag(condition), self.number(if_true), self.number(if_false)]
        return elementwise("select", operands)

    def rows_at(self, table: Any, ids: Any, padding: int | None = None) -> View:
        """An id is held within the table, unless it is known to lie there."""
        table, ids = self.number(table), self.number(ids)
        rows, offset = table.shape[0], _offset_of_positions(ids.node)
        if table.node.per_token:
            raise UnsupportedError("lfc looks rows up only in a weight or a constant")
        if offset is not None and offset >= 0:
            self.longest = min(self.longest or rows, rows - offset)
        elif ids.node.op != "tokens":
            ids = self.each("min", self.each("max", ids, 0), rows - 1)
        matrix = table.reshaped([rows, math.prod(table.shape[1:])]).whole()
        shape = (*ids.node.shape, matrix.shape[1])
        found = self.trace.add("look_up", [matrix, ids.node], shape, padding=padding)
        flat = View.of(self.trace, found)
        view = replace(flat, own=(*ids.own, *flat.dims[-1]), dims=(*ids.dims, flat.dims[-1]))
        return view.reshaped([*ids.shape, *table.shape[1:]])


def _kind_of(x: Any) -> str:
    return f"a {x.dtype} tensor of shape {list(x.shape)}" if torch.is_tensor(x) else str(x)


def _offset_of_positions(node: Node) -> int | None:
    if node.op == "add" and node.inputs[1].op == "constant":
        inner = _offset_of_positions(node.inputs[0])
        return None if inner is None else inner + int(node.inputs[1].attributes["value"])
    return 0 if node.op == "positions" else None
