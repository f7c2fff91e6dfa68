"""An import with its check. Only this and what it uses need PyTorch."""

import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from lfc import InputError
from lfc.frontend import UnsupportedError
from lfc.frontend.checking import Check, scramble
from lfc.frontend.exporting import describe
from lfc.frontend.losses import Loss, import_loss, load_loss
from lfc.frontend.models import import_model
from lfc.frontend.shrinking import smaller_configs
from lfc.frontend.skeleton import Skeleton, Source

MOST_COPY_PARAMETERS = 400_000_000

# Puts a trace where the `lfc` that checks it will look: in this cache, for this model's folder.
Seed = Callable[[Path, Path, dict[str, Any]], None]


def _be_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)


def _skeleton_of(source: Source) -> Skeleton:
    try:
        return Skeleton(source)
    except InputError:
        raise
    except Exception as error:  # the model's code may raise anything
        raise InputError(f"transformers cannot build it: {describe(error)}") from error


def _small_copy(source: Source, skeleton: Skeleton) -> tuple[Source, Any]:
    reason = f"it still has more than {MOST_COPY_PARAMETERS:,} parameters"
    for config in smaller_configs(skeleton):
        copy = Source(config, source.code)
        try:
            if sum(x.numel() for x in Skeleton(copy).stored.values()) <= MOST_COPY_PARAMETERS:
                model = copy.build()
                model(input_ids=torch.ones(1, 16, dtype=torch.long), use_cache=False)
                return copy, model
        except Exception as error:  # the keys that were changed may not suit one another
            reason = describe(error)
    raise UnsupportedError(f"lfc checks an import on a small copy, and can make none: {reason}")


def checked_model(
    config: dict[str, Any], code: Path | None, program: Path, seed: Seed
) -> dict[str, Any]:
    _be_quiet()
    source = Source(config, code)
    skeleton = _skeleton_of(source)
    copy, model = _small_copy(source, skeleton)
    trace = import_model(skeleton)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        scramble(model)
        model.save_pretrained(folder / "model")
        Source(json.loads((folder / "model/config.json").read_text()), code).write(folder / "model")
        seed(folder / "cache", folder / "model", import_model(Skeleton(copy)))
        check = Check(
            program, folder, model, ["frontend=torch", f"trust_remote_code={bool(code)}".lower()]
        )
        check.compare_gradients()
        check.compare_predictions()
    return trace


def traced_loss(file: Path, name: str, vocabulary: int) -> tuple[Loss, dict[str, Any]]:
    _be_quiet()
    loss = load_loss(file, name)
    return loss, import_loss(loss, vocabulary)


def check_loss(
    loss: Loss, vocabulary: int, program: Path, setting: str, seed: Callable[[Path], None]
) -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = Source(
        {"model_type": "llama", "vocab_size": vocabulary, "num_hidden_layers": 1} | sizes
    ).build()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        scramble(model)
        model.save_pretrained(folder / "model")
        seed(folder / "cache")
        Check(program, folder, model, [setting]).compare_gradients(loss)
