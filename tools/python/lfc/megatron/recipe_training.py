"""The recipe's keys for the objective and the optimizer, from Megatron's flags.

Where a flag is absent, Megatron's default is written out, since lfc's may be another.
"""

from lfc.megatron.architecture import Architecture
from lfc.megatron.flags import Flags, Keys

_TASKS = {"pretrain": "pretrain", "sft": "sft", "dpo": "dpo", "simpo": "dpo", "orm": "reward"}
_SCHEDULES = {"constant": "constant", "linear": "linear", "cosine": "cosine", "WSD": "wsd"}
_DECAY_SHAPES = {"linear": "linear", "cosine": "cosine", "minus_sqrt": "1-sqrt"}


def read_task(flags: Flags) -> str:
    is_tuning = flags.switch("sft") or flags.has("is_instruction_dataset")
    return _TASKS[flags.choice("stage", _TASKS, "sft" if is_tuning else "pretrain")]


def steps_of(flags: Flags, stem: str, batch: int) -> int | None:
    """A length that may be given in iterations or in samples."""
    if flags.has(f"{stem}_iters"):
        return flags.count(f"{stem}_iters", least=0)
    key = f"{stem}_samples"
    return flags.count(key, least=0) // batch if flags.has(key) else None


def _translated(flags: Flags, key: str, names: dict[str, str], default: str, nearest: str) -> str:
    name = flags.text(key, default)
    if name not in names:
        flags.mismatch(key, f"lfc lacks {name}, and has {', '.join(names)}; it takes {nearest}")
    return names.get(name, nearest)


def _schedule(flags: Flags, steps: int | None, batch: int) -> Keys:
    schedule = _translated(flags, "lr_decay_style", _SCHEDULES, "linear", "cosine")
    least, length = flags.number("min_lr", 0), steps_of(flags, "lr_decay", batch)
    warmup = steps_of(flags, "lr_warmup", batch) or 0
    if (total := length or steps) and flags.has("lr_warmup_fraction"):
        warmup = round(flags.number("lr_warmup_fraction") * total)
    keys: Keys = {"schedule": schedule, "warmup_steps": warmup}
    if schedule == "constant":
        return keys
    keys |= {"min_lr": least} | ({"schedule_steps": length} if length else {})
    if schedule == "wsd":
        keys["decay_steps"] = steps_of(flags, "lr_wsd_decay", batch) or "auto"
        shape = _translated(flags, "lr_wsd_decay_style", _DECAY_SHAPES, "exponential", "linear")
        keys["decay_shape"] = shape
    return keys


def optimizer_keys(flags: Flags, steps: int | None, batch: int) -> Keys:
    names = {"adam": "adamw", "muon": "muon", "dist_muon": "muon"}
    keys: Keys = {
        "name": _translated(flags, "optimizer", names, "adam", "adamw"),
        "lr": flags.number("lr") if flags.has("lr") else "auto",
        "betas": [flags.number("adam_beta1", 0.9), flags.number("adam_beta2", 0.999)],
        "eps": flags.number("adam_eps", 1e-8),
        "weight_decay": flags.number("weight_decay", 0.01),
        "clip_grad_norm": flags.number("clip_grad", 1),
    } | _schedule(flags, steps, batch)
    if keys["name"] == "muon":
        keys |= {
            "momentum": flags.number("muon_momentum", 0.9),
            "nesterov": flags.switch("muon_nesterov"),
            "ns_steps": flags.count("muon_num_ns_steps", 5),
            "ns_coefficients": flags.text("muon_coefficient_type", "quintic"),
            "scale": flags.text("muon_scale_mode", "spectral").replace("shape_scaling", "original"),
        }
    return keys


