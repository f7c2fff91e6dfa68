"""`lfc import --args`: from a Megatron or MindSpeed launch script to a recipe."""

import json
import math
import os
import re
import textwrap
from itertools import pairwise
from pathlib import Path

from lfc import InputError
from lfc.megatron import check_mismatches, reading, recipe_training, say
from lfc.megatron.architecture import Architecture
from lfc.megatron.argument_reading import mismatches, read_arguments
from lfc.megatron.configs import Config, write_config
from lfc.megatron.flags import Flags, Keys, split_flags
from lfc.megatron.launches import Launch
from lfc.megatron.recipe_data import data_keys, located, recipe_path
from lfc.megatron.recipe_layout import memory_keys, parallel_keys
from lfc.megatron.shell_running import run_launch
from lfc.megatron.shell_scripts import find_launch
from lfc.megatron.shell_values import require_known

# A launcher's flag for the ranks, and the one for the hosts that it is multiplied by.
_LAUNCHERS = {"nproc_per_node": "nnodes", "num_gpus": "num_nodes", "worker_num": ""}
# Each takes one value, which no recipe depends on.
_IDLE_VALUES = re.compile(
    r"--(master.(addr|port)|node.rank|rdzv.(id|endpoint)|log.dir|tensorboard-dir|data-cache-path"
    r"|wandb-(project|exp-name|save-dir))"
)
_OTHER_MODELS = re.compile(r"pretrain_(bert|t5|ict|retro|vlm|vision_\w+)\.py$")
_BPE_BY_FILE = (None, "GPT2BPETokenizer")
_TOKENIZER_FLAGS = ("tokenizer_type", "tokenizer_name_or_path", "tokenizer_model")
_VOCABULARY = ("padded_vocab_size", "vocab_size")


def _count_ranks(launcher: list[str], launch: Launch) -> int | None:
    """From the flags of torchrun, msrun or deepspeed, or else from the script's WORLD_SIZE."""
    given = {key: values[0] for key, values in split_flags(launcher).items() if values}
    factors = [launch.world_size]
    for each, hosts in _LAUNCHERS.items():
        if each in given:
            factors = [given[each], given.get(hosts, "1")]
    require_known("".join(factors), "the count of ranks")
    if not all(re.fullmatch(r"\d{1,6}", factor) for factor in factors):
        return None
    return math.prod(map(int, factors))


def _require_known_words(words: list[str]) -> None:
    for before, word in pairwise(["", *words]):
        if not _IDLE_VALUES.fullmatch(word.partition("=")[0] if word.startswith("--") else before):
            require_known(word, "the training command")


def _vocabulary(flags: Flags) -> int:
    if flags.get(_VOCABULARY) is not None:
        return flags.count(_VOCABULARY)
    path = flags.path("vocab_file") if flags.get("tokenizer_type") in _BPE_BY_FILE else None
    if path and (file := Path(located(flags, path))).is_file():
        with reading(file, "a vocab.json"):
            return len(json.loads(file.read_bytes()))
    raise InputError(
        f"{flags.source} leaves the vocabulary's size to a tokenizer that lfc cannot read here; "
        "name the model's folder, hub name or config.json with --model, or add --vocab-size to "
        "the script's flags"
    )


def _choose_config(flags: Flags, given: Config | None) -> Config:
    for key in (*_TOKENIZER_FLAGS, "vocab_file", "merge_file"):
        flags.decline(key, "text is tokenized with the tokenizer.json in the model's folder")
    flags.norms_lack_one()  # which changes only how a scale is stored
    if given:
        flags.get(_VOCABULARY)
        flags.mismatches += mismatches(flags, given.model, given.source)
        return given
    config, findings = write_config(read_arguments(flags, _vocabulary(flags)), flags.source)
    flags.mismatches += findings
    return config


def _model_overrides(flags: Flags, model: Architecture, family: str) -> Keys:
    """A config that the user names may have another dropout than the script."""
    of_attention = flags.number("attention_dropout", 0.1)
    of_hidden = flags.number("hidden_dropout", 0.1)
    keys: Keys = {}
    if of_attention != model.attention_dropout:
        keys["attn_pdrop" if family == "gpt2" else "attention_dropout"] = of_attention
    if of_hidden != model.hidden_dropout and family == "gpt2":
        keys |= {"embd_pdrop": of_hidden, "resid_pdrop": of_hidden}
    elif of_hidden != model.hidden_dropout:
        flags.mismatch("hidden_dropout", f"Megatron drops {of_hidden}, and {family} nothing")
    return keys


def _start(flags: Flags) -> str:
    """A script that loads the folder that it saves to does so only to resume."""
    key = flags.key_of(("pretrained_checkpoint", "load"))
    for each in ("pretrained_checkpoint", "load"):
        flags.decline(each, "convert it with `lfc import`, and name the result as `model`")
    is_tuning = flags.switch("finetune")
    resumes = flags.words.get(key) == flags.words.get("save") and not is_tuning
    return "random" if key not in flags.words or resumes else "pretrained"


def _batch_keys(flags: Flags, dp: int) -> Keys:
    micro = flags.count("micro_batch_size")
    step = micro * dp
    whole = flags.count("global_batch_size", step)
    if whole % step != 0:
        whole += -whole % step
        reason = f"{dp} data-parallel ranks take {step} sequences at a time, so lfc takes {whole}"
        flags.mismatch("global_batch_size", reason)
    return {
        "seq_length": flags.count(("seq_length", "encoder_seq_length")),
        "micro_batch_size": micro,
        "global_batch_size": whole,
    }


