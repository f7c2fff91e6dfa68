"""The backward pass that `differentiate` writes for single ops, against PyTorch's autograd.

Both passes are read from lfc-opt's output and interpreted in float64, so only the rules are tested.
"""

import math
import re
import subprocess

import pytest
import torch

from harness import PROGRAMS


def attention_scores(query, key, scale):
    key = key.repeat_interleave(query.shape[2] // key.shape[2], 2)
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * scale
    return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf), key


def attention(op, query, key, value, sinks=None):
    scores, _ = attention_scores(query, key, op.number("scale"))
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks[:, None])
    value = value.repeat_interleave(query.shape[2] // value.shape[2], 2)
    return torch.einsum("bhqk,bkhd->bqhd", (scores - lse[..., None]).exp(), value), lse


def attention_grad(op, query, key, value, output, lse, d_output):
    """As FlashAttention has it."""
    scores, keys = attention_scores(query, key, op.number("scale"))
    p = (scores - lse[..., None]).exp()
    group = query.shape[2] // key.shape[2]
    d_p = torch.einsum("bqhd,bkhd->bhqk", d_output, value.repeat_interleave(group, 2))
    d_s = (
        p * (d_p - torch.einsum("bqhd,bqhd->bhq", d_output, output)[..., None]) * op.number("scale")
    )
    d_key, d_value = (
        torch.einsum("bhqk,bqhd->bkhd", *pair).unflatten(2, (-1, group)).sum(3)
        for pair in [(d_s, query), (p, d_output)]
    )
    return torch.einsum("bhqk,bkhd->bqhd", d_s, keys), d_key, d_value


def broadcast(op, x):
    places = op.numbers("dimensions")
    x = x.permute(sorted(range(x.dim()), key=places.__getitem__))
    return x.reshape([n if d in places else 1 for d, n in enumerate(op.shape)]).expand(op.shape)


def multiply(op, lhs, rhs):
    return (lhs.mT if op.has("transpose_lhs") else lhs) @ (
        rhs.mT if op.has("transpose_rhs") else rhs
    )


def logits(op, hidden, weight, bias):
    x = hidden @ torch.nn.functional.normalize(weight, dim=1).T + bias
    return (op.number("softcap") * torch.tanh(x / op.number("softcap")))[..., : op.shape[-1]]


def own_slice(op, x, coordinates):
    count, own, dimension = int(op.number("count")), coordinates[0], int(op.number("dimension"))
    if not op.has("zigzag"):
        return x.chunk(count, dimension)[own]
    pieces = x.chunk(2 * count, dimension)
    return torch.cat([pieces[own], pieces[-1 - own]], dimension)


def compare(op, a, b):
    relations = {
        "arith.cmpf": {1: torch.eq, 4: torch.lt},
        "arith.cmpi": {0: torch.eq, 1: torch.ne, 2: torch.lt},
    }
    return relations[op.name][op.number("predicate")](a, b)


def flat(x):
    return x.reshape(-1, x.shape[-1])


UNARY = "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log log10"
UNARY += " log1p log2 round rsqrt sin sinh sqrt tan tanh trunc"
ELEMENTWISE = {f"math.{name}": (1, getattr(torch, name)) for name in UNARY.split()} | {
    "math.absf": (1, torch.abs),
    "math.cbrt": (1, lambda x: x.sign() * x.abs() ** (1 / 3)),
    "math.roundeven": (1, torch.round),
    "math.atan2": (2, torch.atan2),
    "math.copysign": (2, torch.copysign),
    "math.powf": (2, torch.pow),
    "math.fma": (3, lambda a, b, c: a * b + c),
    "arith.negf": (1, torch.neg),
    "arith.addf": (2, torch.add),
    "arith.subf": (2, torch.sub),
    "arith.mulf": (2, torch.mul),
    "arith.divf": (2, torch.div),
    "arith.remf": (2, torch.fmod),
    "arith.maximumf": (2, torch.maximum),
    "arith.minimumf": (2, torch.minimum),
    "arith.maxnumf": (2, torch.maximum),
    "arith.minnumf": (2, torch.minimum),
    "graph.logistic": (1, torch.sigmoid),
    "graph.copy": (1, torch.clone),
}
PLAIN = {name: function for name, (_, function) in ELEMENTWISE.items()} | {
    "arith.addi": torch.add,
    "arith.subi": torch.sub,
    "arith.select": torch.where,
    "arith.sitofp": torch.Tensor.double,
    "math.fpowi": torch.pow,
    "math.clampf": torch.clamp,
    "graph.embedding": lambda table, ids: table[ids],
    "graph.scatter": lambda init, ids, rows: init.index_put([ids[ids >= 0]], rows[ids >= 0]),
}
WITH_ATTRIBUTES = {
    "arith.cmpf": compare,
    "arith.cmpi": compare,
    "arith.constant": lambda op: torch.full(op.shape, op.number("dense<"), dtype=op.dtype),
    "graph.attention": attention,
    "graph.attention_grad": attention_grad,
    "graph.batch_matmul": lambda op, lhs, rhs, addend=0: (
        op.number(r"\bscale", 1) * multiply(op, lhs, rhs) + op.number("addend_scale", 1) * addend
    ),
    "graph.broadcast": broadcast,
    "graph.concat": lambda op, *parts: torch.cat(parts, op.dimension),
    "graph.iota": lambda op: torch.ones(op.shape, dtype=torch.long).cumsum(op.dimension) - 1,
    "graph.logits": logits,
    "graph.matmul": lambda op, lhs, rhs: multiply(op, flat(lhs), flat(rhs)).reshape(op.shape),
    "graph.prefix_sum": lambda op, x: x.cumsum(op.dimension) - x,
    "graph.reduce": lambda op, x: (x.amax if op.number("kind") else x.sum)(
        op.numbers("dimensions")
    ),
    "graph.reshape": lambda op, x: x.reshape(op.shape),
    "graph.scatter_add": lambda op, init, ids, rows: init.index_add(
        0, ids[ids != op.number("skipped_id", -1)], rows[ids != op.number("skipped_id", -1)]
    ),
    "graph.slice": own_slice,
    "graph.split": lambda op, x: x.split(
        [shape[op.dimension] for shape in op.shapes], op.dimension
    ),
    "graph.strip_sum": lambda op, x: torch.stack(
        [strip.sum(0) for strip in flat(x).chunk(op.shape[0])]
    ),
    "graph.table": lambda op: torch.tensor(op.numbers("dense<"), dtype=op.dtype).reshape(op.shape),
}


def shape_of(sizes):
    return [int(size) for size in sizes.split("x") if size]


class Op:
    """One line of MLIR's generic form."""

    def __init__(self, line):
        found = re.match(r'\s*(?:(%\w+)\S* = )?"(\S+)"\((.*?)\)(.*) : \(.*?\) -> (.*)', line)
        self.result, self.name, operands, self.attributes, types = found.groups()
        self.operands = [name.removesuffix("#0") for name in operands.split(", ") if name]
        self.shapes = [shape_of(sizes) for sizes in re.findall(r"tensor<([\dx]*)", types)]
        self.shape = self.shapes[0] if self.shapes else None
        self.dtype = torch.long if "i32" in types else torch.double
        self.dimension = int(self.number("dimension ", 0))

    def has(self, word):
        return word in self.attributes

    def number(self, key, default=None):
        found = re.search(key + r"[ =]*(0x\w+|-?\d[\d.e+-]*)", self.attributes)
        if found and found[1].startswith("0x"):
            return torch.tensor(int(found[1], 16), dtype=torch.uint32).view(torch.float32).item()
        return float(found[1]) if found else default

    def numbers(self, key):
        listed = re.search(key + r"(?: = array<i64)?(.*?)>", self.attributes)[1]
        return [int(each) for each in re.findall(r"-?\d+", listed)]


def check(body, weights):
    """`body` makes %y from %w0, %w1 and so on. Types are written as <2x3>, or <4xi32>."""
    body = re.sub(
        r"<([\dx]+)>", r"tensor<\1xf32>", re.sub(r"<([\dx]+i(?:1|32))>", r"tensor<\1>", body)
    )
    y = re.findall(r"tensor<[\dx]*f32>", body)[-1]
    parameters, reads = "", ""
    for n, weight in enumerate(weights):
        shape, type_ = list(weight.shape), f"tensor<{'x'.join(map(str, weight.shape))}xf32>"
        axes = ", ".join(f'"axis{d}"' for d in range(weight.dim()))
        fresh = "mean = 0.0 : f32, deviation = 1.0 : f32"
        segment = f'#graph.segment<name = "w{n}", shape = {shape}, {fresh}>'
        parameters += f"graph.parameter @w{n} : {type_} [{axes}] [{segment}]\n"
        reads += f"%w{n} = graph.weight @w{n} : {type_}\n"
    text = f"""{parameters}func.func @train() {{
        {reads}{body}
        %seed = graph.input "seed" : {y}
        %weighted = arith.mulf %y, %seed : {y}
        %loss = graph.reduce sum %weighted {list(range(y.count("x")))} : {y} -> tensor<f32>
        graph.minimize %loss : tensor<f32>
        graph.report "loss", %loss : tensor<f32>
        return
    }}"""
    command = [PROGRAMS / "lfc-opt", "--differentiate", "--mlir-print-op-generic"]
    run = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr

    weights = [weight.double().requires_grad_() for weight in weights]
    values, gradients = {}, [torch.zeros_like(weight) for weight in weights]
    for line in re.findall(r"(?m)^    \S.*", run.stdout)[:-1]:
        op = Op(line)
        operands = [values[name] for name in op.operands]
        if op.name == "graph.report":
            expected = torch.autograd.grad(operands[0], weights, materialize_grads=True)
        elif op.name == "graph.accumulate":
            gradients[int(op.number("@w"))] += operands[0].detach()
        elif op.name == "graph.weight":
            values[op.result] = weights[int(op.number("@w"))]
        elif op.name == "graph.input":
            values[op.result] = torch.randn(op.shape, dtype=torch.double)
        else:
            made = (
                PLAIN[op.name](*operands)
                if op.name in PLAIN
                else WITH_ATTRIBUTES[op.name](op, *operands)
            )
            for n, value in enumerate(made if isinstance(made, tuple) else [made]):
                values[op.result + (f"#{n}" if n else "")] = value
    # The IR's literals are f32.
    torch.testing.assert_close(gradients, list(expected), rtol=1e-6, atol=1e-9)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name):
    count = ELEMENTWISE[name][0]
    weights = [torch.rand(16) * 1.8 - 0.9 for _ in range(count)]
    if re.search("log$|log2|log10|sqrt|pow|acosh", name):
        weights[0] += 2
    elif re.search("abs|max|min", name):  # the kinks
        for weight in weights:
            weight[0] = 0
    check(f"%y = {name} {', '.join(f'%w{n}' for n in range(count))} : <16>", weights)


