"""A training command's flags, and an account of what became of each."""

import re
from fnmatch import fnmatchcase
from typing import Any

from lfc.megatron.argument_reading import Arguments
from lfc.megatron.argument_writing import NEGATIONS
from lfc.megatron.settings import Name
from lfc.megatron.shell_values import gap_in, shown

Keys = dict[str, Any]  # of a recipe

# Flags that choose how Megatron does its work or what it logs, and not what it trains.
_NEEDLESS = """
    *-fusion *-fusions use-fused-* no-masked-softmax-fusion use-flash-attn attention-backend
    no-persist-layer-norm transformer-impl use-mcore-models use-cpu-initialization
    init-model-with-meta-device attention-softmax-in-fp32 topk-softmax-in-fp32 router-gating-in-fp32
    moe-router-dtype accumulate-allreduce-grads-in-fp32 reuse-fp32-param *loss-scale*
    overlap-* *-overlap *-overlap-comm moe-permutation-async-comm moe-grouped-gemm
    moe-token-dispatcher-type moe-pad-expert-input-to-capacity mla-mm-split mla-fa-without-pad
    mtp-mem-efficient-logits output-layer-slice-num shape-order cuda-graph-* manual-gc*
    empty-unused-memory-level distributed-backend disable-gloo-group no-shared-storage
    log-* logging-level tensorboard-* wandb-* profile* ckpt-format auto-detect-ckpt-format
    async-save exit-on-missing-checkpoint no-load-rng no-save-rng no-load-optim
    make-vocab-size-divisible-by no-position-embedding calculate-per-token-loss num-workers
    data-cache-path no-mmap-bin-files no-create-attention-mask-in-dataloader
    is-instruction-dataset is-pairwise-dataset variable-seq-lengths no-pad-to-seq-lengths
    tokenizer-not-use-fast no-check-for-nan-in-loss-and-grad
""".split()  # noqa: SIM905


def _typed(word: str) -> Any:
    if re.fullmatch(r"[-+]?\d{1,18}", word):
        return int(word)
    return float(word) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", word, re.I) else word


def split_flags(words: list[str]) -> dict[str, list[str]]:
    """Each flag's values, by its name with underscores. As for argparse, the last one counts."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if match := re.fullmatch(r"(?s)--([\w-]+)(?:=(.*))?", word):
            values = flags[match[1].replace("-", "_")] = [] if match[2] is None else [match[2]]
        elif word.strip():
            values.append(word)
    return flags


class Flags(Arguments):
    """A flag that was read counts as carried over, unless it is then declined."""

    def __init__(self, words: list[str], source: str, folder: str) -> None:
        super().__init__({}, source)
        self.words = split_flags(words)
        self.folder = folder  # that relative paths start from
        self.notes: list[str] = []
        self.mismatches: list[str] = []  # where the recipe would train otherwise than the script
        self._declined: dict[str, str] = {}
        if words and not words[0].startswith("--"):
            self.notes.append(f"`{shown(words[0])}` belongs to no flag, and is passed over")
        for key, values in self.words.items():
            if gap_in(*values):
                self.decline(key, "only running the script would give its value")
            elif key in NEGATIONS:
                self.values[NEGATIONS[key]] = False
                self.read.add(key)
            else:
                typed = [_typed(value) for value in values] or [True]
                self.values[key] = typed if len(typed) > 1 else typed[0]

    def found(self, key: str) -> str:
        if values := self.words.get(key):
            return f"`{shown(' '.join(values))}`"
        return "empty" if key in self.words else "not set"

    def switch(self, name: Name) -> bool:
        return bool(self.get(name))

    def path(self, key: str) -> str | None:
        """None also for a value that is missing, or is a template's "your data path"."""
        if self.get(key) is None:
            return None
        words = self.words[key]
        if not words or words[0].lower().startswith("your"):
            self.decline(key, "it names no path")
            return None
        return " ".join(words)

    def decline(self, key: str, reason: str) -> None:
        if key in self.words:
            self._declined.setdefault(key, reason)

    def mismatch(self, key: str, reason: str) -> None:
        """Also for a flag that is absent, if lfc cannot follow its default."""
        self.decline(key, reason)
        self.mismatches.append(f"{self.spelled(key)} is {self.found(key)}: {reason}")

    def _left_over(self, are_needless: bool) -> list[str]:
        return [
            key
            for key in self.words
            if key not in self.read or key in self._declined
            if are_needless == any(fnmatchcase(self.spelled(key)[2:], each) for each in _NEEDLESS)
        ]

    def needless(self) -> list[str]:
        return [self.spelled(key) for key in self._left_over(are_needless=True)]

    def _as_written(self, key: str) -> str:
        """The account is saved with the recipe, which people share."""
        is_secret = key.rpartition("_")[2] in ("key", "token", "secret", "password")
        return " ".join([self.spelled(key), *map(shown, [] if is_secret else self.words[key])])

    def not_carried(self) -> list[str]:
        return [
            f"{self._as_written(key)}: {self._declined.get(key, 'the recipe has no key for it')}"
            for key in self._left_over(are_needless=False)
        ]
