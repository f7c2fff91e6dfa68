"""FP8: the values that products see, against PyTorch's own types, and how models train on them."""

import math
import re

import pytest
import torch

import one_rank
import reference
from harness import BYTE_MODEL, ROOT, layout

HOPPER = "emulated:cuda:sm_90"
# No size is a multiple of a block, so that edges count.
RAGGED = {"hidden_size": 144, "intermediate_size": 272, "num_hidden_layers": 1}
WHOLE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}


def rounded(x, rows, columns, dtype):
    """As FP8 holds x, with a power of two for each block's scale."""
    result = torch.empty_like(x)
    for band, out in zip(x.split(rows), result.split(rows), strict=True):
        for block, own in zip(band.split(columns, 1), out.split(columns, 1), strict=True):
            scale = 2 ** (block.abs().max().clamp(min=1e-30) / torch.finfo(dtype).max).log2().ceil()
            own.copy_((block / scale).to(dtype).float() * scale)
    return result


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def product(a, b, block, b_rows, dtype):
        a, b = a.bfloat16().float(), b.bfloat16().float()
        if block is None:
            return rounded(a, *a.shape, dtype) @ rounded(b, *b.shape, dtype).T
        return rounded(a, 1, block, dtype) @ rounded(b, b_rows, block, dtype).T

    @staticmethod
    def forward(context, x, weight, block, dtype):
        context.saved = x, weight, block, dtype
        return Fp8Linear.product(x, weight, block, block, dtype)

    @staticmethod
    def backward(context, g):
        x, weight, block, dtype = context.saved
        product = Fp8Linear.product
        d_x = product(g, weight.T, block, block, dtype)
        return d_x, product(g.T, x.T, block, 1, dtype), None, None


def first_gradients(project, output):
    state = one_rank.mean_gradients(project / output / "final")
    return {name.removesuffix(".exp_avg"): 10 * tensor for name, tensor in state.items()}


def distance(found, expected):
    return sum((found[name] - tensor).norm() ** 2 for name, tensor in expected.items()) ** 0.5


@pytest.mark.parametrize(
    ("scaling", "dtype", "targets"),
    [
        ("block", torch.float8_e4m3fn, ["cpu", HOPPER]),
        ("tensor", torch.float8_e4m3fn, ["cpu", HOPPER]),
        ("block", torch.float8_e4m3fnuz, ["emulated:rocm:gfx942"]),
    ],
)
def test_products_see_what_pytorch_rounds_to(project, scaling, dtype, targets):
    """With attention's output at zero, the MLP gets the same bf16 numbers here and there."""
    model = project.add_model("llama", **RAGGED)
    layer = model.model.layers[0]
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(weight.bfloat16())
        layer.self_attn.o_proj.weight.zero_()  # and an all-zero block gives zeros
        layer.mlp.down_proj.weight[:, 128:] *= 2**-9
    model.save_pretrained(project / "model")
    tokens = project.add_tokens()
    project.configure(precision="fp8", fp8={"scaling": scaling}, steps=1, seq_length=36)
    project.configure(
        micro_batch_size=4, optimizer=project.recipe["optimizer"] | {"clip_grad_norm": 0}
    )

    def gradients():
        model.zero_grad()
        reference.mean_loss(model, reference.rows_of(tokens, 36)[:4]).backward()
        name = "model.layers.0.mlp.down_proj.weight"
        return {name: model.get_parameter(name).grad.clone()}

    plain = gradients()
    block = 128 if scaling == "block" else None
    for linear in (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj):
        linear.forward = lambda x, own=linear: Fp8Linear.apply(
            x.flatten(0, 1), own.weight, block, dtype
        ).unflatten(0, x.shape[:2])
    expected = gradients()
    for target in targets:
        messages = project.train(f"target={target}", f"output={target[:3]}")
        assert messages.count("has no FP8 matmuls") == (target != HOPPER)
        found = first_gradients(project, target[:3])
        assert distance(found, expected) < 0.4 * distance(plain, expected)


