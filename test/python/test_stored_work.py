"""Nothing that is stored is lost, and what is read is what was stored."""

import json
import os
import shutil
import signal
import subprocess

import pytest
import torch

import tuning
from harness import BYTE_MODEL, PROGRAMS, layout
from processes import RUN, await_end, children, finish, start


def damage(file):
    """Flips the lowest bit of the last weight."""
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("file", ["model", "adapter_model"])
def test_every_reader_verifies_a_checkpoint(llama, file):
    shutil.copy(BYTE_MODEL / "tokenizer.json", llama / "model")
    if file == "adapter_model":
        llama.configure(lora=tuning.LORA)
    llama.train()
    damage(llama / f"out/final/{file}.safetensors")
    cause = "have changed since they were saved"
    llama.refuses(["lfc", "export", "out", "-o", "x"], cause)
    llama.refuses(["lfc", "generate", "out/final", "-p", "a"], cause)
    llama.refuses(["lfc", "eval", "out", "--perplexity", "recipe.yaml"], cause)
    key = "model" if file == "model" else "lora.init"
    llama.refuses_to_train([f"{key}=out", "output=next"], cause)


@pytest.mark.parametrize("name", ["base", "base/final"])
def test_an_adapter_keeps_its_base_while_that_run_goes_on(llama, name):
    llama.train("output=base")
    if name == "base":  # as an unfinished run leaves it
        (llama / "base/final/keep").unlink()
        (llama / "base/final").unlink()
    adapter = [f"model={name}", f"lora={json.dumps(tuning.LORA)}"]
    llama.train(*adapter)
    llama.run("lfc", "export", "out", "-o", "before")
    llama.train("output=base", "steps=6", "checkpoint={every: 1, keep: 1}")
    llama.run("lfc", "export", "out", "-o", "after")
    before, after = (llama / f"{each}/model.safetensors" for each in ("before", "after"))
    assert before.read_bytes() == after.read_bytes()
    assert "checkpoint-3, which it began with" in llama.train(*adapter, "steps=4")


def test_a_base_that_cannot_be_kept_is_refused(llama):
    llama.train("checkpoint.every=1")
    (llama / "out/checkpoint-2/keep").mkdir()  # which nobody can write, not even root
    settings = ["model=out/checkpoint-2", "lora.rank=2", "output=tuned"]
    assert "could prune the adapter's base" in llama.train(*settings, status=1)
    assert not list((llama / "tuned").glob("checkpoint-*"))


def test_an_unmarked_final_checkpoint_outlives_more_steps(llama):
    llama.train("steps=1")
    (llama / "out/checkpoint-1/keep").unlink()
    llama.train("checkpoint.every=1", "checkpoint.keep=1")
    assert (llama / "out/checkpoint-1/keep").exists()


def test_an_export_into_a_checkpoint_is_not_pruned_with_it(llama):
    llama.train("checkpoint.every=1")
    llama.run("lfc", "export", "out/checkpoint-2", "-o", "out/checkpoint-2/merged")
    llama.train("checkpoint.every=1", "steps=6")
    assert (llama / "out/checkpoint-2/merged/model.safetensors").is_file()


def test_a_run_in_its_models_folder_stands_for_the_trained_weights(llama):
    """The first release allowed such a run. It still resumes, but no new one starts."""
    llama.refuses_to_train(["output=model"], "holds a model")
    llama.train("output=whole")
    llama.train("steps=2", "output=old")
    shutil.copytree(llama / "old", llama / "model", symlinks=True, dirs_exist_ok=True)
    llama.train("output=model")
    for name in ("model", "whole"):
        llama.run("lfc", "export", name, "-o", f"{name}-x", "--dtype", "f32")
    got, wanted = (llama / f"{name}-x/model.safetensors" for name in ("model", "whole"))
    assert got.read_bytes() == wanted.read_bytes()


def test_an_artifact_is_not_written_over_an_input(llama):
    for name in ("model/config.json", "tokens.bin"):
        llama.refuses(["lfc", "compile", "recipe.yaml", "-o", name], "this command reads")


