"""The recipe's `data` and `eval`, from Megatron's flags."""

import os
import re

from lfc.megatron.flags import Flags, Keys
from lfc.megatron.shell_values import require_known


def recipe_path(path: str) -> str:
    """A recipe's relative paths start at its own folder, and `${` reads the environment."""
    return os.path.abspath(os.path.expanduser(path)).replace("${", "$${")


def located(flags: Flags, path: str) -> str:
    """The script may have changed its folder."""
    path = os.path.join(flags.folder, os.path.expanduser(path))
    require_known(path, "the path of the data")
    return path


def _blend(flags: Flags, key: str) -> str | list[str] | list[Keys] | None:
    if not (text := flags.path(key)):
        return None
    words = [part for word in flags.words[key] for part in word.split(",") if part]
    if len(words) <= 1:
        return recipe_path(located(flags, text))
    if len(words) % 2 != 0 or not all(re.fullmatch(r"\d*\.?\d+", word) for word in words[::2]):
        return [recipe_path(located(flags, word)) for word in words]  # both weigh these by size
    return [
        {"path": recipe_path(located(flags, path)), "weight": float(weight)}
        for weight, path in zip(words[::2], words[1::2], strict=True)
    ]


def _held_out(flags: Flags) -> float:
    """A recipe holds out one share, so it takes in the test split, which is then not trained on."""
    shares = [float(share) for share in re.findall(r"\d*\.?\d+", str(flags.get("split", "")))]
    if any(shares[2:]):
        flags.notes.append("data.validation holds both the validation and the test split")
    return float(f"{sum(shares[1:]) / sum(shares):.6g}") if any(shares[1:]) else 0


def data_keys(flags: Flags, task: str) -> Keys:
    data: Keys = {}
    if flags.switch("mock_data"):
        data["path"] = "random"
    elif path := _blend(flags, "data_path") or _blend(flags, "train_data_path"):
        data["path"] = path
    else:
        flags.notes.append("data.path is not set; add it before training")
    flags.decline("prompt_type", "lfc renders chats by the model's template, or by data.template")
    if flags.switch("no_shuffle"):
        data["shuffle"] = False
    packing = "reset_attention_mask" if task == "pretrain" else ("pack", "neat_pack")
    if flags.switch(packing):
        data["pack"] = True
        flags.get("reset_position_ids")

    path, share = _blend(flags, "valid_data_path"), _held_out(flags)
    every, batches = flags.count("eval_interval", 1000, 0), flags.count("eval_iters", 100, 0)
    # A share stays out of training even if the script never evaluates it.
    validation = path if path and every and batches else share
    if not validation or data.get("path") == "random":
        flags.decline("valid_data_path", "there is no validation to run")
        return {"data": data}
    evaluation = {"every": every or 1000, "batches": batches or 1}
    return {"data": data | {"validation": validation}, "eval": evaluation}
