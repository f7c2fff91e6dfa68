"""An import with its check. Only this and what it uses need PyTorch."""

import contextlib
import json
import logging
import multiprocessing
import tempfile
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers

from lfc import InputError
from lfc.frontend import UnsupportedError
from lfc.frontend.cache import loss_entry, model_entry, store
from lfc.frontend.checking import Check, scramble
from lfc.frontend.exporting import describe
from lfc.frontend.losses import Loss, import_loss, load_loss
from lfc.frontend.models import import_model
from lfc.frontend.shrinking import smaller_configs
from lfc.frontend.skeleton import Skeleton, Source

MOST_COPY_PARAMETERS = 400_000_000
# Where the `lfc` that checks a trace looks for it, so that it does not check it in turn.
CHECKS_CACHE = "cache/imports"


def be_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)


def skeleton_of(source: Source) -> Skeleton:
    try:
        return Skeleton(source)
    except InputError:
        raise
    except Exception as error:  # the model's code may raise anything
        raise InputError(f"transformers cannot build it: {describe(error)}") from error


def small_copy(source: Source, skeleton: Skeleton) -> tuple[Source, Any]:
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


@contextlib.contextmanager
def check_of(copy: Source, model: Any, program: Path) -> Iterator[Check]:
    skeleton = Skeleton(copy)
    for module in (*model.modules(), *skeleton.model.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    trace = import_model(skeleton)
    if dropping := [
        node["module"] for node in trace["nodes"] if node.get("share") or node.get("dropout")
    ]:
        raise UnsupportedError(
            f"in {dropping[0]}: lfc checks an import without dropout, and cannot turn this one "
            "off; use nn.Dropout, or a rate from the config"
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        scramble(model)
        model.save_pretrained(folder / "model")
        saved = json.loads((folder / "model/config.json").read_text())
        Source(saved, copy.code).write(folder / "model")
        store(model_entry(folder / CHECKS_CACHE, saved, copy.code), trace)
        trust = f"trust_remote_code={json.dumps(bool(copy.code))}"
        yield Check(program, folder, model, trace["head"]["vocabulary"], ["frontend=torch", trust])


def _trace_in_child(skeleton: Skeleton) -> Connection:
    """It sends the trace, or else why there is none."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        try:
            sender.send(import_model(skeleton))
        except Exception as error:  # the model's code may raise anything
            sender.send(str(error) if isinstance(error, InputError) else describe(error))

    multiprocessing.get_context("fork").Process(target=run, daemon=True).start()
    sender.close()
    return receiver


def checked_model(source: Source, program: Path) -> dict[str, Any]:
    """The model is traced while its copy is checked."""
    be_quiet()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as OpenMP's threads do not survive a fork
    skeleton = skeleton_of(source)
    child = _trace_in_child(skeleton)
    torch.set_num_threads(threads)
    try:
        with check_of(*small_copy(source, skeleton), program) as check:
            check.compare_gradients()
            check.compare_predictions()
    except (InputError, OSError):
        raise
    except Exception as error:
        raise UnsupportedError(f"its small copy fails: {describe(error)}") from error
    if isinstance(trace := child.recv(), dict):
        return trace
    raise UnsupportedError(trace)


def traced_loss(file: Path, name: str, vocabulary: int) -> tuple[Loss, dict[str, Any]]:
    be_quiet()
    loss = load_loss(file, name)
    return loss, import_loss(loss, vocabulary)


def check_loss(
    loss: Loss, trace: dict[str, Any], vocabulary: int, program: Path, setting: str
) -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = Source(
        {"model_type": "llama", "vocab_size": vocabulary, "num_hidden_layers": 1} | sizes
    ).build()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        scramble(model)
        model.save_pretrained(folder / "model")
        store(loss_entry(folder / CHECKS_CACHE, trace), trace)
        Check(program, folder, model, vocabulary, [setting]).compare_gradients(loss=loss)
