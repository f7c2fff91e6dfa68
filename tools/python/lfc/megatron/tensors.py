"""Tensors that stay in their files until their values are asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
DType = np.dtype[Any]

BF16, F16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
STORAGE_CLASSES = {BF16: "BFloat16Storage", F16: "HalfStorage", F32: "FloatStorage"}


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    type: DType
    read: Callable[[], Array]


def are_identical(first: Array, second: Array) -> bool:
    bits = f"<u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))
