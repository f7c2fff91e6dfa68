"""The ATen ops that a trace has itself. Each function takes the op's arguments after a `Call`,
and returns None to leave the op to its decomposition."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from lfc.frontend import MixingError, UnsupportedError
from lfc.frontend.operands import Arithmetic
from lfc.frontend.views import LENGTH, TOKENS, View, joined

# A matmul with no weight is a product and a sum, of at most so many terms for a token.
MOST_TERMS = 1 << 18


@dataclass
class Call:
    math: Arithmetic
    result: Any  # a fake tensor, or a list of those


Primitive = Callable[..., Any]
Function = TypeVar("Function", bound=Primitive)
PRIMITIVES: dict[str, Primitive] = {}


def primitive(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        PRIMITIVES.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Arithmetic


def _direct(op: str) -> Primitive:
    return lambda call, *operands: call.math.each(op, *operands)


SAME_NAMES = "abs cos detach erf exp log mul neg rsqrt sigmoid sin sqrt tanh trunc"
OTHER_NAMES = {"eq": "equal", "lt": "less", "maximum": "max", "minimum": "min"}
OTHER_NAMES |= {"max.other": "max", "min.other": "min", "true_divide": "div", "multiply": "mul"}
PRIMITIVES |= {name: _direct(name) for name in SAME_NAMES.split()}
PRIMITIVES |= {name: _direct(op) for name, op in OTHER_NAMES.items()}
PRIMITIVES |= {
    "add": lambda c, a, b, alpha=1: c.math.each("add", a, c.math.each("mul", b, alpha)),
    "sub": lambda c, a, b, alpha=1: c.math.each("sub", a, c.math.each("mul", b, alpha)),
    "rsub": lambda c, a, b, alpha=1: c.math.each("sub", b, c.math.each("mul", a, alpha)),
    "gt": lambda c, a, b: c.math.each("less", b, a),
    "ge": lambda c, a, b: _negated(c, c.math.each("less", a, b)),
    "le": lambda c, a, b: _negated(c, c.math.each("less", b, a)),
    "ne": lambda c, a, b: _negated(c, c.math.each("equal", a, b)),
    "reciprocal": lambda c, x: c.math.each("div", 1, x),
    "sign": lambda c, x: c.math.each("sub", c.math.each("less", 0, x), c.math.each("less", x, 0)),
    "square": lambda c, x: c.math.each("mul", x, x),
    "where": lambda c, condition, a, b: c.math.where(condition, a, b),
}


def _require_flags(call: Call) -> None:
    if call.result.dtype != torch.bool:
        raise UnsupportedError("lfc has bitwise ops only for booleans")


@primitive("bitwise_not logical_not __invert__")
def _not(call: Call, x: Any) -> View:
    _require_flags(call)
    return _negated(call, x)


def _negated(call: Call, x: Any) -> View:
    return call.math.each("equal", x, 0)


@primitive("bitwise_and logical_and __and__")
def _and(call: Call, a: Any, b: Any) -> View:
    _require_flags(call)
    return call.math.flag(call.math.each("mul", a, b))


@primitive("bitwise_or logical_or __or__")
def _or(call: Call, a: Any, b: Any) -> View:
    _require_flags(call)
    return call.math.flag(call.math.where(a, 1, b))


@primitive("div")
def _divided(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> View | None:
    return None if rounding_mode else call.math.each("div", a, b)


def _reduction(kind: str, sign: int = 1, averages: bool = False) -> Primitive:
    def reduce(call: Call, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> View:
        x = call.math.each("mul", x, sign)
        dims = [dim] if isinstance(dim, int) else dim or range(len(x.dims))
        dims = [each % len(x.dims) for each in dims]
        factor = sign / math.prod(x.shape[each] for each in dims if averages)
        return call.math.each("mul", x.reduced(kind, dims), factor).reshaped(call.result.shape)

    return reduce


PRIMITIVES |= {"sum": _reduction("sum"), "mean": _reduction("sum", averages=True)}
PRIMITIVES |= dict.fromkeys(["amax", "any", "max.default"], _reduction("max"))
PRIMITIVES |= dict.fromkeys(["amin", "all", "min.default"], _reduction("max", -1))


# Types and shapes


@primitive("alias clone contiguous lift_fresh lift_fresh_copy")
def _same(_: Call, x: Any, *__: Any, **___: Any) -> Any:
    return x


@primitive("to _to_copy type_as")
def _converted(call: Call, x: Any, *_: Any, **__: Any) -> Any:
    """The precision is the recipe's, so a float stays as it is."""
    if call.result.dtype.is_floating_point:
        return x
    return call.math.flag(x) if call.result.dtype == torch.bool else call.math.each("trunc", x)


