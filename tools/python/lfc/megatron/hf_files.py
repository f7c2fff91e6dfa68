"""The weights of a Hugging Face folder."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from lfc import InputError
from lfc.megatron import reading
from lfc.megatron.tensors import BF16, F16, F32, Tensor

SHARD_BYTES = 500 * 10**6  # a shard is in memory whole while it is written
_TYPES = {"BF16": BF16, "F16": F16, "F32": F32}
# Older files store these beside the weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


def read_weights(folder: Path) -> dict[str, Tensor]:
    tensors = {}
    for file in folder.glob("model*.safetensors"):
        with reading(file, "a safetensors file"):
            opened = safe_open(file, "numpy", backend="pread")  # mapped pages would stay resident
        for name in opened.offset_keys():
            if name.endswith(_BUFFERS):
                continue
            entry = opened.get_slice(name)
            if (dtype := _TYPES.get(entry.get_dtype())) is None:
                raise InputError(
                    f"{name} is {entry.get_dtype()}, but Megatron's weights are BF16, F16 or F32; "
                    "export a model that is not quantized"
                )
            read = reading(file, "a safetensors file")(partial(opened.get_tensor, name))
            tensors[name] = Tensor(tuple(entry.get_shape()), dtype, read)
    return tensors


def _write_shard(file: Path, tensors: dict[str, Tensor]) -> None:
    # Copies, since the library takes no strides, and each view would hold a file open.
    arrays = {name: np.array(tensor.read(), order="C") for name, tensor in tensors.items()}
    try:
        save_file(arrays, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # the library's files are for their owner alone


def write_weights(folder: Path, tensors: dict[str, Tensor]) -> None:
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: math.prod(tensor.shape) * tensor.type.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        _write_shard(folder / file, {name: tensors[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
