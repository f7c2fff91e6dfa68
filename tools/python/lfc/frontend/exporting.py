"""`torch.export`, with its failures told by the user's own file, line and module."""

import re
import traceback
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from lfc import InputError
from lfc.frontend import UnsupportedError

ON_DATA = (
    "GuardOnDataDependentSymNode",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
)


def is_users_file(path: str) -> bool:
    return not re.search(r"/(torch|lfc/frontend|unittest)/|^<", path)


def place_of(node: torch.fx.Node) -> str:
    return str(node.meta.get("custom", {}).get("place", ""))


def _with_places(create: Any) -> Any:
    """PyTorch records only the frames of `forward`, and not of the functions that those call."""

    def create_node(*given: Any, **more: Any) -> Any:
        node = create(*given, **more)
        for frame, line in traceback.walk_stack(None):
            if is_users_file(frame.f_code.co_filename):
                node.meta["custom"] = {"place": f"{frame.f_code.co_filename}:{line}"}
                break
        return node

    return create_node


def describe(error: BaseException, root: torch.nn.Module | None = None) -> str:
    """With the innermost place that is neither PyTorch's nor lfc's."""
    paths = {id(module): path for path, module in root.named_modules()} if root else {}
    place, module = "", ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if is_users_file(frame.f_code.co_filename):
            place = f"{frame.f_code.co_filename}:{line}"
            module = paths.get(id(frame.f_locals.get("self")), module)
    text = str(error).strip().partition("\n")[0]
    if type(error).__name__ in ON_DATA:
        text = (
            "this branches on a tensor's values, or has a size that follows them, but lfc compiles "
            "ahead of time"
        )
    elif not isinstance(error, InputError):
        text = f"{type(error).__name__}: {text}"
    return ": ".join(filter(None, [place, module and f"in {module}", text]))


def export(module: torch.nn.Module, inputs: Sequence[torch.Tensor], root: Any = None) -> Any:
    try:
        with mock.patch.object(
            torch.fx.Graph, "create_node", _with_places(torch.fx.Graph.create_node)
        ):
            return torch.export.export(module, tuple(inputs), strict=False)
    except Exception as error:  # the user's code may raise anything
        raise UnsupportedError(describe(error, root)) from error
