"""Hooks take the place of a model's own attention and experts. A cap or a clamp in those would not
show on a small copy's small numbers, so they are tried on large ones."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers.integrations.moe import batched_mm_experts_forward

from lfc.frontend import UnsupportedError

LARGE = 300


def _require_same(what: str, found: torch.Tensor, expected: torch.Tensor, way_out: str) -> None:
    if not (found - expected).norm() <= 0.02 * expected.norm():
        raise UnsupportedError(
            f"{what} caps or clamps large values, which lfc does not see; {way_out}"
        )


def _attend(eager: Any, module: Any, query: Any, key: Any, *given: Any, **more: Any) -> Any:
    """To add one vector to all keys moves a query's scores together, which a softmax undoes."""
    result = eager(module, query, key, *given, **more)
    if more.get("softcap") is None and more.get("s_aux") is None:
        shift = torch.randn(key.shape[-1]) * LARGE / query.std()
        found = eager(module, query, key + shift, *given, **more)[0]
        what = f"{eager.__code__.co_filename}:{eager.__code__.co_firstlineno}: this attention"
        _require_same(what, found, result[0], "pass a soft cap to the interface as `softcap`")
    return result


def _mix(path: str, module: Any, given: Any, more: dict[str, Any]) -> None:
    x, ids, weights = (each[:2] for each in (*given, *more.values())[:3])
    x = x * LARGE / x.std()
    expected = batched_mm_experts_forward(module, x, ids, weights)
    _require_same(path, module.forward(x, ids, weights), expected, "put a limit in `_apply_gate`")


@contextlib.contextmanager
def probing_replaced_code(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in {type(each).forward.__module__ for each in model.modules()}:
            if eager := getattr(sys.modules[name], "eager_attention_forward", None):
                probe = functools.partial(_attend, eager)
                stack.enter_context(
                    mock.patch.object(sys.modules[name], "eager_attention_forward", probe)
                )
        for path, module in model.named_modules():
            if hasattr(module, "has_gate"):
                hook = functools.partial(_mix, path)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
