"""A trace's nodes as the compiler reads them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lfc.frontend.trace import Node


def _cuts_for(slices: Sequence[Node]) -> dict[Node, tuple[int, ...]]:
    """Slices that do not overlap become parts of one split, which ranks can share part by part."""
    dim = slices[0].attributes["dim"]
    spans = {x: (x.attributes["start"], x.attributes["start"] + x.shape[dim]) for x in slices}
    ends = {0, slices[0].inputs[0].shape[dim]}
    common = ends.union(*spans.values())
    overlap = any(first < cut < end for first, end in spans.values() for cut in common)
    return {x: tuple(sorted(ends | set(span) if overlap else common)) for x, span in spans.items()}


def write_nodes(nodes: Sequence[Node]) -> list[dict[str, Any]]:
    """The last is the result. Inputs are places in the list."""
    siblings = defaultdict(list)
    for node in nodes:
        if node.op == "slice":
            siblings[node.inputs[0], node.attributes["dim"], node.layer].append(node)
    cuts = {x: own for each in siblings.values() for x, own in _cuts_for(each).items()}

    written: list[dict[str, Any]] = []
    places: dict[Any, int] = {}

    def write(key: Any, node: Node, op: str, inputs: list[int], attributes: dict[str, Any]) -> None:
        places[key] = len(written)
        common = {"shape": node.shape, "per_token": node.per_token, "module": node.module}
        written.append({"op": op, "inputs": inputs, "layer": node.layer} | common | attributes)

    for node in nodes:
        inputs = [places[each] for each in node.inputs]
        if node.op != "slice":
            write(node, node, node.op, inputs, node.attributes)
            continue
        split = (node.inputs[0], node.attributes["dim"], node.layer, cuts[node])
        if split not in places:
            sizes = [end - first for first, end in itertools.pairwise(cuts[node])]
            write(split, node, "split", inputs, {"dim": node.attributes["dim"], "sizes": sizes})
        write(
            node,
            node,
            "part",
            [places[split]],
            {"index": cuts[node].index(node.attributes["start"])},
        )
    return written
