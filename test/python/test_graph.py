"""The recipe's `graph`: IR that a user has edited trains as it reads, or is refused by its line."""

import re
import subprocess

import pytest
import torch
import transformers

import reference
import tuning
from harness import PROGRAMS
from mutations import mutate


def print_graph(project, *settings):
    return project.lfc("compile", "--emit=model", *settings).stdout


def with_relu(graph):
    """SiLU is x * logistic(x), and ReLU is x * (x > 0)."""
    edited, count = re.subn(
        r"%(\w+) = graph.logistic (%\w+) (\{.*\}) : tensor<(.*)xf32>",
        r"%zero\1 = arith.constant \3 dense<0.0> : tensor<\4xf32>\n"
        r"%one\1 = arith.constant \3 dense<1.0> : tensor<\4xf32>\n"
        r"%above\1 = arith.cmpf ogt, \2, %zero\1 \3 : tensor<\4xf32>\n"
        r"%\1 = arith.select %above\1, %one\1, %zero\1 \3 : tensor<\4xi1>, tensor<\4xf32>",
        graph,
    )
    assert count > 0
    return edited


def load_with_relu(folder):
    model = reference.load(folder)
    for layer in model.model.layers:
        layer.mlp.act_fn = transformers.activations.ACT2FN["relu"]
    return model


def test_an_edited_activation_trains_as_in_transformers(project):
    project.add_model("llama")
    tokens = project.add_tokens()
    graph = print_graph(project)
    # The cache must not answer with the graph that the file held before.
    (project / "model.mlir").write_text(graph)
    project.train("graph=model.mlir", "output=unedited", "steps=1")
    (project / "model.mlir").write_text(with_relu(graph))
    project.train("graph=model.mlir", "micro_batch_size=auto")
    reference.assert_same_training(project, load_with_relu(project / "model"), tokens)

    resume = ["output=unedited", "steps=2"]
    assert "graph was a file" in project.train("graph=model.mlir", *resume, status=2)
    assert "and is now none" in project.train(*resume, status=2)
    assert (project / "out/final/graph.mlir").read_text() == with_relu(graph)
    for command in (
        ["generate", "out", "--prompt", "a"],
        ["export", "out", "-o", "exported"],
        ["train", "recipe.yaml", "model=out", "output=next"],
        ["train", "recipe.yaml", "from=out", "output=next"],
    ):
        project.refuses(["lfc", *command], "trained through", "graph.mlir")

    project.train("graph=model.mlir", "micro_batch_size=auto", "output=again", "--stage", "job")
    (project / "model.mlir").unlink()
    project.run("lfc-run", "job")
    assert project.metrics("loss", "job/again") == project.metrics("loss")


def with_own_loss(graph, vocabulary):
    """Label smoothing, a z-loss, an entropy bonus and a penalty on the largest logit."""
    scalar, vector = "tensor<f32>", f"tensor<{vocabulary}xf32>"
    body = f"""
        %lses = graph.broadcast %logsumexp [] : {scalar} -> {vector}
        %log_probs = arith.subf %logits, %lses : {vector}
        %probs = math.exp %log_probs : {vector}
        %smoothing = arith.constant dense<{-0.1 / vocabulary:.9e}> : {vector}
        %weights = arith.addf %probs, %smoothing : {vector}
        %terms = arith.mulf %weights, %log_probs : {vector}
        %spread = graph.reduce sum %terms [0] : {vector} -> {scalar}
        %largest = graph.reduce max %logits [0] : {vector} -> {scalar}
        %confidence = arith.constant dense<-0.9> : {scalar}
        %likelihood = arith.mulf %log_prob, %confidence : {scalar}
        %z = arith.mulf %logsumexp, %logsumexp : {scalar}
        %first = arith.addf %likelihood, %spread : {scalar}
        %second = arith.addf %z, %largest : {scalar}
        %loss = arith.addf %first, %second : {scalar}
        graph.yield %loss : {scalar}"""
    edited, count = re.subn(r"%\w+ = arith.negf %log_prob .*\n.*graph.yield.*", body, graph)
    assert count == 2
    return edited


def own_loss(model, sequences):
    logits = model(sequences[:, :-1]).logits.flatten(0, 1)
    targets = sequences[:, 1:].flatten()
    smoothed = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1)
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    return smoothed + (logits.logsumexp(1) ** 2 + logits.amax(1) - entropy).mean()


@pytest.mark.parametrize(("family", "tp"), [("llama", 1), ("gemma2", 2)])
def test_an_edited_loss_trains_as_in_pytorch(project, monkeypatch, family, tp):
    project.add_model(family)
    tokens = project.add_tokens()
    model = reference.load(project / "model")
    graph = with_own_loss(print_graph(project), model.config.vocab_size)
    (project / "model.mlir").write_text(graph)
    project.train("graph=model.mlir", f"parallel.tp={tp}")
    monkeypatch.setattr(reference, "mean_loss", own_loss)
    reference.assert_same_training(project, model, tokens)


