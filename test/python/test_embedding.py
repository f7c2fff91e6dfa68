"""An installed lfc, used outside the checkout: its programs, the C API and the Python class."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import BYTE_MODEL, PROGRAMS, ROOT, layout
from lfc.trainer import Trainer


def check(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has been moved since it was installed."""
    folder = tmp_path_factory.mktemp("installed")
    check("cmake", "--install", PROGRAMS.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "dé placé")


def test_the_installed_programs_tokenize_compile_and_train(project, prefix):
    shutil.copytree(BYTE_MODEL, project / "model")
    (project / "text.txt").write_text("the quick brown fox " * 100)
    project.configure(init="random", data={"path": "text.txt"})
    environment = project.environment | {"LFC_PYTHON": sys.executable, "PYTHONVERBOSE": "1"}
    command = [prefix / "bin/lfc", "train", "recipe.yaml"]
    done = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True)
    assert done.returncode == 0
    assert bytes(prefix / "share/lfc/python/lfc") in done.stderr
    assert bytes(ROOT / "tools/python") not in done.stderr
    assert "--differentiate" in check(prefix / "bin/lfc-opt", "--help")


def test_the_examples_in_c_and_python_learn_alike(llama, prefix):
    llama.lfc("compile", "-o", "x.lfc")
    shutil.copytree(ROOT / "examples/embed", llama / "embed")
    compiler = "-DCMAKE_C_COMPILER=clang-22", "-DCMAKE_C_FLAGS=-std=c99 -pedantic -Wall -Werror"
    configure = "cmake", "-GNinja", "-S.", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}"
    check(*configure, *compiler, cwd=llama / "embed")
    check("cmake", "--build", "build", cwd=llama / "embed")
    in_c = check(llama / "embed/build/count", "x.lfc", "c", cwd=llama.folder).splitlines()
    environment = os.environ | {"PYTHONPATH": str(prefix / "share/lfc/python")}
    command = sys.executable, "embed/count.py", "x.lfc", "python"
    in_python = check(*command, cwd=llama.folder, env=environment).splitlines()

    assert in_c[:-1] == in_python[:-1]
    assert float(in_c[-2].split()[1]) < float(in_c[0].split()[1]) / 4
    assert llama.tensor_files("c/final") == llama.tensor_files("python/final")
    symbols = check(
        "nm", "-D", "--defined-only", "--format=just-symbols", prefix / "lib/liblfc.so"
    ).split()
    assert [symbol for symbol in symbols if not symbol.startswith("lfc_")] == []


def test_fed_rows_train_as_lfc_run_does_and_resume(project):
    project.add_model("gpt2", resid_pdrop=0.1)
    tokens = project.add_tokens(count=32 * 10 + 1)
    project.train()
    project.lfc("compile", "-o", "x.lfc")
    inputs, targets = tokens[:-1].reshape(-1, 32), tokens[1:].reshape(-1, 32)

    losses = []
    for first in range(0, 10, 4):  # the last batch is short
        with Trainer(project / "x.lfc", {"output": project / "fed"}) as trainer:
            assert trainer.metrics == {"step": first / 4, "total_tokens": first * 32}
            losses.append(trainer.step(inputs[first:][:4], targets[first:][:4])["loss"])
            saved = trainer.save()
            read = {name: trainer.tensor(name) for name in trainer.tensor_names}
    assert losses == pytest.approx(project.metrics("loss"), rel=1e-7)
    assert project.tensor_files("fed/final") == project.tensor_files()
    stored = load_file(saved / "model.safetensors") | load_file(
        saved / "optimizer/state.safetensors"
    )
    assert read.keys() == stored.keys()
    assert all(np.array_equal(read[name], stored[name]) for name in stored)


def test_a_trainer_that_lost_its_folder_raises_and_the_program_goes_on(llama):
    llama.lfc("compile", "-o", "x.lfc")
    options, rows = {"output": llama / "out", "steps": 9}, np.ones((4, 32), int)
    first = Trainer(llama / "x.lfc", options)
    shutil.rmtree(llama / "out")
    with first, Trainer(llama / "x.lfc", options) as second:
        time.sleep(1.5)  # the first one's lock looks each second
        for call in [first.save, lambda: first.step(rows, rows)]:
            with pytest.raises(RuntimeError, match="was moved or deleted"):
                call()
        second.step(rows, rows)
        assert second.save().name == "checkpoint-1"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_the_folder(llama):
    llama.lfc("compile", "-o", "x.lfc")
    options = {"output": llama / "out", "steps": 9}
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True)
    with Trainer(llama / "x.lfc", options):
        worker.start()
    with Trainer(llama / "x.lfc", options) as again:
        assert again.metrics["step"] == 0
    worker.kill()


def test_bad_input_raises_and_changes_nothing(llama):
    llama.lfc("compile", layout(dp=2), "-o", "two.lfc")
    llama.lfc("compile", "-o", "x.lfc")
    for artifact, options, cause in [
        ("recipe.yaml", {}, "not an lfc artifact"),
        ("two.lfc", {}, "one rank"),
        ("x.lfc", {"seq_length": 8}, "was fixed"),
        ("x.lfc", {"optimizer.rl": 1}, "the nearest is optimizer.lr"),
        ("x.lfc", {"data.path": "tokens"}, "has no effect"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Trainer(llama / artifact, options)

    trainer, rows = Trainer(llama / "x.lfc", {"steps": 1}), np.ones((4, 32), int)
    for tokens, targets, cause in [
        (rows[:, 1:], rows[:, 1:], r"must be \(sequences, 32\)"),
        (rows / 2, rows, "must be integers"),
        (rows << 32, rows, "fit 32 bits"),
        (rows, rows * 257, "target 0 of sequence 0 is 257"),
        (-rows, rows, "token 0 of sequence 0 is -1"),
        (np.tile(rows, (2, 1)), np.tile(rows, (2, 1)), "has 8 sequences"),
    ]:
        with pytest.raises(ValueError, match=cause):
            trainer.step(tokens, targets)
    assert trainer.step(rows, np.where(np.arange(32) < 30, -100, rows))["tokens"] == 8
    for call, cause in [
        (lambda: trainer.step(rows, rows), "has taken its 1 steps"),
        (lambda: trainer.tensor("nothing"), "no tensor nothing"),
        (trainer.save, "set output"),
        (lambda: trainer.close() or trainer.metrics, "closed"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    assert not (llama / "out").exists()
