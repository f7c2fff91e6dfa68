"""From a config.json to an `Architecture`.

No family's defaults are here. The compiler completes a config: it gives each key that the family
reads with the value that it took, and no other key. So a key that is absent is a feature that the
family lacks.
"""

import math
from dataclasses import dataclass
from typing import Any

from lfc.megatron.architecture import Architecture, Experts, Mla, Rope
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


@dataclass(frozen=True)
class Config:
    source: str
    values: dict[str, Any]  # as its file has them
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
    key = config.either("rope_scaling", "rope_parameters")
    rope = Settings(config.get(key, {}), f"{config.source}, {key}")
    kinds = ("default", "linear", "llama3", "yarn")
    scaling = rope.choice(rope.either("rope_type", "type"), kinds, "default")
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
    first, step = (
        config.count("first_k_dense_replace", 0, 0),
        config.count("decoder_sparse_step", 1),
    )
    dense = {*range(min(first, layers)), *config.counts("mlp_only_layers")}
    sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
    if not config.has("num_experts_per_tok") or not sparse:
        return None
    is_v3 = family == "deepseek_v3"
    width = config.count(config.either("moe_intermediate_size", "intermediate_size"))
    shared_width = width * config.count("n_shared_experts", 0, 0)
    groups, kept = config.count("n_group", 1), config.count("topk_group", 1)
    if kept >= groups:
        groups = kept = 1
    return Experts(
        layers=sparse,
        count=config.count(config.either("num_experts", "num_local_experts", "n_routed_experts")),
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
        aux_loss=config.number(config.either("router_aux_loss_coef", "aux_loss_alpha")),
    )


def _latent(config: Settings) -> Mla:
    for key in ("attention_bias", "mlp_bias"):
        if config.flag(key):
            raise config.wrong(key, "false, since Megatron's latent attention has no such bias")
    return Mla(
        q_lora_rank=config.get("q_lora_rank"),
        kv_lora_rank=config.count("kv_lora_rank"),
        qk_nope_head_dim=config.count("qk_nope_head_dim"),
        qk_rope_head_dim=config.count("qk_rope_head_dim"),
        v_head_dim=config.count("v_head_dim"),
        epsilon=1e-6,  # no key sets it
    )


def _architecture(config: Settings, family: str) -> Architecture:
    for key, needed in (("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False)):
        if config.flag(key, needed) != needed:
            raise config.wrong(key, f"{str(needed).lower()} for Megatron")
    is_gpt2 = family == "gpt2"
    layers = config.count(config.either("num_hidden_layers", "n_layer"))
    hidden = config.count(config.either("hidden_size", "n_embd"))
    heads = config.count(config.either("num_attention_heads", "n_head"))
    positions = config.count(config.either("max_position_embeddings", "n_positions"))
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads != 0:
        raise config.wrong("num_key_value_heads", f"a divisor of the {heads} heads")
    latent = _latent(config) if config.has("kv_lora_rank") else None
    experts = _experts(config, family, layers)
    intermediate = config.count(config.either("intermediate_size", "n_inner"))
    activation = config.text(config.either("hidden_act", "activation_function"))
    attention_bias = is_gpt2 or config.flag(config.either("attention_bias", "use_bias"))
    sliding_layers = _sliding_layers(config, family, layers)
    mtp_key = config.either("num_nextn_predict_layers", "num_mtp_layers")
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
        epsilon=config.number(config.either("rms_norm_eps", "layer_norm_epsilon")),
        activation=_SYNONYMS.get(activation, activation),
        gated=not is_gpt2,
        qkv_bias=attention_bias or family == "qwen2" or config.flag("qkv_bias"),
        output_bias=attention_bias,
        mlp_bias=is_gpt2 or config.flag(config.either("mlp_bias", "use_bias")),
        rope=_rope(config, family) if config.has("rope_theta") else None,
        learned_positions=positions if is_gpt2 else 0,
        qk_norm=family.startswith(("qwen3", "deepseek")),
        window=config.count("sliding_window") if sliding_layers else 0,
        sliding_layers=sliding_layers,
        latent=latent,
        experts=experts,
        mtp_layers=config.count(mtp_key, 0, 0),
        max_positions=positions,
        init_std=config.number("initializer_range"),
        attention_dropout=config.number(config.either("attention_dropout", "attn_pdrop")),
        hidden_dropout=config.number("resid_pdrop", 0),
    )


def read_config(values: dict[str, Any], complete: dict[str, Any], source: str) -> Config:
    config = Settings(complete, source)
    if (family := config.text("model_type")) not in FAMILIES:
        raise config.wrong("model_type", f"one that lfc converts: {', '.join(FAMILIES)}")
    return Config(source, values, family, _architecture(config, family))
