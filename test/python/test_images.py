"""PaddleOCR-VL, from images to a trained model and its replies, against transformers."""

import base64
import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import (
    PaddleOCRVLImageProcessorPil,
    smart_resize,
)

import reference
import tuning
from harness import BYTE_MODEL, HAS_CUDA, ROOT, layout
from lfc.data.images import ImageProcessor
from token_files import write_tokens
from towers import (
    END,
    IMAGE,
    START,
    TOKEN_IDS,
    add_model_and_images,
    assert_greedy,
    check_training,
    generate,
    inputs_of,
    load,
    logits_of,
    row_of,
    write_records,
)


@pytest.fixture
def ocr(project):
    text = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "head_dim": 16, "eos_token_id": END, "pad_token_id": None}
    text["rope_parameters"] = {"rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 20, "patch_size": 4}
    torch.manual_seed(0)
    config = transformers.PaddleOCRVLConfig(text_config=text, vision_config=vision, **TOKEN_IDS)
    model = transformers.PaddleOCRVLForConditionalGeneration(config)
    return add_model_and_images(project, model, PaddleOCRVLImageProcessorPil)


@pytest.mark.parametrize(
    ("data", "recipe"),
    [
        ({}, {}),
        ({"pack": True, "patch_budget": 96}, {"recompute": "full", "seq_length": 128}),
        ({"patch_budget": 80}, {"parallel": {"dp": 2, "tp": 2, "pp": 2}}),
        ({"pack": True}, {"parallel": {"cp": 2, "cp_mode": "ulysses"}, "precision": "bf16"}),
        ({"pack": True}, {"target": "emulated:musa:mp_22", "steps": 2, "seq_length": 128}),
    ],
    ids=["plain", "packed", "eight-ranks", "ulysses-bf16", "emulated"],
)
def test_trains_as_transformers_does(ocr, monkeypatch, data, recipe):
    ocr.configure(data=ocr.recipe["data"] | data, **recipe)
    check_training(ocr, load(ocr / "model"), monkeypatch)
    assert (ocr / "out/final/preprocessor_config.json").exists()


def test_adapters_train_as_in_peft_and_generate(ocr, monkeypatch):
    model = tuning.add_adapter(ocr, load(ocr / "model"))
    check_training(ocr, model, monkeypatch)
    [new] = generate(ocr, "out", "--image", "data/page.png", "-p", "Read")
    assert_greedy(ocr, model, "Read", ["page.png"], new)
    ocr.run("lfc", "export", "out", "-o", "merged", "--dtype", "f32")
    inputs = inputs_of(ocr, "?", ["line.png"])
    torch.testing.assert_close(
        logits_of(load(ocr / "merged"), inputs), logits_of(model, inputs), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("lora", ["none", "{rank: 2}"])
def test_a_run_keeps_its_tower_or_its_lack_of_one(ocr, lora):
    write_records(ocr, [row_of("Why?", [], "So.")])
    for first, second in ((0, "auto"), ("auto", 0)):
        run = [f"lora={lora}", f"output=from-{first}"]
        ocr.train(*run, "steps=1", f"data.patch_budget={first}")
        ocr.refuses_to_train(
            [*run, "steps=2", f"data.patch_budget={second}"], "data.patch_budget", "from.checkpoint"
        )
    ocr.train(*run, "steps=2", "data.patch_budget=80")


def test_text_is_generated_without_a_tower(ocr):
    [new] = generate(ocr, "model", "-p", "Read", "--chat")
    assert_greedy(ocr, load(ocr / "model"), "Read", [], new)
    write_records(ocr, [row_of("Why?", [], "So.")])
    ocr.train("init=random", "data.patch_budget=0", "steps=1")
    assert generate(ocr, "out", "-p", "Read")


def test_each_prompt_sees_its_own_images(ocr):
    """The second batch has the tokens of the first, but another image; and one record has none."""
    shutil.copy(ocr / "data/square.png", ocr / "data/turned.png")
    Image.open(ocr / "data/square.png").rotate(90).save(ocr / "data/turned.png")
    prompts = [("?", ["square.png"]), ("Both", ["page.png", "page.png", "page.png", "line.png"])]
    prompts += [("?", ["turned.png"]), ("Text", [])]
    write_records(ocr, [{"messages": row_of(*prompt, "")["messages"][:1]} for prompt in prompts])
    replies = generate(ocr, "model", "parallel.tp=2", "--prompts", "data/rows.jsonl", "--batch", 2)
    model = load(ocr / "model")
    for prompt, new in zip(prompts, replies, strict=True):
        assert_greedy(ocr, model, *prompt, new)


def test_text_alone_leaves_the_tower_as_it_was(ocr):
    tokens = ocr.add_tokens()
    write_tokens(ocr / "tokens", tokens)
    ocr.configure(task="pretrain", data={"path": "tokens", "shuffle": False})
    start = load(ocr / "model")
    ocr.train()
    reference.assert_same_training(ocr, start, tokens, load=load)


def prepared(project, *settings):
    project.lfc("prepare", *settings, "-o", "set")
    return {file.name: file.read_bytes() for file in project.folder.glob("set_*.bin")}


def test_every_way_to_name_an_image_gives_the_same_files(ocr):
    def chat(content):
        return [{"role": "user", "content": content}, {"role": "assistant", "content": "A"}]

    url = "data:image/png;base64," + base64.b64encode((ocr / "data/line.png").read_bytes()).decode()
    text = {"type": "text", "text": "Q"}
    records = [
        row_of("Q", ["line.png"], "A"),
        {"messages": chat([{"type": "image_url", "image_url": {"url": url}}, text])},
        {"messages": chat([{"type": "image"}, text]), "images": ["line.png"]},
        {"messages": chat("<image>Q"), "images": [{"path": str(ocr / "data/line.png")}]},
        {"prompt": "Q", "response": "A", "image": "line.png"},
    ]
    write_records(ocr, records[:1])
    one = prepared(ocr)
    write_records(ocr, records)
    assert len(one) == 4
    assert prepared(ocr) == {name: len(records) * content for name, content in one.items()}
    assert "<start><cell> x 6 <stop>Q" in ocr.lfc("prepare", "--show", 1).stdout

    (ocr / "plain.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] + ':' + m.content }}"
        "{{ eos_token if m.role == 'assistant' else ';' }}{% endfor %}"
    )
    write_records(ocr, records[:1])
    assert prepared(ocr, "data.template=plain.jinja") == one
    write_records(ocr, [{"messages": chat("Q")}])
    assert len(prepared(ocr)) == 3


def test_an_image_that_changes_is_prepared_again(ocr):
    before = prepared(ocr)
    assert "tokenizing" not in ocr.lfc("prepare").stderr
    file = ocr / "data/square.png"
    image = Image.open(file).convert("RGB")
    for angle in (90, 180):  # the second has the first's size and date
        image.rotate(angle).save(file, "BMP")
        os.utime(file, (0, 0))
        assert before != (before := prepared(ocr))


def test_a_cut_never_splits_an_image(ocr):
    first, second = (row_of("Q", ["square.png"], "A")["messages"] for _ in range(2))
    write_records(ocr, [{"messages": first + second}])
    cut = prepared(ocr, "seq_length=24", "data.too_long=cut")
    ids = np.frombuffer(cut["set_packed_input_ids_document.bin"], np.int32)
    assert (np.count_nonzero(ids == IMAGE), ids[-1]) == (9, START)
    ocr.train("seq_length=24", "data.too_long=cut", "output=early")
    prepared(ocr)
    ocr.train("seq_length=24", "data.too_long=cut", "data.path=set")
    assert ocr.metrics("loss") == ocr.metrics("loss", "early")


@pytest.mark.parametrize(
    ("image", "causes"),
    [
        ("absent.png", ["absent.png", "missing"]),
        ("rows.jsonl", ["data/rows.jsonl cannot be used", "no format"]),
        ("broken.png", ["broken.png", "cannot be used"]),
        ("thread.png", ["thread.png", "200 times"]),
        ("page.png", ["page.png", "60 patches", "data.patch_budget is 40"]),
        ("https://example.invalid/a.png", ["not downloaded"]),
    ],
)
def test_a_bad_image_is_named_with_its_record(ocr, image, causes):
    (ocr / "data/broken.png").write_bytes((ocr / "data/page.png").read_bytes()[:999])
    Image.new("RGB", (2000, 8)).save(ocr / "data/thread.png")
    write_records(ocr, [row_of("Q", ["square.png"], "A"), row_of("Q", [image], "A")])
    ocr.refuses_to_train(["data.patch_budget=40"], "rows.jsonl:2", *causes)


@pytest.mark.parametrize("images", [[], ["line.png", "line.png"]])
def test_each_place_needs_one_image(ocr, images):
    sound = {"prompt": "Q", "response": "<image> is only text here", "note": "<image>"}
    write_records(ocr, [sound, {"prompt": "<image>Q", "response": "A", "images": images}])
    ocr.refuses_to_train([], "rows.jsonl:2", "1 place", f"lists {len(images)}")


OCR_SIZES = dict.fromkeys(("image_token_id", "vision_start_token_id", "vision_end_token_id"), 0) | {
    "model_type": "paddleocr_vl",
    "vision_config": {"patch_size": 14, "spatial_merge_size": 2},
}


def test_deep_and_transparent_images_keep_their_ink(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 1}))
    processor = ImageProcessor(tmp_path, OCR_SIZES)
    grey = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([0 * grey, 255 - grey]), "LA").save(tmp_path / "ink.png")
    for name in ("deep.png", "ink.png"):
        pixels = processor.read_pixels((tmp_path / name).read_bytes())
        assert np.array_equal(pixels, np.dstack([grey] * 3))


