"""From Megatron's or MindSpeed's arguments to an `Architecture`. The defaults are Megatron's."""

import ast

from lfc import InputError
from lfc.megatron.architecture import (
    MOST_EXPERTS,
    MOST_LAYERS,
    Architecture,
    Experts,
    Mla,
    Rope,
    differences,
)
from lfc.megatron.settings import Settings, Values

# Arguments that change what a model computes in a way that no `Architecture` says. Those that add
# tensors show in a checkpoint, but not in a script.
_SWITCHES = """
    activation_func_clamp_value add_dense_bias add_output_layer_bias
    apply_residual_connection_post_layernorm attention_output_gate dim_model_base enable_dsa_indexer
    enable_mhc enable_mla_scale_kv_lora enable_mla_scale_q_lora experimental_attention_variant
    full_attention_interval geglu gelu_tanh glu_linear_offset heterogeneous_layers_config_path
    hybrid_layer_pattern hybrid_override_pattern input_embeds_norm interleave_sliding_window
    moe_apply_probs_on_input moe_latent_size no_post_layer_norm no_rope_freq num_zero_experts
    output_logit_softcapping output_multiplier_scale post_norm qk_l2_norm query_pre_attn_scalar
    quick_geglu scale_depth scale_emb softmax_scale use_glm_rope use_mup
""".split()  # noqa: SIM905
_NEUTRAL: Values = {  # the value of each that changes nothing
    "rotary_percent": 1,
    "partial_rotary_factor": 1,
    "softmax_type": "vanilla",
    "embedding_multiplier_scale": 1,
    "cla_share_factor": 1,
    **dict.fromkeys(_SWITCHES, False),
}
_WAY_OUT = (
    "; to accept the difference, name a config with --model and add --allow-mismatch. If "
    "docs/megatron.md does not list its family, write the recipe by hand"
)
_KNOWN_SPECS = ("deepseek_spec", "qwen2_moe_spec", "qwen3_spec", "gpt_layer_specs")
_EARLY_SOFTMAX = ("softmax_topk", "group_limited_greedy", "pai_megatron_aux_loss")
_RENORMALIZING = ("aux_loss", "softmax_topk", "group_limited_greedy")  # under --norm-topk-prob
_BALANCING = ("none", "aux_loss", "seq_aux_loss", "global_aux_loss", *_EARLY_SOFTMAX)


class Arguments(Settings):
    def spelled(self, key: str) -> str:
        return "--" + key.replace("_", "-")

    def unmatched(self, key: str) -> InputError:
        value = "" if self.values[key] is True else f" as {self.found(key)}"
        return InputError(
            f"{self.source} has {self.spelled(key)}{value}, which none of the families that lfc "
            f"converts has{_WAY_OUT}"
        )

    def real_layers(self) -> list[int]:
        """MindSpeed counts slots that compute nothing among the layers."""
        slots, empty = self.count("num_layers", most=MOST_LAYERS), self.counts("noop_layers")
        if not (layers := [slot for slot in range(slots) if slot not in empty]):
            raise self.wrong("noop_layers", "fewer than all of the layers")
        return layers

    def balancing(self) -> list[str]:
        kinds = self.get("moe_router_load_balancing_type", "aux_loss")
        kinds = kinds if isinstance(kinds, list) else [kinds]
        if any(kind not in _BALANCING for kind in kinds):
            raise self.unmatched("moe_router_load_balancing_type")
        return list(kinds)

    def aux_loss(self) -> float:
        given = self.get("moe_aux_loss_coeff", 0)
        if not self.flag("seq_aux") and self.balancing() == ["none"]:
            return 0
        if isinstance(given, list) and all(isinstance(each, int | float) for each in given):
            return float(sum(given))
        return self.number("moe_aux_loss_coeff", 0)

    def norms_lack_one(self) -> bool:
        """Whether each norm stores its scale less 1."""
        keys = ("apply_layernorm_1p", "layernorm_zero_centered_gamma", "add_rmsnorm_offset")
        return any(map(self.flag, keys))


def _evaluate_list(node: ast.expr) -> list[int] | int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.List(elements):
            return [ast.literal_eval(element) for element in elements]
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            match _evaluate_list(left), operator, _evaluate_list(right):
                case list(first), ast.Add(), list(second):
                    return first + second
                case (list(items), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(items)):
                    return (items * min(times, MOST_LAYERS + 1))[: MOST_LAYERS + 1]
    raise ValueError


