"""From a config.json to an `Architecture`, and back.

No family's defaults are here. The compiler completes a config: it gives each key that the family
reads with the value that it took, and no other key. So a key that is absent is a feature that the
family lacks. A config that is written here leaves nothing to a default, so it needs no completing.
"""

import math
from dataclasses import dataclass

from lfc.megatron.architecture import Architecture, Experts, Mla, Rope, differences
from lfc.megatron.settings import Settings, Values

# The families that map onto Megatron's GPTModel, with their classes.
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "ernie4_5": "Ernie4_5ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "mixtral": "MixtralForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}
# Fields of an `Architecture`, each with most families' key and GPT-2's.
KEYS = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "intermediate": ("intermediate_size", "n_inner"),
    "max_positions": ("max_position_embeddings", "n_positions"),
    "activation": ("hidden_act", "activation_function"),
    "epsilon": ("rms_norm_eps", "layer_norm_epsilon"),
    "attention_dropout": ("attention_dropout", "attn_pdrop"),
}
MLA_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_SYNONYMS = {"swish": "silu", "gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new"}


@dataclass(frozen=True)
class Config:
    source: str
    values: Values  # as its file has them
    family: str
    model: Architecture


def _yarn(rope: Settings) -> dict[str, float]:
    """`attention_factor` and `truncate` are there only where Megatron would compute otherwise."""
    numbers = {key: rope.number(key) for key in ("beta_fast", "beta_slow")}
    numbers["mscale"] = rope.number("mscale", 1)
    numbers["mscale_all_dim"] = rope.number("mscale_all_dim", 0)
    slope = 0.1 * math.log(max(1, rope.number("factor")))
    implied = (1 + slope * numbers["mscale"]) / (1 + slope * numbers["mscale_all_dim"])
    if not math.isclose(rope.number("attention_factor", implied), implied):
        numbers["attention_factor"] = rope.number("attention_factor")
    if rope.get("truncate") is False:
        numbers["truncate"] = False
    return numbers


def _rope(config: Settings, family: str) -> Rope:
    key = config.key_of(("rope_scaling", "rope_parameters"))
    rope = Settings(config.get(key, {}), f"{config.source}, {key}")
    kinds = ("default", "linear", "llama3", "yarn")
    scaling = rope.choice(("rope_type", "type"), kinds, "default")
    numbers = {} if scaling == "default" else {"factor": rope.number("factor")}
    if scaling in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        numbers[key] = config.count(key, rope.count(key))
    if scaling == "llama3":
        numbers |= {key: rope.number(key) for key in ("low_freq_factor", "high_freq_factor")}
    if scaling == "yarn":
        numbers |= _yarn(rope)
    interleaved = family in ("ernie4_5", "deepseek_v2") or config.flag("rope_interleave")
    theta = rope.number("rope_theta", config.number("rope_theta"))
    return Rope(theta, interleaved, scaling, numbers)


def _sliding_layers(config: Settings, family: str, layers: int) -> tuple[int, ...]:
    if not config.has("sliding_window"):
        return ()
    if kinds := config.get("layer_types"):
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    first = config.count("max_window_layers", least=0) if family in ("qwen2", "qwen3") else 0
    return tuple(range(first, layers))


def _experts(config: Settings, family: str, layers: int) -> Experts | None:
    first = config.count("first_k_dense_replace", 0, 0)
    step = config.count("decoder_sparse_step", 1)
    dense = {*range(min(first, layers)), *config.counts("mlp_only_layers")}
    sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
    if not config.has("num_experts_per_tok") or not sparse:
        return None
    is_v3 = family == "deepseek_v3"
    width = config.count(("moe_intermediate_size", "intermediate_size"))
    shared_width = width * config.count("n_shared_experts", 0, 0)
    groups, kept = config.count("n_group", 1), config.count("topk_group", 1)
    if kept >= groups:
        groups = kept = 1
    return Experts(
        layers=sparse,
        count=config.count(("num_experts", "num_local_experts", "n_routed_experts")),
        top_k=config.count("num_experts_per_tok"),
        width=width,
        shared_width=config.count("shared_expert_intermediate_size", shared_width, 0),
        gates_shared=family == "qwen2_moe",
        scoring="sigmoid" if is_v3 else "softmax",
        renormalizes=family == "mixtral" or config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1),
        correction_bias=is_v3,
        groups=groups,
        kept_groups=kept,
        scores_summed_in_group=2 if is_v3 and groups > 1 else 1,
        aux_loss=config.number(("router_aux_loss_coef", "aux_loss_alpha")),
    )


def _latent(config: Settings) -> Mla:
    for key in ("attention_bias", "mlp_bias"):
        if config.flag(key):
            raise config.wrong(key, "false, since Megatron's latent attention has no such bias")
    sizes = {key: config.count(key) for key in MLA_SIZES}
    return Mla(config.get("q_lora_rank"), **sizes, epsilon=1e-6)  # no key sets the epsilon


