"""From an `Architecture` to the config.json of the family that computes it.

It leaves nothing to a default, so it reads back with no help from the compiler.
"""

from typing import Any

from lfc.megatron.architecture import Architecture, Experts, Rope, differences
from lfc.megatron.config_reading import FAMILIES, Config, read_config

Values = dict[str, Any]


def _gpt2(model: Architecture) -> Values:
    return {
        "n_layer": model.layers,
        "n_embd": model.hidden,
        "n_head": model.heads,
        "n_inner": model.intermediate,
        "n_positions": model.max_positions,
        "activation_function": model.activation,
        "layer_norm_epsilon": model.epsilon,
        "attn_pdrop": model.attention_dropout,
        "embd_pdrop": model.hidden_dropout,
        "resid_pdrop": model.hidden_dropout,
    }


def _rope(rope: Rope) -> Values:
    """Under the older keys, since an older reader would pass over `rope_parameters`."""
    numbers = dict(rope.numbers)
    if rope.scaling == "yarn" and not numbers["mscale_all_dim"]:
        del numbers["mscale"], numbers["mscale_all_dim"]
    scaling = {"rope_scaling": {"rope_type": rope.scaling, **numbers}} if numbers else {}
    return {"rope_theta": rope.theta} | scaling


def _window(model: Architecture, family: str) -> Values:
    if family in ("mistral", "mixtral"):
        return {"sliding_window": model.window or None}
    if not family.startswith("qwen") or not model.window:
        return {}
    config: Values = {"use_sliding_window": True, "sliding_window": model.window}
    if family != "qwen3_moe":
        config["layer_types"] = [
            "sliding_attention" if layer in model.sliding_layers else "full_attention"
            for layer in range(model.layers)
        ]
    return config


def _biases(model: Architecture, family: str) -> Values:
    keys: dict[str, Values] = {
        "llama": {"attention_bias": model.output_bias, "mlp_bias": model.mlp_bias},
        "qwen3": {"attention_bias": model.output_bias},
        "qwen3_moe": {"attention_bias": model.output_bias},
        "qwen2_moe": {"qkv_bias": model.qkv_bias},
        "ernie4_5": {"use_bias": model.mlp_bias},
    }
    return keys.get(family, {})


def _experts(model: Architecture, experts: Experts, family: str) -> Values:
    config: Values = {"num_experts_per_tok": experts.top_k}
    if family == "mixtral":
        return config | {
            "num_local_experts": experts.count,
            "intermediate_size": experts.width,
            "router_aux_loss_coef": experts.aux_loss,
        }
    config["moe_intermediate_size"] = experts.width
    config["norm_topk_prob"] = experts.renormalizes and family != "deepseek_v2"
    if family.startswith("qwen"):
        if family == "qwen2_moe":
            config["shared_expert_intermediate_size"] = experts.shared_width or experts.width
        return config | {
            "num_experts": experts.count,
            "mlp_only_layers": sorted(set(range(model.layers)) - set(experts.layers)),
            "router_aux_loss_coef": experts.aux_loss,
        }
    if family == "deepseek_v3":
        config["num_nextn_predict_layers"] = model.mtp_layers
        config["rope_interleave"] = bool(model.rope and model.rope.interleaved)
    else:
        config["topk_method"] = "group_limited_greedy" if experts.groups > 1 else "greedy"
    return config | {
        "n_routed_experts": experts.count,
        "n_shared_experts": max(1, experts.shared_width // experts.width),
        "first_k_dense_replace": min(experts.layers, default=model.layers),
        "n_group": experts.groups,
        "topk_group": experts.kept_groups,
        "routed_scaling_factor": experts.scale,
        "aux_loss_alpha": experts.aux_loss,
    }


def _decoder(model: Architecture, family: str) -> Values:
    config: Values = {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "intermediate_size": model.intermediate or (model.experts and model.experts.width),
        "hidden_act": model.activation,
        "rms_norm_eps": model.epsilon,
        "max_position_embeddings": model.max_positions,
        "attention_dropout": model.attention_dropout,
        **_biases(model, family),
        **_window(model, family),
        **(_rope(model.rope) if model.rope else {}),
    }
    if model.latent:
        config |= {
            "q_lora_rank": model.latent.q_lora_rank,
            "kv_lora_rank": model.latent.kv_lora_rank,
            "qk_nope_head_dim": model.latent.qk_nope_head_dim,
            "qk_rope_head_dim": model.latent.qk_rope_head_dim,
            "v_head_dim": model.latent.v_head_dim,
        }
    else:
        config["head_dim"] = model.head_dim
    if model.experts or model.latent:
        config |= _experts(model, model.experts or Experts((), 1, 1, 1), family)
    return config


def _config(model: Architecture, family: str) -> Values:
    return {
        "model_type": family,
        "architectures": [FAMILIES[family]],
        **(_gpt2(model) if family == "gpt2" else _decoder(model, family)),
        "vocab_size": model.vocabulary,
        "tie_word_embeddings": model.tied,
        "initializer_range": model.init_std,
        # Megatron leaves these to the tokenizer, and a family's defaults would be wrong.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _candidates(model: Architecture) -> list[str]:
    if model.latent:
        return ["deepseek_v2", "deepseek_v3"]
    if model.experts:
        return ["mixtral", "qwen2_moe", "qwen3_moe"]
    return ["llama", "mistral", "qwen2", "qwen3", "ernie4_5", "gpt2"]


def write_config(model: Architecture, source: str) -> tuple[Config, list[str]]:
    """The nearest family's, and how it differs. `source` names the model's arguments."""
    written = [_config(model, family) for family in _candidates(model)]
    configs = [read_config(values, values, source) for values in written]
    nearest = min(configs, key=lambda config: len(list(differences(model, config.model))))
    found = differences(model, nearest.model)
    return nearest, [each.describe("Megatron", nearest.family) for each in found]
