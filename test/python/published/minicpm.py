"""MiniCPM, after OpenBMB's modeling_minicpm.py and configuration_minicpm.py for MiniCPM4, with
dense attention."""

import math
from types import SimpleNamespace

from torch import nn

from . import blocks

DEFAULTS = blocks.LLAMA_DEFAULTS | {
    "tie_word_embeddings": True,
    "attention_bias": False,
    "scale_emb": 1,
    "scale_depth": 1,
    "dim_model_base": 1,
}
_TINY = blocks.TINY_GROUPED | {"scale_emb": 3, "scale_depth": 0.9, "dim_model_base": 24}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.1, 1.2, 1.4, 1.7, 2.0, 2.4, 2.9, 3.5],
    "long_factor": [1.5, 2.0, 3.0, 4.5, 6.0, 8.0, 11.0, 15.0],
}
CONFIGS = {
    "minicpm": _TINY,
    "minicpm-untied": _TINY
    | {"tie_word_embeddings": False, "attention_bias": True, "pad_token_id": 7},
    "minicpm-short-factors": _TINY
    | {"rope_scaling": _LONGROPE | {"original_max_position_embeddings": 256}},
    "minicpm-long-factors": _TINY
    | {"rope_scaling": _LONGROPE | {"original_max_position_embeddings": 16}},
}


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.c = c = SimpleNamespace(**DEFAULTS | config)
        self.head_size = c.hidden_size // c.num_attention_heads
        self.model = blocks.llama_trunk(
            c,
            lambda: blocks.projections(c, self.head_size, c.attention_bias, c.attention_bias),
            lambda: blocks.GatedMlp(c),
        )
        self.lm_head = blocks.untied_head(c)

    def forward(self, input_ids, use_cache=False):
        c = self.c
        branch = c.scale_depth / math.sqrt(c.num_hidden_layers)
        x = c.scale_emb * self.model.embed_tokens(input_ids)
        for layer in self.model.layers:
            q, k, v = blocks.project(layer.self_attn, layer.input_layernorm(x), self.head_size)
            q, k = blocks.configured_rope(q, c), blocks.configured_rope(k, c)
            x = x + branch * layer.self_attn.o_proj(blocks.attend(q, k, v))
            x = x + branch * layer.mlp(layer.post_attention_layernorm(x))
        x = self.model.norm(x) * c.dim_model_base / c.hidden_size
        return blocks.predict(x, self.lm_head, self.model.embed_tokens)
