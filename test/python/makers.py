"""Gives a transformers model its makers' mathematics, where the two differ."""

from functools import partial

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def norm_by_group(norm, groups, x, gate):
    """As mamba_ssm's gated norm."""
    x = (x * torch.nn.functional.silu(gate)).unflatten(-1, (groups, -1))
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.variance_epsilon)
    return norm.weight * x.flatten(-2)


def choose_long_rope(rotary, inputs, keywords):
    positions = keywords.get("position_ids", inputs[-1])
    rotary.rope_init_fn = partial(ROPE_INIT_FUNCTIONS["longrope"], seq_len=int(positions.max()) + 1)


def corrected(model):
    for module in model.modules():
        match type(module).__name__:
            case "MambaRMSNormGated":
                module.forward = partial(norm_by_group, module, model.config.n_groups)
            case "PhimoeRotaryEmbedding" if module.rope_type == "longrope":
                module.register_forward_pre_hook(choose_long_rope, with_kwargs=True)
            case "PhimoeTopKRouter":  # its block has jittered the input already
                module.input_jitter_noise = 0
            case "PaddleOCRVisionEmbeddings":
                assert module.interpolation_align_corners
                module.interpolation_align_corners = False
    return model
