"""The compiled prefill and decode steps, behind `lfc generate` and `lfc eval`."""

import json
import shutil
import subprocess
from collections import Counter

import peft
import pytest
import torch

import reference
from harness import HAS_CUDA, PROGRAMS, ROOT
from inference_models import make_model

TEXT = (ROOT / "LICENSE").read_text()
# The second is longer than a chunk, and shares its start with the third.
PROMPTS = ["Licensed under", TEXT[1000:1250], TEXT[1000:1100]]


@pytest.fixture
def tokenizer(project):
    return make_model(project / "model", "byte-level")[1]


def use_family(project, tokenizer, family, **changes):
    changes |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": None, "bos_token_id": 0}
    project.add_model(family, initializer_range=0.1, **changes)
    return reference.load(project / "model")


def generate(project, model, *arguments, prompts=PROMPTS):
    (project / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": p}) + "\n" for p in prompts)
    )
    flags = ["--prompts", "prompts.jsonl", "--json", "--max-tokens", 12, *arguments]
    return [
        json.loads(line)
        for line in project.run("lfc", "generate", model, *flags).stdout.splitlines()
    ]


def assert_greedy(model, tokenizer, results, slack=1e-4):
    """Each token must be the likeliest after those before it, give or take rounding."""
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids, new = tokenizer.encode(prompt).ids, torch.tensor(result["ids"])
        logits = model(torch.tensor([ids + result["ids"]])).logits[0, len(ids) - 1 : -1]
        assert (logits.amax(1) - logits[range(len(new)), new]).max() <= slack
    assert sum(len(result["ids"]) for result in results) > 24


@pytest.mark.parametrize(
    ("family", "changes", "arguments"),
    [
        ("gpt2", {"n_positions": 200}, ["--batch", 1]),
        ("mistral", {}, ["--batch", 2, "parallel.tp=4"]),
        ("deepseek_v3", {}, ["--batch", 5, "parallel.tp=2"]),
        (
            "mistral",
            {"sliding_window": 70},
            ["--batch", 2, "target=emulated:cuda:sm_90", "precision=f32"],
        ),
    ],
)
def test_greedy_tokens_are_transformers(project, tokenizer, family, changes, arguments):
    model = use_family(project, tokenizer, family, **changes)
    assert_greedy(model, tokenizer, generate(project, "model", *arguments))


def test_bf16_keeps_a_narrow_cache(project, tokenizer):
    model = use_family(project, tokenizer, "qwen3")
    assert_greedy(
        model, tokenizer, generate(project, "model", "precision=bf16", "--batch", 3), slack=0.1
    )


@pytest.mark.long
def test_tensor_cores_prefill_and_decode(project, tokenizer):
    model = use_family(project, tokenizer, "mistral", sliding_window=70)
    settings = ["target=emulated:rocm:gfx942", "precision=bf16"]  # which has no attention library
    assert_greedy(model, tokenizer, generate(project, "model", "--batch", 2, *settings), slack=0.1)


def test_draws_follow_the_seed_and_the_filtered_distribution(project, tokenizer):
    model = reference.load(project / "model")
    flags = ["--temperature", 1.5, "--top-k", 6, "--top-p", 0.8, "--batch", 8]
    drawn = generate(project, "model", *flags, prompts=PROMPTS[:1] * 400)
    assert drawn[:8] == generate(project, "model", *flags, prompts=PROMPTS[:1] * 8)
    assert drawn[:8] != generate(project, "model", *flags, "--seed", 1, prompts=PROMPTS[:1] * 8)

    best = model(torch.tensor([tokenizer.encode(PROMPTS[0]).ids])).logits[0, -1].detach().topk(6)
    shares = (best.values / 1.5).softmax(0)
    shares = shares[shares.cumsum(0) - shares < 0.8]
    expected = dict(zip(best.indices.tolist(), (shares / shares.sum()).tolist(), strict=False))
    counts = Counter(result["ids"][0] for result in drawn)
    assert 1 < len(expected) < 6
    assert {token: count / 400 for token, count in counts.items()} == pytest.approx(
        expected, abs=0.08
    )


