"""An export is the model that was trained, whoever trained it and however it was saved."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import reference
import tuning
from harness import BYTE_MODEL, VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.arange(3, 23)[None]
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


def save_adapter(project, base, **keys):
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, **keys)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.08 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(project / "adapter", save_embedding_layers=True)
    return model


def assert_exported(project, model):
    project.run("lfc", "export", "adapter", "--base", "model", "-o", "merged")
    merged = reference.load(project / "merged")
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_the_default_type_rounds_nothing(project):
    project.add_model("llama").bfloat16().save_pretrained(project / "model")
    project.add_tokens()
    project.train("steps=1", "optimizer.lr=1e-6")
    for source, stored, name in ("model", "model", "bfloat16"), ("out", "out/final", "float32"):
        project.run("lfc", "export", source, "-o", name)
        assert json.loads((project / name / "config.json").read_text())["dtype"] == name
        exported, own = (load_file(project / f / "model.safetensors") for f in (name, stored))
        torch.testing.assert_close(exported, own, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_qlora_export_has_its_runs_loss(project, family):
    project.add_model(family).bfloat16().save_pretrained(project / "model")
    samples = tuning.add_data(project, "sft", count=4)
    data = project.recipe["data"] | {"validation": "tokens"}
    project.configure(lora=tuning.LORA | {"base": "nf4"}, data=data, steps=1)
    project.train()
    project.run("lfc", "export", "out", "-o", "merged")
    loss, _ = tuning.measure(reference.load(project / "merged"), None, samples, project.recipe)
    assert project.metrics("val_loss")[-1] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("leaf", "dtype"), [("qweight", torch.int32), ("weight", torch.uint8)])
def test_packed_integers_are_refused(project, leaf, dtype):
    project.add_model("llama")
    file = project / "model/model.safetensors"
    tensors, module = load_file(file), "model.layers.0.mlp.up_proj."
    tensors[module + leaf] = tensors.pop(module + "weight").to(dtype)
    save_file(tensors, file)
    project.refuses(["lfc", "export", "model", "-o", "new"], module + leaf, "not quantized")


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "phimoe", "ernie4_5_moe"])
def test_fused_experts_are_the_published_ones(project, family):
    model = project.add_model(family)
    model.save_pretrained(project / "fused", save_original_format=False)
    assert any(n.endswith("gate_up_proj") for n in load_file(project / "fused/model.safetensors"))
    project.run("lfc", "export", "fused", "-o", "split")
    split, published = (load_file(project / f / "model.safetensors") for f in ("split", "model"))
    torch.testing.assert_close(split, published, atol=0, rtol=0)
    if family == "mixtral":
        project.add_tokens()
        project.train("steps=1")
        project.train("steps=1", "model=./fused", "output=same")
        assert project.tensor_files("same/final") == project.tensor_files()


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "qwen3_moe",
            {
                "target_modules": ["q_proj"],
                "target_parameters": ["experts.down_proj", "gate.weight"],
                "rank_pattern": {"layers.1.self_attn.q_proj": 2},
                "alpha_pattern": {"gate.weight": 3, r"1\.mlp.*down_proj": 20},
            },
        ),
    ],
    ids=["all-linear", "renamed", "patterns"],
)
def test_pefts_adapters_on_fused_experts(project, family, keys):
    assert_exported(project, save_adapter(project, project.add_model(family), **keys))
    project.add_tokens()
    project.refuses_to_train(["lora={rank: 4, alpha: 8, init: adapter}"], "lfc export")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [VOCABULARY + 2, 5]},
    ],
    ids=str,
)
def test_adapters_on_grown_embeddings(project, keys, tied):
    base = project.add_model("llama", tie_word_embeddings=tied)
    base.resize_token_embeddings(VOCABULARY + 7, mean_resizing=False)
    assert_exported(project, save_adapter(project, base, **{"target_modules": ["q_proj"]} | keys))


def test_generate_merges_an_adapter_that_it_cannot_attach(project):
    base = project.add_model("qwen3_moe", vocab_size=257, eos_token_id=None)
    shutil.copy(BYTE_MODEL / "tokenizer.json", project / "model")
    model = save_adapter(project, base, target_modules="all-linear")
    flags = ["--base", "model", "-p", "abc", "--max-tokens", 6, "--length", 16, "--json"]
    new = json.loads(project.run("lfc", "generate", "adapter", *flags).stdout)["ids"]
    assert new == model(torch.tensor([[*b"abc", *new]])).logits[0, 2:-1].argmax(1).tolist()
    assert len(new) == 6


def add_tokenizer(folder, eos, **settings):
    tokenizer = Tokenizer.from_file(str(BYTE_MODEL / "tokenizer.json"))
    tokenizer.add_special_tokens([eos])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def add_templates(folder):
    (folder / "chat_template.jinja").write_text("base:" + TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    for name in "tool_use", "rag":
        (folder / f"additional_chat_templates/{name}.jinja").write_text(f"{name}:{TEMPLATE}")


def templates_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).chat_template


@pytest.mark.parametrize("owner", ["adapter", "model"])
def test_the_tokenizer_and_the_templates_come_as_sets(project, owner):
    save_adapter(project, project.add_model("llama", vocab_size=300), target_modules=["q_proj"])
    add_tokenizer(project / "model", "<end>", chat_template="model:" + TEMPLATE)
    (project / "model/special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    add_tokenizer(project / "adapter", "<done>")
    if owner == "adapter":
        add_templates(project / "model")
        add_tokenizer(project / "adapter", "<done>", chat_template="adapter:" + TEMPLATE)
    project.run("lfc", "export", "adapter", "--base", "model", "-o", "merged")
    assert transformers.AutoTokenizer.from_pretrained(project / "merged").eos_token == "<done>"
    assert templates_of(project / "merged") == f"{owner}:{TEMPLATE}"
    flags = ["--base", "model", "--chat", "-p", "a", "--max-tokens", 1, "--length", 16, "--json"]
    done = project.run("lfc", "generate", "adapter", *flags)
    assert json.loads(done.stdout)["prompt_tokens"] == len(f"{owner}:a") + 1


def test_named_templates_are_kept_unless_the_run_had_its_own(project):
    project.add_model("llama", vocab_size=300)
    add_tokenizer(project / "model", "<end>")
    add_templates(project / "model")
    tuning.add_data(project, "sft")
    project.configure(lora=tuning.LORA, steps=1)
    project.train("--stage", "job")
    project.run("lfc-run", "job", "output=out")
    project.run("lfc", "export", "out", "-o", "merged")
    assert templates_of(project / "model").keys() == {"default", "tool_use", "rag"}
    for folder in "out/final", "merged":
        assert templates_of(project / folder) == templates_of(project / "model")

    (project / "own.jinja").write_text(TEMPLATE)
    project.train("data.template=own.jinja", "output=own")
    project.run("lfc", "export", "own", "-o", "own-merged")
    assert templates_of(project / "own-merged") == TEMPLATE


def test_a_run_from_an_adapter_takes_its_tokenizer_and_templates(project):
    tuning.add_adapter(project, project.add_model("llama", vocab_size=300))
    add_tokenizer(project / "model", "<end>", chat_template="model:" + TEMPLATE)
    add_tokenizer(project / "adapter", "<done>")
    add_templates(project / "adapter")
    (project / "adapter/generation_config.json").write_text('{"eos_token_id": 257}')
    (project / "chats.jsonl").write_text(json.dumps({"prompt": "a", "response": "b"}))
    project.configure(task="sft", data={"path": "chats.jsonl"}, tokens={"train": "none"}, steps=1)
    assert "base:a<done>⟦b<done>⟧" in project.lfc("prepare", "--show", 1).stdout
    project.train()
    names = [file.relative_to(project / "adapter") for file in (project / "adapter").rglob("*.j*")]
    for name in filter(lambda name: name.stem != "adapter_config", names):
        assert (project / "out/final" / name).read_text() == (
            project / "adapter" / name
        ).read_text()
    shutil.rmtree(project / "adapter")
    messages = project.train("steps=2")
    assert "resuming" in messages
    assert "tokenizing" not in messages


def test_a_run_that_began_with_the_bases_tokenizer_keeps_it(project):
    """As the first release's did, whatever tokenizer their adapter had."""
    tuning.add_adapter(project, project.add_model("llama", vocab_size=300))
    add_tokenizer(project / "model", "<end>", chat_template=TEMPLATE)
    (project / "chats.jsonl").write_text(json.dumps({"prompt": "a", "response": "b"}))
    project.configure(task="sft", data={"path": "chats.jsonl"}, tokens={"train": "none"}, steps=1)
    project.train()
    add_tokenizer(project / "adapter", "<done>", chat_template="adapter:" + TEMPLATE)
    assert "resuming" in project.train("steps=2")
    assert "<end>" in (project / "out/final/tokenizer.json").read_text()


def test_no_command_writes_over_what_it_reads(project):
    tuning.add_adapter(project, project.add_model("llama"))
    shutil.copy(BYTE_MODEL / "tokenizer.json", project / "model")
    project.add_tokens()
    (project / "text.txt").write_text("abc")
    (project / "link").symlink_to(".")
    model = ["adapter", "--base", "model", "--length", 16]
    evaluate = ["eval", *model, "--perplexity", "text.txt", "-o"]
    for command in [
        [*evaluate, "adapter/adapter_config.json"],
        [*evaluate, "model/model.safetensors"],
        [*evaluate, "link/text.txt"],
        ["generate", *model, "--compile-to", "adapter/adapter_model.safetensors"],
        ["compile", "recipe.yaml", "-o", "link/recipe.yaml"],
        ["prepare", "recipe.yaml", "data.path=tok*.idx", "-o", "link/tokens"],
    ]:
        project.refuses(["lfc", *command], "this command reads")
    (project / "adapter/scores.json").write_text('{"length": 1, "perplexity": {}}')
    project.run("lfc", *evaluate, "adapter/scores.json")
    assert json.loads((project / "adapter/scores.json").read_text())["length"] == 16
