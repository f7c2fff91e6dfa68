"""Text to token files: the Python package alone, then through `lfc prepare`."""

import json
import random
import shutil
import sys

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from harness import BYTE_MODEL, PROGRAMS, ROOT
from lfc import InputError
from lfc.data import text, tokenization
from lfc.data.images import ImageProcessor
from lfc.data.tokenization import encode_with_offsets
from prepared import prepare_files
from token_files import read_documents

SPLIT_WORDS = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"


def awkward_text():
    """Prose among everything that makes a token depend on what is beside it."""
    generator = random.Random(0)
    parts = (ROOT / "LICENSE").read_text().split()
    parts += [
        "\n\n",
        "   ",
        "\t",
        "it's",
        "1234567",
        "e\u0301",
        "中文。",
        "🙂",
        "<end of text>",
    ] * 60
    parts += [" " * 700, "9" * 700, "字" * 700]
    return "".join(generator.choice(parts) + generator.choice(["", " "]) for _ in range(6000))


def train_tokenizer(style, corpus):
    tokenizer = Tokenizer(models.BPE())
    if style == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif style == "llama3":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(SPLIT_WORDS), "isolated")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "<end of text>"])
    tokenizer.train_from_iterator([corpus], trainer)
    if style == "llama2":  # the whole text is one word, with a space put in front
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    if style != "gpt2":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return tokenizer


def tokenize(folder, *contents, model=BYTE_MODEL):
    files = [folder / f"{number}.txt" for number in range(len(contents))]
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(content)
    prepare_files(files, model, folder / "tokens", task="pretrain")
    return read_documents(folder / "tokens")


@pytest.mark.parametrize("style", ["gpt2", "llama2", "llama3", "mistral"])
def test_pieces_give_the_ids_of_the_whole_file(tmp_path, monkeypatch, style):
    monkeypatch.setattr(tokenization, "PIECE_CHARACTERS", 20)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 333)
    corpus = awkward_text()
    tokenizer = train_tokenizer(style, corpus)
    expected = tokenizer.encode(corpus).ids
    assert len(list(tokenization.split(tokenizer, [corpus], 0))) > 100
    whole = tokenizer.encode(corpus, add_special_tokens=False)
    ids, offsets = encode_with_offsets(tokenizer, corpus)
    assert (ids.tolist(), list(map(tuple, offsets.tolist()))) == (whole.ids, whole.offsets)
    tokenizer.enable_truncation(16)  # as some published files have it
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert tokenize(tmp_path, corpus.encode(), model=tmp_path) == [expected]