def test_the_repetition_penalty_is_that_of_transformers(project, tokenizer):
    model, ids = reference.load(project / "model"), tokenizer.encode(TEXT).ids[:150]
    project.run("lfc", "generate", "model", "--batch", 1, "--compile-to", project / "x.lfc")
    requests = [{"start": [ids], "repetition_penalty": 3.0}, *[{"next": [True]}] * 11]
    done = subprocess.run(
        [PROGRAMS / "lfc-run", project / "x.lfc", "--serve", f"model={project / 'model'}"],
        input="\n".join(map(json.dumps, requests)),
        env=project.environment,
        capture_output=True,
        text=True,
        check=True,
    )
    found = [json.loads(line)["tokens"][0] for line in done.stdout.splitlines()[1:]]
    penalised, plain = (
        model.generate(torch.tensor([ids]), max_new_tokens=12, repetition_penalty=penalty)[0, 150:]
        for penalty in (3.0, 1.0)
    )
    assert found == penalised.tolist() != plain.tolist()


def test_scores_reuse_the_cache_and_equal_transformers(project, tokenizer):
    model = reference.load(project / "model")
    artifact = project / "x.lfc"
    project.run("lfc", "generate", "model", "--batch", 2, "--compile-to", artifact)
    ids = tokenizer.encode(TEXT).ids
    requests = [
        {"score": [ids[:150], ids[200:203]], "from": [1, 2]},
        {
            "score": [ids[:100] + ids[300:330], ids[200:210]],
            "from": [110, 10],
            "choices": [[5, 6], [7]],
        },
    ]
    bad = [
        "{",
        '{"next": [true]}',
        '{"start": [[99999]]}',
        '{"start": [[]]}',
        '{"score": [[1, 2]]}',
    ]
    done = subprocess.run(
        [PROGRAMS / "lfc-run", artifact, "--serve", f"model={project / 'model'}"],
        input="\n".join([*bad, *map(json.dumps, requests)]),
        env=project.environment,
        capture_output=True,
        text=True,
        check=True,
    )
    hello, *replies = map(json.loads, done.stdout.splitlines())
    assert hello == {"batch": 2, "length": 256, "images": False}
    assert all(reply.keys() == {"error"} for reply in replies[: len(bad)])
    for request, reply in zip(requests, replies[len(bad) :], strict=True):
        for row, (tokens, first) in enumerate(zip(request["score"], request["from"], strict=True)):
            scores = model(torch.tensor([tokens])).logits[0].log_softmax(1)
            expected = scores[range(first - 1, len(tokens) - 1), tokens[first:]].tolist()
            assert reply["log_probabilities"][row] == pytest.approx(expected, abs=1e-3)
            assert reply["greedy"][row] == (
                scores[first - 1 : -1].argmax(1).tolist() == tokens[first:]
            )
            if "choices" in request:
                expected = scores[-1, request["choices"][row]].tolist()
                assert reply["choice_log_probabilities"][row] == pytest.approx(expected, abs=1e-3)
                assert reply["likeliest"][row] == scores[-1].argmax()
    project.refuses(["lfc-run", artifact, "model=./model", "data.path=random"], "cannot train")


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
def test_the_cache_and_nf4_compile_for_gpus(project, tokenizer, target):
    if "cuda" in target and not HAS_CUDA:
        pytest.skip("no CUDA toolkit")
    project.configure(data={"path": "random"}, lora={"base": "nf4"}, steps=1)
    project.train()
    project.run("lfc", "generate", "out", f"target={target}", "--compile-to", "x.lfc")
    found = json.loads(project.run("lfc", "inspect", "x.lfc", "--json").stdout)
    assert (found["task"], found["target"], found["precision"]) == ("generate", target, "bf16")
    assert found["memory"]["gradients"] == found["memory"]["optimizer"] == 0


