"""Dropout masks and fresh weights are the Philox numbers that the artifact's schema defines."""

import itertools

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file

import reference

LOW = np.uint64(0xFFFFFFFF)
SEEDS = {"init": 3, "hidden_dropout": 11, "attention_dropout": 12}


def philox(counter, key):
    c, k = [np.asarray(word, np.uint64) for word in counter], list(key)
    for _ in range(10):
        p, q = c[0] * np.uint64(0xD2511F53), c[2] * np.uint64(0xCD9E8D57)
        c = [
            (q >> 32) ^ c[1] ^ np.uint64(k[0]),
            q & LOW,
            (p >> 32) ^ c[3] ^ np.uint64(k[1]),
            p & LOW,
        ]
        k = [(k[0] + 0x9E3779B9) % 2**32, (k[1] + 0xBB67AE85) % 2**32]
    return c


def uniform(stream, site, step, shape, draw=0):
    key = xxhash.xxh3_64_intdigest(site.encode(), seed=SEEDS[stream])
    count = int(np.prod(shape))
    words = philox([np.arange(-(-count // 4)), 0, step, draw], [key % 2**32, key >> 32])
    return torch.tensor((np.stack(words, 1).ravel()[:count] >> 8) / 2**24).reshape(shape)


def test_the_reference_generator_gives_the_published_answer():
    words = philox([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0])
    assert words == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize(
    ("config", "recipe"),
    [
        ({}, {}),
        ({}, {"micro_batch_size": 1, "recompute": "full"}),
        ({"n_embd": 42, "n_head": 3}, {"seq_length": 19}),
        ({}, {"target": "emulated:cuda:sm_90"}),
        ({"n_embd": 21, "n_head": 3}, {"target": "emulated:generic", "seq_length": 19}),
    ],
)
def test_dropout_trains_as_transformers_does_with_the_same_masks(
    project, monkeypatch, config, recipe
):
    project.add_model("gpt2", attn_pdrop=0.2, embd_pdrop=0.1, resid_pdrop=0.3, **config)
    project.configure(seeds=SEEDS, **recipe)
    tokens = project.add_tokens()
    project.train()

    sites = [("hidden_dropout", "transformer.drop")]
    for layer in ("transformer.h.0", "transformer.h.1"):
        sites += [("attention_dropout", f"{layer}.attn")]
        sites += [("hidden_dropout", f"{layer}.{s}") for s in ("attn.resid_dropout", "mlp.dropout")]
    calls = itertools.product(range(1, project.recipe["steps"] + 1), sites)

    def dropout(x, p, training=True, inplace=False):
        step, site = next(calls)
        return x * (uniform(*site, step, x.shape) >= np.float32(p)) / (1 - p)

    # In evaluation mode transformers would pass attention a share of 0.
    start = reference.load(project / "model").train()
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    reference.assert_same_training(project, start, tokens)
    assert next(calls, None) is None


@pytest.mark.parametrize("target", ["cpu", "emulated:cuda:sm_90"])
def test_fresh_weights_are_normal_and_follow_their_names(project, target):
    project.add_model("llama", pad_token_id=5, initializer_range=0.05, attention_bias=True)
    project.add_tokens()
    project.configure(init="random", seeds=SEEDS, target=target, steps=1)
    project.train("optimizer.lr=1e-30")

    for name, weight in load_file(project / "out/final/model.safetensors").items():
        expected = torch.full(weight.shape, float("norm" in name))
        if weight.ndim == 2:
            u, v = (uniform("init", name, 0, weight.shape, draw) for draw in (0, 1))
            expected = 0.05 * (-2 * (1 - u).log()).sqrt() * (torch.pi * (v - 0.5)).sin()
            assert weight.std().item() == pytest.approx(0.05, rel=0.1)
        if "embed" in name:
            expected[5] = 0
        torch.testing.assert_close(weight, expected.float(), rtol=0, atol=1e-6, msg=name)


def test_sparse_mixer_trains_as_transformers_does_with_the_same_draws(project, monkeypatch):
    project.add_model("phimoe", router_jitter_noise=0.3, input_jitter_noise=0.1)
    project.configure(seeds=SEEDS, parallel={"dp": 2})
    tokens, start = project.add_tokens(), reference.load(project / "model").train()
    project.train()

    # In the order in which transformers draws: the site, its draw, and what follows its tokens.
    sites = [(".jitter", 0, [64])]
    sites += [
        (f".gate.{pick}", *draw) for pick in ("first", "second") for draw in ((0, [8]), (1, []))
    ]
    draws = (
        uniform(
            "hidden_dropout",
            f"model.layers.{layer}.block_sparse_moe{site}",
            step,
            (4, 32, *more),
            draw,
        )
        for step, layer, (site, draw, more) in itertools.product(range(1, 4), range(2), sites)
    )

    def like(tensor):
        return next(draws).float().view_as(tensor)

    def fill(tensor, low=None, high=None):
        """Without bounds it is the second call for one draw."""
        return tensor if low is None else low + (high - low) * like(tensor)

    monkeypatch.setattr(torch, "rand_like", like)
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda tensor: -like(tensor).log())
    with monkeypatch.context() as training:
        train = reference.train

        def with_draws(*arguments):
            training.setattr(torch.Tensor, "uniform_", fill)
            result = train(*arguments)
            training.undo()
            return result

        monkeypatch.setattr(reference, "train", with_draws)
        reference.assert_same_training(project, start, tokens)
    assert next(draws, None) is None
