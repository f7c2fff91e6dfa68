"""A model that takes images, its data, and what transformers makes of the two."""

import json
import shutil

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

import makers
import tuning
from harness import BYTE_MODEL

END, START, IMAGE, STOP = 256, 257, 258, 259
TOKEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": STOP}
PROCESSOR = {"patch_size": 4, "merge_size": 2, "min_pixels": 16 * 16, "max_pixels": 32 * 40}
PROCESSOR |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
# Like the published one, it takes content only as parts, and puts a message's images first.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{% for part in m.content if part.type == 'image' %}<start><cell><stop>{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else ';' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# Heights and widths: one to shrink, one to enlarge, and one that is thinner than a cell.
SIZES = {"page.png": (90, 61), "word.jpg": (9, 14), "line.png": (5, 30), "square.png": (24, 24)}
# A question, its images and its answer.
SAMPLES = [
    ("Read", ["page.png"], "A page"),
    ("No image", [], "None"),
    ("Both", ["word.jpg", "line.png"], "Two"),
    ("?", ["square.png"], "A square"),
    ("Again", ["word.jpg"], "A word"),
]


def load(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return makers.corrected(model).eval()


def write_records(project, records):
    (project / "data/rows.jsonl").write_text(
        "".join(json.dumps(record) + "\n" for record in records)
    )


def row_of(question, images, answer):
    parts = [{"type": "image", "image": name} for name in images]
    asked = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
    return {"messages": [asked, {"role": "assistant", "content": answer}]}


def add_model_and_images(project, model, processor):
    project.processor = processor(**PROCESSOR, size={})
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    folder = project / "model"
    model.save_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(BYTE_MODEL / "tokenizer.json"))
    tokenizer.add_special_tokens(["<start>", "<cell>", "<stop>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(BYTE_MODEL / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))

    (project / "data").mkdir()
    random = np.random.default_rng(0)
    for name, size in SIZES.items():
        Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)).save(project / "data" / name)
    write_records(project, [row_of(*sample) for sample in SAMPLES])
    project.configure(task="sft", seq_length=48, data={"path": "data/rows.jsonl", "shuffle": False})
    return project


def inputs_of(project, question, names, reply=()):
    """What transformers' processor gives the model."""
    ids, inputs = list(b"u:"), {}
    if names:
        images = [Image.open(project / "data" / name) for name in names]
        inputs = dict(project.processor(images, return_tensors="pt"))
        for grid in inputs["image_grid_thw"]:
            ids += [START, *[IMAGE] * (int(grid.prod()) // 4), STOP]
    ids = torch.tensor([[*ids, *question.encode(), *b";a:", *reply]])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()}


def logits_of(model, inputs):
    (
        model.get_base_model() if isinstance(model, peft.PeftModel) else model
    ).model.rope_deltas = None
    return model(**inputs, use_cache=False).logits[0]


def check_training(project, model, monkeypatch):
    def log_probabilities(model, sample):
        question, names, answer = sample
        reply = torch.tensor([*answer.encode(), END])
        logits = logits_of(model, inputs_of(project, question, names, reply.tolist()))
        return logits[-len(reply) - 1 : -1].log_softmax(1).gather(1, reply[:, None])[:, 0]

    monkeypatch.setattr(tuning, "log_probabilities", log_probabilities)
    monkeypatch.setattr(tuning, "load", lambda folder, _: load(folder))
    project.train()
    tuning.assert_same_training(project, model, SAMPLES)


def generate(project, model, *flags):
    done = project.run(
        "lfc", "generate", model, "--max-tokens", 6, "--length", 96, "--json", *flags
    )
    return [json.loads(line)["ids"] for line in done.stdout.splitlines()]


def assert_greedy(project, model, question, names, new):
    logits = logits_of(model, inputs_of(project, question, names, new))
    assert new == logits[-len(new) - 1 : -1].argmax(1).tolist()