def _run_keys(flags: Flags) -> Keys:
    keys: Keys = {"seed": flags.count("seed", 1234, 0)}
    if flags.switch(("deterministic_mode", "npu_deterministic")):
        keys["deterministic"] = True
    minutes = {"time_limit": "exit_duration_in_mins", "timeout": "distributed_timeout_minutes"}
    for key, flag in minutes.items():
        if flags.has(flag):
            keys[key] = f"{flags.count(flag)}m"
    flags.decline("save", "`output` is a folder of its own, apart from Megatron's checkpoints")
    if every := flags.count("save_interval", 0, 0):
        keys["checkpoint"] = {"every": every, "keep_every": every}
    return keys


def _recipe(flags: Flags, ranks: int | None, config: Config, is_model_folder: bool) -> Keys:
    model, family = config.model, config.family
    task = recipe_training.read_task(flags)
    data = data_keys(flags, task)
    asked = flags.count("mtp_num_layers", 0, 0)
    has_mtp = asked == model.mtp_layers == 1 and task == "pretrain"
    has_mtp = has_mtp and "pack" not in data["data"]
    if asked and not has_mtp:
        reason = "lfc trains one such layer, of deepseek_v3, in pretraining without data.pack"
        flags.mismatch("mtp_num_layers", reason)
    parallel = parallel_keys(flags, ranks, has_mtp)
    batch = _batch_keys(flags, parallel.get("dp", 1))
    steps = recipe_training.steps_of(flags, "train", batch["global_batch_size"])
    keys: Keys = {
        "model": recipe_path(config.source) if is_model_folder else "./model",
        "model_overrides": _model_overrides(flags, model, family),
        "init": _start(flags),
        "task": task,
        **recipe_training.precision_keys(flags),
        **batch,
        "steps": steps,
        **data,
        "optimizer": recipe_training.optimizer_keys(flags, steps, batch["global_batch_size"]),
        "moe": recipe_training.expert_keys(flags, model, has_mtp),
        "lora": recipe_training.lora_keys(flags, model, family),
        "dpo": recipe_training.preference_keys(flags) if task == "dpo" else {},
        "parallel": parallel,
        **memory_keys(flags),
        "memory_limit": "none",  # as in Megatron, and so that it compiles on any machine
        **_run_keys(flags),
    }
    if is_model_folder and not os.path.isdir(config.source):
        keys["model"] = config.source  # a hub name
    if keys["lora"] and keys["moe"].pop("bias_update_rate", None):
        flags.decline("moe_router_bias_update_rate", "lora leaves correction biases as they are")
    return {key: value for key, value in keys.items() if value not in ({}, None)}


def _yaml(keys: Keys, indent: str = "") -> str:
    lines = ""
    for key, value in keys.items():
        if isinstance(value, dict):
            lines += f"{key}:\n{_yaml(value, '  ')}"
        else:
            is_plain = isinstance(value, str) and re.fullmatch(r"[\w./][\w./-]*", value)
            text = value if is_plain else json.dumps(value, ensure_ascii=False)
            lines += f"{indent}{key}: {text}\n"
    return lines


def _account(flags: Flags) -> list[str]:
    needless = textwrap.wrap(" ".join(flags.needless()), 96, break_on_hyphens=False)
    sections = {
        "Not carried over:": flags.not_carried(),
        "Not needed, since they only tune Megatron or its logs:": needless,
        "Notes:": flags.notes,
    }
    return [
        line
        for title, entries in sections.items()
        if entries
        for line in (title, *(f"  {' '.join(entry.split())}" for entry in entries))
    ]


def import_script(
    command: list[str],
    given: Config | None,
    is_model_folder: bool,
    output: Path,
    runs: bool = False,
    allows_mismatch: bool = False,
) -> None:
    """`command` is the script, and its own arguments."""
    launch = (run_launch if runs else find_launch)(Path(command[0]), command[1:])
    _require_known_words(launch.words)
    program = next((at for at, word in enumerate(launch.words) if word.endswith(".py")), 0)
    if _OTHER_MODELS.search(launch.words[program]):
        raise InputError(
            f"{command[0]} runs {launch.words[program]}, but lfc imports only causal language "
            "models; name a script for pretrain_gpt.py"
        )
    flags = Flags(launch.words[program + 1 :], command[0], launch.folder)
    flags.notes += launch.notes
    launcher = launch.words[:program]
    ranks = _count_ranks(launcher, launch)
    is_alone = all(re.fullmatch(r"(.*/)?python[\d.]*|-u", word) for word in launcher)
    if not ranks and not is_alone and not flags.has("global_batch_size"):
        flags.mismatch("global_batch_size", "it follows from the ranks, which are not counted")
    try:
        config = _choose_config(flags, given)
        recipe = _recipe(flags, ranks, config, is_model_folder)
        check_mismatches(flags.mismatches, "Change those flags", are_allowed=allows_mismatch)
    except InputError as error:
        raise InputError("\n  ".join([str(error), *launch.notes])) from error

    if not is_model_folder:
        (output / "model").mkdir()
        (output / "model/config.json").write_text(json.dumps(config.values, indent=2) + "\n")
    account = _account(flags)
    text = _yaml(recipe) + "\n" + "".join(f"# {line}\n" for line in account)
    (output / "recipe.yaml").write_bytes(os.fsencode(text))
    say("\n".join(account))
