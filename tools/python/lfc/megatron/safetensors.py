"""The weights of a Hugging Face folder."""

import json
import struct
from pathlib import Path

from lfc import InputError
from lfc.megatron.damage import reading
from lfc.megatron.tensors import FLOAT_TYPES, Tensor, bytes_of, in_file

FILE_BYTES = 5 * 10**9
_HEADER_SIZE = struct.Struct("<Q")
_TYPES = {kind.in_safetensors: kind for kind in FLOAT_TYPES}


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors*"))


def read_weights(folder: Path, ignored_endings: tuple[str, ...]) -> dict[str, Tensor]:
    tensors = {}
    for file in folder.glob("model*.safetensors"):
        with reading(file, "a safetensors file"), file.open("rb") as stream:
            header = json.loads(stream.read(*_HEADER_SIZE.unpack(stream.read(_HEADER_SIZE.size))))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                if name.endswith(ignored_endings):
                    continue
                if entry["dtype"] not in _TYPES:
                    raise InputError(
                        f"{name} is {entry['dtype']}, but Megatron's weights are BF16, F16 or "
                        "F32; export a model that is not quantized"
                    )
                offset = stream.tell() + entry["data_offsets"][0]
                tensors[name] = in_file(file, offset, tuple(entry["shape"]), _TYPES[entry["dtype"]])
    return tensors


def _write_file(file: Path, tensors: dict[str, Tensor]) -> None:
    # The widest come first, so that each is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].type.held_as.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        header[name] = {
            "dtype": tensor.type.in_safetensors,
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.size_in_bytes],
        }
        offset += tensor.size_in_bytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(_HEADER_SIZE.pack(len(text)) + text)
        for name in names:
            stream.write(bytes_of(tensors[name].read()))


def write_weights(folder: Path, tensors: dict[str, Tensor]) -> None:
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if filled > 0 and filled + tensor.size_in_bytes > FILE_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.size_in_bytes
    if len(shards) == 1:
        _write_file(folder / "model.safetensors", tensors)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(file, shard)
        homes |= dict.fromkeys(shard, file.name)
    total = sum(tensor.size_in_bytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
