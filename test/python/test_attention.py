"""Chunks and sinks, which no family has, so an edited graph brings them."""

import re

import pytest
import safetensors.torch
import torch
from transformers.models.llama import modeling_llama

import reference
import tuning
from harness import layout
from test_real_tokens import add_pairs

CHUNK, HEADS, LAYERS = 6, 4, 2


def with_chunks_and_sinks(graph):
    sinks = f"tensor<{HEADS}xf32>"

    def declare(found):
        name = f"model.layers.{found[1]}.self_attn.sinks"
        fresh = "mean = 0.0 : f32, deviation = 1.0 : f32"
        segment = f'#graph.segment<name = "{name}", shape = [{HEADS}], {fresh}>'
        return f'graph.parameter @{name} : {sinks} ["heads"] [{segment}]\n{found[0]}'

    def attend(found):
        results, operands, settings, layer, number, types = found.groups()
        settings = re.sub(r"(, gaps.*)?$", rf", chunk = {CHUNK}\1", settings, count=1)
        return (
            f"%sinks{number} = graph.weight @model.layers.{number}.self_attn.sinks {layer}"
            f" : {sinks}\n{results} = graph.attention {operands} sinks %sinks{number}"
            f" <{settings}> {layer} : ({types}, {sinks}) ->"
        )

    graph = re.sub(r"graph.parameter @model.layers.(\d).input_layernorm", declare, graph)
    graph, count = re.subn(
        r"(%\w+, %\w+) = graph.attention (.*?) <(.*?)> (\{graph.layer = (\d).*?\}) : \((.*?)\) ->",
        attend,
        graph,
    )
    assert count >= 2 * LAYERS
    return graph


def attention(module, query, key, value, attention_mask, scaling, **_):
    """A sink is one more column of scores, as in gpt-oss, and chunks are Llama 4's."""
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    places = torch.arange(query.shape[2])
    sees = (places[:, None] >= places) & (places[:, None] // CHUNK == places // CHUNK)
    scores = (query @ key.mT * scaling).masked_fill(~sees, -torch.inf)
    sinks = module.sinks[:, None, None].expand(*scores.shape[:3], 1)
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (weights @ value).transpose(1, 2), weights


def add_sinks(model, sinks):
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.sinks = torch.nn.Parameter(sinks(f"model.layers.{number}.self_attn.sinks"))
    return model


def load_with_sinks(folder, load=reference.load):
    spare = tuple(f"model.layers.{number}.self_attn.sinks" for number in range(LAYERS))
    stored = safetensors.torch.load_file(next(folder.glob("model*.safetensors")))
    return add_sinks(load(folder, spare), stored.get)


@pytest.fixture
def model(project, monkeypatch):
    add_sinks(project.add_model("llama"), lambda _: torch.randn(HEADS)).save_pretrained(
        project / "model"
    )
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attention)
    monkeypatch.setattr(reference, "load", load_with_sinks)
    return load_with_sinks(project / "model")


def train_edited(project, *settings):
    graph = project.lfc("compile", "--emit=model", *settings).stdout
    (project / "model.mlir").write_text(with_chunks_and_sinks(graph))
    project.train("graph=model.mlir", *settings)


@pytest.mark.long("ring")
@pytest.mark.parametrize("name", ["ring", "ulysses"])
def test_chunks_and_sinks_train_as_in_pytorch(project, model, name):
    tokens = project.add_tokens()
    train_edited(project, layout(tp=2, cp=2, cp_mode=name))
    reference.assert_same_training(project, model, tokens, load=load_with_sinks)


def test_chunks_pass_over_the_first_reply_to_a_shared_prompt(project, model):
    pairs = add_pairs(project, "dpo")
    train_edited(project)
    tuning.assert_same_training(project, model, pairs)
