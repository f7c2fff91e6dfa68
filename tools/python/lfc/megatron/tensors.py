"""Tensors that stay in their files until their values are asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lfc import InputError

Array = NDArray[Any]
Shape = tuple[int, ...]
DType = np.dtype[Any]

BF16, F16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
STORAGE_CLASSES: dict[DType, str] = {
    BF16: "BFloat16Storage",
    F16: "HalfStorage",
    F32: "FloatStorage",
}


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    type: DType
    read: Callable[[], Array]

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.type.itemsize


def in_file(file: Path, offset: int, shape: Shape, kind: DType) -> Tensor:
    """The mapping lasts only as long as the array, so what was read does not stay resident."""
    tensor = Tensor(shape, kind, lambda: np.memmap(file, kind, "r", offset, shape))
    if offset < 0 or min(shape, default=0) < 0:
        raise ValueError("a negative size or offset")
    if offset + tensor.size_in_bytes > file.stat().st_size:
        raise InputError(f"{file} ends in the middle of a tensor; copy it again")
    return tensor


def bytes_of(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def are_identical(first: Array, second: Array) -> bool:
    bits = f"<u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))