def test_a_folder_that_exists_is_filled_and_not_replaced(llama):
    for command, name in [
        (["export", "model", "-o"], "model.safetensors"),
        (["train", "recipe.yaml", "--stage"], "train.lfc"),
    ]:
        folder = llama / command[0]
        folder.mkdir()
        inode = folder.stat().st_ino
        llama.run("lfc", *command, folder)
        assert folder.stat().st_ino == inode
        assert (folder / name).is_file()
        assert not list(folder.glob("*partial*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_command_leaves_no_draft_and_no_child(llama, number):
    python = llama / "slow-python"
    python.write_text("#!/bin/sh\necho began >&2\nexec sleep 100\n")
    python.chmod(0o755)
    shutil.copy(BYTE_MODEL / "tokenizer.json", llama / "model")
    before = set(llama.folder.iterdir())
    command = [PROGRAMS / "lfc", "export", "model", "-o", "x"]
    with start(llama, *command, LFC_PYTHON=str(python)) as process:
        assert "began\n" in process.stderr
        started = children(process.pid)
        assert set(llama.folder.iterdir()) > before
        process.send_signal(number)
        assert "error" not in finish(process, -number)
    await_end(started)
    assert set(llama.folder.iterdir()) == before


def test_closed_standard_streams_put_no_log_into_the_metrics(llama):
    llama.lfc("compile", "-o", "x.lfc")
    command = ["sh", "-c", '"$0" x.lfc <&- >&- 2>&-', RUN]
    subprocess.run(command, cwd=llama.folder, env=llama.environment, check=True)
    assert llama.metrics("step") == [1, 2, 3]


@pytest.mark.parametrize("settings", [[], [layout(dp=2), "dpo.reference=other"]])
def test_the_reference_pass_stops_and_resumes(llama, settings):
    llama.add_model("llama", name="other", seed=1)
    tuning.add_data(llama, "dpo")
    # Each start has time for one of the three batches, or for one step.
    for _ in range(3):
        assert "reference's pass" in llama.train(*settings, "time_limit=0.001s", status=75)
        assert not (llama / "out/metrics.jsonl").exists()
    llama.train(*settings, "time_limit=0.001s", status=75)
    assert llama.metrics("step") == [1]
    llama.train(*settings)
    llama.train(*settings, "output=whole")
    assert llama.tensor_files() == llama.tensor_files("whole/final")
    assert not (llama / "out/.reference-scores").exists()


def test_the_scores_of_another_reference_are_not_taken(llama):
    llama.add_model("llama", name="other", seed=1)
    tuning.add_data(llama, "dpo")
    llama.train("model=other", "time_limit=0.001s", status=75)
    llama.train()
    llama.train("output=whole")
    assert llama.tensor_files() == llama.tensor_files("whole/final")


def test_a_step_with_no_target_is_no_update(llama):
    rows = tuning.add_data(llama, "sft", count=8)
    unanswered = [(ids, torch.full_like(ids, -100)) for ids, _ in rows[:4]]
    tuning.write_samples(llama / "gaps", rows[:4] + 6 * unanswered + rows[4:])
    assert "no target" in llama.train("data.path=gaps", "steps=8")
    llama.train("steps=2", "output=whole")
    first, last = llama.metrics("loss", "whole")
    assert llama.metrics("loss") == [first, *6 * [None], last]
    assert llama.metrics("skipped") == [None, *6 * [True], None]
    assert llama.tensor_files() == llama.tensor_files("whole/final")

    tuning.write_samples(llama / "late", unanswered + rows)
    assert "had a target" in llama.train("data.path=late", "steps=1", "output=none", status=1)


@pytest.mark.parametrize("name", ["labels_document.bin", "input_ids_document.idx"])
def test_a_token_file_that_is_cut_off_ends_the_run(llama, name):
    tuning.add_data(llama, "sft")
    with start(llama, PROGRAMS / "lfc", "train", "recipe.yaml", "steps=10000000") as process:
        try:
            assert any(line.startswith("training ") for line in process.stderr)
            os.truncate(llama / f"tokens_packed_{name}", 0)
            assert f"{name} changed during the run" in finish(process, 1)
        finally:
            process.kill()
