"""Joins the shards of a Megatron checkpoint into the tensors of a Hugging Face folder."""

from functools import lru_cache, partial

import numpy as np

from lfc import InputError
from lfc.megatron import misfits, some_of
from lfc.megatron.architecture import Architecture
from lfc.megatron.checkpoint import Checkpoint
from lfc.megatron.tensors import F32, Array, DType, Tensor, are_identical
from lfc.megatron.weights import EMBEDDING, HEAD, HfWeight, MegatronWeight, describe_weights


class Joiner:
    """Checks every name and shape at once. Values are read when a result's are."""

    def __init__(
        self, checkpoint: Checkpoint, model: Architecture, family: str, described_by: str
    ) -> None:
        self._checkpoint, self._model, self._described_by = checkpoint, model, described_by
        names = {key.name for key in checkpoint.shards}
        joins_down = "self_attention.linear_qkv.weight" in names
        splits_up = "self_attention.linear_v.weight" in names
        sources, self._results = describe_weights(model, family, joins_down, splits_up)
        self._check_names(sources)
        self._ranks = {weight.key: self._count_parts(weight) for weight in sources}
        self._homes = {piece: weight for weight in sources for piece in weight.fusion.pieces}
        self._adds_one = bool(checkpoint.arguments and checkpoint.arguments.norms_lack_one())
        # A fused weight's pieces are asked for one after the other.
        self._whole = lru_cache(1)(self._read_whole)

    def _mismatch(self, finding: str) -> InputError:
        return InputError(
            f"{self._checkpoint.folder} {finding}, going by {self._described_by}; name the config "
            "of this very model with --model"
        )

    def _check_names(self, sources: list[MegatronWeight]) -> None:
        if (found := self._checkpoint.layers) != self._model.layers:
            raise self._mismatch(f"has {found} layers, but should have {self._model.layers}")
        stored, wanted = self._checkpoint.shards.keys(), {weight.key for weight in sources}
        if findings := misfits(wanted - stored, stored - wanted - {HEAD}, "the model"):
            raise self._mismatch(", and ".join(findings))

    def _count_parts(self, weight: MegatronWeight) -> int:
        """The ranks after that many hold copies."""
        shards, wanted = self._checkpoint.shards[weight.key], weight.fusion.shape
        found, is_padded = shards[0].shape, weight.key in (EMBEDDING, HEAD)
        if len({(shard.shape, shard.type) for shard in shards}) > 1:
            raise InputError(
                f"the ranks in {self._checkpoint.folder} differ in the shape or type of "
                f"{weight.key}; keep one save's files in it"
            )
        if is_padded and found[1:] == wanted[1:] and found[0] * len(shards) >= wanted[0]:
            return len(shards)
        for count in () if is_padded else range(1, len(shards) + 1):
            joined = (n * count if at == weight.partition_dim else n for at, n in enumerate(found))
            if tuple(joined) == wanted:
                return count
        ranks = f" on each of {len(shards)} ranks" if len(shards) > 1 else ""
        raise self._mismatch(
            f"has {weight.key} as {list(found)}{ranks}, but the whole should be {list(wanted)}"
        )

    def _lacks_one(self, weight: MegatronWeight) -> bool:
        return self._adds_one and weight.key.name.endswith("norm.weight")

    def _read_whole(self, weight: MegatronWeight) -> Array:
        shards, count = self._checkpoint.shards[weight.key], self._ranks[weight.key]
        parts = [shard.read() for shard in shards[:count]]
        whole = parts[0] if count == 1 else np.concatenate(parts, weight.partition_dim)
        whole = whole[: weight.fusion.shape[0]]
        return whole.astype(F32) + 1 if self._lacks_one(weight) else whole

    def _read(self, result: HfWeight) -> Array:
        pieces = []
        for piece in result.fusion.pieces:
            home = self._homes[piece]
            pieces.append(home.fusion_over(self._ranks[home.key]).take(self._whole(home), piece))
        whole = result.fusion.join(pieces)
        return whole.T if result.is_transposed else whole

    def _type(self, result: HfWeight) -> DType:
        homes = [self._homes[piece] for piece in result.fusion.pieces]
        kinds = {self._checkpoint.shards[home.key][0].type for home in homes}
        if len(kinds) > 1:
            raise self._mismatch(f"has the parts of {result.name} in several types")
        return F32 if self._lacks_one(homes[0]) else kinds.pop()

    def check_tied_copies(self) -> None:
        stored = self._checkpoint.shards
        copies = [("a second embedding", shards) for shards in self._checkpoint.embedding_copies]
        if self._model.tied and HEAD in stored:
            copies.append((HEAD.name, stored[HEAD]))
        for name, shards in copies:
            pairs = zip(shards, stored[EMBEDDING], strict=True)
            if not all(are_identical(copy.read(), own.read()) for copy, own in pairs):
                raise self._mismatch(f"has {name} that differs from the embedding it is tied to")

    def unequal_copies(self) -> list[str]:
        """Of a weight that several tensor ranks hold, the first rank's is taken."""
        unequal = {
            str(key)
            for key, count in self._ranks.items()
            for rank, copy in enumerate(self._checkpoint.shards[key][count:], count)
            if not are_identical(copy.read(), self._checkpoint.shards[key][rank % count].read())
        }
        return [f"the tensor ranks' copies of {some_of(unequal)} differ"] if unequal else []

    def tensors(self) -> dict[str, Tensor]:
        return {
            result.name: Tensor(result.shape, self._type(result), partial(self._read, result))
            for result in self._results
        }
