"""The cache's tokens are those of the files, whatever befalls either, and old runs keep theirs."""

import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from harness import BYTE_MODEL, PROGRAMS
from processes import await_end, children, start
from token_files import read_documents


@pytest.fixture
def project(project):
    project.environment["LFC_CACHE"] = str(project / "cache")
    return project


def prepare(project, path):
    return project.lfc("prepare", f"model={BYTE_MODEL}", f"data.path={path}").stdout.strip()


@pytest.mark.parametrize(
    ("ending", "damage"),
    [
        (".bin", lambda data: data[:-2]),
        (".bin", lambda data: b"X" + data[1:]),
        (".idx", lambda data: data[:-2]),
    ],
)
def test_damaged_tokens_are_made_again(project, ending, damage):
    (project / "a.txt").write_text("sound")
    file = Path(prepare(project, "a.txt") + ending)
    file.write_bytes(damage(file.read_bytes()))
    assert read_documents(prepare(project, "a.txt")) == [list(b"sound")]


def around_python(project, before, after=":"):
    """Has lfc run these shell commands just before and after it tokenizes."""
    script = project / "python"
    script.write_text(f'#!/bin/sh\n{before}\n{sys.executable} "$@" || exit\n{after}\n')
    script.chmod(0o755)
    project.environment["LFC_PYTHON"] = str(script)


@pytest.mark.parametrize(("after", "last"), [(":", b"new"), ("printf old > a.txt", b"old")])
def test_a_file_that_changes_as_it_is_read_spoils_no_entry(project, after, last):
    for name in ("a.txt", "b.txt"):
        (project / name).write_text("old")
    around_python(
        project, "[ -e once ] || printf new > a.txt", f"[ -e once ] || {after}; touch once"
    )
    assert read_documents(prepare(project, "a.txt")) == [list(last)]
    assert read_documents(prepare(project, "b.txt")) == [list(b"old")]


def test_a_file_that_keeps_changing_is_refused(project):
    (project / "a.txt").write_text("old")
    around_python(project, "echo more >> a.txt")
    done = project.lfc("prepare", f"model={BYTE_MODEL}", "data.path=a.txt", status=2)
    assert "a.txt keeps changing" in done.stderr
    assert not list((project / "cache/tokens").iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_ended_command_leaves_no_process_or_draft(project, number):
    (project / "a.txt").write_text("many words " * 4_000_000)
    command = ["prepare", "recipe.yaml", f"model={BYTE_MODEL}", "data.path=a.txt"]
    process = start(project, PROGRAMS / "lfc", *command)
    while not any(file.stat().st_size for file in (project / "cache").rglob("*.bin.partial-*")):
        assert process.poll() is None
        time.sleep(0.02)
    (python,) = children(process.pid)
    started = [python, *children(python)]
    process.send_signal(number)
    process.communicate()
    await_end(started)
    assert not list((project / "cache/tokens").iterdir())


# The name that format 2 gave to the files below. It took the test split of a folder too.
EARLIER_ENTRY = "cache/tokens/456842adce8b0fd8"
TOKENIZER = """{"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "<end>": 2}, "merges": []}}"""


def add_earlier_sources(project):
    project.add_model("llama")
    (project / "model/generation_config.json").unlink()
    (project / "model/tokenizer.json").write_text(TOKENIZER)
    (project / "set").mkdir()
    (project / "set/test.txt").write_text("abb" * 100)
    (project / "set/train.txt").write_text("aab" * 100)


def test_a_run_that_began_on_format_2_goes_on_with_its_tokens(project):
    add_earlier_sources(project)
    project.lfc("prepare", "data.path=set/*", "-o", EARLIER_ENTRY)
    (project / f"{EARLIER_ENTRY}.report.txt").touch()
    project.train(f"data.path={EARLIER_ENTRY}", "steps=3", "output=unbroken")
    project.train(f"data.path={EARLIER_ENTRY}", "steps=1")
    for steps in (2, 3):
        project.train("data.path=set", f"steps={steps}")
    assert project.tensor_files() == project.tensor_files("unbroken/final")

    def is_refused():
        return "data.path was" in project.train("data.path=set", "steps=4", status=2)

    (project / "set/more.txt").write_text("a")
    assert is_refused()
    (project / "set/more.txt").unlink()
    shutil.rmtree(project / "cache/tokens")
    assert is_refused()
    project.train("data.path=set", "from=out", "output=further", "steps=1")
