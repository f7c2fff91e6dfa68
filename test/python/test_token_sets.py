"""Merging and showing token files, lfc's own and those that other programs wrote."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models

from lfc import InputError
from lfc.data import showing, token_files
from lfc.data.merging import merge
from lfc.data.showing import show
from prepared import chat
from token_files import read_documents, write_tokens


@pytest.mark.parametrize(("codes", "merged"), [((8, 8), 8), ((1, 2), 3), ((8, 3), 4), ((4, 5), 5)])
def test_merging_keeps_documents_in_a_type_that_holds_them(tmp_path, monkeypatch, codes, merged):
    monkeypatch.setattr(token_files, "CHUNK", 1)
    write_tokens(tmp_path / "a", [200, 2, 3], codes[0])
    write_tokens(tmp_path / "b", [4, 5, 6, 7, 8, 9], codes[1])
    merge([tmp_path / "a", tmp_path / "b"], tmp_path / "c", "pretrain")
    assert read_documents(tmp_path / "c") == [[200], [2, 3], [4, 5], [6, 7, 8, 9]]
    assert (tmp_path / "c.idx").read_bytes()[17] == merged
    assert len(list(tmp_path.iterdir())) == 6


def write_samples(prefix, **keys):
    for key, tokens in keys.items():
        write_tokens(f"{prefix}_packed_{key}_document", tokens)


def test_a_mask_is_kept_and_an_absent_one_is_ones(tmp_path):
    write_samples(tmp_path / "a", input_ids=[5, 6, 7], labels=[5, -100, 7])
    write_samples(tmp_path / "b", input_ids=[8, 9, 0], labels=[8, 9, 0], attention_mask=[1, 2, 0])
    merge([tmp_path / "a", tmp_path / "b"], tmp_path / "c", "sft")
    merged = f"{tmp_path}/c_packed_%s_document"
    assert read_documents(merged % "labels") == [[5], [-100, 7], [8], [9, 0]]
    assert read_documents(merged % "attention_mask") == [[1], [1, 1], [1], [2, 0]]


def patch(position, byte):
    return lambda data: data[:position] + bytes([byte]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("end", "damage", "message"),
    [
        (".bin", lambda data: data[:-1], "describes 12 bytes, but .* has 11"),
        (".idx", lambda data: data[:-1], "has 81 bytes, but its header calls for 82"),
        (".idx", lambda data: data[:5], "not an index"),
        (".idx", patch(17, 7), "type code 7"),
        (".idx", patch(50, 8), "back to back"),
    ],
)
def test_damaged_files_are_not_merged(tmp_path, end, damage, message):
    write_tokens(tmp_path / "a", [1, 2, 3])
    file = Path(f"{tmp_path}/a{end}")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        merge([tmp_path / "a"], tmp_path / "b", "pretrain")
    assert len(list(tmp_path.iterdir())) == 2


def test_sets_that_do_not_agree_or_fit_the_task_are_not_merged(tmp_path):
    def refuses(task, message, output="b"):
        with pytest.raises(InputError, match=message):
            merge([tmp_path / "a"], tmp_path / output, task)

    write_samples(tmp_path / "a", input_ids=[1, 2, 3])
    refuses("sft", r"cannot read .*a_packed_labels_document\.idx")
    refuses("dpo", "for task sft, but task is dpo")
    write_samples(tmp_path / "a", labels=[1, 2, 3, 4])
    refuses("sft", "samples of other lengths")
    write_samples(tmp_path / "a", labels=[1, 2, 3])
    refuses("sft", "cannot write", output="a_packed_labels_document.bin/b")


def test_show_marks_what_counts(workshop):
    workshop.prepare([{"messages": chat("é", "🙂\x1b", "r", "b")}, {"messages": chat("q", "a")}])
    assert show(workshop.model, workshop.prefix, "sft", 1) == (
        "Tokens between ⟦ and ⟧ count in the loss.\n\n"
        "--- sample 1 of 2: 21 tokens, 8 counted\n"
        "<user>é<end>\n<assistant>⟦🙂\\x1b<end>⟧\n<user>r<end>\n<assistant>⟦b<end>⟧\n\n"
    )
    assert show(workshop.model, workshop.prefix, "sft", 9).count("--- sample") == 2


def test_show_gives_both_sides_of_a_pair_also_after_merging(workshop):
    workshop.prepare([{"prompt": "q", "chosen": "yes", "rejected": "no"}], task="dpo")
    merge([workshop.prefix] * 2, workshop.folder / "twice", "dpo")
    assert show(workshop.model, workshop.folder / "twice", "dpo", 2).endswith(
        "--- pair 2 of 2, chosen: 10 tokens, 4 counted\n<user>q<end>\n<assistant>⟦yes<end>⟧\n\n"
        "--- pair 2 of 2, rejected: 9 tokens, 3 counted\n<user>q<end>\n<assistant>⟦no<end>⟧\n\n"
    )


def test_show_keeps_the_space_that_a_decoder_drops_from_a_texts_start(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"▁q": 0, "▁a": 1}, "▁q"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_samples(tmp_path / "a", input_ids=[0, 0, 1], labels=[0, -100, 1])
    assert "\nq⟦ a⟧\n" in show(tmp_path, tmp_path / "a", "sft", 2)
    write_tokens(tmp_path / "b", [7, 0, 0])
    with pytest.raises(InputError, match="the id 7"):
        show(tmp_path, tmp_path / "b", "pretrain", 1)


def test_show_gives_only_the_start_of_a_long_document(workshop, monkeypatch):
    monkeypatch.setattr(showing, "DOCUMENT_TOKENS", 3)
    workshop.prepare([{"text": "abcdef"}, {"text": "gh"}], task="pretrain")
    assert show(workshop.model, workshop.prefix, "pretrain", 2).endswith(
        "7 tokens, all counted; the first 3\n⟦abc⟧\n\n"
        "--- document 2 of 2: 2 tokens, all counted\n⟦gh⟧\n\n"
    )
