"""Converts checkpoints in this process, which spares each case the start of three programs."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from lfc.megatron.exporting import export_checkpoint
from lfc.megatron.importing import import_checkpoint
from lfc.megatron.layout import Layout
from lfc.megatron.settings import Settings

_PLAIN_LAYOUT = {
    **dict.fromkeys(("tp", "pp", "chunks", "ep"), 1),
    **dict.fromkeys(("expert_tp", "padded_vocabulary"), 0),
    "layers": [],
    "spec": "te",
    "grouped_experts": False,
}


def export(model, output, **layout):
    shutil.copytree(model, output / "huggingface")
    export_checkpoint(model.name, output / "huggingface", Layout(**_PLAIN_LAYOUT | layout), output)
    return output


def import_(checkpoint, output, model=None):
    config = model and Settings(json.loads((model / "config.json").read_text()), model.name)
    output.mkdir()
    import_checkpoint(checkpoint, config, output)
    return output


def tensors_of(folder):
    files = folder.glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def replace_tensors(folder, tensors):
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )


def assert_same_bits(folder, wanted):
    found = tensors_of(folder)
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


def add_prediction_layer(folder, layers):
    """transformers saves none for DeepSeek-V3. This one is laid out as the published one is."""
    tensors, last, own = (
        tensors_of(folder),
        f"model.layers.{layers - 1}.",
        f"model.layers.{layers}.",
    )
    hidden = len(tensors["model.norm.weight"])
    shapes = {name[len(last) :]: t.shape for name, t in tensors.items() if name.startswith(last)}
    shapes |= {f"{norm}.weight": [hidden] for norm in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = [hidden, 2 * hidden]
    tensors |= {own + name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    tensors[own + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors[own + "shared_head.head.weight"] = tensors["lm_head.weight"]
    replace_tensors(folder, tensors)
