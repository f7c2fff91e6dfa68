"""Trains a recipe with transformers and PyTorch's own AdamW, in f32, a global batch at a time."""

import torch
import transformers

import makers

# Relative, for the loss, the gradient's norm and each tensor's change.
TOLERANCES = {"f32": (1e-4, 1e-3, 3e-3), "bf16": (1e-2, 5e-2, 0.2), "fp8": (3e-2, 0.15, 0.5)}
# Of a weight's own size: what storing it as f32 loses over a few steps.
ROUNDING = 3e-7


def load(folder, spare=()):
    """All of the tensors must find their place, but for those whose names begin with `spare`."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert all(name.startswith(spare) for name in report.pop("unexpected_keys")), folder
    assert not any(report.values()), report
    return makers.corrected(model).eval()


def rows_of(tokens, length):
    return torch.as_tensor(tokens).long().unfold(0, length + 1, length)


def mean_loss(model, rows):
    logits = model(rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def adamw(weights, settings):
    return torch.optim.AdamW(
        [
            {"params": [w for w in weights if w.ndim > 1]},
            {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0},
        ],
        **{key: settings[key] for key in ("lr", "betas", "eps", "weight_decay")},
    )


def train(model, tokens, recipe, routers=None, optimizer=None):
    """Updates the model, and returns each step's loss and gradient norm."""
    settings, weights = recipe["optimizer"], [w for w in model.parameters() if w.requires_grad]
    optimizer = optimizer or adamw(weights, settings)
    batches = rows_of(tokens, recipe["seq_length"]).split(recipe["global_batch_size"])
    losses, norms = [], []
    for step in range(recipe["steps"]):
        optimizer.zero_grad()
        batch = batches[step % len(batches)]
        loss = mean_loss(model, batch)
        (loss + routers.end_step(batch) if routers else loss).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(weights, settings["clip_grad_norm"]).item())
        losses.append(loss.item())
        optimizer.step()
    return losses, norms


def assert_same_training(project, start, tokens, routers=None, load=load, optimizer=None):
    """Compares the run in the project's output with the reference's from the model `start`."""
    of_loss, of_norm, _ = TOLERANCES[project.recipe["precision"]]
    initial = {name: tensor.clone() for name, tensor in start.state_dict().items()}
    losses, norms = train(start, tokens, project.recipe, routers, optimizer)
    torch.testing.assert_close(project.metrics("loss"), losses, rtol=of_loss, atol=0)
    torch.testing.assert_close(project.metrics("grad_norm"), norms, rtol=of_norm, atol=0)

    trained = load(project / "out/final").state_dict()
    assert_same_weights(project, initial, start.state_dict(), trained)


def assert_same_weights(project, initial, wanted, trained):
    of_change = TOLERANCES[project.recipe["precision"]][2]
    for name, expected in wanted.items():
        if not expected.is_floating_point():
            assert torch.equal(trained[name], expected), name
            continue
        change, error = (expected - initial[name]).norm(), (trained[name] - expected).norm()
        allowed = of_change * change + ROUNDING * initial[name].norm() + 1e-7
        assert error <= allowed, f"{name} is off by {error:.3g} in a change of {change:.3g}"
