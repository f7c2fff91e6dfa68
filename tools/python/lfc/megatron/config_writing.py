"""From an `Architecture` to the config.json of the family that computes it."""

from typing import Any

from lfc import InputError
from lfc.megatron import say
from lfc.megatron.architecture import Architecture, Experts, Rotary, differences
from lfc.megatron.config_reading import FAMILIES, read_config
from lfc.megatron.settings import Settings

Config = dict[str, Any]

# Megatron's own DeepSeek-V2 differs from the published one in this, so it is no reason to refuse.
_TOLERATED = "experts.scores_summed_in_group"
_LATENT_EPSILON = 1e-6


def _gpt2(model: Architecture) -> Config:
    return {
        "n_layer": model.layers,
        "n_embd": model.hidden,
        "n_head": model.heads,
        "n_inner": model.intermediate or None,
        "n_positions": model.max_positions,
        "activation_function": model.activation,
        "layer_norm_epsilon": model.epsilon,
        "attn_pdrop": model.attention_dropout,
        "embd_pdrop": model.hidden_dropout,
        "resid_pdrop": model.hidden_dropout,
    }


def _rotary(rotary: Rotary) -> Config:
    """Under the older keys, since an older reader would pass over `rope_parameters`."""
    numbers = dict(rotary.numbers)
    if rotary.scaling == "yarn" and not numbers["mscale_all_dim"]:
        del numbers["mscale"], numbers["mscale_all_dim"]
    scaling = {"rope_scaling": {"rope_type": rotary.scaling, **numbers}} if numbers else {}
    return {"rope_theta": rotary.theta} | scaling


def _window(model: Architecture, family: str) -> Config:
    if family in ("mistral", "mixtral"):
        return {"sliding_window": model.window or None}
    if not family.startswith("qwen") or not model.window:
        return {}
    config: Config = {"use_sliding_window": True, "sliding_window": model.window}
    if family != "qwen3_moe":
        config["layer_types"] = [
            "sliding_attention" if layer in model.sliding_layers else "full_attention"
            for layer in range(model.layers)
        ]
    return config


def _biases(model: Architecture, family: str) -> Config:
    keys: dict[str, Config] = {
        "llama": {"attention_bias": model.output_bias, "mlp_bias": model.mlp_bias},
        "qwen3": {"attention_bias": model.output_bias},
        "qwen3_moe": {"attention_bias": model.output_bias},
        "qwen2_moe": {"qkv_bias": model.qkv_bias},
        "ernie4_5": {"use_bias": model.mlp_bias},
    }
    return keys.get(family, {})


def _experts(model: Architecture, experts: Experts, family: str) -> Config:
    config: Config = {"num_experts_per_tok": experts.chosen}
    if family == "mixtral":
        return config | {
            "num_local_experts": experts.count,
            "intermediate_size": experts.width,
            "router_aux_loss_coef": experts.balance_loss,
        }
    config |= {"moe_intermediate_size": experts.width, "norm_topk_prob": experts.renormalizes}
    if family.startswith("qwen"):
        if family == "qwen2_moe" and experts.shared_width:
            config["shared_expert_intermediate_size"] = experts.shared_width
        return config | {
            "num_experts": experts.count,
            "mlp_only_layers": sorted(set(range(model.layers)) - set(experts.layers)),
            "router_aux_loss_coef": experts.balance_loss,
        }
    if family == "deepseek_v3":
        config["num_nextn_predict_layers"] = model.prediction_layers
    else:
        config["topk_method"] = "group_limited_greedy" if experts.groups > 1 else "greedy"
    return config | {
        "n_routed_experts": experts.count,
        "n_shared_experts": max(1, experts.shared_width // experts.width),
        "first_k_dense_replace": min(experts.layers, default=model.layers),
        "n_group": experts.groups,
        "topk_group": experts.kept_groups,
        "routed_scaling_factor": experts.scale,
        "aux_loss_alpha": experts.balance_loss,
    }


def _decoder(model: Architecture, family: str) -> Config:
    config: Config = {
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
    }
    if model.rotary:
        config |= _rotary(model.rotary)
    if model.latent:
        config |= {
            "q_lora_rank": model.latent.query_rank,
            "kv_lora_rank": model.latent.rank,
            "qk_nope_head_dim": model.latent.plain_size,
            "qk_rope_head_dim": model.latent.rotated_size,
            "v_head_dim": model.latent.value_size,
        }
    else:
        config["head_dim"] = model.head_size
    if model.experts or model.latent:
        config |= _experts(model, model.experts or Experts((), 1, 1, 1), family)
    return config


def _config(model: Architecture, family: str) -> Config:
    return {
        "model_type": family,
        "architectures": [FAMILIES[family]],
        **(_gpt2(model) if family == "gpt2" else _decoder(model, family)),
        "vocab_size": model.vocabulary,
        "tie_word_embeddings": model.tied,
        "initializer_range": model.deviation,
        # Megatron leaves these to the tokenizer, and a family's defaults would be wrong.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _candidates(model: Architecture) -> list[str]:
    if model.latent:
        return ["deepseek_v2", "deepseek_v3"]
    if model.experts:
        return ["mixtral", "qwen2_moe", "qwen3_moe"]
    return ["llama", "mistral", "qwen2", "qwen3", "ernie4_5", "gpt2"]


def write_config(model: Architecture, source: str) -> Config:
    """`source` names the arguments that describe the model."""
    gaps = {
        family: list(differences(model, read_config(Settings(_config(model, family), source))))
        for family in _candidates(model)
    }
    family = min(gaps, key=lambda family: len(gaps[family]))
    findings = [gap.describe("Megatron", family) for gap in gaps[family]]
    if any(gap.name != _TOLERATED for gap in gaps[family]):
        raise InputError(
            f"{source} describes a model that is in none of the families that lfc converts. The "
            f"nearest is {family}: {'; '.join(findings)}. To accept such a difference, name a "
            "config with --model. If docs/megatron.md does not list its family, write the recipe "
            "by hand"
        )
    if model.latent and model.epsilon != _LATENT_EPSILON:
        findings.append(
            f"the latent norms' epsilon is {model.epsilon} in Megatron, but {_LATENT_EPSILON} in "
            f"{family}"
        )
    for finding in findings:
        say(f"warning: {finding}")
    return _config(model, family)
