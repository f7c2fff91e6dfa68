"""A rank's process takes the memory that the compiler planned, and a fixed allowance."""

import json
import subprocess
import sys

import pytest

from harness import CONFIGS, PROGRAMS, layout
from policies import GRPO, add_policy, write_rows

# As docs/planning.md states them.
ALLOWANCE, RANK_ALLOWANCE = 12 * 2**20, 24 * 2**20
SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6, "head_dim": 64}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 8000}
EXPERTS = {"moe_intermediate_size": 256}
# A child inherits its parent's peak, so a small process stands between.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"""

RECIPES = {
    "plain": ("llama", []),
    "selective": ("llama", ["recompute=selective"]),
    "full-bf16": ("llama", ["recompute=full", "precision=bf16"]),
    "muon": ("llama", ["optimizer.name=muon", "optimizer.ns_steps=1"]),
    "zero1": ("llama", [layout(dp=2)]),
    "zero3-full": ("llama", [layout(dp=2, zero=3), "recompute=full"]),
    "tensor": ("llama", [layout(tp=2)]),
    "pipeline": ("llama", [layout(pp=2)]),
    "context": ("llama", [layout(cp=2), "recompute=selective"]),
    "experts": ("qwen3_moe", []),
    "experts-full": ("qwen3_moe", ["recompute=full"]),
    "expert-parallel": ("qwen3_moe", [layout(dp=2, ep=2)]),
}


@pytest.mark.parametrize(("family", "settings"), RECIPES.values(), ids=RECIPES)
@pytest.mark.long("plain", "zero3-full", "expert-parallel")
def test_the_peak_is_the_planned_one(project, family, settings):
    config = CONFIGS[family] | SIZES | (EXPERTS if "moe" in family else {})
    (project / "model").mkdir()
    (project / "model/config.json").write_text(json.dumps(config | {"model_type": family}))
    project.configure(init="random", data={"path": "random"}, checkpoint={"every": "never"})
    project.configure(seq_length=512, micro_batch_size=1, global_batch_size=2, steps=1)
    assert_peak_is_planned(project, project.inspect(*settings), "x.lfc")


@pytest.mark.parametrize("sequences", [2, 32], ids=["training", "sampling"])
@pytest.mark.long("sampling")
def test_the_peak_of_either_phase_of_grpo(project, sequences):
    add_policy(project, **SIZES)
    project.configure(
        grpo=GRPO | {"generations": 2, "max_tokens": 4},
        lora={"rank": 8},
        checkpoint={"every": "never"},
    )
    # Prompts fill their sequences, as a CPU's untouched memory would not count.
    rows = [{"prompt": f"w{30 + number:03} " * 252, "divisor": 2} for number in range(16)]
    write_rows(project / "prompts.jsonl", rows)
    project.configure(seq_length=256, micro_batch_size=1, global_batch_size=32, steps=1)
    project.configure(init="random")
    facts = project.inspect(f"sampling_batch_size={sequences}")
    assert (facts["memory"].get("cache", 0) > 0) == (sequences == 32)
    project.train(f"sampling_batch_size={sequences}", "--stage", "staged")
    assert_peak_is_planned(project, facts, "staged")


def assert_peak_is_planned(project, facts, artifact):
    done = subprocess.run(
        [sys.executable, "-S", "-c", MEASURE, PROGRAMS / "lfc-run", artifact],
        cwd=project.folder,
        env=project.environment | {"LFC_POISON": "0", "LFC_THREADS": "2"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    measured, planned = int(done.stdout), facts["peak_bytes"]
    print(f"planned {planned / 2**20:.1f} MiB, measured {measured / 2**20:.1f} MiB")
    allowance = ALLOWANCE if facts["ranks"] == 1 else RANK_ALLOWANCE
    assert 0.97 * planned <= measured <= 1.03 * planned + allowance