def _pattern(arguments: Arguments, key: str) -> list[int] | int:
    """A period, or a 0 or 1 for each layer, which a flag writes as `[0]*3+[1]*58`."""
    value, slots = arguments.get(key, 1), arguments.count("num_layers")
    try:
        pattern = _evaluate_list(ast.parse(str(value), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        pattern = 0
    if pattern == 0 or (isinstance(pattern, list) and len(pattern) != slots):
        raise arguments.wrong(key, f"a period, or a list with a 0 or 1 for each of {slots} layers")
    return pattern


def _sparse_layers(arguments: Arguments) -> tuple[int, ...]:
    # MindSpeed's scripts write -1 for a setting that they do not use.
    pattern = 1 if arguments.get("moe_layer_freq") == -1 else _pattern(arguments, "moe_layer_freq")
    first = arguments.count("first_k_dense_replace", 0, -1)
    return tuple(
        layer
        for layer, slot in enumerate(arguments.real_layers())
        if slot >= first and (pattern[slot] if isinstance(pattern, list) else slot % pattern == 0)
    )


def _expert_groups(arguments: Arguments, balancing: str, top_k: int) -> tuple[int, int, int]:
    """The groups, those that are kept, and the scores that are summed to rank a group."""
    by_best = balancing == "group_limited_greedy"
    if balancing in _EARLY_SOFTMAX and not by_best:
        return 1, 1, 1
    ranks = arguments.count("expert_model_parallel_size", 1) if by_best else 1
    groups = arguments.count(("moe_router_num_groups", "n_group"), ranks)
    kept = arguments.count(("moe_router_group_topk", "topk_group"), groups)
    return (groups, kept, 1 if by_best else top_k // kept) if kept < groups else (1, 1, 1)


def _experts(arguments: Arguments, intermediate: int) -> Experts | None:
    if not arguments.get("num_experts") or not (layers := _sparse_layers(arguments)):
        return None
    width = arguments.count(("moe_intermediate_size", "moe_ffn_hidden_size"), intermediate)
    shared_width = width * arguments.count("n_shared_experts", 0, 0)
    shared_width = arguments.count("moe_shared_expert_intermediate_size", shared_width, 0)
    gates = [arguments.flag(key) for key in ("moe_shared_expert_gate", "shared_expert_gate")]
    top_k, balancing = arguments.count("moe_router_topk", 2), arguments.balancing()[0]
    scoring = arguments.choice("moe_router_score_function", ("softmax", "sigmoid"), "softmax")
    is_early = arguments.flag("moe_router_pre_softmax") or balancing in _EARLY_SOFTMAX
    divides = arguments.flag("norm_topk_prob") and balancing in _RENORMALIZING
    scale = arguments.number(("moe_router_topk_scaling_factor", "routed_scaling_factor"), 1)
    if balancing in _EARLY_SOFTMAX and (balancing != "group_limited_greedy" or divides):
        scale = 1
    groups, kept, summed = _expert_groups(arguments, balancing, top_k)
    return Experts(
        layers=layers,
        count=arguments.count("num_experts", most=MOST_EXPERTS),
        top_k=top_k,
        width=width,
        shared_width=shared_width,
        gates_shared=shared_width > 0 and any(gates),
        scoring=scoring,
        renormalizes=top_k > 1 if scoring == "sigmoid" else divides or not is_early,
        scale=scale or 1,
        correction_bias=arguments.flag("moe_router_enable_expert_bias"),
        groups=groups,
        kept_groups=kept,
        scores_summed_in_group=summed,
        aux_loss=arguments.aux_loss(),
    )


def _latent(arguments: Arguments, epsilon: float) -> Mla | None:
    if not any(map(arguments.flag, ("multi_latent_attention", "multi_head_latent_attention"))):
        return None
    return Mla(
        q_lora_rank=arguments.count("q_lora_rank") if arguments.get("q_lora_rank") else None,
        kv_lora_rank=arguments.count("kv_lora_rank", 32),
        qk_nope_head_dim=arguments.count(("qk_nope_head_dim", "qk_head_dim"), 128),
        qk_rope_head_dim=arguments.count(("qk_rope_head_dim", "qk_pos_emb_head_dim"), 64),
        v_head_dim=arguments.count("v_head_dim", 128),
        epsilon=epsilon,
    )


def _yarn(arguments: Arguments, factor: float, prefix: str) -> dict[str, float]:
    """MindSpeed's names have a prefix."""
    key = "original_max_position_embeddings"
    return {
        "factor": factor,
        key: arguments.count(prefix + key, 4096),
        "beta_fast": arguments.number((prefix + "beta_fast", "beta_fast"), 32),
        "beta_slow": arguments.number((prefix + "beta_slow", "beta_slow"), 1),
        "mscale": arguments.number(prefix + "mscale", 1),
        "mscale_all_dim": arguments.number(prefix + "mscale_all_dim", 0),
    }


def _scaling(arguments: Arguments, is_latent: bool) -> tuple[str, dict[str, float]]:
    kind = arguments.get("rope_scaling_type")
    if kind == "yarn":
        return kind, _yarn(arguments, arguments.number("rope_scaling_factor"), "rope_scaling_")
    if kind == "llama3" or arguments.flag("use_rope_scaling"):
        key = "original_max_position_embeddings"
        return "llama3", {
            "factor": arguments.number("rope_scaling_factor", 8),
            key: arguments.count(key) if kind else 8192,
            "low_freq_factor": arguments.number("low_freq_factor") if kind else 1,
            "high_freq_factor": arguments.number("high_freq_factor") if kind else 4,
        }
    if kind:
        raise arguments.unmatched("rope_scaling_type")
    if is_latent:
        is_yarn = arguments.text("rope_type", "yarn") == "yarn"
        factor = arguments.number("rotary_scaling_factor", 1)
        if is_yarn and factor != 1:
            return "yarn", _yarn(arguments, factor, "")
        if factor > 1 and arguments.number("mscale_all_dim", 0):  # sharpens scores without YaRN
            raise arguments.unmatched("rotary_scaling_factor")
    elif arguments.has("rotary_seq_len_interpolation_factor"):
        return "linear", {"factor": arguments.number("rotary_seq_len_interpolation_factor")}
    return "default", {}


def _rope(arguments: Arguments, is_latent: bool) -> Rope | None:
    kind = arguments.get("position_embedding_type", "learned_absolute")
    if not (arguments.flag("use_rotary_position_embeddings") or kind == "rope" or is_latent):
        if kind != "learned_absolute":
            raise arguments.unmatched("position_embedding_type")
        return None
    interleaved = arguments.flag("rotary_interleaved") or is_latent
    return Rope(arguments.number("rotary_base", 1e4), interleaved, *_scaling(arguments, is_latent))


def _window(arguments: Arguments) -> tuple[int, tuple[int, ...]]:
    slots = arguments.real_layers()
    if arguments.has("sliding_window"):
        return arguments.count("sliding_window"), tuple(range(len(slots)))
    if not (reach := arguments.counts("window_size")):
        return 0, ()
    if reach[1:] != [0]:
        raise arguments.unmatched("window_size")
    key = "window_attn_skip_freq"
    pattern = _pattern(arguments, key) if arguments.has(key) else MOST_LAYERS + 1
    layers = tuple(
        layer
        for layer, slot in enumerate(slots)
        if (pattern[slot] if isinstance(pattern, list) else (slot + 1) % pattern)
    )
    return (reach[0] + 1 if layers else 0), layers


def _activation(arguments: Arguments) -> str:
    if arguments.flag("swiglu"):
        return "silu"
    if arguments.flag("squared_relu"):
        return "relu2"
    is_tanh = arguments.flag("bias_gelu_fusion", True) or arguments.flag("openai_gelu")
    return "gelu_new" if is_tanh else "gelu"


def read_arguments(arguments: Arguments, vocabulary: int) -> Architecture:
    """The size of the vocabulary is seldom among them."""
    for key, neutral in _NEUTRAL.items():
        if (arguments.get(key) or neutral) != neutral:
            raise arguments.unmatched(key)
    if (spec := arguments.get("spec")) and not any(known in str(spec) for known in _KNOWN_SPECS):
        raise arguments.unmatched("spec")
    layers = len(arguments.real_layers())
    hidden, heads = arguments.count("hidden_size"), arguments.count("num_attention_heads")
    epsilon = arguments.number(("norm_epsilon", "layernorm_epsilon"), 1e-5)
    gated, latent = arguments.flag("swiglu"), _latent(arguments, epsilon)
    usual = hidden * 8 // 3 // 64 * 64 if gated else 4 * hidden
    intermediate = arguments.count("ffn_hidden_size", usual)
    experts = _experts(arguments, intermediate)
    is_gqa = not latent and arguments.flag("group_query_attention")
    rope = _rope(arguments, latent is not None)
    max_positions = arguments.count("max_position_embeddings")
    biased = arguments.flag("add_bias_linear", True)
    window, sliding_layers = _window(arguments)
    return Architecture(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=arguments.count("num_query_groups", 1) if is_gqa else heads,
        head_dim=0 if latent else arguments.count("kv_channels", hidden // heads),
        intermediate=0 if experts and len(experts.layers) == layers else intermediate,
        vocabulary=vocabulary,
        tied=not arguments.flag("untie_embeddings_and_output_weights"),
        norm=arguments.choice("normalization", ("LayerNorm", "RMSNorm"), "LayerNorm"),
        epsilon=epsilon,
        activation=_activation(arguments),
        gated=gated,
        qkv_bias=arguments.flag("add_qkv_bias") or biased,
        output_bias=biased,
        mlp_bias=biased,
        rope=rope,
        learned_positions=0 if rope else max_positions,
        qk_norm=arguments.flag("qk_layernorm"),
        window=window,
        sliding_layers=sliding_layers,
        latent=latent,
        experts=experts,
        mtp_layers=arguments.count("mtp_num_layers", 0, 0),
        max_positions=max_positions,
        init_std=arguments.number("init_method_std", 0.02),
        attention_dropout=arguments.number("attention_dropout", 0.1),
        hidden_dropout=arguments.number("hidden_dropout", 0.1),
    )


def mismatches(arguments: Arguments, model: Architecture, config_name: str) -> list[str]:
    try:
        described = read_arguments(arguments, model.vocabulary)
    except InputError as error:
        return [str(error).removesuffix(_WAY_OUT)]
    return list(differences(model, config_name, described, arguments.source))
