"""Baichuan 1 and 2, after Baichuan Inc.'s modeling_baichuan.py for Baichuan2-7B and Baichuan2-13B.

Each size and generation was published with its own code under one model_type, so a config only
hints at which it is.
"""

import math
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from . import blocks

DEFAULTS_7B = blocks.LLAMA_DEFAULTS | {"vocab_size": 125696, "pad_token_id": 0, "z_loss_weight": 0}
DEFAULTS_13B = DEFAULTS_7B | {
    "vocab_size": 64000,
    "hidden_size": 5120,
    "intermediate_size": 13696,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
}
_ROTARY = blocks.TINY | {"max_position_embeddings": 256, "model_max_length": 256}
_ALIBI = blocks.TINY | {"hidden_size": 48, "num_attention_heads": 6, "model_max_length": 256}
CONFIGS = {
    "baichuan-7b": _ROTARY | {"alibi": False, "norm_head": False},
    "baichuan-13b": _ALIBI | {"alibi": True, "norm_head": False},
    "baichuan2-7b": _ROTARY | {"alibi": False, "z_loss_weight": 0, "pad_token_id": 7},
    "baichuan2-13b": _ALIBI | {"alibi": True, "norm_head": True},
}


def has_alibi(config):
    """13B has. At other widths, lfc's own key says."""
    return config.get("alibi", config.get("hidden_size") == 5120)


def has_norm_head(config):
    """Baichuan 2 has. It brought the larger vocabulary, and a key that not all its files hold."""
    return config.get("norm_head", config.get("vocab_size") == 125696 or "z_loss_weight" in config)


def slopes(count):
    """A geometric series for a power of two of the heads, and its midpoints for the rest."""
    whole = 2 ** math.floor(math.log2(count))
    steps = torch.cat([torch.arange(whole) + 1.0, torch.arange(count - whole) + 0.5])
    return 2 ** (-8 * steps / whole)


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.has_alibi, self.has_norm_head = has_alibi(config), has_norm_head(config)
        defaults = DEFAULTS_13B if self.has_alibi else DEFAULTS_7B
        self.c = c = SimpleNamespace(**defaults | config)
        self.head_size = c.hidden_size // c.num_attention_heads
        self.model = blocks.llama_trunk(
            c,
            lambda: blocks.group(
                W_pack=blocks.linear(c.hidden_size, 3 * c.hidden_size),
                o_proj=blocks.linear(c.hidden_size, c.hidden_size),
            ),
            lambda: blocks.GatedMlp(c),
        )
        self.lm_head = blocks.untied_head(c)

    def alibi(self, products):
        positions = torch.arange(products.shape[-1])
        bias = slopes(self.c.num_attention_heads)[:, None, None] * (positions - positions[:, None])
        return products / math.sqrt(self.head_size) + bias

    def forward(self, input_ids, use_cache=False):
        """Beside the logits is `z_loss`, which Baichuan 2 adds to the cross-entropy."""
        x = self.model.embed_tokens(input_ids)
        for layer in self.model.layers:
            packed = layer.self_attn.W_pack(layer.input_layernorm(x))
            q, k, v = blocks.heads(packed, self.head_size).chunk(3, dim=2)
            if self.has_alibi:
                attended = blocks.attend(q, k, v, self.alibi)
            else:
                attended = blocks.attend(blocks.rope(q, 10000), blocks.rope(k, 10000), v)
            x = x + layer.self_attn.o_proj(attended)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        rows = (self.model.embed_tokens if self.lm_head is None else self.lm_head).weight
        if self.has_norm_head:
            rows = functional.normalize(rows, dim=1)
        logits = self.model.norm(x) @ rows.T
        z_loss = self.c.z_loss_weight * logits.amax(-1).square().mean()
        return SimpleNamespace(logits=logits, z_loss=z_loss)
