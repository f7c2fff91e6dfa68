"""Llama with a change: each token decides, by a gate, how much of the MLP's output it takes."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class GatedConfig(LlamaConfig):
    model_type = "gated_llama"


class GatedMlp(LlamaMLP):
    def __init__(self, config: GatedConfig) -> None:
        super().__init__(config)
        self.output_gate = torch.nn.Linear(config.hidden_size, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) * self.output_gate(x).sigmoid()


class GatedForCausalLM(LlamaForCausalLM):
    config_class = GatedConfig

    def __init__(self, config: GatedConfig) -> None:
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = GatedMlp(config)
        self.post_init()
