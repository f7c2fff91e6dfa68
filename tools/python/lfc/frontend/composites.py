"""Published files often hold more than the causal language model: a tower, or an encoder."""

import copy
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from lfc.frontend.skeleton import Skeleton

Tensors = dict[str, torch.Tensor]


def _named_by(skeleton: Skeleton) -> Any:
    """The model of the config's `architectures`, if that is another of transformers' classes."""
    config = skeleton.source.config
    try:
        kind = getattr(transformers, config["architectures"][0])
        if isinstance(skeleton.model, kind) or kind.config_class.model_type != config["model_type"]:
            return None
        with torch.device("meta"):
            return kind(kind.config_class.from_dict(copy.deepcopy(config)))
    except Exception:  # the key may name anything, and the causal model needs none of it
        return None


def _place_in(whole: Any, model: Any) -> tuple[str, str]:
    """A beginning of the model's names, and what `whole` has in its place."""
    for own, part in (("", model), (f"{model.base_model_prefix}.", model.base_model)):
        for path, module in whole.named_modules():
            if path and type(module) is type(part):
                return own, f"{path}."
    return "", ""


class Composite:
    """The model that the files were saved from, which may be the causal one itself."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.model, self.place = skeleton.model, ("", "")
        self.others: set[str] = set()  # as they are loaded, and as they are saved
        self.aliases: dict[str, str] = {}  # from another name of a tied tensor, to the skeleton's
        if (whole := _named_by(skeleton)) is None:
            return
        self.place = _place_in(whole, skeleton.model)
        tensors = whole.state_dict(keep_vars=True)
        if not all(self.name_of(name) in tensors for name in skeleton.stored):
            self.place = ("", "")
            return
        self.model = whole
        firsts = {id(tensors[self.name_of(name)]): name for name in skeleton.stored}
        own = set(map(self.name_of, skeleton.first_names))
        rest = {name: x for name, x in tensors.items() if name not in own}
        self.aliases = {name: firsts[id(x)] for name, x in rest.items() if id(x) in firsts}
        rest = {name: x for name, x in rest.items() if name not in self.aliases}
        self.others = {*rest, *revert_weight_conversion(whole, rest)}

    def name_of(self, name: str) -> str:
        """For one of the causal model's names."""
        own, outer = self.place
        return outer + name.removeprefix(own) if name.startswith(own) else name

    def wrappers(self) -> set[str]:
        """Parts of names that transformers drops as it loads a text model out of a larger one, and
        puts back as it saves that alone."""
        parts = {
            f".{each.prefix_to_remove}."
            for each in get_model_conversion_mapping(self.model, add_legacy=False)
            if isinstance(each, PrefixChange) and each.prefix_to_remove and each.model_prefix
        }
        names = list(self.model.state_dict())
        return {part for part in parts if not any(part in name for name in names)}

    def saved(self, tensors: Tensors) -> Tensors:
        """What `save_pretrained` makes of some of the causal model's tensors."""
        held = {self.name_of(name): x for name, x in tensors.items()}
        return dict(revert_weight_conversion(self.model, held))
