"""Converts checkpoints in this process, which spares each case the start of Python."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from harness import PROGRAMS
from lfc.megatron.configs import read_config
from lfc.megatron.exporting import check_export, export_checkpoint
from lfc.megatron.importing import import_checkpoint
from lfc.megatron.layout import Layout

_PLAIN_LAYOUT = {
    **dict.fromkeys(("tp", "pp", "chunks", "ep"), 1),
    **dict.fromkeys(("expert_tp", "padded_vocabulary"), 0),
    "layers": [],
    "spec": "te",
    "grouped_experts": False,
}


def config_of(model):
    """As `lfc import` hands it to Python, for which a stand-in keeps the request."""
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "python")
        python.write_text('#!/bin/sh\ncat >"$0.json"\n')
        python.chmod(0o700)
        command = [PROGRAMS / "lfc", "import", "any", "--model", model / "config.json", "-o", "new"]
        subprocess.run(command, cwd=folder, env=os.environ | {"LFC_PYTHON": python}, check=True)
        request = json.loads(python.with_suffix(".json").read_text())
    return read_config(json.loads(request["config"]), request["complete_config"], model.name)


def export(model, output, allows_mismatch=False, **layout):
    config, layout = config_of(model), Layout(**_PLAIN_LAYOUT | layout)
    check_export(config, layout, allows_mismatch=allows_mismatch)
    shutil.copytree(model, output / "huggingface")
    export_checkpoint(config, output / "huggingface", layout, output)
    return output


def import_(checkpoint, output, model=None, allows_mismatch=False):
    output.mkdir(exist_ok=True)
    config = model and config_of(model)
    import_checkpoint(checkpoint, config, output, allows_mismatch=allows_mismatch)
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
