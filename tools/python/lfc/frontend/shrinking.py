"""Configs of smaller models with the same mechanisms. Keys are told by their names alone."""

import math
import re
from collections.abc import Iterator
from typing import Any

from lfc.frontend.skeleton import Skeleton

Config = dict[str, Any]

DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
HIDDEN_SIZES = ("hidden_size", "n_embd", "d_model")
QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
VOCABULARY, WIDTH, WINDOW = 512, 96, 9
# The keys that each pattern matches are held to its value.
CEILINGS = {
    r"vocab_size": VOCABULARY,
    r"intermediate_size|ffn_dim|ffn_hidden_size|^n_inner$|^dff$|^d_ff$": WIDTH,
    r"window(_size)?$|^attention_chunk_size$": WINDOW,
    r"chunk_size$": 16,
}


def _first(config: Config, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if type(config.get(key)) is int), None)


def _layers_needed(skeleton: Skeleton, lists: list[list[Any]], depth: int) -> int:
    """To have a layer of each kind, by their parameters and by the config's lists."""
    shapes: dict[int, list[Any]] = {layer: [] for layer in range(depth)}
    for name, tensor in skeleton.stored.items():
        if found := re.search(r"\.(\d+)\.(.*)", name):
            shapes.setdefault(int(found[1]), []).append((found[2], tensor.dim()))
    kinds = [repr([shapes[layer], *(each[layer] for each in lists)]) for layer in range(depth)]
    return min(depth, max(2, *(kinds.index(kind) + 1 for kind in kinds)))


def _shallower(config: Config, skeleton: Skeleton) -> Config:
    if not (key := _first(config, DEPTHS)):
        return config
    depth = config[key]
    lists = {name: x for name, x in config.items() if isinstance(x, list) and len(x) == depth}
    count = _layers_needed(skeleton, list(lists.values()), depth)
    changes: Config = {name: x[:count] for name, x in lists.items()} | {key: count}
    for name, value in config.items():
        if "layer" in name and name not in lists and isinstance(value, list):
            changes[name] = [x for x in value if not isinstance(x, int) or x < count]
        elif "shared_layers" in name and value:  # which counts from the end
            return config
    return config | changes


def _narrower(config: Config) -> Config:
    """By fewer heads, as their size is in so many other settings."""
    hidden, heads = _first(config, HIDDEN_SIZES), _first(config, QUERY_HEADS)
    if not hidden or not heads:
        return config
    common = math.gcd(config[hidden], config[heads])
    divisor = max(
        n for n in range(1, common + 1) if common % n == 0 and (n == 1 or config[heads] >= 4 * n)
    )
    changes = {}
    for name, value in config.items():
        is_size = value == config[hidden] and re.search(
            "hidden|embd|embed.*(dim|size)|d_model", name
        )
        if type(value) is int and (is_size or re.search(r"heads$|^n_head$", name)):
            changes[name] = value // divisor if value % divisor == 0 else 1
    return config | changes


def _capped(name: str, value: Any, config: Config) -> Any:
    if isinstance(value, list):
        return [_capped(name, each, config) for each in value]
    if type(value) is not int:
        return value
    if name.endswith("token_id"):
        return value if value < VOCABULARY else 1
    if re.search(r"^(num|n)_(local_|routed_)?experts$|^moe_num_experts$", name):
        return min(value, 16 * max(1, (config.get("n_group") or 1) // 4))
    return min([value, *(most for pattern, most in CEILINGS.items() if re.search(pattern, name))])


def _without_dropout(config: Config) -> Config:
    zeros = {key: 0.0 for key, x in config.items() if "drop" in key and isinstance(x, float)}
    return config | zeros


def smaller_configs(skeleton: Skeleton) -> Iterator[Config]:
    """The smallest first, and last the model's own size. None has dropout."""
    whole = skeleton.model.config.to_dict()
    for key in ("quantization_config", "_name_or_path", "architectures"):
        whole.pop(key, None)
    is_nested = isinstance(whole.get("text_config"), dict)
    config = _without_dropout(whole["text_config"] if is_nested else whole)
    capped = {name: _capped(name, value, config) for name, value in config.items()}
    shallow = _shallower(capped, skeleton)
    for each in (_narrower(shallow), shallow, _narrower(capped), capped, config):
        yield whole | {"text_config": each} if is_nested else each
