"""From a config.json to an `Architecture`. The defaults are transformers'."""

from dataclasses import replace

from lfc.megatron.architecture import (
    MOST_EXPERTS,
    MOST_LAYERS,
    Architecture,
    Experts,
    Latent,
    Rotary,
)
from lfc.megatron.settings import Settings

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
_SYNONYMS = {"swish": "silu", "gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new"}
_KV_HEADS = {"mistral": 8, "mixtral": 8, "ernie4_5": 2, "qwen2_moe": 16, "qwen3_moe": 4}


def _activation(config: Settings, key: str, default: str) -> str:
    name = config.text(key, default)
    return _SYNONYMS.get(name, name)


def _gpt2(config: Settings) -> Architecture:
    if not config.flag("scale_attn_weights", True):
        raise config.wrong("scale_attn_weights", "true for Megatron")
    if config.flag("scale_attn_by_inverse_layer_idx"):
        raise config.wrong("scale_attn_by_inverse_layer_idx", "false for Megatron")
    hidden = config.count(config.either("hidden_size", "n_embd"), 768)
    heads = config.count(config.either("num_attention_heads", "n_head"), 12)
    positions = config.count(config.either("max_position_embeddings", "n_positions"), 1024)
    return Architecture(
        layers=config.count(config.either("num_hidden_layers", "n_layer"), 12, most=MOST_LAYERS),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        intermediate=config.count("n_inner", 4 * hidden),
        vocabulary=config.count("vocab_size", 50257),
        tied=config.flag("tie_word_embeddings", True),
        norm="LayerNorm",
        epsilon=config.number("layer_norm_epsilon", 1e-5),
        activation=_activation(config, "activation_function", "gelu_new"),
        gated=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        rotary=None,
        learned_positions=positions,
        max_positions=positions,
        deviation=config.number("initializer_range", 0.02),
        attention_dropout=config.number("attn_pdrop", 0.1),
        hidden_dropout=config.number("resid_pdrop", 0.1),
    )


def _rotary(config: Settings, family: str, max_positions: int) -> Rotary:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(config.get(key, {}), dict):
        raise config.wrong(key, "an object")
    rope = Settings(config.get(key, {}), f"{config.source}, {key}")
    for level in (config, rope):
        if level.number("partial_rotary_factor", 1) != 1:
            raise level.wrong("partial_rotary_factor", "1")
    theta = config.number("rope_theta", {"mixtral": 1e6, "ernie4_5": 5e5}.get(family, 1e4))
    kinds = ("default", "linear", "llama3", "yarn")
    scaling = rope.choice(rope.either("rope_type", "type"), kinds, "default")

    numbers = {} if scaling == "default" else {"factor": rope.number("factor")}
    if scaling in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        numbers[key] = config.count(key, rope.count(key, max_positions))
    if scaling == "llama3":
        numbers |= {key: rope.number(key) for key in ("low_freq_factor", "high_freq_factor")}
    if scaling == "yarn":
        of_all = rope.number("mscale_all_dim", 0)
        numbers |= {
            "beta_fast": rope.number("beta_fast", 32),
            "beta_slow": rope.number("beta_slow", 1),
            "mscale": rope.number("mscale", 1) if of_all else 1,
            "mscale_all_dim": of_all,
        }
        if rope.has("attention_factor"):
            numbers["attention_factor"] = rope.number("attention_factor")
        if not rope.flag("truncate", True):
            numbers["truncate"] = False
    interleaved = family in ("ernie4_5", "deepseek_v2") or (
        family == "deepseek_v3" and bool(config.values.get("rope_interleave", True))
    )
    return Rotary(rope.number("rope_theta", theta), interleaved, scaling, numbers)


def _window(config: Settings, family: str, layers: int) -> tuple[int, tuple[int, ...]]:
    """Its size, and the layers that have it."""
    is_qwen = family.startswith("qwen")
    may_slide = config.flag("use_sliding_window") if is_qwen else family in ("mistral", "mixtral")
    default = None if family == "mixtral" or "sliding_window" in config.values else 4096
    if not may_slide or config.get("sliding_window", default) is None:
        return 0, ()
    if is_qwen and isinstance(kinds := config.get("layer_types"), list):
        sliding = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    else:
        has_first = family in ("qwen2", "qwen3")
        sliding = list(range(config.count("max_window_layers", 28, 0) if has_first else 0, layers))
    return (config.count("sliding_window", default) if sliding else 0), tuple(sliding)


def _deepseek_experts(config: Settings, experts: Experts, is_v3: bool) -> Experts:
    grouped = is_v3 or config.text("topk_method", "greedy") != "greedy"
    groups = config.count("n_group", 8 if is_v3 else 1) if grouped else 1
    kept = config.count("topk_group", 4 if is_v3 else 1) if grouped else 1
    if kept < groups:
        experts = replace(
            experts, groups=groups, kept_groups=kept, scores_summed_in_group=2 if is_v3 else 1
        )
    return replace(
        experts,
        layers=experts.layers[config.count("first_k_dense_replace", 3 if is_v3 else 0, 0) :],
        shared_width=experts.width * config.count("n_shared_experts", 1 if is_v3 else 2),
        scoring="sigmoid" if is_v3 else "softmax",
        renormalizes=is_v3 and bool(config.values.get("norm_topk_prob", True)),
        scale=config.number("routed_scaling_factor", 2.5 if is_v3 else 1),
        correction_bias=is_v3,
        balance_loss=config.number("aux_loss_alpha", 0),
    )


