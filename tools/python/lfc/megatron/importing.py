"""`lfc import`: from a Megatron checkpoint to a Hugging Face folder."""

import json
from dataclasses import replace
from pathlib import Path

from lfc import InputError
from lfc.megatron import check_mismatches, reading, say
from lfc.megatron.argument_reading import Arguments, mismatches, read_arguments
from lfc.megatron.checkpoint import Checkpoint
from lfc.megatron.configs import Config, write_config
from lfc.megatron.distributed_files import METADATA, read_distributed_files
from lfc.megatron.hf_files import write_weights
from lfc.megatron.joining import Joiner
from lfc.megatron.rank_files import read_rank_files
from lfc.megatron.weights import EMBEDDING

TRACKER = "latest_checkpointed_iteration.txt"

# Training saves every argument. A converter may save a few, and defaults must not fill that gap.
_TELLING_ARGUMENTS = ("position_embedding_type", "normalization", "add_bias_linear", "swiglu")


def _find_iteration(folder: Path) -> Path:
    tracker = folder / TRACKER
    if not tracker.is_file():
        return folder
    with reading(tracker, "an iteration's number or `release`"):
        latest = tracker.read_text("utf-8-sig").strip()
        folder /= latest if latest == "release" else f"iter_{int(latest):07}"
    if not folder.is_dir():
        raise InputError(f"{tracker} points to {folder}, which is missing; name an iter_ folder")
    return folder


def read_checkpoint(given: Path) -> Checkpoint:
    folder = _find_iteration(given)
    if (folder / METADATA).exists():
        return read_distributed_files(folder)
    if any(folder.glob("mp_rank_*")):
        return read_rank_files(folder)
    if any(folder.glob("*.distcp")):
        raise InputError(f"{folder} lacks the hidden file {METADATA}; copy that too")
    if (folder / "config.json").exists():
        raise InputError(f"{folder} is a Hugging Face folder, which lfc opens with no import")
    found = "is a file" if folder.is_file() else "has neither" if folder.exists() else "is missing"
    raise InputError(
        f"a checkpoint is a folder with mp_rank_NN folders (torch) or {METADATA} (torch_dist), "
        f"and {folder} {found}; name the folder of Megatron's --save, or an iter_ folder in it"
    )


def _whole_arguments(checkpoint: Checkpoint) -> Arguments | None:
    arguments = checkpoint.arguments
    if not arguments or not all(map(arguments.has, _TELLING_ARGUMENTS)):
        return None
    # Before it was an argument, a layer spec chose it.
    gate = "mlp.shared_experts.gate_weight"
    arguments.values["moe_shared_expert_gate"] = any(key.name == gate for key in checkpoint.shards)
    return arguments


def _stored_vocabulary(checkpoint: Checkpoint) -> int:
    shards = checkpoint.shards.get(EMBEDDING)
    if not shards or len(shards[0].shape) != 2:
        raise InputError(
            f"{checkpoint.folder} has no {EMBEDDING}; it must hold a whole GPTModel, with any "
            "adapter merged"
        )
    return sum(shard.shape[0] for shard in shards)


def _choose_config(checkpoint: Checkpoint, given: Config | None) -> tuple[Config, list[str]]:
    """Also how it differs from the saved arguments."""
    arguments = _whole_arguments(checkpoint)
    if given:
        return given, mismatches(arguments, given.model, given.source) if arguments else []
    if not arguments:
        raise InputError(
            f"{checkpoint.folder} lacks the arguments that describe its model; add --model with "
            "its Hugging Face folder, hub name or config.json"
        )
    model = read_arguments(arguments, _stored_vocabulary(checkpoint))
    return write_config(model, "its saved arguments")


def import_checkpoint(
    path: Path, given: Config | None, output: Path, *, allows_mismatch: bool
) -> None:
    checkpoint = read_checkpoint(path)
    rows = _stored_vocabulary(checkpoint)
    config, findings = _choose_config(checkpoint, given)
    way_out = "Name this very model's config with --model"
    check_mismatches(findings, way_out, are_allowed=allows_mismatch)
    family, model = config.family, config.model
    if family == "deepseek_v3":  # whose config counts such a layer even where no file has it
        model = replace(model, mtp_layers=checkpoint.mtp_layers)

    joiner = Joiner(checkpoint, model, family, config.source)
    joiner.check_tied_copies()
    way_out = "Keep one save's files in the folder"
    check_mismatches(joiner.unequal_copies(), way_out, are_allowed=allows_mismatch)
    tensors = joiner.tensors()
    write_weights(output, tensors)
    stale = ("quantization_config", "torch_dtype")
    values = {k: v for k, v in config.values.items() if k not in stale}
    values["dtype"] = checkpoint.shards[EMBEDDING][0].type.name
    (output / "config.json").write_text(json.dumps(values, indent=2) + "\n")

    say(f"read {checkpoint.folder}: {family}, {len(tensors)} tensors in {values['dtype']}")
    if rows > model.vocabulary:
        say(f"note: the {rows - model.vocabulary} rows that pad the vocabulary are left out")
    if not given:
        say(
            f"note: without --model there is no tokenizer, and the vocabulary has all {rows} rows, "
            "padding included"
        )
    if checkpoint.has_optimizer:
        say("note: the optimizer's state, its f32 master weights included, is not carried over")
