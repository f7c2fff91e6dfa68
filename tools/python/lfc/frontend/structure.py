"""Finds in a trace what a native family states: its residual stream and its routers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from lfc.frontend.trace import COMPARISONS, Node, Trace, reachable

# The ops that a search along cheap ones stops at.
HEAVY = (
    "linear",
    "look_up",
    "boundary",
    "attention",
    "experts",
    "convolution",
    "scan",
    "delta_rule",
)
# The inputs that have a gradient, where not all do.
DIFFERENTIABLE = {"look_up": (0,), "experts": (0, 2, 3, 4)}

Users = dict[Node, list[Node]]


def users_of(nodes: Iterable[Node]) -> Users:
    users: Users = defaultdict(list)
    for node in nodes:
        for each in node.inputs:
            users[each].append(node)
    return users


def search(first: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Those nodes, and all that cheap ones lead to, the nearest first."""
    found = dict.fromkeys(first)
    pending = list(found)
    for node in pending:
        yield node
        if node.op not in HEAVY:
            new = [each for each in dict.fromkeys(neighbours(node)) if each not in found]
            found.update(dict.fromkeys(new))
            pending += new


def sources_of(*nodes: Node) -> list[Node]:
    return list(search(nodes, lambda node: node.inputs))


def mark_residual_stream(result: Node, width: int) -> Node:
    """Puts a boundary on what a layer hands to the next, and on each sum with that."""
    marked: dict[Node, Node] = {}

    def mark(node: Node) -> None:
        place = (node.module, node.layer, node.number)
        marked[node] = Node("boundary", [node], node.shape, True, {}, *place)

    def is_stream(node: Node) -> bool:
        if node.op == "mul" and any(each.op == "constant" for each in node.inputs):
            return any(each.op == "boundary" for each in node.inputs)
        return node.op == "boundary"

    nodes = reachable([result])
    users = users_of(nodes)
    for node in nodes:
        node.inputs = [marked.get(each, each) for each in node.inputs]
        if not node.per_token or node.shape[-1:] != (width,) or node.is_flag:
            continue
        adds = node.op == "add" and node.layer is not None and any(map(is_stream, node.inputs))
        leaves = any(user.layer != node.layer for user in users[node])
        if adds or (leaves and any(each.op in HEAVY for each in sources_of(node))):
            mark(node)
    return marked.get(result, result)


def sum_squares_by_parts(trace: Trace, result: Node) -> None:
    """A norm whose result is only used in equal parts, as by RoPE, can then share their kernel."""
    nodes = reachable([result])
    users = users_of(nodes)
    for node in nodes:
        square = node.inputs[0] if node.op == "reduce" else node
        if square is node or square.op != "mul" or square.inputs[0] is not square.inputs[1]:
            continue
        x, last = square.inputs[0], len(square.shape) - 1
        parts = [each for each in users[x] if each.op == "slice" and each.attributes["dim"] == last]
        starts = sorted(each.attributes["start"] for each in parts)
        if (
            node.attributes == {"kind": "sum", "dims": [last]}
            and len({each.shape for each in parts}) == 1
            and starts == list(range(0, x.shape[last], parts[0].shape[last]))
        ):
            trace.module, trace.layer = node.module, node.layer
            total = trace.constant(0, parts[0].shape, True)
            for part in parts:
                total = trace.elementwise("add", [total, trace.elementwise("mul", [part, part])])
            node.inputs = [total]


def find_routers(nodes: Iterable[Node], trained: set[str]) -> None:
    """Keeps what chooses experts in f32. The experts get its logits, and any correction bias."""
    for node in nodes:
        if node.op != "experts":
            continue
        scores = node.inputs[3].shape[:1]
        sources = sources_of(node.inputs[1])
        for each in sources:
            if each.op == "linear":
                each.attributes = each.attributes | {"exact": True}
        logits = [each for each in sources if each.op == "linear" and each.shape == scores]
        weights = [each for each in sources if each.op == "weight" and each.shape == scores]
        biases = [each for each in weights if each.attributes["name"] not in trained]
        if len(logits) == 1:
            node.inputs += logits + biases[:1]
            node.attributes["is_sigmoid"] = any(each.op == "sigmoid" for each in sources)


def trained_weights(result: Node) -> set[str]:
    """Those that a gradient reaches. PyTorch's optimizers leave any other as it is."""
    found, pending = set(), [result]
    while pending:
        if (node := pending.pop()) not in found and node.op not in ("detach", *COMPARISONS):
            found.add(node)
            pending += [
                node.inputs[n] for n in DIFFERENTIABLE.get(node.op, range(len(node.inputs)))
            ]
    return {node.attributes["name"] for node in found if node.op == "weight"}
