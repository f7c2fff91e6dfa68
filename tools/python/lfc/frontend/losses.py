"""From a user's loss to the trace of a loss head's body."""

import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lfc import InputError
from lfc.frontend import UnsupportedError
from lfc.frontend.exporting import describe, export
from lfc.frontend.lowering import Failure, Lowering
from lfc.frontend.operands import Arithmetic
from lfc.frontend.primitives import Call
from lfc.frontend.trace import reachable
from lfc.frontend.views import LENGTH, SEQUENCE, View
from lfc.frontend.writing import write_nodes

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def load_loss(file: Path, name: str) -> Loss:
    sys.path.insert(0, str(file.parent))
    try:
        defined = runpy.run_path(str(file))
    except Exception as error:  # the user's code may raise anything
        raise InputError(describe(error)) from error
    if not callable(loss := defined.get(name)):
        raise InputError(f"{file} has no function {name}; define {name}(logits, targets) there")
    return loss  # type: ignore[no-any-return]


class _Applied(torch.nn.Module):
    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.loss(logits, targets)


def import_loss(loss: Loss, vocabulary: int) -> dict[str, Any]:
    """The head has the log-sum-exp and the target's log-probability already, so a loss that asks
    for those makes no further pass over the vocabulary."""
    examples = torch.zeros(LENGTH, vocabulary), torch.zeros(LENGTH, dtype=torch.long)
    program = export(_Applied(loss), examples)
    found = [
        getattr(x.meta.get("val"), "shape", ()) for x in program.graph.output_node().args[0] if x
    ]
    if found != [(LENGTH,)]:
        raise InputError(
            'it must return one number for each token, of shape [tokens], as with reduction="none"'
        )
    math = Arithmetic()
    trace = math.trace
    logits, lse, target, log_prob = (
        View.of(trace, trace.add(op, [], (vocabulary,) * (op == "logits"), True), [(SEQUENCE,)])
        for op in ("logits", "lse", "target", "log_prob")
    )
    log_probs = math.each("sub", logits, lse.reshaped([LENGTH, 1]))

    def logsumexp(call: Call, x: View, dims: Any, *_: Any) -> View | None:
        is_whole = x.node is logits.node and [x.dims[dim] for dim in dims] == [x.own]
        return lse.reshaped(call.result.shape) if is_whole else None

    def gather(call: Call, x: Any, dim: int, ids: Any, **_: Any) -> View | None:
        picks = {logits.node: math.each("add", log_prob, lse), log_probs.node: log_prob}
        x, ids = math.view(x), math.view(ids)
        if x.node not in picks or ids.node is not target.node or x.dims[dim] != x.own:
            return None
        return replace(picks[x.node], dims=ids.dims)

    def index(call: Call, x: Any, indices: Any) -> Any:
        """For `logits[torch.arange(len(targets)), targets]`."""
        if len(indices) != 2 or getattr(getattr(indices[0], "node", None), "op", "") != "positions":
            return None
        is_target = math.each("equal", indices[1].reshaped([LENGTH, 1]), torch.arange(vocabulary))
        return math.where(is_target, x, 0).reduced("sum", [1]).reshaped([LENGTH])

    given = iter([logits, target])
    inputs = [
        (program.state_dict | program.constants)[spec.target] if spec.target else next(given)
        for spec in program.graph_signature.input_specs
    ]
    lowering = Lowering(math, {"logsumexp": logsumexp, "gather": gather, "index": index})
    [result] = lowering.run(program.graph_module, inputs)
    if isinstance(result, Failure):
        raise result.error
    nodes = reachable([math.number(result).arranged([], per_token=True)])
    for node in nodes:
        if node.op in ("table", "positions", "dropout") or node.shape not in ((), (vocabulary,)):
            raise UnsupportedError(
                "it may use only arithmetic, comparisons and reductions of one token's logits and "
                "target; it has no table, slice, top-k or dropout"
            )
    return {"nodes": write_nodes(nodes)}
