"""What must hold of the tensor-core kernels at real models' shapes, where tiles are largest."""

import json
import re
import subprocess
from collections import Counter, defaultdict

import pytest
import yaml

from harness import PROGRAMS
from test_speed import PTXAS, needs_cuda

pytestmark = pytest.mark.long

# Tiles do not depend on the count of layers, nor on more of a vocabulary than this.
MODELS = {
    "llama-8b": {"model_type": "llama", "num_hidden_layers": 1}
    | {"hidden_size": 4096, "intermediate_size": 14336}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "gemma2-9b": {"model_type": "gemma2", "num_hidden_layers": 2}
    | {"hidden_size": 3584, "intermediate_size": 14336, "sliding_window": 1024}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256},
    "qwen3-30b": {"model_type": "qwen3_moe", "num_hidden_layers": 1}
    | {"hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_experts": 32, "num_experts_per_tok": 8}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    "smollm2-lora": {"model_type": "llama", "num_hidden_layers": 2}
    | {"hidden_size": 576, "intermediate_size": 1536}
    | {"num_attention_heads": 9, "num_key_value_heads": 3},
    "mamba2-1.3b": {"model_type": "mamba2", "num_hidden_layers": 1, "hidden_size": 2048}
    | {"num_heads": 64, "head_dim": 64, "state_size": 128, "n_groups": 1},
    "mamba2-wide-heads": {"model_type": "mamba2", "num_hidden_layers": 1, "hidden_size": 2048}
    | {"num_heads": 32, "head_dim": 128, "state_size": 128, "n_groups": 8},
    "qwen3.5-27b": {"model_type": "qwen3_5_text", "num_hidden_layers": 1, "hidden_size": 5120}
    | {"layer_types": ["linear_attention"], "intermediate_size": 2048}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 48},
    "kimi-48b": {"model_type": "kimi_linear", "num_hidden_layers": 1, "hidden_size": 2304}
    | {"layer_types": ["linear_attention"], "intermediate_size": 2048, "pad_token_id": None},
}
EXPECTED = {
    "sm_80": ["mma.sync.aligned.m16n8k16", "ldmatrix", "cp.async.cg"],
    "sm_89": ["mma.sync.aligned.m16n8k", "ldmatrix", "cp.async.cg"],
    "sm_90": ["wgmma.mma_async", "cp.async"],
}
CASES = [(model, chip, "bf16") for model in MODELS for chip in ("sm_80", "sm_90")]
CASES += [("llama-8b", "sm_89", "fp8"), ("llama-8b", "sm_90", "fp8"), ("qwen3-30b", "sm_90", "fp8")]


def assert_mixer_and_matmuls(model, names):
    mixer = "scan" if model.startswith(("mamba", "qwen3.5", "kimi")) else "attention"
    assert {mixer in name for name in names} == {True, False}


def configure(project, model, target, precision="bf16"):
    (project / "model").mkdir()
    config = MODELS[model] | {"vocab_size": 8192, "max_position_embeddings": 8192}
    (project / "model/config.json").write_text(json.dumps(config))
    project.configure(target=target, precision=precision, kernels="own", init="random")
    if target == "cuda:sm_89":  # which has no scales for blocks
        project.configure(fp8={"scaling": "tensor"})
    if model.endswith("lora"):
        project.configure(lora={"rank": 64})
    project.configure(seq_length=2048, micro_batch_size=2, global_batch_size=2)
    assert not project.inspect()["fallbacks"]


def comes_again(lines, use, avoided):
    """Whether a path leads from a line of PTX back to it, and misses another."""
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    pending, seen = [use + 1], {avoided, len(lines)}
    while pending and use not in seen:
        if (number := pending.pop()) in seen:
            continue
        seen.add(number)
        if branch := re.search(r"bra\S*\s+(\$\w+);", lines[number]):
            pending.append(labels[branch[1]])
        if not lines[number].startswith(("bra", "ret")):
            pending.append(number + 1)
    return use in seen


def wgmma_operands_from_outside_loops(ptx):
    """ptxas 13.0 may give such a register to another value within the loop."""
    for kernel in ptx.split(".entry ")[1:]:
        lines = [line.strip() for line in kernel.splitlines()]
        for use, line in enumerate(lines):
            if operand := re.match(r"wgmma\.mma_async\S+ \{[^}]*\}, \{(%r\d+),", line):
                name = re.compile(rf"{operand[1]}\b")
                written = next(number for number, each in enumerate(lines) if name.search(each))
                if comes_again(lines, use, written):
                    yield lines[0]


def run(project, *command):
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@needs_cuda
@pytest.mark.parametrize(("model", "chip", "precision"), CASES)
def test_nvidias_kernels_have_no_spills_notes_races_or_bank_conflicts(
    project, model, chip, precision
):
    configure(project, model, f"cuda:{chip}", precision)
    ptx = project.lfc("compile", "--emit=ptx").stdout
    (project / "x.ptx").write_text(ptx)
    assert not set(wgmma_operands_from_outside_loops(ptx))

    # This also fails on a race, a deadlock or an access out of bounds.
    sampled = run(project, PROGRAMS.parent / "test/ptx/sample-kernels", "x.lfc", "x.ptx")
    opcodes, conflicts = defaultdict(set), Counter()
    for kernel, _, opcode, _, count in map(str.split, sampled.stdout.splitlines()):
        opcodes[kernel].add(opcode)
        if opcode.startswith(("ldmatrix", "cp.async")):
            conflicts[kernel, opcode] += int(count)
    assert not +conflicts

    multiplying = [name for name, used in opcodes.items() if any("mma" in op for op in used)]
    assert_mixer_and_matmuls(model, multiplying)
    assert any("e4m3" in op for name in multiplying for op in opcodes[name] if "mma" in op) == (
        precision == "fp8"
    )
    for name in multiplying:
        for prefix in EXPECTED[chip]:
            assert any(op.startswith(prefix) for op in opcodes[name]), f"{name} has no {prefix}"

    architecture = re.search(r"^\.target (\w+)", ptx, re.M)[1]
    warnings = ["--warn-on-spills", "--warn-on-local-memory-usage"]
    entries = ",".join(opcodes)
    assembled = run(project, PTXAS, f"-arch={architecture}", *warnings, "-e", entries, "x.ptx")
    # Notes such as C7510 say that ptxas has serialized the wgmmas.
    assert assembled.stdout + assembled.stderr == ""


@pytest.mark.parametrize("model", MODELS)
def test_amds_kernels_use_mfma_and_no_scratch_memory(project, model):
    configure(project, model, "rocm:gfx942")
    objects = (project / "x.lfc").read_bytes().split(b"\x7fELF")[1:]
    multiplying = []
    for code in objects:
        (project / "x.hsaco").write_bytes(b"\x7fELF" + code)
        listing = run(project, "llvm-objdump-22", "-d", "x.hsaco").stdout
        bodies = dict(re.findall(r"<(\w+)>:\n(.*?)(?=\n\n|\Z)", listing, re.S))
        notes = run(project, "llvm-readelf-22", "--notes", "x.hsaco").stdout
        for kernel in yaml.safe_load(re.search(r"---\n.*", notes, re.S)[0])["amdhsa.kernels"]:
            if "v_mfma_f32_16x16x16_bf16" in bodies[kernel[".name"]]:
                multiplying.append(kernel)
    assert_mixer_and_matmuls(model, [kernel[".name"] for kernel in multiplying])
    scratch = {kernel[".name"]: kernel[".private_segment_fixed_size"] for kernel in multiplying}
    assert not +Counter(scratch)
