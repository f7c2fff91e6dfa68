"""Compares a run with lfc's own on one rank, which can draw the same random numbers."""

import pytest
import torch
from safetensors.torch import load_file

# Of a tensor's own norm. One that is zero but for rounding, such as the gradient of a key's bias,
# is held to a share of all tensors' norm instead.
OF_TENSOR, OF_ALL = 2e-4, 1e-6


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert tensors
    return tensors


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    found, expected = ({name: x.float() for name, x in each.items()} for each in (found, expected))
    whole = torch.stack([tensor.norm() for tensor in expected.values()]).norm()
    for name, tensor in expected.items():
        assert found[name].shape == tensor.shape, name
        error, size = (found[name] - tensor).norm(), tensor.norm()
        allowed = OF_TENSOR * size + OF_ALL * whole
        assert error <= allowed, f"{name} is off by {error:.3g} in {size:.3g}"


def mean_gradients(checkpoint):
    """AdamW's first moment and Muon's momentum are weighted sums of the steps' gradients."""
    state = tensors_in(checkpoint / "optimizer")
    return {name: tensor for name, tensor in state.items() if not name.endswith(".exp_avg_sq")}


def assert_same_run(project, output="out", alone="alone"):
    """Every step's metrics, every parameter's gradient, and the weights."""
    assert not any(project.metrics("skipped", output)), "a step was not finite"
    assert project.metrics("tokens", output) == project.metrics("tokens", alone)
    found, expected = project / output / "final", project / alone / "final"
    assert_close(mean_gradients(found), mean_gradients(expected))
    assert_close(tensors_in(found), tensors_in(expected))
    for key in ("loss", "grad_norm", "val_loss"):
        found, expected = ([x or 0 for x in project.metrics(key, run)] for run in (output, alone))
        assert found == pytest.approx(expected, rel=1e-4), key
