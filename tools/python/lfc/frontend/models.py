"""From a causal language model to the trace of its body, and what its head is."""

import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from lfc.frontend import UnsupportedError
from lfc.frontend.axes import name_axes
from lfc.frontend.cache import code_digest, digests_of
from lfc.frontend.exporting import export, is_users_file, place_of
from lfc.frontend.hooks import Hooks
from lfc.frontend.lowering import Failure, Lowering, name_of
from lfc.frontend.operands import Arithmetic
from lfc.frontend.parameters import Parameters
from lfc.frontend.scores import UNCHANGING
from lfc.frontend.skeleton import Skeleton
from lfc.frontend.structure import (
    find_routers,
    mark_residual_stream,
    sum_squares_by_parts,
    trained_weights,
)
from lfc.frontend.trace import Node, reachable
from lfc.frontend.views import BATCH, LENGTH, ROWS, SEQUENCE, View
from lfc.frontend.whole_ops import whole_ops
from lfc.frontend.writing import write_nodes

PREFIX = "model."


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(input_ids=tokens, use_cache=False, return_dict=True).logits


@dataclass
class Head:
    """cap(scale x hidden x weight^T + bias)"""

    linear: Any
    scale: float = 1
    softcap: float = 0

    @staticmethod
    def of(graph: fx.Graph) -> "Head":
        result: Any = graph.output_node().args[0]
        head = Head(result[-1])
        while (name := name_of(head.linear).removesuffix("_")) != "linear":
            x, *others = head.linear.args
            if name in ("mul", "div") and isinstance(others[0], int | float):
                head.scale *= others[0] if name == "mul" else 1 / others[0]
            elif name == "tanh" and not head.softcap and head.scale > 0:
                head.softcap = head.scale
            elif (
                name not in (*UNCHANGING, "view", "reshape")
                or x.meta["val"].numel() != result[-1].meta["val"].numel()
            ):
                break
            head.linear = x
        weights = head.linear.args[1:]
        if name != "linear":
            raise UnsupportedError(
                f"{place_of(head.linear)}: the logits must be a linear layer's, perhaps scaled or "
                f"capped, as lfc never holds all of them; but they come from {name}"
            )
        if any(each and each.op != "placeholder" for each in weights):
            raise UnsupportedError(
                f"{place_of(head.linear)}: the head's weight and bias must be parameters, but the "
                "model computes them as it runs"
            )
        if len(weights) > 1 and weights[1] and abs(head.scale - 1) > 1e-9:
            raise UnsupportedError(f"{place_of(head.linear)}: lfc cannot scale a head's bias")
        return head


def _calls_of(node: fx.Node) -> list[tuple[str, str]]:
    """A key for each call of a module that is under way, with the module's path."""
    stack = node.meta.get("nn_module_stack", {})
    return [(key, path.removeprefix(PREFIX)) for key, (path, _) in stack.items()]


def _layers_of(model: torch.nn.Module, graph: fx.Graph) -> dict[fx.Node, int]:
    """A layer is a call of a module that lies in a list, and has modules itself."""
    paths = {
        f"{path}.{name}"
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
        for name, child in module.named_children()
        if any(child.children())
    }
    layers: dict[fx.Node, int] = {}
    between: list[fx.Node] = []
    count, last = 0, None
    for node in graph.nodes:
        call = next((key for key, path in _calls_of(node) if path in paths), None)
        if call is None:
            between.append(node)
            continue
        layers |= dict.fromkeys(between if count else [], count - 1)
        count, last, between = count + (call != last), call, []
        layers[node] = count - 1
    return layers