def test_an_override_keeps_the_towers_other_settings(ocr):
    changed = ocr.inspect("model_overrides.vision_config={hidden_act: relu}")
    assert changed["parameters"] == load(ocr / "model").num_parameters()


def test_what_cannot_take_images_says_so(ocr):
    prepared(ocr)
    ocr.refuses_to_train(["data.path=set", "data.patch_budget=0"], "has images", "patch_budget")
    ocr.refuses_to_train(["data.path=set", "data.patch_budget=40"], "sample 1", "60 patches")
    ocr.refuses_to_train(["data.patch_budget=81"], "81", "multiple")
    ocr.refuses_to_train([layout(cp=2)], "ulysses")
    ocr.add_model("llama", name="llama")
    shutil.copy(BYTE_MODEL / "tokenizer.json", ocr / "llama")
    image = ["--image", "data/page.png"]
    for flags in (image, [*image, "--patches", "0"], ["--patches", "16"]):
        ocr.refuses(["lfc", "generate", "llama", *flags, "-p", "?"], flags[0], "no images")


def test_sizes_are_those_of_transformers(tmp_path):
    processor = ImageProcessor(tmp_path, OCR_SIZES)
    for height, width in np.random.default_rng(0).integers(25, 4000, (2000, 2)).tolist():
        assert processor.size_for(height, width) == smart_resize(height, width)


@pytest.mark.parametrize(
    ("example", "target"), [("paddleocr-vl", "musa:mp_31"), ("paddleocr-vl-lora", "cuda:sm_90")]
)
def test_the_examples_compile_at_the_published_sizes(project, example, target):
    if target.startswith("cuda") and not HAS_CUDA:
        pytest.skip("this build has no CUDA target")
    config = transformers.PaddleOCRVLConfig()
    config.save_pretrained(project / "model")
    recipe = ROOT / f"examples/{example}.yaml"
    project.run("lfc", "compile", recipe, "model=./model", f"target={target}", "-o", "x.lfc")
    with torch.device("meta"):
        count = transformers.PaddleOCRVLForConditionalGeneration(config).num_parameters()
    assert f"{count:,}" in project.run("lfc", "inspect", "x.lfc").stdout