@primitive("copy")
def _copied(call: Call, _: Any, source: Any, *__: Any) -> View:
    return call.math.view(source).expanded(call.result.shape)


def _filled(value: float | None) -> Primitive:
    def fill(call: Call, *given: Any, **_: Any) -> View:
        return call.math.view(given[-1] if value is None else value).expanded(call.result.shape)

    return fill


PRIMITIVES |= dict.fromkeys(["empty_like", "new_empty", "new_zeros", "zeros_like"], _filled(0))
PRIMITIVES |= dict.fromkeys(["new_ones", "ones_like"], _filled(1)) | {"zero": _filled(0)}
PRIMITIVES |= dict.fromkeys(["fill", "full_like", "new_full"], _filled(None))

RESHAPES = "view _unsafe_view reshape view_as reshape_as flatten unflatten squeeze unsqueeze"


@primitive(RESHAPES)
def _reshaped(call: Call, x: Any, *_: Any) -> View:
    return call.math.view(x).reshaped(call.result.shape)


@primitive("expand expand_as broadcast_to")
def _expanded(call: Call, x: Any, *_: Any, **__: Any) -> View:
    return call.math.view(x).expanded(call.result.shape)


@primitive("permute")
def _permuted(_: Call, x: View, order: Sequence[int]) -> View:
    return x.with_dims([x.dims[dim] for dim in order])


@primitive("numpy_T")
def _reversed(_: Call, x: View) -> View:
    return x.with_dims(x.dims[::-1])


@primitive("movedim.int moveaxis.int")
def _moved(_: Call, x: View, source: int, target: int) -> View:
    dims = list(x.dims)
    dims.insert(target % len(x.dims), dims.pop(source))
    return x.with_dims(dims)


@primitive("transpose t swapaxes swapdims")
def _transposed(_: Call, x: View, first: int = 0, second: int = -1) -> View:
    dims = list(x.dims)
    dims[first], dims[second] = dims[second], dims[first]
    return x.with_dims(dims)


