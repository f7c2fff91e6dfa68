"""The kit's steps, the most important first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kit import Record, steps

# What a first run on a GPU is likeliest to break on, and what most runs need. The other checks
# follow these.
FIRST = [
    *["kernels", "products", "products-bf16", "attention", "training"],
    *["kernels-bf16", "tensor-cores-packed", "tensor-cores-experts", "tensor-cores-dropout"],
    *["warm-cache", "deterministic"],
    *["experts", "experts-uneven", "products-fp8", "products-fp8-blocks"],
    *["attention-packed", "attention-samples", "lora", "dpo", "attention-dropout"],
]
SANITIZED = [
    *["kernels", "training", "experts-uneven", "products-fp8-blocks"],
    *["attention-packed", "attention-dropout"],
    *["kernels-bf16", "tensor-cores-packed", "tensor-cores-experts", "tensor-cores-cache"],
]


@dataclass
class Step:
    name: str
    action: Callable[[steps.Place], Record]
    # It starts only if the slice has the first of these left, and is ended after the second.
    likely_seconds: int
    most_seconds: int


def checks_of(kit: Record, several_ranks: bool) -> list[Step]:
    chosen = [check for check in kit["checks"] if (check["ranks"] > 1) == several_ranks]
    chosen.sort(key=lambda check: [*FIRST, check["name"]].index(check["name"]))
    return [
        Step(f"check-{c['name']}", partial(steps.check, name=c["name"], ranks=c["ranks"]), 20, 200)
        for c in chosen
    ]


def plan_steps(kit: Record, peers: list[str]) -> list[Step]:
    runnable = {check["name"]: check["ranks"] for check in kit["checks"] if check["runs"]}
    plan = checks_of(kit, several_ranks=False)
    plan += [Step(name, partial(steps.sweep, name=name), 60, 400) for name in kit["sweeps"]]
    for tool in ["memcheck", "racecheck"]:
        plan += [
            Step(f"{tool}-{name}", partial(steps.sanitize, tool=tool, name=name), 30, 90)
            for name in SANITIZED
            if name in runnable
        ]
    if kit["fills"]:
        plan.append(Step("fill", partial(steps.fill, fills=kit["fills"]), 40, 180))

    plan += checks_of(kit, several_ranks=True)
    widest, count = max(runnable.items(), key=lambda item: item[1], default=("", 1))
    for how in ["killed", "error"] if count > 1 else []:
        action = partial(steps.fail_a_rank, name=widest, count=count, how=how)
        plan.append(Step(f"rank-{how}", action, 30, 120))

    benchmarks = sorted(kit["benchmarks"], key=lambda benchmark: not benchmark["is_tuning"])
    for benchmark in benchmarks:
        name = benchmark["name"]
        plan.append(Step(f"time-{name}", partial(steps.time_steps, benchmark=benchmark), 40, 180))
        plan.append(Step(f"profile-{name}", partial(steps.profile, name=name), 30, 180))
    for benchmark in benchmarks:
        action = partial(steps.compare, benchmark=benchmark, peers=peers)
        likely_seconds = 120 if benchmark["is_tuning"] else 200
        plan.append(Step(f"peers-{benchmark['name']}", action, likely_seconds, 480))
    return plan
