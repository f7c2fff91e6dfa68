"""The files of `torch.save`: an uncompressed zip of one pickle, and of each storage's bytes."""

import argparse
import io
import math
import pickle
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lfc import InputError
from lfc.megatron import reading
from lfc.megatron.pickles import Record, unpickle
from lfc.megatron.tensors import STORAGE_CLASSES, Array, DType, Shape, Tensor

_ENTRY_HEADER = struct.Struct("<26xHH")  # it ends with the sizes of the name and the extra field
_STORAGE_TYPES = {f"torch.{name}": kind for kind, name in STORAGE_CLASSES.items()}


class _Window(io.FileIO):
    """A range of a file's bytes, as if it were all of them."""

    def __init__(self, file: Path, span: range) -> None:
        super().__init__(file)
        self._span = span

    def tell(self) -> int:
        return super().tell() - self._span.start

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: len(self._span)}[whence]
        return super().seek(self._span.start + max(0, origin + offset)) - self._span.start

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, len(self._span) - self.tell())
        return super().read(left if size is None or size < 0 else min(size, left))


def _view(storage: Any, offset: int, shape: Shape, strides: Shape, *_: Any) -> Any:
    if not isinstance(storage, Tensor):
        return storage
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not all(isinstance(number, int) and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor's sizes are not counts")
    if math.prod(shape) > 0 and last >= storage.shape[0]:
        raise ValueError("a tensor reaches beyond its storage")
    steps = [stride * storage.type.itemsize for stride in strides]
    shape = tuple(shape)
    return Tensor(
        shape,
        storage.type,
        lambda: np.lib.stride_tricks.as_strided(storage.read()[offset:], shape, steps),
    )


def _with_attributes(rebuild: Any, kind: Any, given: Any, _attributes: Any) -> Any:
    """A subclass, as for FP8, gives its storage another meaning."""
    return rebuild(*given) if kind.source == "torch.Tensor" else kind()


_FUNCTIONS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _view,
    "torch_npu.utils.storage._rebuild_npu_tensor": _view,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
}


def load(file: Path, span: range | None = None) -> Any:
    """The archive that is the file, or that `span` of its bytes.

    Tensors of bf16, f16 and f32 become `Tensor`s, and other objects `Record`s.
    """
    with (
        reading(file, "what torch.save writes"),
        _Window(file, span := span or range(file.stat().st_size)) as stream,
        zipfile.ZipFile(stream) as archive,
    ):
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise ValueError("it is compressed")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it is big-endian")

        def find_storage(identity: Any) -> Tensor | Record:
            _, storage_class, key, _, count = identity
            if (kind := _STORAGE_TYPES.get(storage_class.source)) is None:
                other: Record = storage_class()
                return other
            entry = entries[f"data/{key}"]
            if count * kind.itemsize != entry.file_size:
                raise ValueError(f"storage {key} has the wrong size")
            stream.seek(entry.header_offset)
            skipped = sum(_ENTRY_HEADER.unpack(stream.read(_ENTRY_HEADER.size)))
            offset = span.start + stream.tell() + skipped
            if offset + entry.file_size > file.stat().st_size:
                raise InputError(f"{file} ends in the middle of a tensor; copy it again")
            # The mapping lasts only as long as the array, so what was read does not stay resident.
            return Tensor((count,), kind, lambda: np.memmap(file, kind, "r", offset, (count,)))

        pickled = io.BytesIO(archive.read(entries["data.pkl"]))
        return unpickle(pickled, _FUNCTIONS, find_storage)


def unreadable_weight(name: str, kind: str, place: Path) -> InputError:
    return InputError(
        f"{name} in {place} is a {kind}, but lfc reads weights in bf16, f16 or f32; save the "
        "checkpoint without quantization"
    )


@dataclass(frozen=True)
class Written:
    """Stands for a tensor in the object that `Writer.finish` saves."""

    key: str
    shape: Shape
    type: DType


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _opcodes(value: Any) -> Iterator[bytes]:
    """The pickle module would import PyTorch to check the names that a tensor needs."""
    if isinstance(value, Written):
        strides = tuple(math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape)))
        yield _named("torch._utils", "_rebuild_tensor_v2") + pickle.MARK + pickle.MARK
        yield from _opcodes("storage")
        yield _named("torch", STORAGE_CLASSES[value.type])
        for part in (value.key, "cpu", math.prod(value.shape)):
            yield from _opcodes(part)
        yield pickle.TUPLE + pickle.BINPERSID
        for setting in (0, value.shape, strides, False):
            yield from _opcodes(setting)
        yield _named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
        yield pickle.TUPLE + pickle.REDUCE
    elif isinstance(value, argparse.Namespace):
        yield _named("argparse", "Namespace") + pickle.EMPTY_TUPLE + pickle.NEWOBJ
        yield from _opcodes(vars(value))
        yield pickle.BUILD
    elif isinstance(value, dict):
        yield pickle.EMPTY_DICT + pickle.MARK
        for key, item in value.items():
            yield from (*_opcodes(key), *_opcodes(item))
        yield pickle.SETITEMS
    else:
        yield pickle.dumps(value, 2)[2:-1]  # without its opening and its stop


class Writer(zipfile.ZipFile):
    """Takes tensors one at a time, and then the object that holds them."""

    def _write(self, name: str, content: bytes | memoryview) -> None:
        with self.open(f"archive/{name}", "w", force_zip64=True) as entry:
            entry.write(content)

    def add(self, values: Array) -> Written:
        key = str(len(self.filelist))
        self._write(f"data/{key}", np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        return Written(key, values.shape, values.dtype)

    def finish(self, value: Any) -> None:
        self._write("data.pkl", b"".join([pickle.PROTO, b"\2", *_opcodes(value), pickle.STOP]))
        self._write("byteorder", b"little")
        self._write("version", b"3\n")