@primitive("slice")
def _sliced(
    call: Call, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    x = call.math.view(x)
    dim %= len(x.dims)
    chosen = range(x.shape[dim])[start:end:step]
    if not chosen:
        return torch.empty(call.result.shape)
    if len(chosen) == LENGTH < x.shape[dim] and step == 1 and not x.node.per_token:
        places = call.math.each("add", call.math.positions(), chosen.start)
        return _selected_rows(call, x, dim, places)
    if step == 1:
        return x.sliced(dim, chosen.start, len(chosen))
    first = min(chosen.start, x.shape[dim] - step * len(chosen))
    if first < 0:
        return joined([x.sliced(dim, index, 1) for index in chosen], dim)
    groups = x.sliced(dim, first, step * len(chosen)).parted(dim, [len(chosen), step])
    return groups.sliced(dim + 1, chosen.start - first, 1).reshaped(call.result.shape)


@primitive("select")
def _selected(call: Call, x: View, dim: int, index: int) -> View:
    return x.sliced(dim % len(x.dims), index % x.shape[dim], 1).reshaped(call.result.shape)


@primitive("split split_with_sizes chunk")
def _split(call: Call, x: View, _: Any, dim: int = 0) -> list[Any]:
    parts, start = [], 0
    for result in call.result:
        parts.append(
            _sliced(replace(call, result=result), x, dim, start, start + result.shape[dim])
        )
        start += result.shape[dim]
    return parts


@primitive("unbind")
def _unbound(call: Call, x: View, dim: int = 0) -> list[View]:
    return [_selected(replace(call, result=each), x, dim, n) for n, each in enumerate(call.result)]


@primitive("cat concat concatenate")
def _joined(call: Call, parts: Sequence[Any], dim: int = 0) -> View:
    views = [call.math.number(part) for part in parts if 0 not in part.shape]
    return joined(views, dim % len(views[0].dims)) if len(views) > 1 else views[0]


@primitive("stack")
def _stacked(call: Call, parts: Sequence[Any], dim: int = 0) -> View:
    dim %= call.result.dim()
    views = map(call.math.number, parts)
    return _joined(call, [x.with_dims([*x.dims[:dim], (), *x.dims[dim:]]) for x in views], dim)


# Look-ups and matmuls


@primitive("embedding")
def _embedded(
    call: Call, table: Any, ids: Any, padding: int = -1, scales: bool = False, *_: Any
) -> View:
    if scales:
        raise UnsupportedError("lfc has no embedding with scale_grad_by_freq")
    return call.math.rows_at(table, ids, padding if padding >= 0 else None)


@primitive("index_select")
def _selected_rows(call: Call, x: Any, dim: int, ids: Any) -> View:
    x = call.math.view(x)
    dim %= len(x.dims)
    if isinstance(ids, torch.Tensor) and ids.dim() == 1 and x.node.per_token:
        return joined([x.sliced(dim, index % x.shape[dim], 1) for index in ids.tolist()], dim)
    rows = call.math.rows_at(x.with_dims([x.dims[dim], *x.dims[:dim], *x.dims[dim + 1 :]]), ids)
    rank = len(rows.dims) - len(x.dims) + 1
    found, rest = rows.dims[:rank], rows.dims[rank:]
    return rows.with_dims([*rest[:dim], *found, *rest[dim:]])


@primitive("index")
def _indexed(call: Call, x: Any, indices: Sequence[Any]) -> View:
    given = [(dim, ids) for dim, ids in enumerate(indices) if ids is not None]
    if len(given) != 1 or (isinstance(given[0][1], View) and given[0][1].node.is_flag):
        raise UnsupportedError("lfc indexes by only one tensor, of integers")
    dim, ids = given[0]
    if any(factor in TOKENS for factor in call.math.view(x).dims[dim]):
        raise MixingError
    return _selected_rows(call, x, dim, ids)


@primitive("linear")
def _linear(call: Call, x: Any, weight: Any, bias: Any = None) -> View:
    x, weight = call.math.number(x), call.math.number(weight)
    if weight.node.per_token or not x.node.per_token or len(weight.dims) != 2 or x.shape[-1] == 1:
        y = _by_terms(call, x, _transposed(call, weight, -2, -1))
        return y if bias is None else call.math.each("add", y, bias)
    x = x.real(len(x.dims) - 1)
    rows = [factor for factor in x.own if factor not in x.dims[-1]]
    # GPT-2 stores its matrices as [in, out].
    input_major = bool(weight.dims[0]) and weight.own[:1] == weight.dims[1][:1]
    matrix = _transposed(call, weight) if input_major else weight
    inputs = [x.arranged([*rows, *x.dims[-1]]), matrix.whole()]
    if bias is not None:
        inputs.append(call.math.number(bias).expanded(weight.shape[:1]).whole())
    shape = (*inputs[0].shape[:-1], weight.shape[0])
    y = View.of(x.trace, x.trace.add("linear", inputs, shape, input_major=input_major))
    return replace(y, own=(*rows, *y.dims[-1]), dims=(*x.dims[:-1], y.dims[-1]))


def _by_terms(call: Call, a: View, b: View) -> View:
    terms = call.math.each(
        "mul", a.with_dims([*a.dims, ()]), b.with_dims([*b.dims[:-2], (), *b.dims[-2:]])
    )
    if terms.node.per_token and math.prod(terms.node.shape) > MOST_TERMS:
        raise UnsupportedError(
            f"this matmul has {math.prod(terms.node.shape)} terms for a token, but one whose right "
            f"operand is no single matrix of weights may have {MOST_TERMS}"
        )
    sums = terms.reduced("sum", [len(terms.dims) - 2])
    return sums.with_dims([*sums.dims[:-2], sums.dims[-1]])


@primitive("matmul mm bmm")
def _multiplied(call: Call, a: Any, b: Any) -> View:
    a, b = call.math.number(a), call.math.number(b)
    a, b = a.padded(2), b.with_dims([*b.dims, ()][: max(2, len(b.dims))])
    if not any(b.dims[:-2]) and all(b.dims[-2:]):
        b = b.with_dims(b.dims[-2:])
        return _linear(call, a, _transposed(call, b)).reshaped(call.result.shape)
    return _by_terms(call, a, b).reshaped(call.result.shape)


@primitive("addmm")
def _multiplied_with_bias(
    call: Call, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1
) -> View:
    if (beta, alpha, len(bias.shape)) == (1, 1, 1):
        return _linear(call, a, _transposed(call, call.math.view(b)), bias)
    each = call.math.each
    return each("add", each("mul", _multiplied(call, a, b), alpha), each("mul", bias, beta))


@primitive("dropout")
def _dropped(call: Call, x: Any, share: float, train: bool) -> Any:
    if share == 0 or not train:
        return x
    x = call.math.number(x)
    for dim, run in enumerate(x.dims):
        if not any(factor in TOKENS for factor in run):
            x = x.real(dim)
    if not x.node.per_token:
        raise UnsupportedError("lfc has dropout only for what each token has of its own")
    site = len(x.trace.known)
    return replace(x, node=x.trace.add("dropout", [x.node], x.node.shape, share=share, site=site))
