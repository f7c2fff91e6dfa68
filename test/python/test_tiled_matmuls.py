"""Whole runs on lfc's own matmuls, through each vendor's emulated tensor cores."""

import re

import pytest
import torch

import reference
import tuning
from test_experts import PLAIN, UNANIMOUS, check
from test_fp8 import WHOLE
from test_lora import adapted, round_to_nf4


def use_own_kernels(project, chip, precision="bf16", **keys):
    """Returns the commands of each fused matmul, such as `launch gemm launch`."""
    project.configure(target=f"emulated:{chip}", precision=precision, kernels="own", **keys)
    program = project.lfc("compile", "--emit=assign-libraries").stdout
    bodies = re.findall(
        r'exec\.replaceable "matmul"[^\n]*"preferred".*?\n(.*?)\n *}', program, re.S
    )
    return {" ".join(re.findall(r"^ *exec\.(\w+)", body, re.M)) for body in bodies}


@pytest.mark.long
@pytest.mark.parametrize(("family", "chip"), [("llama", "cuda:sm_90"), ("gpt2", "maca:xcore1000")])
def test_a_dense_model_trains_as_transformers_does(project, family, chip):
    project.add_model(family)
    tokens = project.add_tokens()
    assert "gemm launch" in use_own_kernels(project, chip)
    project.train()
    reference.assert_same_training(project, reference.load(project / "model"), tokens)


@pytest.mark.long("rocm:gfx942")
@pytest.mark.parametrize("chip", ["rocm:gfx942", "musa:mp_22"])
def test_experts_train_as_transformers_does(project, chip):
    project.add_model("mixtral", **UNANIMOUS)
    tokens = project.add_tokens()
    assert "launch grouped_gemm launch" in use_own_kernels(project, chip, moe=PLAIN)
    check(project, tokens)


@pytest.mark.long
def test_nf4_weights_are_decoded_inside_the_matmuls(project):
    model, rows = adapted(project, base="nf4")
    assert "launch gemm launch" in use_own_kernels(project, "cuda:sm_80")
    project.train()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "base_layer" in name:
                weight.copy_(round_to_nf4(weight))
    metrics = tuning.train(model, rows, project.recipe)
    of_loss, of_norm, _ = reference.TOLERANCES["bf16"]
    assert project.metrics("loss") == pytest.approx(metrics["loss"], rel=of_loss)
    assert project.metrics("grad_norm") == pytest.approx(metrics["grad_norm"], rel=of_norm)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "scaling", "chip"),
    [("llama", "block", "sm_90"), ("llama", "tensor", "sm_89"), ("qwen3_moe", "block", "sm_90")],
)
def test_fp8_is_quantized_inside_the_matmuls(project, family, scaling, chip):
    model = project.add_model(family, **WHOLE, num_experts=2, num_hidden_layers=1)
    tokens = project.add_tokens()
    keys = {"fp8": {"scaling": scaling}, "moe": {"balance_loss": 0}, "steps": 2}
    use_own_kernels(project, f"cuda:{chip}", "fp8", **keys)
    program = project.lfc("compile", "--emit=assign-libraries").stdout
    kernels = re.findall(r"exec\.kernel @(\w+)(.*?)graph\.yield", program, re.S)
    quantizing = "|".join(name for name, body in kernels if "graph.quantize" in body)
    assert re.search(
        rf"gemm [^\n]* scales [^\n]*\n *exec\.launch @({quantizing})\(.*\n *}}", program
    )
    project.train()
    project.train("kernels=library", "output=library")
    assert project.metrics("loss") == pytest.approx(project.metrics("loss", "library"), rel=2e-3)
    reference.assert_same_training(project, model.eval(), tokens)
