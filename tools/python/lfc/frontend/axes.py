"""Names the dimensions of weights by what their matmuls feed, and are fed by.

A name only says how ranks share a weight. Sharding propagation is right for any, so a weight that
fits no pattern is left whole.
"""

from collections import defaultdict
from collections.abc import Sequence

from lfc.frontend.structure import HEAVY, Users, search, sources_of, users_of
from lfc.frontend.trace import Node

WHOLE = "whole"
EXPERTS = (
    ["experts", "gate_up", "expert_width", "expert_input"],
    ["experts", "expert_input", "expert_width"],
)


class _Propagation:
    def __init__(self, nodes: Sequence[Node], width: int) -> None:
        self.users: Users = users_of(nodes)
        self.width = width

    def feeders(self, x: Node) -> list[Node]:
        return [each for each in sources_of(x) if each.op in HEAVY]

    def output_of(self, linear: Node) -> str:
        if linear.attributes.get("exact"):
            return "scores"
        reached = list(search(self.users[linear], self.users.__getitem__))
        fed = [each for each in reached if each.op in HEAVY]
        kinds = {each.op for each in fed}
        if kinds == {"attention"}:
            inside = {linear, *reached}
            has_keys = any(x in inside for each in fed for x in each.inputs[1:3])
            heads = [each.inputs[1 if has_keys else 0].shape[0] for each in fed]
            fits = all(linear.shape[-1] % count == 0 for count in heads) and len(linear.shape) == 1
            return ("kv_heads" if has_keys else "heads") if fits else WHOLE
        if kinds == {"boundary"} and linear.shape == (self.width,):
            return "hidden"
        if kinds != {"linear"} or len(linear.shape) > 1 or any(x.op == "reduce" for x in reached):
            return WHOLE
        others = {source.op for each in fed for source in self.feeders(each.inputs[0])}
        if others == {"linear", "attention"} and all(
            x.inputs[0].shape == linear.shape for x in fed
        ):
            return "heads"  # a gate on an attention's output
        is_wide = all(linear.shape[0] % each.inputs[0].shape[-1] == 0 for each in fed)
        is_mlp = others == {"linear"} and all(self.output_of(each) == "hidden" for each in fed)
        return "intermediate" if is_wide and is_mlp else WHOLE

    def input_of(self, linear: Node) -> str:
        x = linear.inputs[0]
        feeders = self.feeders(x)
        names = {self.output_of(each) if each.op == "linear" else each.op for each in feeders}
        if len(x.shape) == 1 and "attention" in names and names <= {"attention", "heads"}:
            heads = [each.shape[0] for each in feeders if each.op == "attention"]
            return "heads" if all(x.shape[0] % count == 0 for count in heads) else WHOLE
        if names == {"intermediate"}:
            return "intermediate"
        return "hidden" if names == {"boundary"} and x.shape == (self.width,) else WHOLE


def name_axes(nodes: Sequence[Node], width: int) -> dict[str, list[str]]:
    """By parameter. One whose uses disagree is absent."""
    propagation = _Propagation(nodes, width)
    wishes: dict[str, list[list[str] | None]] = defaultdict(list)

    def wish(weight: Node, axes: list[str]) -> None:
        if weight.op == "weight":
            wishes[weight.attributes["name"]].append(axes)

    for node in nodes:
        if node.op == "linear":
            axes = [propagation.output_of(node), propagation.input_of(node)]
            wish(node.inputs[1], axes[::-1] if node.attributes["input_major"] else axes)
            for bias in node.inputs[2:]:
                wish(bias, axes[:1])
        elif node.op == "look_up":
            rows = "vocabulary" if node.inputs[1].op == "tokens" else WHOLE
            wish(node.inputs[0], [rows, "hidden" if node.shape == (width,) else WHOLE])
        elif node.op == "experts":
            for weight, axes in zip(node.inputs[3:], EXPERTS, strict=False):
                wish(weight, axes)
            for bias in node.inputs[6:]:
                wish(bias, ["scores"])
        elif node.op == "attention":
            for sinks in node.inputs[3:]:
                wish(sinks, ["heads"])
    for node in nodes:
        if node.op == "weight" and node.shape == (width,) and node.attributes["name"] not in wishes:
            scaled = [x for use in propagation.users[node] for x in propagation.users[use]]
            if {x.op for each in scaled for x in propagation.feeders(each)} == {"boundary"}:
                wish(node, ["hidden"])
    return {
        name: own[0] for name, own in wishes.items() if own[0] and own.count(own[0]) == len(own)
    }
