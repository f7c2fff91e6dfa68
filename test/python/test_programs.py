"""compile, inspect, --stage and lfc-run."""

import shutil
import subprocess

import pytest

from harness import BYTE_MODEL, PROGRAMS, ROOT


@pytest.mark.parametrize("program", ["lfc", "lfc-run"])
def test_help_and_version(project, program):
    assert "Example" in project.run(program, "--help").stdout
    assert project.run(program, "--version").stdout.startswith(f"{program} 0.")
    assert "Usage" in project.run(program, status=2).stderr


def test_the_runtime_is_small_and_stands_alone(tmp_path):
    program, stripped = PROGRAMS / "lfc-run", tmp_path / "stripped"
    libraries = subprocess.check_output(["ldd", program], text=True).lower()
    assert "libc.so" in libraries
    for name in ("libllvm", "libmlir", "libpython", "libcuda", "libcublas", "libcudnn"):
        assert name not in libraries
    subprocess.run(["strip", "-o", stripped, program], check=True)
    assert stripped.stat().st_size < 10**7


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_compiling_needs_only_the_config(project, family):
    model = project.add_model(family)
    (project / "model/model.safetensors").unlink()
    project.configure(data={})
    facts = project.inspect()
    assert (facts["parameters"], facts["ranks"]) == (model.num_parameters(), 1)
    assert facts["peak_bytes"] == sum(facts["memory"].values()) > 12 * facts["parameters"]
    assert facts["kernels"] > 0
    assert facts["library_calls"]["attention"] == 4  # two layers, two micro-batches
    assert f"{model.num_parameters():,}" in project.run("lfc", "inspect", "x.lfc").stdout


def test_the_runtime_takes_defaults_from_the_artifact(llama):
    llama.lfc("compile", "-o", "x.lfc")
    llama.run("lfc-run", "x.lfc", "optimizer.lr=0.05")
    llama.train("optimizer.lr=0.05", "output=direct")
    assert llama.metrics("lr") == [0.05] * 3
    assert llama.tensor_files() == llama.tensor_files("direct/final")
    llama.refuses(["lfc-run", "x.lfc", "seq_length=16"], "seq_length", "compile")


def test_token_files_and_a_local_model_need_no_python(llama):
    llama.environment["LFC_PYTHON"] = str(llama / "no-python")
    llama.train()


def test_a_staged_folder_moves_and_needs_nothing_else(llama):
    llama.environment["LFC_CACHE"] = str(llama / "cache")
    shutil.copy(BYTE_MODEL / "tokenizer.json", llama / "model")
    shutil.copy(ROOT / "LICENSE", llama / "text.txt")
    blend = [{"path": "text.txt", "weight": 1}, {"path": "tokens", "weight": 1}]
    llama.train("output=first")
    llama.configure(data={"path": blend, "validation": "text.txt"}, **{"from": "first"})
    llama.train("output=direct", "steps=2")
    llama.train("--stage", "job")
    assert not (llama / "out").exists()

    for folder in ("cache", "model", "first"):
        shutil.rmtree(llama / folder)
    for file in ("tokens.bin", "tokens.idx", "text.txt"):
        (llama / file).unlink()
    run_file = (llama / "job").rename(llama / "moved") / "run.yaml"
    run_file.write_text(run_file.read_text().replace("\nsteps: 3", "\nsteps: 2"))
    llama.run("lfc-run", "moved")
    assert llama.tensor_files("moved/out/final") == llama.tensor_files("direct/final")
    assert llama.metrics("val_loss", "moved/out") == llama.metrics("val_loss", "direct")
    assert (llama / "moved/out/final/tokenizer.json").exists()
