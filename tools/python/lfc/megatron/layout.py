"""The ranks and the layer spec for which a checkpoint is written."""

import math
from dataclasses import dataclass, replace
from typing import Self

from lfc import InputError
from lfc.megatron.architecture import Architecture
from lfc.megatron.settings import Values


def _require_divisor(option: str, degree: int, count: int, things: str) -> None:
    if count % degree != 0:
        fitting = [str(n) for n in range(1, min(count, 64) + 1) if count % n == 0]
        raise InputError(
            f"{option} is {degree}, but must divide {things}, {count}; take {', '.join(fitting)}"
        )


@dataclass(frozen=True)
class Layout:
    """The options of `lfc export`. `settled` replaces the zeros and the empty list."""

    tp: int
    pp: int
    chunks: int
    ep: int
    expert_tp: int
    layers: list[int]  # of each stage, in the model's order
    padded_vocabulary: int
    spec: str  # te, local or mindspeed
    grouped_experts: bool

    def settled(self, model: Architecture) -> Self:
        least = math.ceil(model.vocabulary / self.tp) * self.tp
        settled = replace(
            self,
            expert_tp=self.expert_tp or self.tp,
            layers=self._stage_sizes(model),
            padded_vocabulary=self.padded_vocabulary or least,
        )
        if settled.padded_vocabulary < least or settled.padded_vocabulary % self.tp != 0:
            raise InputError(
                f"--padded-vocab-size is {self.padded_vocabulary}, but must be a multiple of --tp "
                f"from {least} up"
            )
        if not model.experts and (self.ep > 1 or self.expert_tp or self.grouped_experts):
            raise InputError(
                "--ep, --expert-tp and --grouped-experts are for experts, but this model has "
                "none; leave them out"
            )
        settled._check_divisors(model)
        return settled

    def _stage_sizes(self, model: Architecture) -> list[int]:
        stages = self.pp * self.chunks
        if self.chunks > 1 and self.pp == 1:
            raise InputError(f"--chunks is {self.chunks}, which needs a --pp above 1")
        if not self.layers and model.layers % stages == 0:
            return [model.layers // stages] * stages
        if len(self.layers) != stages or sum(self.layers) != model.layers:
            raise InputError(
                f"the model's {model.layers} layers go to {stages} stages (--pp x --chunks), so "
                f"--layers must give {stages} counts that add up to {model.layers}"
            )
        if self.spec == "mindspeed" and self.chunks > 1 and len(set(self.layers)) > 1:
            raise InputError("MindSpeed takes no uneven --layers with --chunks; leave one out")
        return self.layers

    def _check_divisors(self, model: Architecture) -> None:
        sharded = {"the KV heads": model.kv_heads, "the intermediate size": model.intermediate}
        if model.mtp_layers:
            sharded["the hidden size"] = model.hidden
        if (latent := model.latent) and self.spec == "local":
            sharded["q_lora_rank"] = latent.q_lora_rank or 0
            cached = latent.kv_lora_rank + latent.qk_rope_head_dim
            sharded["kv_lora_rank + qk_rope_head_dim"] = cached
        if experts := model.experts:
            sharded["the shared experts' width"] = experts.shared_width
            _require_divisor("--ep", self.ep, experts.count, "the experts")
            _require_divisor("--expert-tp", self.expert_tp, self.tp, "--tp")
            _require_divisor("--expert-tp", self.expert_tp, experts.width, "an expert's width")
        for things, count in sharded.items():
            _require_divisor("--tp", self.tp, count, things)

    def tensor_ranks(self, expert_rank: int) -> list[int]:
        """Those that meet this expert rank, where Megatron numbers ranks in its default order."""
        ranks = range(math.lcm(self.tp, self.expert_tp * self.ep))
        return sorted({n % self.tp for n in ranks if n // self.expert_tp % self.ep == expert_rank})

    def folder_name(self, tensor_rank: int, pipeline_rank: int, expert_rank: int) -> str:
        pipeline = f"_{pipeline_rank:03}" if self.pp > 1 else ""
        return f"mp_rank_{tensor_rank:02}{pipeline}" + (f"_{expert_rank:03}" if self.ep > 1 else "")

    def arguments(self, model: Architecture) -> Values:
        values: Values = {
            "tensor_model_parallel_size": self.tp,
            "pipeline_model_parallel_size": self.pp,
            "padded_vocab_size": self.padded_vocabulary,
            "transformer_impl": "transformer_engine" if self.spec == "te" else "local",
        }
        if model.experts:
            values["expert_model_parallel_size"] = self.ep
            values["expert_tensor_parallel_size"] = self.expert_tp
            values["moe_grouped_gemm"] = self.grouped_experts
        if len(set(self.layers)) == 1:
            if self.chunks > 1:
                values["num_layers_per_virtual_pipeline_stage"] = self.layers[0]
        elif self.spec == "mindspeed":
            values["num_layer_list"] = ",".join(map(str, self.layers))
        else:
            stages = "|".join("t" * count for count in self.layers)
            values["pipeline_model_parallel_layout"] = f"E{stages}{'m' * model.mtp_layers}L"
        return values
