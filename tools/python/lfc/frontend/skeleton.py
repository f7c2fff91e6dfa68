"""A transformers model of any size, with no memory for its weights, and how those would start."""

import inspect
import json
import math
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto import modeling_auto

from lfc import InputError

FEWEST_META_ELEMENTS = 1 << 20
FACTORIES = ("empty", "full", "ones", "rand", "randn", "zeros")
COPYING = ("add", "clone", "div", "mul")


@dataclass(frozen=True)
class Source:
    """`code` is the model's own folder, if its Python may run."""

    config: dict[str, Any]
    code: Path | None = None

    def python_files(self) -> list[Path]:
        return sorted(self.code.glob("*.py")) if self.code else []

    def write(self, folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(self.config))
        for file in self.python_files():
            shutil.copyfile(file, folder / file.name)

    def build(self) -> Any:
        """With initial weights, and eager attention."""
        kind, is_trusted = self.config.get("model_type"), self.code is not None
        if not is_trusted and kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            way_out = (
                "set trust_remote_code=true to run the Python that auto_map names"
                if "auto_map" in self.config
                else "check its spelling, or install a later transformers"
            )
            raise InputError(
                f"model_type is {json.dumps(kind)}, which is no causal language model of "
                f"transformers {transformers.__version__}; {way_out}"
            )
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            self.write(folder)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted)
            return transformers.AutoModelForCausalLM.from_config(
                config,
                dtype=torch.float32,
                trust_remote_code=is_trusted,
                attn_implementation="eager",
            )


@dataclass(frozen=True)
class Start:
    """Initial weights: normal, or uniform with that mean and deviation."""

    mean: float = 0
    stddev: float = 0
    is_uniform: bool = False
    zero_row: int | None = None
    is_guess: bool = False  # for values that the model computes

    @staticmethod
    def between(low: float, high: float) -> "Start":
        return Start((low + high) / 2, (high - low) / math.sqrt(12), high > low)


class _Recorder(TorchDispatchMode):
    """Puts large tensors on the meta device, and follows what is written to each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.starts: dict[int, tuple[Any, Start | None]] = {}  # with the storage, to keep it alive

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op._opname, kwargs or {}
        if name in FACTORIES and math.prod(args[0]) >= FEWEST_META_ELEMENTS:
            kwargs = kwargs | {"device": torch.device("meta")}
        result = op(*args, **kwargs)
        if name in (*FACTORIES, *COPYING) or name.endswith("_"):
            given = args[1:] if name != "ones" else [1]
            start = self._after(name.rstrip("_"), args[0] if name in COPYING else result, given)
            if torch.is_tensor(result) and (start or name not in COPYING):
                storage = result.untyped_storage()
                self.starts[storage._cdata] = storage, start
        return result

    def _after(self, name: str, tensor: torch.Tensor, given: Any) -> Start | None:
        if not torch.is_tensor(tensor):
            return None
        old = self.start_of(tensor)
        if tensor.nbytes < tensor.untyped_storage().nbytes():
            row = int(tensor.storage_offset()) // max(1, tensor.numel())
            return replace(old, zero_row=row) if old and name in ("zero", "fill") else None
        if not all(isinstance(each, int | float) for each in given):
            return None
        if name in ("zero", "zeros", "ones", "fill", "full"):
            return Start(*given)
        if name in ("normal", "randn", "uniform", "rand"):
            return (Start if "n" in name[0] + name[-1] else Start.between)(
                *given, *(0, 1)[len(given) :]
            )
        if name == "erfinv":  # the first step of a truncated normal
            return Start(0, math.sqrt(0.5))
        if old and name in ("mul", "div"):
            factor = given[0] if name == "mul" else 1 / given[0]
            return replace(old, mean=old.mean * factor, stddev=abs(old.stddev * factor))
        if old and name == "add":
            return replace(old, mean=old.mean + given[0])
        return old if name in ("clamp", "clone") else None

    def start_of(self, tensor: torch.Tensor) -> Start | None:
        return self.starts.get(tensor.untyped_storage()._cdata, (None, None))[1]


class Skeleton:
    """`model` has fake weights, and real constants."""

    def __init__(self, source: Source) -> None:
        self.source = source
        with _Recorder() as recorder:
            self.model = source.build()
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.starts: dict[str, Start] = {}
        self.stored: dict[str, torch.Tensor] = {}  # all that a checkpoint holds, by its first name
        self.first_names: dict[str, str] = {}
        firsts: dict[int, str] = {}
        originals = self.model.state_dict(keep_vars=True)
        for name, tensor in originals.items():
            first = self.first_names[name] = firsts.setdefault(id(tensor), name)
            if first == name:
                self.starts[name] = self._start_of(tensor, recorder.start_of(tensor))
                self.stored[name] = self._fake(tensor)
            owner, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(owner), leaf, self.stored[first])

    def settings(self) -> list[str]:
        """The keys that mean something to its config's class."""
        kind = type(self.model.config)
        return sorted(
            {*inspect.signature(kind.__init__).parameters, *kind.attribute_map, *dir(kind)}
        )

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        with self.mode:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            return torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake

    def _start_of(self, tensor: torch.Tensor, recorded: Start | None) -> Start:
        """What the model computes in a way of its own is taken for uniform over its range."""
        if recorded:
            return recorded
        if tensor.is_meta or tensor.numel() == 0 or not tensor.isfinite().all():
            return Start(0, getattr(self.model.config, "initializer_range", 0.02), is_guess=True)
        start = Start.between(tensor.min().item(), tensor.max().item())
        return replace(start, is_guess=start.stddev > 0)
