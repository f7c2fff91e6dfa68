"""The PTX interpreter and AMD's layouts against Triton, which is tested on real GPUs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from harness import PROGRAMS, ROOT

pytestmark = pytest.mark.long

TRITON = "triton==3.9.0"
ORDERS = ["early", "late"]
CHIPS = ["sm_80", "sm_90"]
# A name ends with the kernel's constants. Rows of 16, 32 and 64 elements get the three swizzles.
KERNELS = [
    *(f"matmul-{chip}-{c}" for chip in CHIPS for c in ["64-0-1", "64-1-0", "32-0-0", "16-1-1"]),
    *(f"attention-{chip}-{size}" for chip in CHIPS for size in [128, 32, 16]),
    *(f"tma_matmul-sm_90-{c}" for c in ["64-0", "32-1", "16-1"]),
]


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """What Triton gives. It has a folder of its own, as PyTorch would otherwise pick it up."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lfc"
    installed = cache / f"{TRITON.replace('==', '-')}-{sys.implementation.cache_tag}"
    if not installed.exists():
        partial = installed.with_name(f"{installed.name}.{os.getpid()}")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-deps"]
        subprocess.run([*pip, "--target", partial, TRITON], check=True)
        try:
            partial.rename(installed)
        except OSError:  # another worker was first
            shutil.rmtree(partial)
    folder = tmp_path_factory.mktemp("triton")
    subprocess.run(
        [sys.executable, ROOT / "test/ptx/triton_kernels.py", folder],
        env=os.environ | {"PYTHONPATH": str(installed), "TRITON_HOME": str(installed)},
        check=True,
    )
    return json.loads((folder / "triton.json").read_text())


class Case:
    """One of Triton's kernels, with inputs and the result that they should give."""

    def __init__(self, triton, name, folder):
        self.kernel, _, *constants = name.split("-")
        self.compiled, self.folder = triton["kernels"][name], folder
        self.ptx = self.compiled["ptx"]
        self.generator = torch.Generator().manual_seed(0)
        getattr(self, self.kernel)(*map(int, constants))

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator).bfloat16()

    def matmul(self, _, transposes_a, transposes_b):
        rows, depth = 112, 272  # both end within a tile; Triton is promised multiples of 16
        a, b = self.random(128, depth), self.random(depth, 64)
        self.expected = (a.double() @ b.double())[:rows].float()
        self.tensors = [a.T if transposes_a else a, b.T if transposes_b else b]
        self.blocks, self.scalars, self.tolerance = 2, [rows, depth], 1e-5

    def tma_matmul(self, _, transposes_b):
        rows, depth, columns = 100, 304, 120
        a, b = self.random(2, rows, depth), self.random(depth, columns)
        self.expected = (a[1].double() @ b.double()).bfloat16()
        self.tensors = [a, b.T if transposes_b else b]
        self.blocks, self.scalars, self.tolerance = 2, [depth], 2**-7

    def attention(self, size):
        self.tensors = [self.random(1, 320, size) for _ in "qkv"]
        attend = torch.nn.functional.scaled_dot_product_attention
        self.expected = attend(*(x.double() for x in self.tensors), is_causal=True).bfloat16()
        self.blocks, self.scalars, self.tolerance = 5, [], 2**-7

    def arguments(self):
        tensors = [*self.tensors, torch.full_like(self.expected, torch.nan)]
        for i, tensor in enumerate(tensors):
            tensor.contiguous().view(torch.uint8).numpy().tofile(self.folder / f"{i}.bin")
            if not self.compiled["maps"]:
                yield f"{i}.bin"
                continue
            described = self.compiled["maps"][i]
            lists = [",".join(map(str, x[::-1])) for x in (tensor.shape, described["block_size"])]
            yield ":".join([f"{i}.bin", str(16 << described["swizzle"]), *lists])
            yield from [*tensor.shape, *tensor.contiguous().stride()]
        yield from [*self.scalars, 0, 0]  # and Triton's two scratch buffers

    def problem(self, order):
        """The interpreter's complaint, "wrong" for a wrong result, or nothing."""
        (self.folder / "x.ptx").write_text(self.ptx)
        launch = ["x.ptx", self.kernel, self.blocks, 128, self.compiled["shared"], order]
        command = [PROGRAMS.parent / "test/ptx/run-ptx", *map(str, [*launch, *self.arguments()])]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stderr
        if done.returncode:
            return done.stderr
        self.counts = [line.split()[1:] for line in done.stdout.splitlines()]
        raw = bytearray((self.folder / f"{len(self.tensors)}.bin").read_bytes())
        found = torch.frombuffer(raw, dtype=self.expected.dtype).view(self.expected.shape)
        error = (found.double() - self.expected.double()).abs().max()
        return "" if error <= self.tolerance * self.expected.abs().max() else "wrong"

    def plant(self, pattern, replacement):
        self.ptx, count = re.subn(pattern, replacement, self.ptx)
        assert count


