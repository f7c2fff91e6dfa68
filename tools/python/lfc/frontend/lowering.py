"""Walks an exported graph, and makes its trace.

What depends on no weight and no token is computed here, by PyTorch. An op that cannot be lowered is
an error only if the result needs it.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from lfc.frontend import UnsupportedError
from lfc.frontend.decompositions import DECOMPOSITIONS
from lfc.frontend.exporting import place_of
from lfc.frontend.operands import Arithmetic
from lfc.frontend.primitives import PRIMITIVES, RESHAPES, Call, Primitive
from lfc.frontend.scores import UNCHANGING, Scores, begins_scores, continue_scores
from lfc.frontend.views import LENGTH, View, aligned, overwritten
from lfc.frontend.whole_ops import Mask

DEEPEST = 8


@dataclass
class Failure:
    error: UnsupportedError


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "_opname", ""))


def mutates(node: fx.Node) -> bool:
    return name_of(node).endswith("_") and not name_of(node).endswith("__")


def _find(table: dict[str, Any], node: fx.Node) -> Any:
    name = name_of(node)[:-1] if mutates(node) else name_of(node)
    return table.get(f"{name}.{getattr(node.target, '_overloadname', '')}", table.get(name))


class Lowering:
    def __init__(self, math: Arithmetic, whole: dict[str, Primitive]) -> None:
        self.math = math
        self.whole = whole
        self.primitives = PRIMITIVES | whole
        self.decomposed: dict[str, fx.GraphModule] = {}
        self.depth = 0
        # Is told of each node of the model's own code, and gives its place for messages.
        self.enter: Callable[[fx.Node], str] = place_of

    def run(
        self, module: fx.GraphModule, inputs: Sequence[Any], last: fx.Node | None = None
    ) -> Any:
        """The result of the graph, or of its node `last`. An input may be lazy: a function."""
        values: dict[fx.Node, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "output":
                return self.read(values, node.args[0])
            elif not name_of(node).startswith(("_assert", "sym_constrain")):
                place = "" if self.depth else self.enter(node)
                values[node] = self.attempt(node, values, place)
                if mutates(node):
                    self.write(values, node.args[0], values[node])
            if node is last:
                return values[node]
        raise AssertionError("a graph ends with its output")

    @staticmethod
    def read(values: dict[fx.Node, Any], arguments: Any) -> Any:
        def value(node: fx.Node) -> Any:
            is_lazy = node.op == "placeholder" and callable(values[node])
            return values[node]() if is_lazy else values[node]

        return fx.node.map_arg(arguments, value)

    def attempt(self, node: fx.Node, values: dict[fx.Node, Any], place: str) -> Any:
        try:
            return self.lower(node, *self.read(values, (node.args, node.kwargs)))
        except UnsupportedError as error:
            reason = str(error)
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError):
            reason = f"lfc has no op for {node.target} as it is used here"
        return Failure(UnsupportedError(f"{place}: {reason}" if place else reason))

    def lower(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        name, target = name_of(node), node.target
        assert callable(target)
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self.inline(target.name(), args)
        leaves = pytree.tree_leaves((args, kwargs))
        if target is operator.getitem and not isinstance(args[0], Failure):
            return args[0][args[1]]
        if failures := [each for each in leaves if isinstance(each, Failure)]:
            return failures[0]
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and not _find(
            self.primitives, node
        ):
            raise UnsupportedError(f"{name} draws random numbers, which lfc does only for dropout")

        call = Call(self.math, node.meta.get("val"))
        if name not in self.whole and any(isinstance(each, Mask | Scores) for each in leaves):
            return continue_scores(call, name.removesuffix("_"), args)
        if name not in self.whole and not any(isinstance(each, View) for each in leaves):
            return self.evaluate(node, call, args, kwargs)
        if scores := begins_scores(name, args):
            return scores
        primitive = _find(self.primitives, node)
        result = primitive(call, *args, **kwargs) if primitive else None
        return self.decompose(node, leaves) if result is None else result

    def evaluate(self, node: fx.Node, call: Call, args: Any, kwargs: Any) -> Any:
        """Whatever counts along the sequence, or takes its start from a table, is by positions."""
        assert callable(node.target)
        if mutates(node):
            args = (args[0].clone(), *args[1:])
        if not isinstance(call.result, torch.Tensor | list | tuple | None):
            raise UnsupportedError("lfc takes no numbers out of tensors")
        if name_of(node) == "dropout":
            return args[0] if not (args[1] and args[2]) else PRIMITIVES["dropout"](call, *args)
        result = node.target(*args, **kwargs)
        if name_of(node) == "arange" and len(result) == LENGTH:
            return self.math.view(result)
        if name_of(node) == "slice" and result.shape.count(LENGTH) > args[0].shape.count(LENGTH):
            return PRIMITIVES["slice"](call, *args)
        return result

    def inline(self, name: str, args: Any) -> Any:
        if name not in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            raise UnsupportedError(
                f"lfc has no {name}, as it compiles no branches or loops on data"
            )
        place = next(n for n, each in enumerate(args) if isinstance(each, fx.GraphModule))
        results = self.run(args[place], args[place + 1 :])
        if name == "wrap_with_autocast" or args[0]:
            return results
        return [self.math.each("detach", x) if isinstance(x, View) else x for x in results]

    def decompose(self, node: fx.Node, leaves: list[Any]) -> Any:
        """`leaves` are the arguments' values, flattened."""
        target: Any = node.target
        if mutates(node):
            target = getattr(
                getattr(torch.ops.aten, name_of(node)[:-1]), target._overloadname, target
            )
        function = _find(DECOMPOSITIONS, node)
        # The dispatcher takes a composite op apart, if it is traced below that.
        is_composite = not function and getattr(target, "_can_decompose", bool)()
        function = target if is_composite else function or decomposition_table.get(target)
        if not function or self.depth > DEEPEST:
            raise UnsupportedError(f"lfc has no op for {node.target}")
        fakes = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        flat, structure = pytree.tree_flatten(fakes)
        places = [n for n, each in enumerate(flat) if isinstance(each, torch.Tensor)]

        def with_tensors(*tensors: torch.Tensor) -> Any:
            filled = dict(enumerate(flat)) | dict(zip(places, tensors, strict=True))
            args, kwargs = pytree.tree_unflatten(list(filled.values()), structure)
            return function(*args, **kwargs)

        key = f"{target} {fakes}"
        if key not in self.decomposed:
            examples = [torch.zeros((), dtype=flat[n].dtype).expand(flat[n].shape) for n in places]
            trace = make_fx(with_tensors, tracing_mode="fake", pre_dispatch=not is_composite)
            self.decomposed[key] = trace(*examples)
        self.depth += 1
        try:
            result = self.run(self.decomposed[key], [leaves[n] for n in places])
        finally:
            self.depth -= 1
        for each in pytree.tree_leaves(result):
            if isinstance(each, Failure):
                is_missing = str(each.error).startswith("lfc has no op")
                raise (
                    UnsupportedError(f"lfc has no op for {node.target}")
                    if is_missing
                    else each.error
                )
        return result

    def write(self, values: dict[fx.Node, Any], node: Any, value: Any) -> None:
        """Gives a tensor a new value, and so too whatever it is a view of."""
        if node.op == "placeholder" and callable(values[node]):
            value = Failure(UnsupportedError(f"the model changes its own {node.name} as it runs"))
        values[node], name = value, name_of(node)
        is_view = name in (*RESHAPES.split(), "select", "slice", "transpose")
        if not (
            is_view or mutates(node) or (name in UNCHANGING and name not in ("clone", "_to_copy"))
        ):
            return
        base = node.args[0]
        old = self.read(values, base)
        if isinstance(value, Failure | Scores) or isinstance(old, Failure):
            return self.write(values, base, old if isinstance(old, Failure) else value)
        try:
            self.write(values, base, self.written(node, old, value))
        except UnsupportedError as error:
            self.write(values, base, Failure(UnsupportedError(f"{place_of(node)}: {error}")))

    def written(self, node: fx.Node, old: Any, part: Any) -> Any:
        """What `node` is a view of, once that view has been changed."""
        name, shape = name_of(node), node.args[0].meta["val"].shape
        settings: Any = node.args[1:]
        if isinstance(old, torch.Tensor) and isinstance(part, torch.Tensor) and not mutates(node):
            assert callable(node.target)
            node.target(old := old.contiguous().clone(), *settings, **node.kwargs).copy_(part)
            return old
        if name == "transpose":
            return PRIMITIVES[name](None, self.math.view(part), *settings)
        if name not in ("select", "slice") or part.shape == shape:
            return part if part.shape == shape else self.math.view(part).reshaped(shape)
        if 0 in part.shape:
            return old
        old, part, dim = self.math.number(old), self.math.number(part), settings[0] % len(shape)
        present = PRIMITIVES[name](Call(self.math, node.meta["val"]), old, *settings)
        if len({x.node for x in aligned([present, part])}) == 1:  # as in M-RoPE for plain text
            return old
        if name == "select":
            part = part.reshaped([*shape[:dim], 1, *shape[dim + 1 :]])
            return overwritten(old, dim, [settings[1] % shape[dim]], part)
        return overwritten(
            old, dim, range(shape[dim])[slice(*(*settings[1:], None, None)[:3])], part
        )