def test_a_text_with_no_words_is_cut_too(monkeypatch):
    monkeypatch.setattr(tokenization, "PIECE_CHARACTERS", 500)
    monkeypatch.setattr(tokenization, "LONGEST_WORD", 2000)
    corpus = "".join(random.Random(0).choices("ACGT", k=20_000))
    tokenizer = train_tokenizer("gpt2", corpus)
    assert max(len(piece.text) for piece in tokenization.split(tokenizer, [corpus], 0)) < 4000
    assert encode_with_offsets(tokenizer, corpus)[0].tolist() == tokenizer.encode(corpus).ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_marks_and_line_ends_leave_no_trace(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 1)
    content = "\ufeffoné\r\ntwo🙂\rthree\r\n".encode(encoding)
    assert tokenize(tmp_path, content) == [list("oné\ntwo🙂\nthree\n".encode())]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\ncafé au lait".encode("cp1252"), r"0\.txt:2: the byte 0xe9"),
        (b"\x7fELF\x02\x00", "zero byte"),
        ("one".encode("utf-16")[:-1], "not valid text"),
        (b"", "empty"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        tokenize(tmp_path, content)
    assert [file.name for file in tmp_path.iterdir()] == ["0.txt"]


def test_wide_ids_keep_their_value(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 1, "wide": 65536}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert tokenize(tmp_path, b"wide a", model=tmp_path) == [[65536, 1]]


def test_a_folder_gives_its_files_in_order_with_a_token_between(project):
    files = {"b.txt": "B", "a/z.md": "Z", "a/empty.txt": "", ".git/x": "X", "c": "C"}
    for name, content in files.items():
        (project / "books" / name).parent.mkdir(parents=True, exist_ok=True)
        (project / "books" / name).write_text(content)
    project.lfc("prepare", f"model={BYTE_MODEL}", "data.path=books", "-o", "made/books")
    assert read_documents(project / "made/books") == [[ord("Z"), 256], [ord("B"), 256], [ord("C")]]


@pytest.mark.parametrize("name", ["a.tar.gz", "rows.ZIP"])
def test_archives_are_refused(project, name):
    (project / "books").mkdir()
    (project / "books" / name).write_text('{"text": "a"}')
    for path in ("books", f"books/{name}"):
        project.refuses_to_train([f"model={BYTE_MODEL}", f"data.path={path}"], name)


def test_a_slash_tells_a_folder_from_token_files_of_its_name(project):
    def prepare(*arguments):
        return project.lfc("prepare", f"model={BYTE_MODEL}", *arguments)

    (project / "books").mkdir()
    (project / "books/a.txt").write_text("old")
    prepare("data.path=books", "-o", "books")
    (project / "books/a.txt").write_text("new")
    assert read_documents(prepare("data.path=books/").stdout.strip()) == [list(b"new")]
    bare = prepare("data.path=books")
    assert read_documents(bare.stdout.strip()) == [list(b"old")]
    assert f"write {project / 'books'}/" in bare.stderr
    project.refuses_to_train([f"model={BYTE_MODEL}", "data.path=books.bin/"], "no folder")


def test_tokens_are_cached_by_content(project):
    def prepare(file):
        return project.lfc("prepare", f"data.path={file}").stdout.strip()

    shutil.copytree(BYTE_MODEL, project / "model")
    for name, content in {"a.txt": "same", "b.txt": "same", "c.txt": "sane"}.items():
        (project / name).write_text(content)
    first = prepare("a.txt")
    assert read_documents(first) == [list(b"same")]
    assert read_documents(prepare("c.txt")) == [list(b"sane")]

    project.environment["LFC_PYTHON"] = str(project / "no-python")
    assert prepare("b.txt") == first
    description = json.loads((BYTE_MODEL / "tokenizer.json").read_text())
    description["normalizer"] = {"type": "Lowercase"}
    (project / "model/tokenizer.json").write_text(json.dumps(description))
    project.refuses(["lfc", "prepare", "recipe.yaml", "data.path=a.txt"], "LFC_PYTHON")


def test_a_huge_sample_is_not_tokenized_at_once(project, workshop):
    """At once it takes 600 MiB. The peak is read by a small process, as a child inherits it."""
    workshop.write("huge.jsonl", [{"prompt": "q", "response": "many words " * 300_000}])
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"
    )
    shutil.copy(BYTE_MODEL / "config.json", workshop.model)
    command = ["prepare", "recipe.yaml", "task=sft", "data.path=huge.jsonl", "data.too_long=cut"]
    done = project.run(sys.executable, "-c", script, PROGRAMS / "lfc", *command)
    assert "the longest had 3,300,007 tokens" in done.stderr  # the template writes 6, and "q"
    assert int(done.stdout.split()[-1]) < 300


def test_images_are_not_sized_by_guesswork(tmp_path):
    config = {"image_token_id": 1, "vision_start_token_id": 2, "vision_end_token_id": 3}
    config["vision_config"] = {"patch_size": 14, "spatial_merge_size": 2}
    config["model_type"] = "paddleocr_vl"
    with pytest.raises(InputError, match=r"there is no .*preprocessor_config\.json"):
        ImageProcessor(tmp_path, config).load(b"")
