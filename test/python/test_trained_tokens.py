"""`tokens.train`, against PEFT's trainable tokens."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
import tuning
from inference_models import make_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.arange(3, 23)[None]


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (True, {"parallel": {"tp": 2, "pp": 2}}),
        (False, {"parallel": {"dp": 2, "zero": 3}, "precision": "bf16"}),
        (False, {"target": "emulated:cuda:sm_90"}),
    ],
    ids=["tied", "sharded", "gpu"],
)
def test_rows_train_as_in_peft(project, tied, settings):
    project.add_model("llama", tie_word_embeddings=tied)
    rows = tuning.add_data(project, "sft", count=7)
    ids = list(dict.fromkeys(int(sample[0][-2]) for sample in rows))[:3]
    tuning.add_adapter(project, reference.load(project / "model"))
    config = peft.LoraConfig.from_pretrained(project / "adapter")
    config.inference_mode = False
    config.trainable_token_indices = ids if tied else {"embed_tokens": ids, "lm_head": ids}
    model = peft.get_peft_model(reference.load(project / "model"), config).eval()
    start = load_file(project / "adapter/adapter_model.safetensors")
    model.load_state_dict(
        {name.replace(".weight", ".default.weight"): w for name, w in start.items()}, strict=False
    )
    project.configure(tokens={"train": ids}, **settings)
    project.train()
    tuning.assert_same_training(project, model, rows)
    project.run("lfc", "export", "out", "-o", "merged")
    merged, result = reference.load(project / "merged"), tuning.load_result(project)
    assert merged.config.tie_word_embeddings == tied
    text = torch.tensor([ids + IDS[0].tolist()])
    torch.testing.assert_close(merged(text).logits, result(text).logits, atol=1e-4, rtol=0)


def test_other_tasks_start_from_an_adapter_with_trained_tokens(project):
    project.add_model("llama", tie_word_embeddings=False)
    tuning.add_data(project, "sft", count=7)
    project.configure(lora={"rank": 2}, steps=1)
    project.train("tokens.train=[5]", "output=sft")
    tuning.add_data(project, "dpo", count=4)
    project.train("steps=1", "dpo.reference=sft", "output=dpo")
    assert trained_ids(project, "dpo") == [5]
    project.train("steps=1", "task=reward", "lora.init=sft")
    assert len(project.metrics("loss")) == 1


def trained_ids(project, output="out"):
    config = json.loads((project / output / "final/adapter_config.json").read_text())
    return config.get("trainable_token_indices", {}).get("lm_head")


def test_a_stop_token_that_the_base_never_learnt_is_trained(project):
    tokenizer = make_model(project / "model", "byte-level")[1]
    end = tokenizer.token_to_id("<end>")
    size = tokenizer.get_vocab_size() + 20
    project.add_model("llama", vocab_size=size, eos_token_id=1, tie_word_embeddings=False)
    (project / "rows.jsonl").write_text(json.dumps({"instruction": "Hi", "output": "work"}))
    (project / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    data = {"path": "rows.jsonl", "template": "own.jinja"}
    project.configure(task="sft", data=data, lora={"rank": 8}, steps=40, optimizer={"lr": 0.02})
    project.train("output=learnt", "steps=1")
    assert trained_ids(project, "learnt") is None

    file = project / "model/model.safetensors"
    weights = load_file(file)
    weights["model.norm.weight"] *= 4  # or no logit could stand out far
    head = weights["lm_head.weight"]
    head[-20:] = head[end] + 1e-3 * torch.randn_like(head[-20:])
    save_file(weights, file, {"format": "pt"})
    project.train("steps=20")
    assert "resuming" in project.train()
    assert trained_ids(project) == [end]
    assert project.metrics("loss")[-1] < 0.1
    done = project.run("lfc", "generate", "out", "--chat", "-p", "Hi", "--length", 32)
    assert done.stdout == "work\n"

    # A run that began with no such rows goes on with none.
    project.train("tokens.train=none", "output=plain", "steps=1")
    assert "resuming" in project.train("output=plain", "steps=2")
    assert trained_ids(project, "plain") is None

    project.train("tokens.train=['<end>', 7]", "output=named", "steps=1")
    assert trained_ids(project, "named") == [end, 7]
    project.refuses_to_train(["tokens.train=['<nil>']", "output=new"], "<nil>", "no token")
    project.refuses_to_train(["tokens.train=[7]", "lora.init=out", "output=new"], f"[{end}]")


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        (["tokens.add=['<new>']"], ["tokens.add", "resize_token_embeddings"]),
        (["tokens.train=[5000]"], ["5000", "vocab_size"]),
        (["tokens.train=[5]", "lora.targets=[lm_head]"], ["tokens.train", "lora.targets"]),
        (["tokens.train=[5]", "init=random"], ["tokens.train", "random"]),
    ],
)
def test_refusals(project, settings, causes):
    project.add_model("llama")
    tuning.add_data(project, "sft")
    project.configure(lora=tuning.LORA)
    project.refuses_to_train(settings, *causes)