CASES = {
    # A token takes all experts, since FP8's noise would change a choice among them.
    "experts": ("qwen3_moe", WHOLE | {"num_experts": 2}, {"dp": 2, "ep": 2}),
    "biases": ("gpt2", {"n_embd": 128}, {"tp": 2, "pp": 2, "schedule": "zero-bubble"}),
    "zero3": ("llama", {"hidden_size": 128, "intermediate_size": 256}, {"dp": 2, "zero": 3}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.long("experts")
def test_native_products_train_as_rounded_ones_and_transformers_do(project, case):
    family, sizes, parallel = CASES[case]
    model, tokens = project.add_model(family, **sizes), project.add_tokens()
    project.configure(precision="fp8", parallel=parallel, moe={"balance_loss": 0}, steps=2)
    assert "FP8" not in project.train(f"target={HOPPER}")
    project.train("output=rounded")
    assert project.metrics("loss") == pytest.approx(project.metrics("loss", "rounded"), rel=2e-3)
    reference.assert_same_training(project, model.eval(), tokens)


@pytest.mark.parametrize(("scaling", "sequences"), [("tensor", 4), ("block", 2), ("block", 4)])
@pytest.mark.long
def test_stored_weights_are_those_of_each_step(project, scaling, sequences):
    """At stage 3 weights are gathered in FP8, unless a step is one micro-batch. Then each pass
    quantizes them for itself."""
    project.add_model("llama", **RAGGED)
    project.add_tokens()
    project.configure(precision="fp8", fp8={"scaling": scaling}, target=HOPPER, steps=2)
    project.configure(micro_batch_size=1, global_batch_size=sequences, seq_length=16)
    project.configure(optimizer=project.recipe["optimizer"] | {"clip_grad_norm": 0})
    project.train(layout(dp=2, zero=2), "output=alone")
    project.train(layout(dp=2, zero=3))
    one_rank.assert_same_run(project)


@pytest.mark.parametrize("scaling", ["tensor", "block"])
@pytest.mark.parametrize("workload", ["gpu-gpt2", "gpu-ernie-moe"])
def test_a_micro_batch_quantizes_no_weight_and_adds_no_f32_tensor(project, workload, scaling):
    def micro_batch(*settings):
        recipe = ROOT / f"test/bench/workloads/{workload}.yaml"
        layers = "n_layer" if workload == "gpu-gpt2" else "num_hidden_layers"
        settings += (f"model_overrides.{layers}=2", "--emit=fuse")
        ir = project.run("lfc", "compile", recipe, *settings).stdout
        return re.search(r"func @train\b.*?\n  }", ir, re.DOTALL)[0]

    def f32_elements(task):
        """Of the largest that a kernel stores."""
        results = "".join(re.findall(r"graph.fusion.*-> (.*)", task))
        return max(math.prod(map(int, s.split("x"))) for s in re.findall(r"<([\dx]+)xf32", results))

    task = micro_batch("precision=fp8", f"fp8.scaling={scaling}")
    assert "fp8_transposed" in task
    assert not re.search(r"graph.quantize \S+ by squares", task)
    assert f32_elements(task) <= f32_elements(micro_batch())


def test_further_rounds_give_the_same_products(project):
    project.add_model("qwen3_moe", **WHOLE)
    project.add_tokens()
    project.configure(precision="fp8", target=HOPPER, steps=1)
    project.train(layout(dp=2, ep=2, ep_reserve="all"), "output=alone")
    project.train(layout(dp=2, ep=2, ep_reserve=1))
    one_rank.assert_same_run(project)


@pytest.mark.long
def test_the_loss_after_300_steps_is_within_a_percent_of_bf16(project):
    """At higher rates chance decides when the loss leaves its first plateau, and even f32 and bf16
    end over a percent apart. So f32 is the control."""
    project.configure(
        model=str(BYTE_MODEL),
        model_overrides={"num_hidden_layers": 2},
        init="random",
        data={"path": str(ROOT / "LICENSE")},
        seq_length=64,
        micro_batch_size=4,
        steps=300,
        optimizer={"lr": 5e-4, "warmup_steps": 20},
    )
    losses = {}
    for precision in ("f32", "bf16", "fp8"):
        project.train(f"precision={precision}", f"output={precision}")
        losses[precision] = sum(project.metrics("loss", precision)[-20:]) / 20
    assert losses["fp8"] != losses["bf16"] < 2.2
    assert losses["f32"] == pytest.approx(losses["bf16"], rel=0.001)
    assert losses["fp8"] == pytest.approx(losses["bf16"], rel=0.01)
