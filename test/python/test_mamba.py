"""Mamba-2, against transformers: training, layouts, fine-tuning, fresh weights and generating."""

import json

import pytest
import torch
import transformers

import muon
import one_rank
import reference
import tuning
from harness import HAS_CUDA, RECIPE, layout

EMULATED = {"target": "emulated:cuda:sm_90"}
ODD = {
    "hidden_size": 21,
    "num_heads": 6,
    "head_dim": 7,
    "state_size": 5,
    "n_groups": 3,
    "conv_kernel": 3,
    "chunk_size": 3,
}
OPTIONS = {
    "use_bias": True,
    "use_conv_bias": False,
    "hidden_act": "gelu",
    "tie_word_embeddings": True,
    "time_step_limit": (0.05, 0.3),
    "residual_in_fp32": False,
}

# Changes to the config, and to the recipe.
CASES = {
    # 11 chunks are two runs, and both the last chunk and the last run are short.
    "odd-sizes": (ODD, {"seq_length": 31}),
    "shorter-than-the-convolution": (OPTIONS, {"seq_length": 2}),
    "tp-shares-a-group": (OPTIONS | {"n_groups": 1}, {"parallel": {"tp": 2, "sequence": False}}),
    "tp-shares-each-group": ({"num_hidden_layers": 1}, {"parallel": {"tp": 4}}),
    "tp-ulysses": ({}, {"parallel": {"tp": 2, "cp": 2, "cp_mode": "ulysses"}}),
    # A piece is two chunks, of which the second is short.
    "tp-ring": ({"chunk_size": 5}, {"parallel": {"tp": 2, "cp": 2}}),
    "ring-bf16": ({}, {"parallel": {"cp": 4}, "precision": "bf16"}),
    "zero3-pipeline-bf16": (
        {},
        {"parallel": {"dp": 2, "zero": 3, "pp": 2}, "precision": "bf16", "recompute": "full"},
    ),
    "emulated": ({"num_hidden_layers": 1}, EMULATED | {"seq_length": 20, "steps": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_trains_as_transformers_does(project, case):
    config, recipe = CASES[case]
    model, tokens = project.add_model("mamba2", **config), project.add_tokens()
    project.configure(**recipe)
    project.train()
    reference.assert_same_training(project, model.eval(), tokens)


# On tensor cores: a target, and changes to the recipe.
FUSED = {
    "packed": ("cuda:sm_90", {}),
    "tp-shares-each-group": ("rocm:gfx942", {"parallel": {"tp": 4}, "recompute": "full"}),
    "ulysses": ("cuda:sm_80", {"parallel": {"cp": 2, "cp_mode": "ulysses"}}),
    "pipeline": ("maca:xcore1000", {"parallel": {"pp": 2}}),
    "musa": ("musa:mp_22", {}),
}


@pytest.mark.long("packed")
@pytest.mark.parametrize("case", FUSED)
def test_the_fused_scan_trains_as_transformers_does(project, case):
    """Samples start anywhere in a chunk, and a micro-batch ends wherever its last one does."""
    target, recipe = FUSED[case]
    model = project.add_model("mamba2", num_hidden_layers=2 if case == "pipeline" else 1)
    records = tuning.add_data(project, "sft", longest=40)
    project.configure(data=RECIPE["data"] | {"pack": True}, seq_length=96, steps=2, **recipe)
    project.configure(target=f"emulated:{target}", precision="bf16")
    commands = project.lfc("compile", "--emit=assign-libraries").stdout
    scans = [line for line in commands.splitlines() if "exec.scan" in line]
    assert scans
    assert all('"preferred"' in line for line in scans)
    project.train()
    tuning.assert_same_training(project, model.eval(), records)


def test_muon_takes_the_projections_whole_and_spares_the_convolution(project):
    model, tokens = project.add_model("mamba2"), project.add_tokens()
    settings = RECIPE["optimizer"] | {"name": "muon", "lr": 0.02}
    project.configure(optimizer=settings)
    project.train(layout(tp=2))
    spared = [{"match": glob, "name": "adamw"} for glob in ("*.conv1d.*", "*.embeddings.*")]
    optimizer = muon.Optimizer(model, settings | {"groups": spared}, {})
    reference.assert_same_training(project, model.eval(), tokens, optimizer=optimizer)


@pytest.mark.long("1")
@pytest.mark.parametrize("cp", [1, 2])
def test_packed_samples_train_as_they_would_alone(project, cp):
    """They start anywhere in a chunk, and some are shorter than one, or span several."""
    model = project.add_model("mamba2", chunk_size=5)
    records = tuning.add_data(project, "sft", longest=20)
    project.configure(data=RECIPE["data"] | {"pack": True}, seq_length=48)
    project.train(layout(cp=cp))
    tuning.assert_same_training(project, model.eval(), records)


def test_an_adapter_learns_preferences_as_in_peft(project):
    project.add_model("mamba2")
    records = tuning.add_data(project, "dpo", count=4)
    model = tuning.add_adapter(project, reference.load(project / "model"), targets=["in_proj"])
    project.configure(steps=2)
    project.train(layout(tp=2))
    tuning.assert_same_training(project, model, records)


def test_fresh_weights_are_drawn_as_in_transformers(project):
    changes = {"num_heads": 128, "head_dim": 1, "time_step_floor": 0.03}
    config = project.add_model("mamba2", rescale_prenorm_residual=True, **changes).config
    project.configure(init="random", steps=1, seq_length=2, data={"path": "random"})
    project.train("optimizer.lr=0", layout(tp=2))
    drawn = one_rank.tensors_in(project / "out/final")

    for name, expected in transformers.Mamba2ForCausalLM(config).state_dict().items():
        if name.endswith(("A_log", ".D", ".bias")) or "norm" in name:
            torch.testing.assert_close(drawn[name], expected)
            continue
        # Kolmogorov and Smirnov's distance. Equal laws pass this bound 999 times in 1,000.
        ours, theirs = (each.flatten().sort().values for each in (drawn[name], expected))
        below = torch.searchsorted(theirs, ours + 1e-5) - torch.searchsorted(ours, ours + 1e-5)
        assert below.abs().max() <= 1.95 * (2 * len(ours)) ** 0.5, name


@pytest.mark.parametrize(
    "settings", [["parallel.tp=2"], ["target=emulated:cuda:sm_90", "precision=f32"]], ids=str
)
def test_generating_carries_a_state_and_starts_again_where_a_sequence_differs(project, settings):
    model = project.add_model("mamba2").eval()
    flags = ["--batch", 2, "--length", 100, "--compile-to", "x.lfc"]
    project.run("lfc", "generate", "model", *settings, *flags)
    ids = project.add_tokens().tolist()
    # The first sequence takes two chunks. It then goes on while the other changes, and the reverse.
    scored = [
        {"score": [ids[:70], ids[200:203]], "from": [1, 2]},
        {"score": [ids[:90], ids[200:201] + ids[300:320]], "from": [80, 10]},
        {"score": [ids[:50], ids[200:201] + ids[300:330]], "from": [45, 25]},
    ]
    texts = [ids[:66], ids[400:402]]
    wanted = [[True, True], [True, False], [False, True], [True, True], [True, True]]
    requests = [*scored, {"start": texts}, *({"next": flags} for flags in wanted[1:])]
    replies = project.serve("x.lfc", requests)

    def scores_of(tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1)

    for request, reply in zip(scored, replies, strict=False):
        for sequence, (tokens, first) in enumerate(
            zip(request["score"], request["from"], strict=True)
        ):
            expected = scores_of(tokens)[range(first - 1, len(tokens) - 1), tokens[first:]]
            assert reply["log_probabilities"][sequence] == pytest.approx(
                expected.tolist(), abs=1e-3
            )
    for flags, reply in zip(wanted, replies[len(scored) :], strict=True):
        for text, goes_on, token in zip(texts, flags, reply["tokens"], strict=True):
            if goes_on:
                assert token == scores_of(text)[-1].argmax()
                text.append(token)


def test_memory_is_linear_in_length_and_gpus_compile(project):
    project.add_model("mamba2", num_hidden_layers=1, chunk_size=64)
    target = "cuda:sm_90" if HAS_CUDA else "rocm:gfx942"
    short, long = (
        project.inspect(f"target={target}", "precision=bf16", f"seq_length={length}")["peak_bytes"]
        for length in (4096, 32768)
    )
    assert long < 8 * short


def test_what_cannot_work_is_refused(project):
    project.add_model("mamba2")
    project.add_tokens()
    for settings, *causes in [
        ([layout(cp=8)], "parallel.cp=8", "3 tokens that a convolution"),
        ([layout(tp=3, sequence=False)], "parallel.tp is 3", "num_heads, 8"),
        ([layout(tp=4), "model_overrides.state_size=3"], "n_groups x state_size, 6"),
        (
            [layout(tp=2), f"model_overrides={json.dumps(ODD | {'state_size': 4})}"],
            "n_groups, 3, or be a multiple",
        ),
        (["model_overrides.n_groups=3"], "n_groups is 3", "num_heads, 8"),
        (["model_overrides.head_dim=8"], "num_heads x head_dim is 8 x 8", "128"),
        (["model_overrides.time_step_limit=[1, 0]"], "time_step_limit is [1,0]"),
        (['optimizer.groups=[{match: "*.conv1d.weight", name: muon}]'], "conv1d", "no matrix"),
    ]:
        project.refuses_to_train(settings, *causes)
