"""A rehearsal of the GPU kit, on a vendor's mock SDK and with tiny workloads."""

import json
import os
import shutil
import sys
import tarfile

import yaml

import pack_kit
from harness import PROGRAMS, ROOT
from kit import verdicts
from lfc.data import token_files
from test_vendors import install

CONFIG = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1}
RECIPE = {"model": ".", "init": "random", "precision": "f32", "seq_length": 64, "steps": 3}
RECIPE |= {"global_batch_size": 2, "data": {"path": "random"}, "checkpoint": {"every": "never"}}
TOOLS = {
    "nvidia-smi": "case $1 in *free*) echo 900;; *=memory.total) echo 1000;; *) echo Mock;; esac",
    # Its racecheck finds a hazard, or hangs if there is a file that says so.
    "compute-sanitizer": """
        tool=$2
        while [ "${1#--}" != "$1" ]; do shift 2; done
        [ "$tool" = memcheck ] && "$@" && echo "========= ERROR SUMMARY: 0 errors" && exit
        [ -e hang ] && sleep 100
        echo "========= RACECHECK SUMMARY: 1 hazard displayed"; exit 3""",
}


def pack(project, *arguments, status=0):
    script = ROOT / "scripts/pack_kit.py"
    options = ["--bin", PROGRAMS, "--workloads", "workloads", *arguments]
    return project.run(sys.executable, script, "packed", *options, status=status).stderr


def test_the_kit_runs_in_slices_and_reports(project):
    install(project, "maca")
    for folder in ["workloads", "tools"]:
        (project / folder).mkdir()
    (project / "workloads/config.json").write_text(json.dumps(CONFIG))
    for name, keys in {
        "gpu-tuning": {"task": "sft", "lora": {"rank": 2}},
        "fill": {"micro_batch_size": 2, "memory_limit": "40MiB"},
    }.items():
        (project / f"workloads/{name}.yaml").write_text(yaml.safe_dump(RECIPE | keys))
    pack(project, "--target", "maca:c500", "--checks", "kernels,send-receive,attention")

    (project / "packed").rename(project / "moved")
    shutil.rmtree(project / "workloads")
    shutil.rmtree(project / "maca/mxgpu_llvm")
    for name, text in TOOLS.items():
        (project / "tools" / name).write_text(f"#!/bin/sh\n{text}\n")
        (project / "tools" / name).chmod(0o755)
    project.environment["PATH"] = f"{project / 'tools'}{os.pathsep}{os.environ['PATH']}"
    project.environment["OUT"] = str(project / "out")

    def run(state, *arguments, status):
        """Without site-packages. Returns what it printed, and the report's steps."""
        command = [sys.executable, "-S", "moved/run", "--state", state, *arguments]
        printed = project.run(*command, status=status).stdout
        return printed, json.loads((project / "out/report.json").read_text())["steps"]

    # No further step is likely to fit in what the first leaves of 18 seconds.
    printed, steps = run("first", "--minutes=0.3", status=75)
    assert list(steps) == ["check-kernels"] and "--from check-attention" in printed
    printed, steps = run("first", "--minutes=0.3", status=75)
    assert [step["status"] for step in steps.values()] == ["passed", "unsupported"]
    conformance = json.loads((project / "out/conformance.json").read_text())
    assert (conformance["how"], len(conformance["checks"])) == ("hardware", 2)

    _, steps = run("fresh", "--from", printed.split()[-1], status=1)
    assert [(name, step["status"]) for name, step in steps.items()] == [
        ("memcheck-kernels", "passed"),
        ("racecheck-kernels", "failed"),
        ("fill", "passed"),
        ("check-send-receive", "passed"),
        ("rank-killed", "passed"),
        ("rank-error", "passed"),
        ("time-gpu-tuning", "passed"),
        ("profile-gpu-tuning", "passed"),
        ("peers-gpu-tuning", "skipped"),
    ]
    assert (steps["fill"]["planned_mib"], steps["fill"]["least_free_mib"]) == (39, 900)
    assert "1 hazard" in (project / "out/report.md").read_text()
    with tarfile.open(project / "out/logs.tar.gz") as logs:
        lines = logs.extractfile("logs/time-gpu-tuning.metrics.jsonl").readlines()
    assert len({json.loads(line)["tokens"] for line in lines}) > 1  # the samples are uneven

    # In TRL's place, a peer that takes ten seconds a step, and has the counts that a file gives.
    (project / "moved/bench/trl_peer.py").write_text("print(open('peer.json').read())")
    peer = {"peer": "trl", "peak_gib": 1}
    ids, labels = token_files.open_set(project / "moved/staged/gpu-tuning/tokens/0", "sft").values()
    inputs = [length - 1 for length, _ in ids.sequence_starts()]
    targets = [int((sample[1:] >= 0).sum()) for _, sample in labels.sequence_starts()]
    for extra, status, detail in [(0, 0, "trl 10000.0 ms"), (1, 1, "saw other inputs")]:
        peer["steps"] = [
            {
                "seconds": 10,
                "input_tokens": sum(inputs[i : i + 2]),
                "tokens": sum(targets[i : i + 2]) + extra,
            }
            for i in range(0, len(inputs), 2)
        ]
        (project / "peer.json").write_text(json.dumps(peer))
        _, steps = run(f"peers-{extra}", "--only=peers-*", "--peers=jax,trl", status=status)
        assert detail in steps["peers-gpu-tuning"]["detail"]

    (project / "hang").touch()
    _, steps = run("fresh", "--retry", "--minutes=0.01", status=1)
    assert (steps["racecheck-kernels"]["status"], len(steps)) == ("timed out", 9)
    assert "rank-killed" in project.run(project / "moved/run", "--only=x", status=2).stderr


def test_a_sweep_compares_the_best_sound_tiles_with_the_library(tmp_path):
    (tmp_path / "replacements").mkdir()
    for kind, (name, library, own) in enumerate(
        [("attention in a", 3, [5, 4]), ("attention in b", 6, [0, 8]), ("gemm in c", 0, [1])]
    ):
        choices = [{"seconds": each, "fault": "" if each else "it hung"} for each in own]
        verdict = {"kind": kind, "name": name, "flops": 1e9, "seconds": library, "choices": choices}
        (tmp_path / "replacements" / name).write_text(json.dumps(verdict))
    found = verdicts.verdicts_in(tmp_path)
    assert verdicts.rates_against_library(found) == {"attention": 0.75}
    assert verdicts.faults_of(found) == ["attention in b, tile choice 1: it hung"]
    assert verdicts.table_of(found).splitlines()[2].split()[:4] == [
        "1.0",
        "6000000.0",
        "-",
        "8000000.0",
    ]


def test_a_kit_that_is_too_large_is_not_left(project):
    (project / "workloads").mkdir()
    arguments = ["--target", "musa:mp_22", "--checks", "attention", "--most-mib", "1"]
    assert "must stay under --most-mib 1" in pack(project, *arguments, status=1)
    assert not (project / "packed").exists()


def test_libraries_travel_unless_every_machine_has_them():
    names = pack_kit.needed_libraries(PROGRAMS / "lfc")
    assert any(name.startswith("libMLIR") for name in names)
    assert not {"libc.so.6", "libstdc++.so.6"} & set(names)
