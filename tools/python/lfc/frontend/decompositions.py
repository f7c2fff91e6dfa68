"""ATen's ops in terms of simpler ones, where PyTorch has no such form or a slower one.

These are traced, so they are written in PyTorch. To choose or to index along a short dimension is
to compare all pairs, as lfc's own routers do: one sweep, with no sort.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _is_at(ids: Tensor, count: int) -> Tensor:
    """[..., count]"""
    return ids[..., None] == torch.arange(count)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any) -> Any:
    """Of equal ones, the earlier comes first."""
    x = x.movedim(dim, -1)
    keys, index = (x if largest else -x).detach(), torch.arange(x.shape[-1])
    own, other = keys[..., :, None], keys[..., None, :]
    ahead = torch.where(own == other, index < index[:, None], own < other)
    taken = ahead.sum(-1)[..., None, :] == torch.arange(k)[:, None]
    found = (torch.where(taken, each, 0).sum(-1) for each in (x[..., None, :], index))
    return [each.movedim(-1, dim) for each in found]


def sort(x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return topk(x, x.shape[dim], dim, descending)


def best(x: Tensor, dim: int, keepdim: bool = False, largest: bool = True) -> Any:
    x, count = x.movedim(dim, -1), x.shape[dim]
    values = (x.amax if largest else x.amin)(-1, keepdim=True)
    first = torch.where(x == values, torch.arange(count), count).amin(-1, keepdim=True)
    found = (torch.where(first == torch.arange(count), x, 0).sum(-1, keepdim=True), first)
    return [each.movedim(-1, dim) if keepdim else each.squeeze(-1) for each in found]


def gather(x: Tensor, dim: int, ids: Tensor, **_: Any) -> Tensor:
    chosen = _is_at(ids.movedim(dim, -1), x.shape[dim])
    return torch.where(chosen, x.movedim(dim, -1)[..., None, :], 0).sum(-1).movedim(-1, dim)


def scatter(x: Tensor, dim: int, ids: Tensor, values: Any, adds: bool = False) -> Tensor:
    """The ids of a row differ, unless it `adds`."""
    hits = _is_at(ids.movedim(dim, -1), x.shape[dim])
    if isinstance(values, Tensor):
        values = torch.where(hits, values.movedim(dim, -1)[..., None], 0).sum(-2).movedim(-1, dim)
    return x + values if adds else torch.where(hits.sum(-2).movedim(-1, dim) > 0, values, x)


def cumsum(x: Tensor, dim: int, **_: Any) -> Tensor:
    index = torch.arange(x.shape[dim])
    terms = torch.where(index <= index[:, None], x.movedim(dim, -1)[..., None, :], 0)
    return terms.sum(-1).movedim(-1, dim)


def softmax(x: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    terms = (x - x.detach().amax(dim, keepdim=True)).exp()
    return terms / terms.sum(dim, keepdim=True)


def log_softmax(x: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    return x - x.logsumexp(dim, keepdim=True)


def logsumexp(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    top = x.detach().amax(dims, keepdim=True)
    result = top + (x - top).exp().sum(dims, keepdim=True).log()
    return result if keepdim else result.squeeze(dims)


def cross_entropy_loss(
    x: Tensor,
    targets: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Tensor:
    scores = log_softmax(x, -1)
    if weight is not None:
        scores = scores * weight
    loss = nll_loss(scores, targets, None, reduction, ignore_index) * (1 - label_smoothing)
    if label_smoothing:
        loss = loss - torch.where(targets == ignore_index, 0, scores.mean(-1)) * label_smoothing
    return loss


def nll_loss(
    x: Tensor,
    targets: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Tensor:
    loss = -(x if weight is None else x * weight).gather(-1, targets[:, None])[:, 0]
    if ignore_index >= 0:  # a negative target never reaches a loss
        loss = torch.where(targets == ignore_index, 0, loss)
    return loss.sum() if reduction else loss


def rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    x = x * ((x * x).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x if weight is None else x * weight


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    x = rms_norm(x - x.mean(list(range(-len(shape), 0)), keepdim=True), shape, weight, eps)
    return x if bias is None else x + bias


def var(x: Tensor, dims: Any, unbiased: bool = True, keepdim: bool = False, **more: Any) -> Tensor:
    correction = more.get("correction")
    dims = [dims] if isinstance(dims, int) else dims
    count = math.prod(x.shape[dim] for dim in dims) - (
        unbiased if correction is None else correction
    )
    return (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim=keepdim) / count


def vector_norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Any:
    if math.isinf(order):
        return (x.abs().amax if order > 0 else x.abs().amin)(dim, keepdim=keepdim)
    return (x.square() if order == 2 else x.abs() ** order).sum(dim, keepdim=keepdim) ** (1 / order)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * ((x * math.sqrt(0.5)).erf() * 0.5 + 0.5)
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which costs less
    return x * (x * (x * x * (0.044715 * slope) + slope)).sigmoid()


def softplus(x: Tensor, beta: float = 1, _threshold: float = 20) -> Tensor:
    x = x * beta
    rest = torch.where(x < 0, x, -x).exp().log1p()
    return torch.where(x < 0, rest, x + rest) / beta


def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def repeat_interleave(x: Tensor, count: int, dim: int, **_: Any) -> Tensor:
    dim %= x.dim()
    sizes = [*x.shape[: dim + 1], count, *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    pairs = list(zip(counts, [1] * (len(counts) - x.dim()) + list(x.shape), strict=True))
    spaced = x.reshape([size for _, own in pairs for size in (1, own)])
    return spaced.expand([size for pair in pairs for size in pair]).reshape(
        [a * b for a, b in pairs]
    )


def pad(x: Tensor, amounts: Sequence[int], value: float | None = None) -> Tensor:
    for place in range(0, len(amounts), 2):
        dim, (before, after) = -1 - place // 2, amounts[place : place + 2]
        x = x.narrow(dim, max(0, -before), x.shape[dim] + min(0, before) + min(0, after))
        edges = [torch.full_like(x.narrow(dim, 0, 1), value or 0) for _ in range(2)]
        first, last = (
            [edge.repeat_interleave(count, dim)] if count > 0 else []
            for edge, count in zip(edges, (before, after), strict=True)
        )
        x = torch.cat([*first, x, *last], dim)
    return x


def floor(x: Tensor) -> Tensor:
    return torch.where(x < x.trunc(), x.trunc() - 1, x.trunc())


def nearest(x: Tensor) -> Tensor:
    """A tie goes to the even one."""
    below = floor(x)
    is_odd = below != 2 * floor(below / 2)
    return torch.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


def log1p(x: Tensor) -> Tensor:
    """What the sum with 1 rounds away is added back."""
    total = x + 1
    return total.log() + ((x - (total - 1)) / total).detach()


def expm1(x: Tensor) -> Tensor:
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return torch.where(x.abs() < 0.1, series, x.exp() - 1)


def power(x: Any, exponent: Any) -> Any:
    if not isinstance(x, Tensor):
        return (exponent * math.log(x)).exp()
    if isinstance(exponent, Tensor) or (exponent % 1 and abs(exponent) != 0.5):
        rest = (exponent * torch.where(x == 0, 1, x).log()).exp()
        return torch.where(x == 0, 0, rest)
    if exponent in (0, 1, 0.5, -0.5):
        return {0: torch.ones_like, 1: torch.clone, 0.5: torch.sqrt, -0.5: torch.rsqrt}[exponent](x)
    if exponent < 0:
        return 1 / power(x, -exponent)
    return power(x * x, exponent // 2) * x if exponent % 2 else power(x * x, exponent // 2)


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    for shift, dim in zip(shifts, dims, strict=True):
        kept = -shift % x.shape[dim]
        x = torch.cat(x.split([kept, x.shape[dim] - kept], dim)[::-1], dim)
    return x


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_log_softmax": log_softmax,
    "_softmax": softmax,
    "argmax": lambda x, dim, keepdim=False: best(x, dim, keepdim)[1],
    "argmin": lambda x, dim, keepdim=False: best(x, dim, keepdim, False)[1],
    "ceil": lambda x: -floor(-x),
    "clamp": clamp,
    "clamp_max": lambda x, most: clamp(x, None, most),
    "clamp_min": clamp,
    "clip": clamp,
    "constant_pad_nd": pad,
    "cross_entropy_loss": cross_entropy_loss,
    "cumsum": cumsum,
    "div": lambda a, b, rounding_mode: getattr(a / b, rounding_mode)(),
    "elu": lambda x, alpha=1: torch.where(x > 0, x, clamp(x, None, 0).expm1() * alpha),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "expm1": expm1,
    "floor": floor,
    "floor_divide": lambda a, b: floor(a / b),
    "gather": gather,
    "gelu": gelu,
    "hardtanh": lambda x, least=-1, most=1: clamp(x, least, most),
    "layer_norm": layer_norm,
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "linalg_vector_norm": vector_norm,
    "log1p": log1p,
    "log2": lambda x: x.log() / math.log(2),
    "log_sigmoid": lambda x: -softplus(-x),
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "max.dim": best,
    "min.dim": lambda x, dim, keepdim=False: best(x, dim, keepdim, False),
    "nll_loss": nll_loss,
    "nll_loss_nd": nll_loss,
    "one_hot": lambda ids, count: _is_at(ids, count).long(),
    "pow": power,
    "relu": lambda x: torch.where(x > 0, x, 0),
    "remainder": lambda a, b: a - floor(a / b) * b,
    "repeat": repeat,
    "repeat_interleave.self_int": repeat_interleave,
    "rms_norm": rms_norm,
    "roll": roll,
    "round.default": nearest,
    "scatter": scatter,
    "scatter_add": lambda x, dim, ids, values: scatter(x, dim, ids, values, adds=True),
    "silu": lambda x: x * x.sigmoid(),
    "softmax": softmax,
    "softplus": softplus,
    "sort": sort,
    "std": lambda *given, **more: var(*given, **more).sqrt(),
    "topk": topk,
    "var": var,
    "xlogy": lambda x, y: x * torch.where(x == 0, 1, y).log(),
}
