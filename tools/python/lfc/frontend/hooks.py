"""Keeps attention, experts and recurrences whole while a model is exported.

Each becomes one custom op, with lfc's own layout. What it needs beside tensors stays in `Hooks`,
and the op has its number there.
"""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction
from transformers import masking_utils
from transformers.activations import ACT2FN
from transformers.integrations.moe import ExpertsInterface

from lfc.frontend import UnsupportedError

NAME = "lfc"
LONGEST_CHUNK = 128
# What transformers passes to any attention, and what changes none of its numbers.
IDLE_ARGUMENTS = {"position_ids", "use_cache", "output_attentions", "output_hidden_states"}
IDLE_ARGUMENTS |= {"output_router_logits", "return_dict", "cache_position", "sliding_window"}

_library = torch.library.Library(NAME, "DEF")


def _define(schema: str, shape: Callable[..., Any]) -> Any:
    name = _library.define(schema + " -> Tensor")
    torch.library.register_fake(
        f"{NAME}::{name}", lambda *given: given[0].new_empty(shape(*given)), lib=_library
    )
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(getattr(torch.ops, NAME), name)


_mask = _define(
    "mask(Tensor like, int rows, int size, int number)", lambda _, b, n, __: (b, 1, n, n)
)
_attention = _define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, float scale, "
    "float softcap, float dropout, int window)",
    lambda q, k, v, *_: (*q.shape[:3], v.shape[3]),
)
_experts = _define(
    "experts(Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor down, int number)",
    lambda x, *_: x.shape,
)
_convolution = _define("causal_convolution(Tensor x, Tensor weight)", lambda x, _: x.shape)
_scan = _define(
    "scan(Tensor q, Tensor k, Tensor v, Tensor log_decay, int chunk)", lambda q, k, v, *_: v.shape
)
_delta_rule = _define(
    "delta_rule(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta)",
    lambda q, k, v, *_: v.shape,
)


def _refuse_others(what: str, others: dict[str, Any]) -> None:
    for name, value in others.items():
        if value is not None and name not in IDLE_ARGUMENTS:
            raise UnsupportedError(f"lfc's {what} takes no `{name}`")


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    dropout: float = 0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse_others("attention", {n: x for n, x in others.items() if isinstance(x, Tensor)})
    if attention_mask is None and not (
        getattr(module, "is_causal", True) and is_causal is not False
    ):
        raise UnsupportedError("this attention is not causal")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    settings = (
        float(scale),
        float(softcap or 0),
        float(dropout),
        others.get("sliding_window") or 0,
    )
    heads = (x.transpose(1, 2) for x in (query, key, value))
    return _attention(*heads, attention_mask, s_aux, *settings), None


def causal_conv1d_fn(
    hidden_states: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **_: Any
) -> Tensor:
    y = _convolution(hidden_states.transpose(1, 2), weight)
    y = y if bias is None else y + bias
    return (y if activation is None else ACT2FN[activation](y)).transpose(1, 2)


def mamba2_chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Any = None,
    dt_bias: Any = None,
    initial_states: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    _refuse_others("scan", {"initial_states": initial_states})
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    y = _scan(C, B, hidden_states * dt[..., None], dt * A, min(chunk_size, LONGEST_CHUNK))
    y = y if D is None else y + hidden_states * D[..., None]
    return (y, None) if return_final_states else y


def mamba_selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    """Each element of Mamba-1's state has a decay of its own, so each is a head."""
    x, dt, B, C = (each.transpose(1, 2) for each in (hidden_states, dt, B, C))
    dt = dt if delta_bias is None else dt + delta_bias
    dt = F.softplus(dt) if delta_softplus else dt
    added, one = (dt * x)[..., None] * B[:, :, None], torch.ones_like(x)[..., None]
    states = _scan(one, one, added.flatten(2)[..., None], (dt[..., None] * A).flatten(2), 16)
    y = (states.reshape(added.shape) * C[:, :, None]).sum(-1)
    y = (y if D is None else y + x * D).transpose(1, 2)
    y = y if z is None else y * F.silu(z)
    return (y, None) if return_last_state else y


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Any = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    _refuse_others("delta rule", {"initial_state": initial_state})
    if use_qk_l2norm_in_kernel:
        query, key = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    return _delta_rule(query * query.shape[-1] ** -0.5, key, value, g, beta), None


# Recurrences have no interface in transformers, but each family calls functions of these names.
RECURRENCES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba2_chunk_scan": mamba2_chunk_scan,
    "mamba_selective_scan": mamba_selective_scan,
    "torch_chunk_gated_delta_rule": delta_rule,
}


class _NeverSkipped:
    """What `torch.rand([])` gives, by which a model decides whether to skip a layer."""

    def __lt__(self, share: float) -> bool:
        if share > 0:
            raise UnsupportedError("lfc skips no layers; set the config's layerdrop to 0")
        return False


class Hooks:
    def __init__(self) -> None:
        self.masks: list[Callable[..., Tensor]] = []
        self.experts: list[Any] = []

    def mask(self, batch_size: int, kv_length: int, mask_function: Any, **_: Any) -> Any:
        self.masks.append(mask_function)
        return _mask(torch.empty(0), batch_size, kv_length, len(self.masks) - 1)

    def mix(
        self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        if module.has_bias or module.is_transposed:
            raise UnsupportedError("lfc imports only experts of [outputs, inputs] with no bias")
        self.experts.append(module)
        matrices = (module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj)
        return _experts(hidden_states, top_k_index, top_k_weights, *matrices, len(self.experts) - 1)

    @contextlib.contextmanager
    def installed(self, model: torch.nn.Module) -> Iterator[None]:
        transformers.AttentionInterface.register(NAME, _attend)
        transformers.AttentionMaskInterface.register(NAME, self.mask)
        ExpertsInterface.register(NAME, lambda *given, **more: self.mix(*given, **more))
        draw = torch.rand
        with contextlib.ExitStack() as stack:

            def patch(owner: Any, name: str, value: Any) -> None:
                stack.enter_context(mock.patch.object(owner, name, value))

            patch(torch, "rand", lambda *s, **m: _NeverSkipped() if s == ([],) else draw(*s, **m))
            patch(masking_utils, "find_packed_sequence_indices", lambda *_: None)
            # It would be traced as having no gradient. What is recomputed is for the recipe to say.
            patch(CheckpointFunction, "apply", lambda function, _, *given: function(*given))
            for module in {sys.modules[type(each).__module__] for each in model.modules()}:
                for name, function in RECURRENCES.items():
                    if callable(getattr(module, name, None)):
                        patch(module, name, function)
            for each in model.modules():
                config = inspect.getattr_static(each, "config", None)
                if isinstance(config, transformers.PreTrainedConfig):
                    config._attn_implementation_internal = NAME
                    config._experts_implementation_internal = NAME
            yield
