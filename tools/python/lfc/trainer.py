"""Trains with a compiled artifact from Python, through the C API. See docs/embedding.md."""

import ctypes
import functools
import json
import os
import weakref
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_double, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

_BAD_INPUT = 2


@functools.cache
def _library() -> ctypes.CDLL:
    package = Path(__file__).resolve().parent
    # As a wheel, `cmake --install` and a checkout have it.
    folders = [package, *package.parents[3:4], *(root / "build" for root in package.parents[2:3])]
    found = [file for folder in folders if (file := folder / "lib/liblfc.so").exists()]
    library = ctypes.CDLL(os.environ.get("LFC_LIBRARY") or str([*found, "liblfc.so.1"][0]))
    library.lfc_last_error.restype = c_char_p
    return library


def _check(status: int) -> None:
    if status != 0:
        message = os.fsdecode(_library().lfc_last_error())
        raise ValueError(message) if status == _BAD_INPUT else RuntimeError(message)


def _plain(value: Any) -> object:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else os.fspath(value)


def _as_ids(name: str, values: npt.ArrayLike) -> npt.NDArray[np.int32]:
    given = np.asarray(values)
    ids = np.ascontiguousarray(given, np.int32) if given.dtype.kind in "iu" else None
    if ids is None or (ids != given).any():
        raise ValueError(f"{name} are {given.dtype}, but must be integers that fit 32 bits")
    return ids


class Trainer:
    """A run of one rank. Bad input raises ValueError, and any other failure RuntimeError."""

    def __init__(
        self, artifact: str | os.PathLike[str], options: Mapping[str, object] | None = None
    ) -> None:
        """`options` are run-time keys of the recipe, such as {"optimizer.lr": 1e-4}."""
        self._handle = c_void_p()
        _check(_library().lfc_load(os.fsencode(artifact), byref(self._handle)))
        self._release = weakref.finalize(self, _library().lfc_close, self._handle)
        for key, value in (options or {}).items():
            as_yaml = json.dumps(value, ensure_ascii=False, default=_plain)
            self._call("set_option", key.encode(), os.fsencode(as_yaml))
        self._call("start")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the device and the output folder, without saving."""
        self._release()

    @property
    def batch_shape(self) -> tuple[int, int]:
        """The most sequences that a step takes, and the tokens in each."""
        sequences, length = c_size_t(), c_size_t()
        self._call("batch_shape", byref(sequences), byref(length))
        return sequences.value, length.value

    def step(self, tokens: npt.ArrayLike, targets: npt.ArrayLike) -> dict[str, float]:
        """Returns the metrics. targets[s, i] should follow tokens[s, i], unless it is negative."""
        tokens, targets = _as_ids("tokens", tokens), _as_ids("targets", targets)
        length = self.batch_shape[1]
        if tokens.shape[1:] != (length,) or targets.shape != tokens.shape:
            raise ValueError(
                f"tokens are {tokens.shape} and targets {targets.shape}, "
                f"but both must be (sequences, {length})"
            )
        self._call("feed", tokens.ctypes, targets.ctypes, c_size_t(len(tokens)))
        self._call("step")
        return self.metrics

    @property
    def metrics(self) -> dict[str, float]:
        """The last step's. Before one, `step` and `total_tokens` say where the run resumed."""
        found = {}
        for name in self._list("metric_name"):
            value = c_double()
            self._call("get_metric", name.encode(), byref(value))
            found[name] = value.value
        return found

    @property
    def tensor_names(self) -> list[str]:
        """A checkpoint's: the weights, and then the optimizer's state."""
        return self._list("tensor_name")

    def tensor(self, name: str) -> npt.NDArray[np.float32]:
        """A copy."""
        sizes, rank = POINTER(c_int64)(), c_size_t()
        self._call("tensor_shape", name.encode(), byref(sizes), byref(rank))
        values = np.empty(sizes[: rank.value], np.float32)
        self._call("read_tensor", name.encode(), values.ctypes, c_size_t(values.size))
        return values

    def save(self) -> Path:
        """Writes a checkpoint in the option `output`, and returns it."""
        path = c_char_p()
        self._call("save", byref(path))
        return Path(os.fsdecode(path.value or b""))

    def _call(self, function: str, *arguments: object) -> None:
        if not self._release.alive:
            raise ValueError("the trainer is closed")
        _check(getattr(_library(), f"lfc_{function}")(self._handle, *arguments))

    def _list(self, function: str) -> list[str]:
        names: list[str] = []
        name = c_char_p()
        while True:
            self._call(function, c_size_t(len(names)), byref(name))
            if name.value is None:
                return names
            names.append(name.value.decode())
