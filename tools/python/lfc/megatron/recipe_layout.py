"""The recipe's keys for ranks and memory, from Megatron's flags."""

import math
import re
from itertools import accumulate, pairwise

from lfc.megatron.architecture import MOST_LAYERS
from lfc.megatron.flags import Flags, Keys

_CONTEXT_MODES = {
    "megatron_cp_algo": "ring",
    "p2p": "ring",
    "ulysses_cp_algo": "ulysses",
    "a2a": "ulysses",
}
_ZERO_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


def _sizes_in_layout(flags: Flags) -> list[int]:
    """Of a text such as `Et*3|(tt|)*29,m|L`, where `t` is a layer and `|` ends a stage."""
    key = "pipeline_model_parallel_layout"
    text = flags.text(key).replace(",", "")
    for repeated in (r"\(([^()]+)\)\*(\d{1,3})", r"(.)\*(\d{1,3})"):
        text = re.sub(repeated, lambda match: match[1] * int(match[2]), text)
    if not re.fullmatch(r"[EtmL|]+", text):
        raise flags.wrong(key, "made of E, t, m, L and |")
    return [stage.count("t") for stage in text.split("|")]


def _count_chunks(flags: Flags, pp: int, slots: int) -> int:
    if flags.get("schedules_method") == "dualpipev":
        return 2
    if flags.has("num_layers_per_virtual_pipeline_stage"):
        return max(1, slots // pp // flags.count("num_layers_per_virtual_pipeline_stage"))
    return flags.count("num_virtual_stages_per_pipeline_rank", 1, most=MOST_LAYERS)


def _slots_of_stages(flags: Flags, pp: int) -> list[int]:
    if flags.has("pipeline_model_parallel_layout"):
        return _sizes_in_layout(flags)
    if flags.has("num_layer_list") and not flags.has("noop_layers"):
        return flags.counts("num_layer_list")
    slots = flags.count("num_layers")
    ends = [flags.switch(f"account_for_{end}_in_pipeline_split") for end in ("embedding", "loss")]
    chunks = _count_chunks(flags, pp, slots + sum(ends))
    own = {
        rank: flags.count(key, least=0)
        for rank, end in ((0, "first"), (pp - 1, "last"))
        if flags.has(key := f"decoder_{end}_pipeline_num_layers")
    }
    usual = (slots + sum(ends) - sum(own.values())) // max(1, pp - len(own))
    sizes = [own.get(rank, usual) // chunks for rank in range(pp)] * chunks
    sizes[0] -= ends[0]
    sizes[-1] -= ends[1]
    return sizes


def _pipeline(flags: Flags, pp: int, has_mtp: bool) -> Keys:
    slots, real = _slots_of_stages(flags, pp), flags.real_layers()
    chunks = len(slots) // pp
    if pp == 1:
        return {}
    keys: Keys = {}
    if flags.get("schedules_method") == "dualpipev":
        keys["schedule"] = "dualpipev"
    elif chunks > 1:
        keys |= {"schedule": "interleaved", "chunks": chunks}
    edges = pairwise([0, *accumulate(slots)])
    layers = [sum(start <= slot < end for slot in real) for start, end in edges]
    if sum(slots) != flags.count("num_layers") or len(slots) % pp != 0:
        flags.notes.append("the flags' stages do not add up to the layers, so lfc balances them")
        return keys
    layers[-1] += has_mtp
    return keys | {"layers": layers}


def _context(flags: Flags, cp: int) -> Keys:
    key = flags.key_of(("context_parallel_algo", "cp_comm_type"))
    mode, window = _CONTEXT_MODES.get(str(flags.get(key, "p2p"))), flags.count("cp_window_size", 1)
    if cp == 1:
        return {}
    if not mode:
        flags.decline(key, "lfc has ring and ulysses, and takes ring")
    return {"cp_mode": mode or "ring"} | ({"cp_window": window} if window > 1 else {})


def _zero(flags: Flags) -> int:
    is_sharded = flags.switch("use_distributed_optimizer")
    if flags.switch("use_megatron_fsdp"):
        key = "data_parallel_sharding_strategy"
        return _ZERO_STAGES[flags.choice(key, _ZERO_STAGES, "optim_grads_params")]
    return 3 if flags.switch("use_torch_fsdp2") else int(is_sharded)


def _data_parallel_size(flags: Flags, ranks: int | None, degrees: Keys) -> int:
    each = degrees["tp"] * degrees["cp"]
    least = degrees["ep"] // math.gcd(degrees["ep"], each)
    if ranks and ranks % (each * degrees["pp"] * least) == 0:
        return int(ranks // (each * degrees["pp"]))
    reason = f"its {ranks} ranks do not fit its layout" if ranks else "it does not count its ranks"
    flags.notes.append(f"parallel.dp is the least that works, {least}, since {reason}")
    return int(least)


def parallel_keys(flags: Flags, ranks: int | None, has_mtp: bool) -> Keys:
    names = {"tp": "tensor_model", "pp": "pipeline_model", "cp": "context", "ep": "expert_model"}
    degrees = {k: flags.count(f"{v}_parallel_size", 1, most=MOST_LAYERS) for k, v in names.items()}
    tp, ep = degrees["tp"], degrees["ep"]
    if flags.switch("moe_tp_extend_ep"):
        degrees["ep"] = ep = ep * tp
    expert_tp = tp // math.gcd(tp, ep)
    if expert_tp != flags.count("expert_tensor_parallel_size", expert_tp):
        flags.decline("expert_tensor_parallel_size", f"lfc shards an expert {expert_tp} ways here")
    degrees = {"dp": _data_parallel_size(flags, ranks, degrees)} | degrees
    keys: Keys = {key: degree for key, degree in degrees.items() if degree > 1}
    keys["zero"] = _zero(flags)
    if not flags.switch("sequence_parallel") and tp > 1:
        keys["sequence"] = False
    if flags.switch("tp_2d") and flags.get("tp_x"):
        keys["tp_y"] = flags.count("tp_y", 1)
        keys.pop("sequence", None)
    if tp > 1 and flags.switch("use_ascend_coc") and flags.count("coc_parallel_num", 1) > 1:
        keys["tp_slices"] = flags.count("coc_parallel_num")
    return keys | _pipeline(flags, degrees["pp"], has_mtp) | _context(flags, degrees["cp"])


def memory_keys(flags: Flags) -> Keys:
    default = "selective" if flags.switch("recompute_activations") else "none"
    recompute = flags.choice("recompute_granularity", ("none", "selective", "full"), default)
    if flags.get("recompute_method") == "block":
        flags.decline("recompute_method", "`recompute: auto` chooses the layers by memory_limit")
    elif flags.values.get("recompute_num_layers") == 1:
        flags.get("recompute_num_layers")
    offloaded = {
        "optimizer": ("swap_optimizer", "optimizer_cpu_offload"),
        "activations": ("swap_attention", "fine_grained_activation_offloading"),
    }
    offload = [what for what, keys in offloaded.items() if flags.switch(keys)]
    return {"recompute": recompute} | ({"offload": offload} if offload else {})
