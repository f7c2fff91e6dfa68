"""Samples that are too long, the report, many cores, and the commands as lfc calls them."""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from lfc import InputError
from lfc.data import progress, text, token_files, workers
from lfc.data.merging import merge
from prepared import prepare_files, request
from token_files import read_documents

PACKAGE = Path(__file__).resolve().parents[2] / "tools/python"

# These have 8, 11 and 13 tokens.
RECORDS = [{"prompt": p, "response": r} for p, r in [("q", "a"), ("q", "abcd"), ("qrstuv", "a")]]
SHORT = "<user>q<end>\n<assistant>«a<end>»\n"


def test_long_samples_are_refused_with_the_length_that_would_do(workshop):
    message = (
        r"seq_length is 7, .* 2 of 3 samples, the first at .*rows.jsonl:2\. The longest, at "
        r".*rows.jsonl:3, has 13 tokens\. Set seq_length=12 or more"
    )
    with pytest.raises(InputError, match=message):
        workshop.prepare(RECORDS, max_tokens=8, bad_rows="skip")
    assert not list(workshop.prefix.parent.iterdir())
    assert len(workshop.prepare(RECORDS, max_tokens=13).samples()) == 3


def test_long_samples_are_dropped_on_request(workshop):
    assert workshop.prepare(RECORDS, max_tokens=8, too_long="drop").samples() == [SHORT]
    assert "more than 8 tokens: 2 samples, as at rows.jsonl:2" in workshop.report()


def test_a_cut_reply_counts_as_far_as_it_goes_and_gets_no_stop_token(workshop):
    workshop.prepare(RECORDS, max_tokens=8, too_long="cut")
    assert workshop.samples() == [SHORT, "<user>q<end>\n<assistant>«abc»"]
    assert workshop.sequences("attention_mask") == [[1] * 8] * 2
    assert workshop.report().splitlines() == [
        "2 samples, 16 tokens, 5 counted (31%); the longest had 13 tokens",
        "cut to 8 tokens: 1 sample, as at rows.jsonl:2",
        "dropped since cutting left no reply: 1 sample, as at rows.jsonl:3",
    ]


@pytest.mark.parametrize("too_long", ["cut", "drop"])
def test_data_with_no_counted_token_is_refused(workshop, too_long):
    with pytest.raises(InputError, match=r"(?s)no counted token.*3 samples.*seq_length is 4"):
        workshop.prepare(RECORDS, max_tokens=5, too_long=too_long)
    assert not list(workshop.prefix.parent.iterdir())


def test_a_pair_that_is_or_becomes_the_same_is_dropped(workshop):
    replies = [("abcd", "abce"), ("a", "a"), ("a", "abcd")]
    records = [{"prompt": "q", "chosen": good, "rejected": bad} for good, bad in replies]
    workshop.prepare(records, task="dpo", max_tokens=8, too_long="cut")
    assert workshop.pairs() == [(SHORT, "<user>q<end>\n<assistant>«abc»")]
    assert workshop.report().splitlines()[1:] == [
        "cut to 8 tokens: 1 pair, as at rows.jsonl:3",
        "dropped since cutting made chosen and rejected the same: 1 pair, as at rows.jsonl:1",
        "dropped since chosen and rejected are the same: 1 pair, as at rows.jsonl:2",
    ]


@pytest.mark.parametrize(("task", "field"), [("sft", "response"), ("pretrain", "text")])
def test_cores_and_batches_change_no_byte(workshop, monkeypatch, task, field):
    records = [
        {"prompt": "q", field: str(n) * (n % 7 + 1) if n % 11 else None} for n in range(1, 200)
    ]

    def files():
        workshop.prepare(records, task=task, bad_rows="skip")
        return {file.name: file.read_bytes() for file in workshop.prefix.parent.iterdir()}

    alone = files()
    assert "skipped: 18 broken records" in workshop.report()
    assert "and 13 more" in workshop.report()
    monkeypatch.setattr(workers, "core_count", lambda: 3)
    monkeypatch.setattr(workers, "BATCH_ITEMS", 4)
    monkeypatch.setattr(token_files, "CHUNK", 5)
    assert files() == alone
    with pytest.raises(InputError, match=r"rows\.jsonl:11: "):
        workshop.prepare(records, task=task)


def test_work_is_done_by_other_processes_and_a_death_is_an_error(monkeypatch):
    monkeypatch.setattr(workers, "core_count", lambda: 2)
    assert os.getpid() not in set(workers.map_in_order(lambda _: os.getpid(), range(9)))
    with pytest.raises(OSError, match="died"):
        list(workers.map_in_order(os._exit, range(9)))


@pytest.mark.parametrize(("task", "field"), [("sft", "response"), ("pretrain", "text")])
def test_memory_does_not_grow_with_an_array(workshop, monkeypatch, task, field):
    monkeypatch.setattr(workers, "core_count", lambda: 2)
    monkeypatch.setattr(workers, "BATCH_ITEMS", 20)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 4096)
    monkeypatch.setattr(token_files, "CHUNK", 4096)

    def peak(count):
        file = workshop.write("a.json", json.dumps([{"prompt": "q", field: "a" * 200}] * count))
        tracemalloc.start()
        try:
            prepare_files([file], workshop.model, workshop.prefix, task=task)
            merge([workshop.prefix], workshop.folder / "copy", task)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(50)  # imports
    assert peak(3000) < 1.5 * peak(300)


def test_progress_goes_to_standard_error(workshop, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    workshop.prepare(RECORDS)
    assert capsys.readouterr().err.startswith("100% read, 32 tokens")


def test_the_commands_run_without_torch(workshop):
    def run(command, given, status=0):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", PACKAGE, command],
            input=json.dumps(given),
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == status, done.stdout + done.stderr
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "numpy" in imported
        assert "torch._C" not in imported
        return done.stdout

    given = request([workshop.write("a.jsonl", RECORDS)], workshop.model, workshop.prefix)
    copy = str(workshop.folder / "new/copy")
    assert run("prepare", given) == ""
    run("merge", {"prefixes": [given["prefix"]], "prefix": copy, "task": "sft"})
    assert len(read_documents(f"{copy}_packed_labels_document")) == 3
    shown = run("show", {"model": given["model"], "prefix": copy, "task": "sft", "count": 1})
    assert "<assistant>⟦a<end>⟧" in shown
    assert run("prepare", given | {"task": "dpo"}, status=2).startswith("data.path: ")
