"""Lowers the ops in which tokens meet, and experts.

A mask and an expert's activation are told by their values, and not by the names of the functions
that make them, which change from release to release.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from lfc.frontend import MixingError, UnsupportedError
from lfc.frontend.hooks import Hooks
from lfc.frontend.primitives import Call, Primitive
from lfc.frontend.trace import Node
from lfc.frontend.views import BATCH, LENGTH, SEQUENCE, View

# Longer than any window.
FAR = 1 << 22
DELTA_RULE_CHUNK = 64
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


@dataclass(frozen=True)
class Mask:
    """Causal, and perhaps within a window."""

    window: int = 0
    shape = (1, 1, LENGTH, LENGTH)

    def __str__(self) -> str:
        return "an attention mask"


def window_of(function: Callable[..., torch.Tensor]) -> int:
    zero, keys = torch.tensor(0), torch.arange(FAR + 2)

    def seen(query: int) -> torch.Tensor:
        return function(zero, zero, torch.tensor(query), keys[: query + 2])

    try:
        reach = int(seen(FAR).sum())
        rows = {
            query: seen(query)
            for query in (0, 1, LENGTH, reach - 1, reach, reach + 1)
            if query <= FAR
        }
    except Exception as error:
        raise UnsupportedError("this attention mask depends on tensors") from error
    for query, row in rows.items():
        distance = query - keys[: query + 2]
        if not torch.equal(row.bool(), (distance >= 0) & (distance < reach)):
            raise UnsupportedError("this attention mask is neither causal nor a sliding window")
    return reach if reach <= FAR else 0


def activation_of(module: Any) -> dict[str, Any]:
    """As `graph.experts` has it."""
    grid = torch.cat([torch.linspace(-6, 6, 25), torch.tensor([-1e4, -30, 30, 1e4])]).double()
    gate, up = torch.meshgrid(grid, grid, indexing="ij")
    found = (
        module._apply_gate(torch.cat([gate, up], -1)) if module.has_gate else module.act_fn(gate)
    )
    limit, offset = None, 0.0
    if module.has_gate:  # by a gate of 6, and an up of 0, of 0.5 and of the most
        zero, half, most = (found[24, column].item() for column in (12, 13, -1))
        slope = (half - zero) * 2 or 1
        offset, reach = round(zero / slope, 4), round((most - zero) / slope, 4)
        limit = reach if reach < 9e3 else None
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    for name, function in ACTIVATIONS.items():
        if torch.allclose(
            found, function(gate) * (up + offset if module.has_gate else 1), atol=1e-6
        ):
            return {"activation": name, "limit": limit, "up_offset": offset or None}
    raise UnsupportedError(
        f"the experts' activation is none of {', '.join(ACTIVATIONS)}, perhaps within a limit"
    )


def _result(call: Call, op: str, inputs: list[Node], **attributes: Any) -> View:
    node = call.math.trace.add(op, inputs, tuple(call.result.shape[2:]), **attributes)
    return View.of(call.math.trace, node, [(BATCH,), (SEQUENCE,)])


def _of_sequences(call: Call, x: Any) -> Node:
    """From [batch, sequence, ...]."""
    view = call.math.number(x)
    if view.node.per_token and view.dims[1] != (SEQUENCE,):
        raise MixingError
    return view.by_token(len(view.dims) - 2)


def _shared_heads(x: View) -> View:
    """Without the copies that `repeat_kv` makes."""
    run = x.dims[2]
    while run and x.is_repeat(run[-1]):
        run = run[:-1]
    return x.with_dims([*x.dims[:2], run, x.dims[3]])


def attention(
    call: Call,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    sinks: Any,
    scale: float,
    softcap: float,
    dropout: float,
    window: int,
) -> View:
    if not isinstance(mask, Mask | None):
        raise UnsupportedError("this attention's mask is computed by the model itself")
    q, k, v = map(call.math.view, (q, k, v))
    if _shared_heads(k).shape[2] == _shared_heads(v).shape[2]:
        k, v = _shared_heads(k), _shared_heads(v)
    if v.shape[3] > k.shape[3]:
        raise UnsupportedError("lfc's attention takes no values that are wider than its keys")
    inputs = [_of_sequences(call, x) for x in (q, k, v)]
    if sinks is not None:
        inputs.append(call.math.number(sinks).reshaped([q.shape[2]]).whole())
    settings = {"scale": scale, "softcap": softcap, "dropout": dropout}
    return _result(call, "attention", inputs, window=mask.window if mask else window, **settings)


def _swap_heads(x: View) -> View:
    return x.with_dims([x.dims[0], x.dims[2], x.dims[1], x.dims[3]])


def attention_by_heads(call: Call, q: Any, k: Any, v: Any, mask: Any, *settings: float) -> View:
    """For [batch, heads, sequence, size]."""
    q, k, v = (_swap_heads(call.math.view(x)) for x in (q, k, v))
    own = replace(call, result=call.result.transpose(1, 2))
    scale, softcap, dropout = settings
    return _swap_heads(attention(own, q, k, v, mask, None, scale, softcap, dropout, 0))


def _scaled_dot_product_attention(
    call: Call,
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> View:
    if attn_mask is None and not is_causal:
        raise UnsupportedError("this attention is not causal")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return attention_by_heads(call, q, k, v, attn_mask, scale, 0, dropout_p)


def _convolution(call: Call, x: Any, weight: Any) -> View:
    taps = call.math.number(weight).reshaped([weight.shape[0], 1, weight.shape[-1]]).whole()
    return _result(call, "convolution", [_of_sequences(call, x), taps])


def _scan(call: Call, q: Any, k: Any, v: Any, log_decay: Any, chunk: int) -> View:
    return _result(
        call, "scan", [_of_sequences(call, x) for x in (q, k, v, log_decay)], chunk=chunk
    )


def _delta_rule(call: Call, *operands: Any) -> View:
    return _result(
        call, "delta_rule", [_of_sequences(call, x) for x in operands], chunk=DELTA_RULE_CHUNK
    )


def whole_ops(hooks: Hooks) -> dict[str, Primitive]:
    def experts(
        call: Call, x: View, ids: Any, weights: Any, up: View, down: View, number: int
    ) -> View:
        inputs = [call.math.number(each).by_token(1) for each in (x, ids, weights)]
        if (up.node.op, down.node.op) != ("weight", "weight"):
            raise UnsupportedError("the experts' matrices must be parameters, and no size may be 1")
        node = x.trace.add(
            "experts",
            [*inputs, up.node, down.node],
            inputs[0].shape,
            **activation_of(hooks.experts[number]),
        )
        return View.of(x.trace, node, x.dims[:-1])

    return {
        "attention": attention,
        "causal_convolution": _convolution,
        "delta_rule": _delta_rule,
        "experts": experts,
        "mask": lambda call, like, rows, size, number: Mask(window_of(hooks.masks[number])),
        "scaled_dot_product_attention": _scaled_dot_product_attention,
        "scan": _scan,
    }