def test_from_a_json_file_to_a_chat_and_a_score(project, tokenizer):
    rows = [
        {"instruction": f"Say {word}", "output": f"{word} work"} for word in ("source", "patent")
    ]
    (project / "rows.json").write_text(json.dumps(rows * 2))
    (project / "own.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}a>{% endif %}"
    )
    data = {"path": "row*.json", "template": "own.jinja", "pack": True}
    project.configure(task="sft", data=data, lora={"rank": 8}, steps=60, optimizer={"lr": 0.02})
    assert "⟦source work<end>⟧" in project.lfc("prepare", "--show", 1).stdout
    assert "4 samples" in project.train()

    project.run("lfc", "export", "out", "-o", "merged")
    stops = json.loads((project / "merged/generation_config.json").read_text())["eos_token_id"]
    assert stops == [1, tokenizer.token_to_id("<end>")]
    for model in "out", "merged":
        done = project.run("lfc", "generate", model, "--chat", "--prompt", "Say patent")
        assert done.stdout == "patent work\n"

    (project / "text.txt").write_text(TEXT[:300])
    project.run("lfc", "eval", "out", "--perplexity", "text.txt", "--batch", 1, "-o", "scores.json")
    (score,) = json.loads((project / "scores.json").read_text())["perplexity"].values()
    ids = torch.tensor([[0, *tokenizer.encode(TEXT[:300]).ids]])
    tuned = peft.PeftModel.from_pretrained(reference.load(project / "model"), project / "out/final")
    assert score["loss"] == pytest.approx(reference.mean_loss(tuned, ids).item(), rel=1e-4)


@pytest.mark.parametrize("key", ["from.checkpoint", "lora.init"])
def test_a_later_run_keeps_the_template_of_the_earlier(project, tokenizer, key):
    (project / "rows.jsonl").write_text(json.dumps({"prompt": "a", "response": "b"}))
    own = "{% for m in messages %}{{ m.role[0] }}>>{{ m.content }}<end>{% endfor %}"
    (project / "own.jinja").write_text(own)
    project.configure(task="sft", data={"path": "rows.jsonl"}, lora={"rank": 2}, steps=1)
    project.train("data.template=own.jinja", "output=first")
    later = [f"{key}=first", *["from.data=restart"] * key.startswith("from")]
    assert "u>>a" in project.lfc("prepare", *later, "--show", 1).stdout
    project.train(*later)
    assert (project / "out/final/chat_template.jinja").read_text() == own
    shutil.rmtree(project / "first")
    assert "resuming" in project.train(*later, "steps=2")


def test_token_files_are_merged_by_a_glob(project, tokenizer):
    project.configure(task="sft")
    for name in "a", "b":
        (project / f"{name}.jsonl").write_text(json.dumps({"prompt": name, "response": name * 2}))
        project.lfc("prepare", f"data.path={name}.jsonl", "-o", f"shards/{name}")
    project.lfc("prepare", "data.path=shards/*", "-o", "all")
    for path in "all", "shards/*.idx":
        shown = project.lfc("prepare", f"data.path={path}", "--show", 5).stdout
        assert 0 < shown.index("aa<end>⟧") < shown.index("bb<end>⟧")


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        (["generate", "model", "Once upon"], ["Once upon", "--prompt"]),
        (["generate", "model", "parallel.pp=2"], ["parallel.pp", "parallel.tp"]),
        (["generate", "model", "parallel.tp=3"], ["heads", "change parallel.tp"]),
        (["generate", "model", "--base", "model"], ["--base", "whole model"]),
        (["generate", "model", "memory_limit=1KiB"], ["--batch"]),
        (["eval", "model"], ["--perplexity", "--tasks"]),
    ],
)
def test_refusals(project, tokenizer, arguments, causes):
    project.refuses(["lfc", *arguments], *causes)