class _Importer:
    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, self.hooks, self.math = skeleton, Hooks(), Arithmetic()
        model = skeleton.model.train()
        with skeleton.mode:
            tokens = torch.zeros(ROWS, LENGTH, dtype=torch.long)
        with self.hooks.installed(model):
            self.program = export(_Logits(model), [tokens], model)
        specs = self.program.graph_signature.input_specs
        self.targets = {spec.arg.name: spec.target for spec in specs}
        self.layers = _layers_of(model, self.program.graph)

    def source_files(self) -> set[str]:
        """Of the model's classes, and of whatever made an op."""
        classes = {kind for each in self.skeleton.model.modules() for kind in type(each).__mro__}
        files = {getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in classes}
        files |= {place_of(node).rpartition(":")[0] for node in self.program.graph.nodes}
        return {file for file in files if file and is_users_file(file) and Path(file).is_file()}

    def stored_name(self, placeholder: fx.Node) -> str:
        return self.skeleton.first_names[self.targets[placeholder.name].removeprefix(PREFIX)]

    def input_for(self, target: str | None) -> Any:
        trace = self.math.trace
        if target is None:
            return View.of(trace, trace.add("tokens", [], (), True), [(BATCH,), (SEQUENCE,)])
        if name := self.skeleton.first_names.get(target.removeprefix(PREFIX)):
            shape = tuple(self.skeleton.stored[name].shape)
            return lambda: View.of(trace, trace.add("weight", [], shape, name=name))
        constant = self.program.constants[target]
        if constant.is_meta:
            return Failure(
                UnsupportedError(f"{target} is too large a constant; make it persistent")
            )
        return constant.detach()

    def enter(self, node: fx.Node) -> str:
        trace, calls = self.math.trace, _calls_of(node)
        # The ops within a `no_grad` are no nodes of the outer graph, and stay in its layer.
        if node.graph is self.program.graph:
            trace.layer = self.layers.get(node)
        trace.module = calls[-1][1] if calls else trace.module
        return ": ".join(filter(None, [place_of(node), f"in {trace.module}"]))

    def body(self, head: Head) -> Node:
        lowering = Lowering(self.math, whole_ops(self.hooks))
        lowering.enter = self.enter
        inputs = [self.input_for(target) for target in self.targets.values()]
        hidden = lowering.run(self.program.graph_module, inputs, head.linear.args[0])
        if isinstance(hidden, Failure):
            raise hidden.error
        node = self.math.number(hidden).by_token(1)
        sum_squares_by_parts(self.math.trace, node)
        return mark_residual_stream(node, node.shape[0])

    def describe_head(self, head: Head, nodes: list[Node], names: Parameters) -> dict[str, Any]:
        weight, *bias = (self.stored_name(each) for each in head.linear.args[1:] if each)
        own = names.saved_name(_calls_of(head.linear)[-1][1] + ".weight")
        name, (vocabulary, _) = own.removesuffix(".weight"), self.skeleton.stored[weight].shape
        tables = [x.inputs[0] for x in nodes if x.op == "look_up" and x.inputs[1].op == "tokens"]
        is_tied = any(table.attributes.get("name") == weight for table in tables)
        if (not is_tied and names.names[weight] != own) or any(
            names.names[x] != f"{name}.bias" for x in bias
        ):
            raise UnsupportedError(f"the head must be a module with its own weight, not {weight}")
        if any(table.shape[0] < vocabulary for table in tables):
            raise UnsupportedError(f"the head has {vocabulary} tokens, and an embedding fewer")
        return {
            "name": name,
            "vocabulary": vocabulary,
            "tied_to": names.names[weight] if is_tied else None,
            "stddev": self.skeleton.starts[weight].stddev,
            "bias": bool(bias),
            "scale": head.scale,
            "softcap": head.softcap,
        }


def import_model(skeleton: Skeleton) -> dict[str, Any]:
    importer = _Importer(skeleton)
    head = Head.of(importer.program.graph)
    result = importer.body(head)
    trained = {name for name in trained_weights(result) if skeleton.stored[name].requires_grad}
    find_routers(reachable([result]), trained)
    nodes = reachable([result])
    axes = name_axes(nodes, result.shape[0])

    stacks: dict[str, int] = {}
    for up, down in (node.inputs[3:5] for node in nodes if node.op == "experts"):
        stacks |= {up.attributes["name"]: up.shape[1] // down.shape[2], down.attributes["name"]: 1}
    names = Parameters(skeleton, stacks)
    described = importer.describe_head(head, nodes, names)
    used = {node.attributes["name"] for node in nodes if node.op == "weight"}
    parameters = {
        each["name"]: each
        for name in skeleton.stored
        if name in used
        for each in names.describe(name, axes.get(name), name in trained)
    }
    own = {f"{described['name']}.{leaf}" for leaf in ("weight", "bias")}
    unused = {saved for name, saved in names.names.items() if name not in used} - own
    for node in nodes:
        if node.op == "weight":
            names.read_as_saved(node)

    setting = functools.partial(getattr, skeleton.model.config.get_text_config())
    return names.facts(unused) | {
        "parameters": list(parameters.values()),
        "nodes": write_nodes(reachable([result])),
        "head": described,
        "computed": sorted(x for x in used - trained if skeleton.starts[x].is_guess),
        "sources": digests_of(importer.source_files()),
        "code": code_digest(skeleton.source.code),
        "settings": skeleton.settings(),
        "longest": importer.math.longest,
        "balance_loss": setting("router_aux_loss_coef", None)
        or setting("aux_loss_alpha", None)
        or 0,
    }
