"""The recipe's `data` and `eval`, from Megatron's flags."""

import os
import re

from lfc.megatron.flags import Flags, Keys
from lfc.megatron.shell_values import require_known


def recipe_path(path: str) -> str:
    """A recipe's relative paths start at its own folder, and `${` reads the environment."""
    return os.path.abspath(os.path.expanduser(path)).replace("${", "$${")


def _located(flags: Flags, path: str) -> str:
    """The script may have changed its folder."""
    path = os.path.join(flags.folder, os.path.expanduser(path))
    require_known(path, "the path of the data")
    return path


def _blend(flags: Flags, key: str) -> str | list[Keys] | None:
    if not (text := flags.path(key)):
        return None
    words = [part for word in flags.words[key] for part in word.split(",") if part]
    if len(words) <= 1:
        return recipe_path(_located(flags, text))
    if len(words) % 2 == 0 and all(re.fullmatch(r"\d*\.?\d+", word) for word in words[::2]):
        paths, weights = words[1::2], [float(word) for word in words[::2]]
    elif all(os.path.isfile(_located(flags, f"{word}.bin")) for word in words):
        paths, weights = words, [os.path.getsize(_located(flags, f"{word}.bin")) for word in words]
    else:
        paths, weights = words, [1] * len(words)
        flags.notes.append(
            f"Megatron weighs the sets of {flags.spelled(key)} by size. They are not here, so "
            "their weights are equal"
        )
    return [
        {"path": recipe_path(_located(flags, path)), "weight": weight}
        for path, weight in zip(paths, weights, strict=True)
    ]


def _held_out(flags: Flags) -> float:
    shares = [float(share) for share in re.findall(r"\d*\.?\d+", str(flags.get("split", "")))]
    if sum(shares[2:]) > 0:
        flags.decline("split", "validation has its share, but lfc also trains on the test share")
    return float(f"{shares[1] / sum(shares):.6g}") if any(shares[1:2]) else 0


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
    packing = ["reset_attention_mask"] if task == "pretrain" else ["pack", "neat_pack"]
    if flags.switch(flags.either(*packing)):
        data["pack"] = True
        flags.get("reset_position_ids")

    validation = _blend(flags, "valid_data_path") or _held_out(flags)
    evaluation = {
        "every": flags.count("eval_interval", 1000, 0),
        "batches": flags.count("eval_iters", 100, 0),
    }
    if validation and all(evaluation.values()) and data.get("path") != "random":
        return {"data": data | {"validation": validation}, "eval": evaluation}
    if validation:
        for key in ("split", "valid_data_path"):
            flags.decline(key, "nothing is held out, since there is no validation to run")
    return {"data": data}