def _architecture(config: Settings, family: str) -> Architecture:
    for key, needed in (("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False)):
        if config.flag(key, needed) != needed:
            raise config.wrong(key, f"{str(needed).lower()} for Megatron")
    is_gpt2 = family == "gpt2"
    layers, hidden, heads, positions = (
        config.count(KEYS[name]) for name in ("layers", "hidden", "heads", "max_positions")
    )
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads != 0:
        raise config.wrong("num_key_value_heads", f"a divisor of the {heads} heads")
    latent = _latent(config) if config.has("kv_lora_rank") else None
    experts = _experts(config, family, layers)
    intermediate = config.count(KEYS["intermediate"])
    activation = config.text(KEYS["activation"])
    attention_bias = is_gpt2 or config.flag(("attention_bias", "use_bias"))
    sliding_layers = _sliding_layers(config, family, layers)
    return Architecture(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=0 if latent else config.count("head_dim", hidden // heads),
        intermediate=0 if experts and len(experts.layers) == layers else intermediate,
        vocabulary=config.count("vocab_size"),
        tied=config.flag("tie_word_embeddings"),
        norm="LayerNorm" if is_gpt2 else "RMSNorm",
        epsilon=config.number(KEYS["epsilon"]),
        activation=_SYNONYMS.get(activation, activation),
        gated=not is_gpt2,
        qkv_bias=attention_bias or family == "qwen2" or config.flag("qkv_bias"),
        output_bias=attention_bias,
        mlp_bias=is_gpt2 or config.flag(("mlp_bias", "use_bias")),
        rope=_rope(config, family) if config.has("rope_theta") else None,
        learned_positions=positions if is_gpt2 else 0,
        qk_norm=family.startswith(("qwen3", "deepseek")),
        window=config.count("sliding_window") if sliding_layers else 0,
        sliding_layers=sliding_layers,
        latent=latent,
        experts=experts,
        mtp_layers=config.count(("num_nextn_predict_layers", "num_mtp_layers"), 0, 0),
        max_positions=positions,
        init_std=config.number("initializer_range"),
        attention_dropout=config.number(KEYS["attention_dropout"]),
        hidden_dropout=config.number("resid_pdrop", 0),
    )


def read_config(values: Values, complete: Values, source: str) -> Config:
    config = Settings(complete, source)
    if (family := config.text("model_type")) not in FAMILIES:
        raise config.wrong("model_type", f"one that lfc converts: {', '.join(FAMILIES)}")
    return Config(source, values, family, _architecture(config, family))


def _rope_keys(rope: Rope) -> Values:
    """Under the older keys, since an older reader would pass over `rope_parameters`."""
    numbers = dict(rope.numbers)
    if rope.scaling == "yarn" and not numbers["mscale_all_dim"]:
        del numbers["mscale"], numbers["mscale_all_dim"]
    scaling = {"rope_scaling": {"rope_type": rope.scaling, **numbers}} if numbers else {}
    return {"rope_theta": rope.theta} | scaling


def _window_keys(model: Architecture, family: str) -> Values:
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


def _expert_keys(model: Architecture, experts: Experts, family: str) -> Values:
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


def _own_keys(model: Architecture, family: str) -> Values:
    if family == "gpt2":
        return dict.fromkeys(("embd_pdrop", "resid_pdrop"), model.hidden_dropout)
    biases: dict[str, Values] = {
        "llama": {"attention_bias": model.output_bias, "mlp_bias": model.mlp_bias},
        "qwen3": {"attention_bias": model.output_bias},
        "qwen3_moe": {"attention_bias": model.output_bias},
        "qwen2_moe": {"qkv_bias": model.qkv_bias},
        "ernie4_5": {"use_bias": model.mlp_bias},
    }
    config: Values = {
        "num_key_value_heads": model.kv_heads,
        "intermediate_size": model.intermediate or (model.experts and model.experts.width),
        **biases.get(family, {}),
        **_window_keys(model, family),
        **(_rope_keys(model.rope) if model.rope else {}),
    }
    if model.latent:
        config |= {key: getattr(model.latent, key) for key in ("q_lora_rank", *MLA_SIZES)}
    else:
        config["head_dim"] = model.head_dim
    if model.experts or model.latent:
        config |= _expert_keys(model, model.experts or Experts((), 1, 1, 1), family)
    return config


def _config(model: Architecture, family: str) -> Values:
    return {
        "model_type": family,
        "architectures": [FAMILIES[family]],
        **{keys[family == "gpt2"]: getattr(model, name) for name, keys in KEYS.items()},
        **_own_keys(model, family),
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
    found = [list(differences(model, "Megatron", each.model, each.family)) for each in configs]
    return min(zip(configs, found, strict=True), key=lambda pair: len(pair[1]))