IDS = "%ids = graph.table dense<[3, -1, 0, 2]> : <4xi32>\n"
PLACE = "%at = graph.table dense<[1, 0]> : <2xi32>\n"
ATTENTION = """%out, %lse = graph.attention %w0, %w1, %w2 <scale = 0.5 : f32>
    : (<2x5x4x3>, <2x5x2x3>, <2x5x2x2>) -> (<2x5x4x2>, <2x4x5>)\n"""
CASES = {
    "select": (
        "%c = arith.cmpf olt, %w0, %w1 : <8>\n%y = arith.select %c, %w0, %w1 : <8xi1>, <8>",
        "8 8",
    ),
    "clamp": (
        "%low = arith.minimumf %w1, %w2 : <32>\n%high = arith.maximumf %w1, %w2 : <32>\n"
        "%y = math.clampf %w0 to [%low, %high] : <32>",
        "32 32 32",
    ),
    "integer power": (
        IDS + "%p = math.fpowi %w0, %ids : <4>, <4xi32>\n%y = graph.copy %p : <4>",
        "4",
    ),
    "max": ("%y = graph.reduce max %w0 [0, 2] : <2x3x4> -> <3>", "2x3x4"),
    "tied max": (
        "%twice = graph.concat %w0, %w0 along 1 : <2x3>, <2x3> -> <2x6>\n"
        "%y = graph.reduce max %twice [1] : <2x6> -> <2>",
        "2x3",
    ),
    "transpose": ("%y = graph.broadcast %w0 [2, 3, 0] : <2x3x4> -> <4x5x2x3x6>", "2x3x4"),
    "split": ("%a, %y = graph.split %w0 along 1 : <2x5> -> <2x2>, <2x3>", "2x5"),
    "prefix sum": ("%y = graph.prefix_sum %w0 along 1 : <2x5x3>", "2x5x3"),
    "strip sum": ("%y = graph.strip_sum %w0 : <7x4> -> <3x4>", "7x4"),
    "slice": (
        PLACE
        + "%y = graph.slice %w0 at %at [#graph.share<dimension = 1, coordinate = 0, count = 3>]"
        " : (<2x12x3>, <2xi32>) -> <2x4x3>",
        "2x12x3",
    ),
    "zigzag slice": (
        PLACE + "%y = graph.slice %w0 at %at"
        " [#graph.share<dimension = 1, coordinate = 0, count = 4, zigzag = true>]"
        " : (<2x16x3>, <2xi32>) -> <2x4x3>",
        "2x16x3",
    ),
    "gather": (PLACE + "%y = graph.embedding %w0[%at] : (<5x3>, <2xi32>) -> <2x3>", "5x3"),
    "scatter": (
        IDS + "%y = graph.scatter %w0[%ids], %w1 : (<5x3>, <4xi32>, <4x3>) -> <5x3>",
        "5x3 4x3",
    ),
    "scatter add": (
        "%ids = graph.table dense<[3, 5, 3, 2]> : <4xi32>\n"
        "%y = graph.scatter_add %w0[%ids], %w1 {skipped_id = 5} : (<5x3>, <4xi32>, <4x3>) -> <5x3>",
        "5x3 4x3",
    ),
    "logits": (
        "%y = graph.logits %w0, %w1 bias %w2"
        " {settings = #graph.head<unit_rows = true, softcap = 2.0 : f32>}"
        " : (<2x3x4>, <8x4>, <8>) -> <2x3x6>",
        "2x3x4 8x4 8",
    ),
    "log-sum-exp": (ATTENTION + "%y = graph.copy %lse : <2x4x5>", "2x5x4x3 2x5x2x3 2x5x2x2"),
    "attention and its log-sum-exp": (
        ATTENTION + "%each = graph.broadcast %lse [0, 2, 1] : <2x4x5> -> <2x5x4x2>\n"
        "%y = arith.mulf %out, %each : <2x5x4x2>",
        "2x5x4x3 2x5x2x3 2x5x2x2",
    ),
    "attention with sinks": (
        ATTENTION.replace("%w2", "%w2 sinks %w3").replace(">) ->", ">, <4>) ->")
        + "%each = graph.broadcast %lse [0, 2, 1] : <2x4x5> -> <2x5x4x2>\n"
        "%y = arith.mulf %out, %each : <2x5x4x2>",
        "2x5x4x3 2x5x2x3 2x5x2x2 4",
    ),
} | {
    f"batch matmul {flags}": (
        f"%y = graph.batch_matmul %w0, %w1 plus %w2"
        f" {{{flags}scale = 0.5 : f32, addend_scale = 3.0 : f32}}"
        " : (<2x3x3>, <2x3x3>, <2x3x3>) -> <2x3x3>",
        "2x3x3 2x3x3 2x3x3",
    )
    for flags in ["", "transpose_lhs, ", "transpose_rhs, ", "transpose_lhs, transpose_rhs, "]
}


@pytest.mark.parametrize("name", CASES)
def test_primitive(name):
    body, shapes = CASES[name]
    check(body, [torch.randn(shape_of(shape)) for shape in shapes.split()])
