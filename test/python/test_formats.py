"""Files as earlier releases wrote them, and as people save them; and the generated docs."""

import json
import lzma
import platform
import re
import shutil
import struct
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import write_reference
from harness import PROGRAMS, ROOT

FIXTURES = ROOT / "test/runtime/fixtures"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86-64 code")
def test_an_artifact_of_version_1_trains_once_upgraded(project):
    """test/runtime/fixtures/README.md says how it was made."""
    fixture = FIXTURES / "artifact-v1"
    (project / "x.lfc").write_bytes(lzma.decompress((fixture / "x86-64.lfc.xz").read_bytes()))
    project.refuses(["lfc-run", "x.lfc", f"model={fixture}", "output=out"], "lfc upgrade x.lfc")
    old = (project / "x.lfc").read_bytes()
    project.run("lfc", "upgrade", "x.lfc")
    assert "already" in project.run("lfc", "upgrade", "x.lfc").stderr
    assert (project / "x.lfc.v1").read_bytes() == old
    project.run("lfc-run", "x.lfc", f"model={fixture}", "output=out")
    losses = json.loads((fixture / "losses.json").read_text())
    assert project.metrics("loss") == pytest.approx(losses, rel=1e-5)
    project.run("lfc", "inspect", "x.lfc", "--html", "x.html")


def unpack_run(project, name):
    with tarfile.open(FIXTURES / f"runs-v1/{name}.tar.xz") as archive:
        archive.extractall(project.folder, filter="data")


def assert_goes_on_alike(project, *settings):
    project.run("lfc", "upgrade", "staged", "target=cpu", *settings)
    project.run("lfc-run", "staged")
    losses = json.loads((project / "staged/losses.json").read_text())
    assert project.metrics("loss", "staged/out") == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("name", ["lora", "dpo", "experts", "muon"])
def test_a_staged_run_of_version_1_goes_on_to_the_same_losses(project, name):
    """Between them they have both kinds of dropout, routers' jitter and capacity, and packing."""
    unpack_run(project, name)
    assert_goes_on_alike(project)


def test_a_gemma_run_of_version_1_may_keep_its_exact_gelu(project):
    unpack_run(project, "gemma")
    assert_goes_on_alike(project, "model_overrides.hidden_act=gelu")


def test_a_gemma_run_of_version_1_is_corrected_and_is_still_its_childs_parent(project):
    unpack_run(project, "gemma")
    project.run("lfc", "upgrade", "staged", "target=cpu")
    child = ["staged", "from.checkpoint=staged/out", "output=child"]
    project.run("lfc-run", *child, "steps=1")
    project.run("lfc-run", "staged")
    saved = json.loads((project / "staged/out/final/config.json").read_text())
    assert saved["hidden_act"] == "gelu_pytorch_tanh"
    project.run("lfc-run", *child, "steps=2")
    assert project.metrics("step", "child") == [1, 2]


def test_an_ambiguous_chatglm_run_of_version_1_is_exported_and_upgraded(project):
    unpack_run(project, "chatglm")
    project.run("lfc", "export", "staged/out", "--base", "staged/model", "-o", "merged")
    base, merged = (
        load_file(project / f / "model.safetensors") for f in ("staged/model", "merged")
    )
    # No adapter is on it, so each block of 64 has at most NF4's 16 values.
    name = "transformer.encoder.layers.0.mlp.dense_h_to_4h.weight"
    assert len(set(merged[name].flat[:64])) <= 16 < len(set(base[name].flat[:64]))

    message = project.run("lfc", "upgrade", "staged", "target=cpu", status=2).stderr
    assert "model_overrides.rope_ratio_scales" in message
    assert_goes_on_alike(project, "model_overrides.rope_ratio_scales=base")


def test_a_damaged_artifact_is_not_upgraded(project):
    old = lzma.decompress((FIXTURES / "artifact-v1/x86-64.lfc.xz").read_bytes())
    (project / "x.lfc").write_bytes(old[:-100])
    project.refuses(["lfc", "upgrade", "x.lfc"], "damaged")
    (project / "x.lfc").write_bytes(old)
    (project / "x.lfc.v1").write_text("mine")
    project.refuses(["lfc", "upgrade", "x.lfc"], "x.lfc.v1")


