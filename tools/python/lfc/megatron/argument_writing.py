"""From an `Architecture` to the arguments with which Megatron or MindSpeed builds it."""

import shlex

from lfc.megatron.architecture import Architecture, Experts, Rope
from lfc.megatron.settings import Values

# Flags that turn off an argument of another name.
NEGATIONS = {
    "disable_bias_linear": "add_bias_linear",
    "no_bias_gelu_fusion": "bias_gelu_fusion",
}


def _marks(chosen: tuple[int, ...], layers: int) -> list[int]:
    return [int(layer in chosen) for layer in range(layers)]


def _whole(number: float) -> float:
    """Some flags take only integers."""
    return int(number) if number == int(number) else number


def _scaling(rope: Rope, is_latent: bool, for_mindspeed: bool) -> Values:
    numbers = {key: _whole(number) for key, number in rope.numbers.items()}
    factor = numbers.pop("factor", 1)
    if rope.scaling == "linear":
        return {"rotary_seq_len_interpolation_factor": factor}
    if for_mindspeed and rope.scaling != "default":
        prefixed = ("mscale", "mscale_all_dim", "original_max_position_embeddings")
        return {"rope_scaling_type": rope.scaling, "rope_scaling_factor": factor} | {
            f"rope_scaling_{key}" if rope.scaling == "yarn" and key in prefixed else key: number
            for key, number in numbers.items()
            if key not in ("attention_factor", "truncate")
        }
    if rope.scaling == "llama3":
        return {"use_rope_scaling": True, "rope_scaling_factor": factor}
    if is_latent and rope.scaling == "yarn":
        scales = {key: numbers[key] for key in ("mscale", "mscale_all_dim")}
        return {"rope_type": "yarn", "rotary_scaling_factor": factor} | scales
    return {"rope_type": "rope"} if is_latent and not for_mindspeed else {}


def _experts(model: Architecture, experts: Experts, for_mindspeed: bool) -> Values:
    values: Values = {
        "num_experts": experts.count,
        "moe_router_topk": experts.top_k,
        "moe_ffn_hidden_size": experts.width,
        "moe_shared_expert_intermediate_size": experts.shared_width or None,
        "shared_expert_gate" if for_mindspeed else "moe_shared_expert_gate": experts.gates_shared,
        "moe_router_score_function": experts.scoring,
        "moe_router_pre_softmax": experts.scoring == "softmax" and not experts.renormalizes,
        "moe_router_topk_scaling_factor": experts.scale if experts.scale != 1 else None,
        "moe_router_enable_expert_bias": experts.correction_bias,
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_aux_loss_coeff": experts.aux_loss,
    }
    if for_mindspeed:
        values |= {"first_k_dense_replace": experts.layers[0], "moe_layer_freq": 1}
    elif len(experts.layers) < model.layers:
        values["moe_layer_freq"] = _marks(experts.layers, model.layers)
    if experts.groups > 1:
        values["moe_router_num_groups"] = experts.groups
        values["moe_router_group_topk"] = experts.kept_groups
    return values


def write_arguments(model: Architecture, for_mindspeed: bool) -> Values:
    values: Values = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.intermediate or (model.experts and model.experts.width),
        "num_attention_heads": model.heads,
        "group_query_attention": model.kv_heads != model.heads,
        "num_query_groups": model.kv_heads if model.kv_heads != model.heads else None,
        "kv_channels": model.head_dim or None,
        "max_position_embeddings": model.max_positions,
        "position_embedding_type": "rope" if model.rope else "learned_absolute",
        "untie_embeddings_and_output_weights": not model.tied,
        "normalization": model.norm,
        "norm_epsilon": model.epsilon,
        "swiglu": model.gated,
        "squared_relu": not model.gated and model.activation == "relu2",
        "bias_gelu_fusion": None if model.gated else model.activation == "gelu_new",
        "add_bias_linear": model.mlp_bias,
        "add_qkv_bias": model.qkv_bias,
        "qk_layernorm": model.qk_norm,
        "attention_dropout": model.attention_dropout,
        "hidden_dropout": model.hidden_dropout,
        "mtp_num_layers": model.mtp_layers or None,
    }
    if rope := model.rope:
        values["rotary_base"] = _whole(rope.theta)
        values["rotary_interleaved"] = rope.interleaved and not model.latent
        values |= _scaling(rope, model.latent is not None, for_mindspeed)
    if model.window and for_mindspeed:
        values["sliding_window"] = model.window
    elif model.window:
        values["window_size"] = (model.window - 1, 0)
        if len(model.sliding_layers) < model.layers:
            values["window_attn_skip_freq"] = _marks(model.sliding_layers, model.layers)
    if latent := model.latent:
        values |= {
            "multi_latent_attention": True,
            "q_lora_rank": latent.q_lora_rank,
            "kv_lora_rank": latent.kv_lora_rank,
            "qk_head_dim": latent.qk_nope_head_dim,
            "qk_pos_emb_head_dim": latent.qk_rope_head_dim,
            "v_head_dim": latent.v_head_dim,
        }
    if model.experts:
        values |= _experts(model, model.experts, for_mindspeed)
    if for_mindspeed and (model.qk_norm or (model.experts and model.experts.gates_shared)):
        name = "deepseek" if model.latent else "qwen3" if model.qk_norm else "qwen2_moe"
        values["spec"] = [f"mindspeed_llm.tasks.models.spec.{name}_spec", "layer_spec"]
    return {key: value for key, value in values.items() if value is not None}


def as_flags(values: Values) -> list[str]:
    """A line of a shell's words for each."""
    negated = {key: flag for flag, key in NEGATIONS.items()}
    lines = []
    for key, value in values.items():
        if key in negated:
            key, value = negated[key], not value
        if value is False:
            continue
        words = value if key == "spec" else [str(value).replace(" ", "").strip("()")]
        lines.append(shlex.join(["--" + key.replace("_", "-"), *([] if value is True else words)]))
    return lines