@pytest.mark.parametrize("name", KERNELS)
def test_tritons_kernels_give_the_right_results(triton, tmp_path, name):
    case = Case(triton, name, tmp_path)
    for order in ORDERS:
        assert case.problem(order) == ""
    assert any(op.startswith("wgmma" if "sm_90" in name else "mma") for op, _, _ in case.counts)
    # Triton swizzles its operands so that these have no bank conflicts.
    assert all(n == "0" for op, _, n in case.counts if op.startswith(("ldmatrix", "cp.async")))


REGISTER = r"\s*%r\d+"
FAULTS = {
    "a fragment's registers swapped": (
        "matmul-sm_80-64-0-1",
        rf"(mma\.sync[^}}]*}},\s*{{{REGISTER}),({REGISTER}),({REGISTER})",
        r"\1,\3,\2",
        "wrong",
    ),
    "wgmma's registers swapped": (
        "attention-sm_90-32",
        rf"(wgmma\.mma[^}}]*}},\s*{{{REGISTER}),({REGISTER}),({REGISTER})",
        r"\1,\3,\2",
        "wrong",
    ),
    "ldmatrix does not transpose": ("matmul-sm_80-64-1-0", r"\.trans\b", "", "wrong"),
    "wgmma does not transpose": ("matmul-sm_90-64-1-0", r"(wgmma\.mma.*), 1;", r"\1, 0;", "."),
    "a descriptor's swizzle": (
        "matmul-sm_90-64-0-1",
        r"(wgmma\.mma.*}, )(%rd\d+)(.*;)",
        r"{ .reg .b64 d; xor.b64 d, \2, 0xC000000000000000; \1d\3 }",
        "wrong",
    ),
    "a descriptor's stride": (
        "matmul-sm_90-64-0-1",
        r"(wgmma\.mma.*}, )(%rd\d+)(.*;)",
        r"{ .reg .b64 d; sub.s64 d, \2, 0x2000000000; \1d\3 }",
        "wrong",
    ),
    "no wait for cp.async": ("matmul-sm_80-32-0-0", r"cp\.async\.wait_group.*", "", "no wait"),
    "a wait for too few groups": (
        "attention-sm_80-32",
        r"(cp\.async\.wait_group\s+)2",
        r"\g<1>3",
        "no wait",
    ),
    "no barrier": ("matmul-sm_80-32-0-0", r"bar\.sync.*", "", "race"),
    "no proxy fence": ("attention-sm_90-32", r"fence\.proxy\.async.*", "", "fence.proxy.async"),
    "no fence before a TMA store": (
        "tma_matmul-sm_90-64-0",
        r"fence\.proxy\.async.*",
        "",
        "fence.proxy.async",
    ),
    "no wgmma fence": ("matmul-sm_90-32-0-0", r"wgmma\.fence.*", "", "wgmma.fence"),
    "no wait for the scores": ("attention-sm_90-32", r"wgmma\.wait_group.*", "", "in flight"),
    "no wait for a free stage": (
        "tma_matmul-sm_90-32-1",
        r"(wgmma\.wait_group\S*\s+)1",
        r"\g<1>2",
        "no wait orders this write",
    ),
    "no wait for a full stage": (
        "tma_matmul-sm_90-32-1",
        r"mbarrier\.try_wait\S*\s+(\w+).*",
        r"mov.pred \1, 1;",
        "no wait orders this read",
    ),
    "too many bytes expected": ("tma_matmul-sm_90-64-0", r"\], 24576;", "], 24592;", "deadlock"),
    "too few bytes expected": ("tma_matmul-sm_90-64-0", r"\], 24576;", "], 16384;", "no wait"),
    "no wait for a TMA store": (
        "tma_matmul-sm_90-64-0",
        r"cp\.async\.bulk\.wait_group.*",
        "",
        "exits with no wait",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_in_either_order(triton, tmp_path, fault):
    name, pattern, replacement, complaint = FAULTS[fault]
    case = Case(triton, name, tmp_path)
    case.plant(pattern, replacement)
    for order in ORDERS:
        assert re.search(complaint, case.problem(order))


def test_amds_fragment_layouts_are_tritons(triton):
    description = yaml.safe_load((ROOT / "codegen/targets/rocm.yaml").read_text())
    assert "gfx942" in description["chips"]
    for name, chip in description["chips"].items():
        intrinsic = (description["code"] | chip.get("code", {}))["mma"]
        shape = re.fullmatch(r"llvm\.amdgcn\.mfma\.f32\.(\d+x\d+x\d+)\.?bf16(\.1k)?", intrinsic)[1]
        ours = description["mma"] | chip.get("mma", {})
        assert {operand: ours[operand] for operand in "abc"} == triton["mfma"][shape], name