def precision_keys(flags: Flags) -> Keys:
    flags.decline("fp16", "lfc trains in bf16 instead")
    is_narrow = flags.switch(("bf16", "fp16"))
    if not flags.get("fp8_format"):
        return {"precision": "bf16" if is_narrow else "f32"}
    recipe = flags.text("fp8_recipe", "delayed")
    scaling = "tensor" if recipe in ("delayed", "tensorwise") else "block"
    flags.notes.append(
        f"FP8 has lfc's own types and a current scale for each {scaling}, where the script has "
        f"{flags.get('fp8_format')} and {recipe}"
    )
    return {"precision": "fp8", "fp8": {"scaling": scaling}}


def expert_keys(flags: Flags, model: Architecture, has_mtp: bool) -> Keys:
    if not model.experts:
        return {}
    keys: Keys = {"balance_loss": flags.aux_loss()}
    if keys["balance_loss"] and not {"none", "seq_aux_loss"} & {*flags.balancing()}:
        flags.notes.append("lfc computes the auxiliary loss per sequence, as seq_aux_loss does")
    if flags.has("moe_z_loss_coeff"):
        keys["z_loss"] = flags.number("moe_z_loss_coeff")
    if model.experts.correction_bias:
        keys["bias_update_rate"] = flags.number("moe_router_bias_update_rate", 1e-3)
    if flags.has("moe_expert_capacity_factor"):
        keys["capacity_factor"] = flags.number("moe_expert_capacity_factor")
        if flags.get("moe_token_drop_policy") != "position":
            flags.mismatch("moe_token_drop_policy", "lfc drops by position, not by probs")
    if has_mtp:
        keys["mtp_loss"] = flags.number("mtp_loss_scaling_factor", 0.1)
    return keys


def preference_keys(flags: Flags) -> Keys:
    if flags.get("stage") == "simpo":
        if flags.get("simpo_loss_type", "sigmoid") != "sigmoid":
            flags.mismatch("simpo_loss_type", "lfc's SimPO has the sigmoid loss")
        return {
            "loss": "simpo",
            "beta": flags.number("simpo_beta", 2.5),
            "margin": flags.number("gamma_beta_ratio", 1.4),
        }
    return {
        "loss": flags.choice("dpo_loss_type", ("sigmoid", "hinge", "ipo"), "sigmoid"),
        "beta": flags.number("dpo_beta", 0.1),
        "label_smoothing": flags.number("dpo_label_smoothing", 0),
        "sft_loss": flags.number("pref_ftx", 0),
    }


def _adapted_modules(model: Architecture, family: str) -> dict[str, list[str]]:
    qkv = ["q_proj", "k_proj", "v_proj"]
    if model.latent:
        qkv = ["q_a_proj" if model.latent.q_lora_rank else "q_proj", "kv_a_proj_with_mqa"]
    names = {
        "gpt2": (["c_attn"], ["attn.c_proj"], ["c_fc"], ["mlp.c_proj"]),
        "mixtral": (qkv, ["o_proj"], ["w1", "w3"], ["w2"]),
    }.get(family, (qkv, ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]))
    return dict(zip(("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"), names, strict=True))


def lora_keys(flags: Flags, model: Architecture, family: str) -> Keys:
    key, modules = "lora_target_modules", _adapted_modules(model, family)
    if not flags.get(key):
        return {}
    if unknown := [name for name in flags.words[key] if name not in modules]:
        flags.mismatch(key, f"lora.targets lacks {', '.join(unknown)}")
    keys: Keys = {
        "rank": flags.count("lora_r", 16),
        "alpha": flags.number("lora_alpha", 32),
        "targets": [target for name in flags.words[key] for target in modules.get(name, [])],
    }
    flags.notes.append("each matrix that Megatron fuses, such as Q, K and V, gets its own adapter")
    if flags.switch("qlora"):
        keys["base"] = "nf4"
    if flags.has("lu_lora_final_layer_index"):
        keys |= {
            "local_layers": flags.count("lu_lora_final_layer_index", least=0) + 1,
            "local_lr": flags.number("lu_lora_lr", 1.25e-6),
            "local_lr_ratio": flags.number("lu_lora_lr_ratio", 1),
        }
    return keys