def test_heads_that_differ_only_in_a_soft_cap_keep_their_own_gradients(llama):
    """The second head has no weight in the loss, so it must change nothing."""
    graph = print_graph(llama)
    head = re.search(
        r"(?ms)^ *(%\w+) = graph.loss_head .*?-> (tensor<\w+>) \{.*?^ *\} loc.*?$", graph
    )
    name, kind = head.groups()
    capped = head[0].replace(f"{name} =", "%capped =", 1)
    capped = capped.replace(
        "vocabulary =", "settings = #graph.head<softcap = 0.1 : f32>, vocabulary ="
    )
    both = f"""{head[0].replace(f"{name} =", "%plain =", 1)}
        {capped}
        %none = arith.constant dense<0.0> : {kind}
        %unused = arith.mulf %capped, %none : {kind}
        {name} = arith.addf %plain, %unused : {kind}"""
    (llama / "model.mlir").write_text(graph.replace(head[0], both, 1))
    llama.train("graph=model.mlir", "steps=1")
    llama.train("steps=1", "output=built")
    assert llama.metrics("grad_norm") == pytest.approx(
        llama.metrics("grad_norm", "built"), rel=1e-4
    )


def test_lora_goes_on_top_of_a_graph(project):
    project.add_model("llama")
    tuning.add_data(project, "sft")
    project.configure(task="sft")
    (project / "model.mlir").write_text(with_relu(print_graph(project)))
    project.train("lora.rank=2", "graph=model.mlir")
    project.train("lora.rank=2", "model_overrides.hidden_act=relu", "output=built")
    assert project.metrics("grad_norm") == pytest.approx(project.metrics("grad_norm", "built"))
    project.refuses(["lfc", "export", "out", "-o", "exported"], "trained through")


def test_the_recipe_must_agree_with_the_graph(llama):
    (llama / "model.mlir").write_text(print_graph(llama))
    llama.configure(graph="model.mlir")
    for settings, cause in [
        (["seq_length=16"], "for seq_length=32, but the recipe has 16"),
        (["micro_batch_size=1"], "parallel.dp = 2, but the recipe has 1 x 1"),
        (["micro_batch_size=auto", "global_batch_size=3"], "must divide global_batch_size, 3"),
        (["task=sft"], "built_for [], but the recipe has [task=sft]"),
        (["moe.z_loss=0.1"], "has [moe.z_loss=0.1]"),
    ]:
        command = ["lfc", "compile", "recipe.yaml", "-o", "x.lfc", *settings]
        llama.refuses(command, "model.mlir:", cause, "--emit=model")
    llama.refuses(["lfc", "plan", "recipe.yaml", "--devices", "2"], "shapes are fixed")
    llama.refuses(["lfc", "compile", "recipe.yaml", "--emit=model", "-o", "model.mlir"], "another")
    llama.refuses_to_train(["graph=missing.mlir"], "missing.mlir, which is no file")


def test_a_fault_is_cited_by_its_line(llama):
    lines = print_graph(llama).splitlines()
    line = next(number for number, text in enumerate(lines) if '"targets"' in text)
    for wrong in ('"labels"', "targets"):
        changed = [*lines[:line], lines[line].replace('"targets"', wrong), *lines[line + 1 :]]
        (llama / "model.mlir").write_text("\n".join(changed))
        llama.refuses_to_train(["graph=model.mlir"], f"model.mlir:{line + 1}:")
    (llama / "model.mlir").write_text("\n".join(lines).replace("2x32x96xf32", "0xf32"))
    llama.refuses_to_train(["graph=model.mlir"], "model.mlir:", "sizes must be above 0")


def test_a_mutated_graph_compiles_or_is_refused_by_its_line(project):
    project.add_model("llama", num_hidden_layers=1)
    project.configure(recompute="none")
    graph, statuses = print_graph(project), set()
    for seed in range(40):
        (project / "model.mlir").write_text(mutate(graph, seed))
        done = subprocess.run(
            [PROGRAMS / "lfc", "compile", "recipe.yaml", "graph=model.mlir", "--emit=verify-ranks"],
            cwd=project.folder,
            capture_output=True,
            text=True,
        )
        is_cited = done.returncode == 2 and re.search(r"model.mlir:\d+:\d+: ", done.stderr)
        assert done.returncode == 0 or is_cited, f"seed {seed}: {done.returncode} {done.stderr}"
        statuses.add(done.returncode)
    assert statuses == {0, 2}
