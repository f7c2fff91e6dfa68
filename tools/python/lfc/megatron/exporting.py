"""`lfc export --format megatron`: from a Hugging Face folder to Megatron's `torch` format."""

from dataclasses import replace
from pathlib import Path

from lfc import InputError
from lfc.megatron import check_mismatches, misfits, say
from lfc.megatron.architecture import Architecture, differences
from lfc.megatron.argument_reading import Arguments, read_arguments
from lfc.megatron.argument_writing import as_flags, write_arguments
from lfc.megatron.configs import Config
from lfc.megatron.hf_files import read_weights
from lfc.megatron.importing import TRACKER
from lfc.megatron.layout import Layout
from lfc.megatron.splitting import Splitter
from lfc.megatron.tensors import Array, Tensor, are_identical
from lfc.megatron.weights import HfWeight, Piece, describe_weights

FLAGS_FILE = "flags.txt"


def check_export(config: Config, layout: Layout, *, allows_mismatch: bool) -> None:
    """Compares the model with the one that its flags would build, before any weight is copied."""
    model = replace(config.model, mtp_layers=0)
    layout.settled(model)
    arguments = Arguments(write_arguments(model, layout.spec == "mindspeed"), FLAGS_FILE)
    findings = []
    built = read_arguments(arguments, model.vocabulary)
    for finding in differences(model, config.source, built, "Megatron"):
        findings.append(f"{finding} with --spec {layout.spec}")
        if finding.split()[0].endswith(("_bias", ".layers")):
            raise InputError(
                f"{findings[-1]}, so some tensors would have no place there; leave out --format"
            )
    way_out = "Megatron's flags cannot say these; try another --spec"
    check_mismatches(findings, way_out, are_allowed=allows_mismatch)


def _count_mtp_layers(model: Architecture, stored: dict[str, Tensor]) -> Architecture:
    """transformers saves none of them, whatever the config says."""
    layers = range(model.layers, model.layers + model.mtp_layers)
    present = sum(f"model.layers.{layer}.eh_proj.weight" in stored for layer in layers)
    return replace(model, mtp_layers=present)


def _drop_tied_head(stored: dict[str, Tensor], embedding: str, source: str) -> None:
    if not (head := stored.pop("lm_head.weight", None)):
        return
    if not are_identical(stored.setdefault(embedding, head).read(), head.read()):
        raise InputError(
            f"{source} ties lm_head.weight to {embedding}, but the two differ; set "
            "tie_word_embeddings to false in its config.json"
        )


def _check_tensors(stored: dict[str, Tensor], weights: list[HfWeight], source: str) -> None:
    missing = {weight.name for weight in weights if not weight.is_copy} - stored.keys()
    extra = stored.keys() - {weight.name for weight in weights}
    findings = misfits(missing, extra, "Megatron's GPTModel")
    for weight in weights:
        if not findings and weight.name in stored and stored[weight.name].shape != weight.shape:
            found = list(stored[weight.name].shape)
            findings.append(f"has {weight.name} as {found}, not {list(weight.shape)}")
    if findings:
        raise InputError(
            f"{source} {', and '.join(findings)}; export a language model that fits its config.json"
        )
    if copies := [weight.name for weight in weights if weight.is_copy and weight.name in stored]:
        say(f"note: {', '.join(copies)} are left out, since Megatron uses the model's own")


def export_checkpoint(config: Config, folder: Path, layout: Layout, output: Path) -> None:
    """`folder` is a copy of the model. Its weights move to `output`, and its other files stay."""
    source, family = config.source, config.family
    base = "transformer." if family == "gpt2" else "model."
    stored = {
        name if name.startswith((base, "lm_head.")) else base + name: tensor
        for name, tensor in read_weights(folder).items()
    }
    model = _count_mtp_layers(config.model, stored)
    layout = layout.settled(model)
    for_mindspeed = layout.spec == "mindspeed"
    results, sources = describe_weights(model, family, joins_down=for_mindspeed)
    if model.tied:
        _drop_tied_head(stored, sources[0].name, source)
    _check_tensors(stored, sources, source)
    homes = {piece: each for each in sources if not each.is_copy for piece in each.fusion.pieces}

    def read_piece(piece: Piece) -> Array:
        home = homes[piece]
        whole = stored[home.name].read()
        return home.fusion.take(whole.T if home.is_transposed else whole, piece)

    arguments = write_arguments(model, for_mindspeed) | layout.arguments(model)
    Splitter(model, layout, results, read_piece).write(output / "release", arguments)
    (output / TRACKER).write_text("release")
    (output / FLAGS_FILE).write_text("".join(f"{line}\n" for line in as_flags(arguments)))
    for file in sorted(folder.glob("model*.safetensors*")):
        file.unlink()
    say(f"note: Megatron needs the flags in {FLAGS_FILE}. No optimizer state is carried over")