def _experts(config: Settings, family: str, layers: int) -> Experts | None:
    if family != "mixtral" and not family.endswith("_moe") and not family.startswith("deepseek"):
        return None
    count_key = config.either("num_experts", "num_local_experts", "n_routed_experts")
    experts = Experts(
        layers=tuple(range(layers)),
        count=config.count(count_key, most=MOST_EXPERTS),
        chosen=config.count("num_experts_per_tok"),
        width=config.count("intermediate_size" if family == "mixtral" else "moe_intermediate_size"),
        renormalizes=family == "mixtral" or config.flag("norm_topk_prob"),
        balance_loss=config.number("router_aux_loss_coef", 0.001),
    )
    if family.startswith("deepseek"):
        experts = _deepseek_experts(config, experts, family == "deepseek_v3")
    if family.startswith("qwen"):
        step, dense = config.count("decoder_sparse_step", 1), config.counts("mlp_only_layers")
        sparse = [layer for layer in range(step - 1, layers, step) if layer not in dense]
        experts = replace(experts, layers=tuple(sparse))
    if family == "qwen2_moe":
        width = config.count("shared_expert_intermediate_size", 5632)
        experts = replace(experts, shared_width=width, gates_shared=True)
    return experts if experts.layers else None


def _latent(config: Settings) -> Latent:
    has_rank = config.values.get("q_lora_rank", 1536) is not None
    return Latent(
        query_rank=config.count("q_lora_rank", 1536) if has_rank else None,
        rank=config.count("kv_lora_rank", 512),
        plain_size=config.count("qk_nope_head_dim", 128),
        rotated_size=config.count("qk_rope_head_dim", 64),
        value_size=config.count("v_head_dim", 128),
    )


def _biases(config: Settings, family: str) -> tuple[bool, bool, bool]:
    """Of Q, K and V; of attention's output; of the MLP."""
    if family in ("qwen2", "qwen2_moe"):
        return family == "qwen2" or config.flag("qkv_bias", True), False, False
    if family in ("mistral", "mixtral"):
        return False, False, False
    if family == "ernie4_5":
        return config.flag("use_bias"), config.flag("use_bias"), config.flag("use_bias")
    of_attention, of_mlp = config.flag("attention_bias"), config.flag("mlp_bias")
    if family.startswith("deepseek") and (of_attention or of_mlp):
        key = "attention_bias" if of_attention else "mlp_bias"
        raise config.wrong(key, "false, since Megatron's latent attention has no such bias")
    return of_attention, of_attention, family == "llama" and of_mlp


def read_family(config: Settings) -> str:
    if config.get("model_type") not in list(FAMILIES):
        raise config.wrong("model_type", f"one that lfc converts: {', '.join(FAMILIES)}")
    return config.text("model_type")


def read_config(config: Settings) -> Architecture:
    family = read_family(config)
    if family == "gpt2":
        return _gpt2(config)
    layers = config.count("num_hidden_layers", most=MOST_LAYERS)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    absent = {"num_key_value_heads", "head_dim"} - config.values.keys()
    kv_heads = _KV_HEADS.get(family, heads) if "num_key_value_heads" in absent else heads
    kv_heads = config.count("num_key_value_heads", kv_heads)
    if heads % kv_heads != 0:
        raise config.wrong("num_key_value_heads", f"a divisor of the {heads} heads")
    is_wide = family in ("qwen3", "ernie4_5") and "head_dim" in absent
    latent = _latent(config) if family.startswith("deepseek") else None
    experts = _experts(config, family, layers)
    is_all_sparse = experts is not None and len(experts.layers) == layers
    max_positions = config.count("max_position_embeddings", 2048)
    qkv_bias, output_bias, mlp_bias = _biases(config, family)
    window, sliding_layers = _window(config, family, layers)
    return Architecture(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=0 if latent else config.count("head_dim", 128 if is_wide else hidden // heads),
        intermediate=0 if is_all_sparse else config.count("intermediate_size"),
        vocabulary=config.count("vocab_size"),
        tied=config.flag("tie_word_embeddings", family == "ernie4_5"),
        norm="RMSNorm",
        epsilon=config.number("rms_norm_eps", 1e-5 if family in ("mixtral", "ernie4_5") else 1e-6),
        activation=_activation(config, "hidden_act", "silu"),
        gated=True,
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        mlp_bias=mlp_bias,
        rotary=_rotary(config, family, max_positions),
        qk_norm=family.startswith(("qwen3", "deepseek")),
        window=window,
        sliding_layers=sliding_layers,
        latent=latent,
        experts=experts,
        prediction_layers=(
            config.count("num_nextn_predict_layers", 1, 0) if family == "deepseek_v3" else 0
        ),
        max_positions=max_positions,
        deviation=config.number("initializer_range", 0.02),
        attention_dropout=config.number("attention_dropout", 0),
    )
