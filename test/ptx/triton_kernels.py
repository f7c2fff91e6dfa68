"""Writes what Triton makes of some ordinary kernels, for test_ptx_interpreter.py.

    python triton_kernels.py FOLDER

Triton is tested on real GPUs, so an interpreter that runs its PTX to the right results has the
hardware's layouts. It needs neither a GPU nor PyTorch for this.
"""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton._C.libtriton import amd, gluon_ir, ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon.language import DotOperandLayout
from triton.experimental.gluon.language.amd import AMDMFMALayout


@triton.jit
def matmul(a, b, c, rows, depth, BK: tl.constexpr, TA: tl.constexpr, TB: tl.constexpr):
    """c[rows, 64] = a b. With TA, a is stored as [depth, 128]; with TB, b as [64, depth]."""
    m = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    n = tl.arange(0, 64)[None, :]
    total = tl.zeros([64, 64], tl.float32)
    for start in range(0, depth, BK):
        k = start + tl.arange(0, BK)
        left = a + k[None, :] * 128 + m if TA else a + m * depth + k[None, :]
        right = b + n * depth + k[:, None] if TB else b + k[:, None] * 64 + n
        total = tl.dot(
            tl.load(left, k[None, :] < depth, 0.0), tl.load(right, k[:, None] < depth, 0.0), total
        )
    tl.store(c + m * 64 + n, total, m < rows)


@triton.jit
def tma_matmul(a, b, c, depth, BK: tl.constexpr, TB: tl.constexpr):
    """The same for 64 x 128 tiles of a batch's second matrix, through tensor maps."""
    first = tl.program_id(0) * 64
    total = tl.zeros([64, 128], tl.float32)
    for k in range(0, depth, BK):
        left = a.load([1, first, k]).reshape(64, BK)
        total = tl.dot(left, b.load([0, k]).T if TB else b.load([k, 0]), total)
    c.store([first, 0], total.to(tl.bfloat16))


@triton.jit
def attention(q, k, v, out, D: tl.constexpr):
    """Causal, for one head."""
    m = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    d = tl.arange(0, D)[None, :]
    queries = tl.load(q + m * D + d)
    top = tl.full([64], -1e30, tl.float32)
    total = tl.zeros([64], tl.float32)
    result = tl.zeros([64, D], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * 64, 64):
        n = start + tl.arange(0, 64)
        scores = tl.dot(queries, tl.load(k + n[:, None] * D + d).T) / D**0.5
        scores = tl.where(n[None, :] <= m, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total, top = total * decay + tl.sum(weights, 1), higher
        values = tl.load(v + n[:, None] * D + d)
        result = tl.dot(weights.to(tl.bfloat16), values, result * decay[:, None])
    tl.store(out + m * D + d, (result / total[:, None]).to(tl.bfloat16))


def compile_kernel(kernel, chip: int, types: list[str], **constants: int) -> dict:
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if "<" not in kind}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", chip, 32),
        options={"num_warps": 4, "num_stages": 3},
    )
    return {
        "ptx": compiled.asm["ptx"],
        "shared": compiled.metadata.shared,
        "maps": compiled.metadata.tensordesc_meta,
    }


def kernels() -> dict[str, dict]:
    found = {}
    for chip in (80, 90):
        for depth, ta, tb in [(64, 0, 1), (64, 1, 0), (32, 0, 0), (16, 1, 1)]:
            types = ["*bf16", "*bf16", "*fp32", "i32", "i32"]
            found[f"matmul-sm_{chip}-{depth}-{ta}-{tb}"] = compile_kernel(
                matmul, chip, types, BK=depth, TA=ta, TB=tb
            )
        for size in (128, 32, 16):
            found[f"attention-sm_{chip}-{size}"] = compile_kernel(
                attention, chip, ["*bf16"] * 4, D=size
            )
    for depth, tb in [(64, 0), (32, 1), (16, 1)]:
        boxes = [f"1,64,{depth}", f"128,{depth}" if tb else f"{depth},128", "64,128"]
        types = [f"tensordesc<bf16[{box}]>" for box in boxes] + ["i32"]
        found[f"tma_matmul-sm_90-{depth}-{tb}"] = compile_kernel(
            tma_matmul, 90, types, BK=depth, TB=tb
        )
    return found


def mfma_layouts() -> dict[str, dict]:
    """By shape and operand, the step along m, n or k of each bit of a lane's number and of a
    register's."""
    context = ir.context()
    ir.load_dialects(context)
    amd.load_dialects(context)
    builder = gluon_ir.GluonOpBuilder(context)

    def steps(layout, axes: str, sizes: dict[str, int]) -> dict[str, list[str]]:
        linear = builder.to_linear_layout(layout._to_ir(builder), [sizes[axis] for axis in axes])
        return {
            key: [f"{axis}{n}" for basis in bases for axis, n in zip(axes, basis, strict=True) if n]
            for key, bases in [("lanes", linear.lane_bases), ("registers", linear.reg_bases)]
        }

    found = {}
    for version, m, k in [(3, 16, 16), (3, 32, 8), (4, 16, 32), (4, 32, 16)]:
        result = AMDMFMALayout(version, [m, m, k], False, [1, 1])
        sizes = {"m": m, "n": m, "k": k}
        found[f"{m}x{m}x{k}"] = {
            "a": steps(DotOperandLayout(0, result, m * k // 64), "mk", sizes),
            "b": steps(DotOperandLayout(1, result, m * k // 64), "kn", sizes),
            "c": steps(result, "mn", sizes),
        }
    return found


if __name__ == "__main__":
    found = {"kernels": kernels(), "mfma": mfma_layouts()}
    (Path(sys.argv[1]) / "triton.json").write_text(json.dumps(found))
