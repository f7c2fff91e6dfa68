"""ChatGLM3-6B and GLM-4-9B, after Zhipu AI's modeling_chatglm.py and configuration_chatglm.py."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from . import blocks

DEFAULTS = {
    "padded_vocab_size": 65024,
    "hidden_size": 4096,
    "ffn_hidden_size": 13696,
    "num_layers": 28,
    "num_attention_heads": 32,
    "kv_channels": 128,
    "multi_query_attention": False,
    "multi_query_group_num": 1,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "rmsnorm": True,
    "layernorm_epsilon": 1e-5,
    "post_layer_norm": True,
    "apply_residual_connection_post_layernorm": False,
    "rope_ratio": 1,
    "rope_ratio_scales": "base",
}
_TINY = {
    "padded_vocab_size": 257,
    "hidden_size": 64,
    "ffn_hidden_size": 96,
    "num_layers": 2,
    "num_attention_heads": 4,
    "kv_channels": 16,
    "multi_query_group_num": 2,
    "layernorm_epsilon": 1e-3,
    "seq_length": 256,
    "original_rope": True,
    "pad_token_id": 7,
}
_GROUPED = _TINY | {"multi_query_attention": True, "add_qkv_bias": True}
CONFIGS = {
    "chatglm3": _GROUPED,
    "chatglm4": _GROUPED | {"rope_ratio": 500, "kv_channels": 32},
    "chatglm2-32k": _GROUPED | {"rope_ratio": 16, "rope_ratio_scales": "positions"},
    "chatglm-multi-head": _TINY | {"add_bias_linear": True},
    "chatglm-layer-norms": _GROUPED
    | {"rmsnorm": False, "apply_residual_connection_post_layernorm": True},
}


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.c = c = SimpleNamespace(**DEFAULTS | config)
        hidden, bias, count = c.hidden_size, c.add_bias_linear, c.num_attention_heads
        groups = c.multi_query_group_num if c.multi_query_attention else count
        self.head_counts = [count, groups, groups]

        def norm():
            return (nn.RMSNorm if c.rmsnorm else nn.LayerNorm)(hidden, c.layernorm_epsilon)

        def layer():
            fused = sum(self.head_counts) * c.kv_channels
            return blocks.group(
                input_layernorm=norm(),
                self_attention=blocks.group(
                    query_key_value=blocks.linear(hidden, fused, bias or c.add_qkv_bias),
                    dense=blocks.linear(count * c.kv_channels, hidden, bias),
                ),
                post_attention_layernorm=norm(),
                mlp=blocks.group(
                    dense_h_to_4h=blocks.linear(hidden, 2 * c.ffn_hidden_size, bias),
                    dense_4h_to_h=blocks.linear(c.ffn_hidden_size, hidden, bias),
                ),
            )

        # The checkpoints hold this table, though nothing reads its values.
        unread = nn.Module()
        unread.register_buffer("inv_freq", blocks.frequencies(c.kv_channels // 2, 10000))
        self.transformer = blocks.group(
            embedding=blocks.group(word_embeddings=nn.Embedding(c.padded_vocab_size, hidden)),
            rotary_pos_emb=unread,
            encoder=blocks.group(
                layers=blocks.repeat(c.num_layers, layer),
                final_layernorm=norm() if c.post_layer_norm else None,
            ),
            output_layer=blocks.linear(hidden, c.padded_vocab_size),
        )

    def rope(self, x):
        """Turns neighbouring features, in the first half of each head."""
        turning, still = x.chunk(2, -1)
        if self.c.rope_ratio_scales == "base":
            rates = blocks.frequencies(turning.shape[-1], 10000 * self.c.rope_ratio)
        else:
            rates = blocks.frequencies(turning.shape[-1], 10000) / self.c.rope_ratio
        pairs = blocks.turn(turning[..., 0::2], turning[..., 1::2], rates)
        return torch.cat([torch.stack(pairs, -1).flatten(-2), still], -1)

    def attention(self, weights, x):
        fused, size = weights.query_key_value(x), self.c.kv_channels
        if self.c.multi_query_attention:
            q, k, v = blocks.heads(fused, size).split(self.head_counts, dim=2)
        else:
            q, k, v = blocks.heads(fused, 3 * size).chunk(3, -1)
        return weights.dense(blocks.attend(self.rope(q), self.rope(k), v))

    def forward(self, input_ids, use_cache=False):
        encoder = self.transformer.encoder
        from_normed = self.c.apply_residual_connection_post_layernorm
        x = self.transformer.embedding.word_embeddings(input_ids)
        for layer in encoder.layers:
            normed = layer.input_layernorm(x)
            x = (normed if from_normed else x) + self.attention(layer.self_attention, normed)
            normed = layer.post_attention_layernorm(x)
            gate, up = layer.mlp.dense_h_to_4h(normed).chunk(2, -1)
            x = (normed if from_normed else x) + layer.mlp.dense_4h_to_h(functional.silu(gate) * up)
        if self.c.post_layer_norm:
            x = encoder.final_layernorm(x)
        return SimpleNamespace(logits=self.transformer.output_layer(x))
