"""What decides a step's speed and needs no clock: its kernels, their bytes and their PTX."""

import itertools
import json
import os
import re
import shutil
import subprocess

import pytest

from harness import ROOT, layout

PTXAS = shutil.which("ptxas") or shutil.which(
    "ptxas", path=os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"
)
WORKLOADS = ROOT / "test/bench/workloads"
needs_cuda = pytest.mark.skipif(not PTXAS, reason="no CUDA toolkit")


def compile_workload(project, name, *arguments):
    return project.run("lfc", "compile", WORKLOADS / f"{name}.yaml", *arguments).stdout


@needs_cuda
@pytest.mark.parametrize(
    ("precision", "launches", "excess"), [("bf16", 16, 1.02), ("fp8", 31, 1.15)]
)
def test_a_layer_moves_each_activation_no_more_than_it_must(project, precision, launches, excess):
    def costs(layers):
        settings = [f"precision={precision}", f"model_overrides.num_hidden_layers={layers}"]
        compile_workload(project, "gpu-llama-1b", *settings, "-o", "x.lfc")
        return json.loads(project.run("lfc", "inspect", "x.lfc", "--json").stdout)

    two, three = costs(2), costs(3)
    assert three["kernel_launches"] - two["kernel_launches"] == launches
    assert not three["fallbacks"]

    tokens, hidden, wide, rotated = 4 * 4096, 2048, 8192, 2048 + 512
    parameters = three["parameters"] - two["parameters"]
    # In bf16. Each norm, forward: the stream and a branch in, the stream and its normed form out.
    # Backward: the stream and two gradients in, their sum and the normed form out.
    norms = 2 * (4 + 5) * hidden
    activation, rope = (3 + 6) * wide, 3 * 2 * rotated
    # The norm of the gradient, and then AdamW: four f32 in, three out, and the bf16 copy.
    least = 2 * tokens * (norms + activation + rope) + parameters * (4 + 28 + 2)
    assert least <= three["kernel_bytes"] - two["kernel_bytes"] <= excess * least


@needs_cuda
@pytest.mark.parametrize("name", ["gpu-gpt2", "gpu-llama-1b-fp8", "gpu-ernie-moe"])
def test_kernels_are_wide_and_spill_nothing(project, name):
    ptx = compile_workload(project, name, "--emit=ptx")
    (project / "x.ptx").write_text(ptx)
    command = [PTXAS, "-arch=sm_90a", "--warn-on-spills", "--warn-on-local-memory-usage", "x.ptx"]
    done = subprocess.run(command, cwd=project.folder, check=True, capture_output=True, text=True)
    # The small table of sines has libdevice's path for huge angles, which needs a stack.
    assert [line for line in done.stderr.splitlines() if "rotary_emb" not in line] == []

    ir = compile_workload(project, name, "--emit=verify-ranks")
    bodies = {body.partition("(")[0]: body for body in ptx.split(".entry ")[1:]}
    checked = 0
    for kernel, types in re.findall(r"exec.kernel @(\w+) (.*) overwrites", ir):
        # Large tensors of bf16 are the activations.
        if re.search(r"<(\d+x)*\d{4,}x(\d+x)*\d{2,}xbf16", types) and kernel in bodies:
            checked += 1
            assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", bodies[kernel]), kernel
            assert not re.search(r"global(\.nc)?\.[bu](8|16)\b", bodies[kernel]), kernel
    assert checked >= 10


def test_a_profile_accounts_for_a_step(llama):
    llama.train("steps=1")
    before = llama.tensor_files(), llama.metrics("loss")
    table = llama.lfc("train", "--profile", layout(pp=2)).stdout
    assert (llama.tensor_files(), llama.metrics("loss")) == before
    assert table == (llama / "out/profile.txt").read_text()
    assert "pipeline rank 1" in table
    assert re.search(r"\d+%  gemm F32 m=64 n=192 k=64 NT  model.layers.\*.mlp", table)
    assert re.search(r"\d+%  k\d+_\w+  optimizer", table)
    assert "wait for activations to rank 1" in table

    events = json.loads((llama / "out/profile.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["pid"] for span in spans} == {0, 1}
    flops = sum(span["args"]["flops"] for span in spans)
    assert flops == pytest.approx(2 * llama.inspect(layout(pp=2))["step_flops"])
    own = [span for span in spans if span["pid"] == 0]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in itertools.pairwise(own))
