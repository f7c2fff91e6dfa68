"""Tensors that stay in their files until their values are asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfc import InputError

Array = NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class FloatType:
    held_as: np.dtype[Any]
    in_torch: str
    storage_class: str
    in_safetensors: str


# NumPy has no bf16, so it is held as its bits.
BF16 = FloatType(np.dtype("<u2"), "bfloat16", "BFloat16Storage", "BF16")
F16 = FloatType(np.dtype("<f2"), "float16", "HalfStorage", "F16")
F32 = FloatType(np.dtype("<f4"), "float32", "FloatStorage", "F32")
FLOAT_TYPES = (BF16, F16, F32)


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    type: FloatType
    read: Callable[[], Array]

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.type.held_as.itemsize


def in_file(file: Path, offset: int, shape: Shape, kind: FloatType) -> Tensor:
    """The mapping lasts only as long as the array, so what was read does not stay resident."""
    tensor = Tensor(shape, kind, lambda: np.memmap(file, kind.held_as, "r", offset, shape))
    if offset < 0 or min(shape, default=0) < 0:
        raise ValueError("a negative size or offset")
    if offset + tensor.size_in_bytes > file.stat().st_size:
        raise InputError(f"{file} ends in the middle of a tensor; copy it again")
    return tensor


def type_of(values: Array) -> FloatType:
    return next(kind for kind in FLOAT_TYPES if kind.held_as == values.dtype)


def widened(values: Array) -> Array:
    if type_of(values) == BF16:
        bits: Array = values.astype("<u4") << 16
        return bits.view("<f4")
    return values.astype("<f4")


def truncated(values: Array, kind: FloatType) -> Array:
    """From f32."""
    kept: Array = values.view("<u4") >> 16 if kind == BF16 else values
    return kept.astype(kind.held_as)


def bytes_of(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def are_identical(first: Array, second: Array) -> bool:
    bits = f"<u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))
