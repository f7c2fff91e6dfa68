"""`lfc plan`, `parallel: auto`, and what `lfc inspect` says of memory and time."""

import json
import re

import pytest
import yaml

from harness import layout


def plans(project, *arguments):
    return json.loads(project.lfc("plan", "--json", *arguments).stdout)


def predicted(project, *arguments):
    done = project.run("lfc", "inspect", "x.lfc", "--json", *arguments)
    return json.loads(done.stdout)["predicted"]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_each_plan_compiles_to_what_it_says(project, family):
    project.add_model(family, num_hidden_layers=4)
    # The recipe's own layout must not leak into a plan's.
    project.configure(global_batch_size=16, parallel={"tp": 2, "tp_y": 2, "zero": 0})
    limit = project.inspect("parallel=none")["peak_bytes"] // 2
    project.configure(memory_limit=limit)
    found = plans(project, "--devices", 4, "--top", 3)
    assert len({tuple(plan["overrides"]) for plan in found}) == 3
    assert found == sorted(found, key=lambda plan: plan["step_seconds"])
    for plan in found:
        facts = project.inspect(*plan["overrides"])
        assert (facts["ranks"], facts["global_batch_size"]) == (4, 16)
        assert facts["peak_bytes"] == plan["peak_bytes"] <= limit
        assert facts["predicted"]["step_seconds"] == pytest.approx(plan["step_seconds"])


def test_the_command_line_pins_keys_and_the_links_change_the_choice(project):
    project.add_model("llama", num_hidden_layers=4)
    project.configure(global_batch_size=16, seq_length=256)
    for plan in plans(project, "--devices", 4, "parallel.tp=2", "micro_batch_size=1"):
        assert {"parallel.tp=2", "micro_batch_size=1"} <= set(plan["overrides"])

    def best(speed):
        links = {"gigabytes_per_second": {"within_host": speed}, "microseconds": {"within_host": 0}}
        (project / "links.yaml").write_text(yaml.safe_dump(links))
        return plans(project, "--devices", 2, "--cluster", "links.yaml", "global_batch_size=2")[0]

    assert "parallel.pp=2" in best(1e-4)["overrides"]
    assert "parallel.pp=2" not in best(1e4)["overrides"]


def test_where_nothing_fits_it_names_a_count_that_does(project):
    project.add_model("llama", num_hidden_layers=8)
    project.configure(global_batch_size=8, micro_batch_size=1)
    limit = project.inspect("recompute=full")["peak_bytes"] // 3
    project.configure(memory_limit=limit, parallel={"cp": 2}, devices=2)
    message = project.lfc("plan", "--devices", 1, status=2).stderr
    count, overrides = re.search(r"(\d+) devices would do, with (.*)\. Other", message).groups()
    assert 3 <= int(count) <= 8
    assert "to plan for GPUs, name one" in message
    assert project.inspect(*overrides.split())["ranks"] == int(count)
    assert "no layout of 11 devices works" in project.lfc("plan", "--devices", 11, status=2).stderr
    plan = ["lfc", "plan", "recipe.yaml", "memory_limit=none", "--devices", 2]
    project.refuses([*plan, "parallel.ep=2"], "the model has no experts")
    project.refuses([*plan, "parallel.pp=3"], "come to 3 ranks", "3 devices would do")


def test_auto_trains_with_the_winner(llama):
    llama.train("output=plain")
    winner = plans(llama, "--devices", 2)[0]["overrides"]
    messages = llama.train("parallel=auto", "devices=2")
    assert f"comes to: {' '.join(winner)}\n" in messages
    assert "on 2 ranks" in messages
    assert llama.metrics("loss") == pytest.approx(llama.metrics("loss", "plain"), rel=1e-5)
    assert "choosing" not in llama.train("parallel=auto", "devices=2", "steps=4")

    llama.configure(parallel="auto", micro_batch_size=1)
    facts = llama.inspect()
    assert (facts["ranks"], facts["micro_batch_size"]) == (1, 1)
    llama.refuses(["lfc-run", "x.lfc", "parallel=auto"], "was fixed")
    llama.refuses_to_train(["parallel=none", "devices=2"], "comes to 1", "parallel=auto")


def test_attention_that_no_library_runs_is_not_counted_as_matmuls(project):
    project.add_model("llama", hidden_size=256, num_attention_heads=4, head_dim=64)
    project.configure(target="rocm:gfx942", precision="f32")
    short, long = (project.inspect(f"seq_length={n}")["predicted"] for n in (2048, 8192))
    assert long["seconds"]["fallbacks"] > 12 * short["seconds"]["fallbacks"] > 0
    assert long["seconds"]["products"] < 5 * short["seconds"]["products"]
    assert sum(long["seconds"].values()) == pytest.approx(long["step_seconds"])
    assert any(sentence.startswith("Fallbacks") for sentence in long["assumptions"])


def test_a_profile_calibrates_predictions(llama):
    llama.lfc("train", "--profile")
    rates = yaml.safe_load((llama / "out/cluster.yaml").read_text())
    assert rates["target"] == llama.inspect()["target"]
    assert "No profile" in predicted(llama)["assumptions"][0]
    calibrated = predicted(llama, "--cluster", "out")
    assert "out/cluster.yaml" in calibrated["assumptions"][0]
    memory = calibrated["cluster"]["gigabytes_per_second.memory"]
    assert memory == rates["gigabytes_per_second"]["memory"]
    assert sum(calibrated["seconds"].values()) == pytest.approx(calibrated["step_seconds"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("devices_per_hots: 8", "c.yaml:1: unknown key devices_per_hots"),
        ("tflops: {bf16: -1}", "tflops.bf16 is -1"),
        ("tflops: 400", "a map of keys"),
        ("target: cuda:h100", "has the rates of cuda:h100"),
        ("- 8", "not a cluster's description"),
    ],
)
def test_a_bad_cluster_is_refused(llama, text, cause):
    (llama / "c.yaml").write_text(text)
    llama.refuses(["lfc", "plan", "recipe.yaml", "--cluster", "c.yaml"], cause)


def test_what_is_alive_at_the_peak_is_all_but_the_states(project):
    project.add_model("llama", num_hidden_layers=4)
    project.configure(seq_length=256, global_batch_size=16)
    facts = project.inspect(layout(pp=2, dp=2, zero=3))
    assert facts["checkpoint_bytes"] == 12 * facts["parameters"]
    for rank in facts["pipeline_ranks"]:
        for kind in ("activations", "workspace", "communication"):
            alive = [each["bytes"] for each in rank["alive_at_peak"] if each["kind"] == kind]
            assert sum(alive) == rank["memory"][kind]
        assert rank["memory"]["communication"] > 0
    largest = facts["pipeline_ranks"][0]["alive_at_peak"][0]
    # Two layers of two micro-batches, each of 2 x 256 tokens.
    assert largest["made_by"].startswith("model.layers.*.mlp.gate_proj")
    assert (largest["tensors"], largest["bytes"]) == (4, 4 * 512 * 2 * 96 * 4)
    assert 2 * sum(rank["flops"] for rank in facts["pipeline_ranks"]) == facts["step_flops"]