def test_files_as_people_save_them(llama):
    llama.train(
        "optimizer.lr=0.0001", "optimizer.schedule_steps=10000", "optimizer.schedule=linear"
    )
    folder = llama / "mes modèles 日本"
    shutil.copytree(llama / "model", folder / "mo dèle")
    config = folder / "mo dèle/config.json"
    text = config.read_text().replace("{", '{"limit": Infinity, "unset": null,', 1)
    config.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    recipe = (llama / "recipe.yaml").read_text()
    for old, new in [
        ("./model", "./mo dèle"),
        ("path: tokens", "path: ../tokens"),
        ("lr: 0.1", "lr: 1e-4"),
        ("schedule: constant", "schedule: linear\n  schedule_steps: 10_000"),
    ]:
        assert old in recipe
        recipe = recipe.replace(old, new)
    for locale, encoding in [("de_DE.UTF-8", "utf-8-sig"), ("C", "utf-16")]:
        (folder / "r é.yaml").write_bytes(recipe.replace("\n", "\r\n").encode(encoding))
        llama.environment["LC_ALL"] = locale
        llama.run("lfc", "train", folder / "r é.yaml", f"output={locale}")
        assert llama.metrics("loss", locale) == llama.metrics("loss")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace("{", '{"head_dim": 8,', 1).encode(), '"head_dim" twice'),
        (lambda text: text.encode("utf-16"), "save it as UTF-8"),
        (lambda text: b"[" * 100_000, "64 levels"),
    ],
)
def test_a_config_that_cannot_be_trusted_is_refused(llama, change, cause):
    config = llama / "model/config.json"
    config.write_bytes(change(config.read_text()))
    llama.refuses_to_train([], "config.json", cause)


def test_a_recipe_cannot_swell_through_aliases(llama):
    big = f"model_overrides: {{a: &a {'x' * 100_000}, b: [{'*a, ' * 100_000}]}}"
    wide = "\n".join(f"key{number}: 1" for number in range(100_000))
    for text, cause in [(big, "too large"), (wide, "at most 1000 keys")]:
        (llama / "recipe.yaml").write_text(text)
        llama.refuses_to_train([], cause)


@pytest.mark.long
def test_tokens_past_4_gib_are_read(llama):
    """All but the last sequences are a hole in the file, and those are the validation set."""
    tail = np.random.default_rng(0).integers(0, 257, 4 * 32 + 1)
    sequences = 2**29 // 32 + 100
    for name, count in [("large", sequences * 32 + 1), ("small", 1024 * 32 + 1)]:
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 5, 2, 3)
        first = count - len(tail)
        tables = struct.pack("<2i2q3q", first, len(tail), 0, 8 * first, 0, 1, 2)
        (llama / f"{name}.idx").write_bytes(header + tables)
        with (llama / f"{name}.bin").open("wb") as file:
            file.seek(8 * first)
            file.write(tail.astype("<i8").tobytes())
        share = 4 / (count // 32)
        llama.train(f"data.path={name}", f"data.validation={share:.15f}", f"output={name}-out")
    assert (llama / "large.bin").stat().st_size > 2**32
    assert llama.metrics("val_loss", "large-out") == llama.metrics("val_loss", "small-out")


def test_the_reference_is_what_the_definitions_give(project):
    for path, page in write_reference.pages(PROGRAMS / "lfc").items():
        assert path.read_text() == page, "run scripts/write_reference.py"
    lines = project.run("lfc", "keys").stdout.splitlines()
    assert set(lines) <= set((ROOT / "docs/recipe.md").read_text().splitlines())


def test_each_command_has_an_example(project):
    commands = re.findall(r"^  ([a-z]+)  ", project.run("lfc", "--help").stdout, re.MULTILINE)
    assert len(commands) >= 11
    for command in commands:
        assert f"\n  lfc {command}" in project.run("lfc", command, "--help").stdout
