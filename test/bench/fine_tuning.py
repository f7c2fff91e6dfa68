#!/usr/bin/env python3
"""Times LoRA fine-tuning of a real model on real data, in lfc with its defaults and in TRL.

    fine_tuning.py sft alpaca.json
    fine_tuning.py dpo pairs.json --need 2.5
    fine_tuning.py grpo gsm8k.jsonl

These take a JSON array of Alpaca's records, one of ShareGPT's pairs, and lines with a `question`.

Both sides read the same file in the same order, and take the same steps. TRL is set up as an expert
would on a CPU: no padding, no gradient checkpointing, and for DPO a reference that is scored
beforehand. That scoring, loading and the first step are left out on both sides. Needs trl, peft and
datasets.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

BATCH = {"sft": 8, "dpo": 4, "grpo": 8}  # samples, pairs or completions a step
LENGTH = {"sft": 1024, "dpo": 2048, "grpo": 512}
NEW_TOKENS = 64
REWARD = """def digits(completions, **_):
    return [sum(map(str.isdigit, chat[0]["content"])) for chat in completions]
"""
Figures = dict[str, Any]


def rows_of(task: str, path: Path) -> list[dict[str, Any]]:
    def said(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    if task == "grpo":
        lines = path.read_text().splitlines()
        return [{"prompt": said("user", json.loads(line)["question"])} for line in lines]
    rows = json.loads(path.read_text())
    if task == "sft":
        return [
            {
                "prompt": said("user", f"{r['instruction']}\n{r['input']}".strip()),
                "completion": said("assistant", r["output"]),
            }
            for r in rows
        ]
    return [
        {"prompt": said("user", r["conversations"][0]["value"])}
        | {side: said("assistant", r[side]["value"]) for side in ("chosen", "rejected")}
        for r in rows
        if len(r["conversations"]) == 1 and len(json.dumps(r)) < 6000
    ]


def peak_gib(command: list[Any]) -> float:
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), stdout=sys.stderr).pid, 0)
    if status:
        raise SystemExit(f"{command[0]} ended with wait status {status}")
    return round(usage.ru_maxrss / 2**20, 2)


def time_lfc(args: argparse.Namespace, folder: Path) -> Figures:
    recipe = {
        "model": args.model,
        "task": args.task,
        "seq_length": LENGTH[args.task],
        "global_batch_size": BATCH[args.task],
        "steps": args.steps,
        "data": {"path": "rows.jsonl", "shuffle": False},
        "lora": {"rank": 16, "alpha": 32},
        "output": "out",
        "checkpoint": {"every": "never"},
    }
    if args.task == "grpo":
        recipe["grpo"] = {"rewards": ["reward.py:digits"], "max_tokens": NEW_TOKENS}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    peak = peak_gib([args.bin / "lfc", "train", folder / "recipe.yaml"])
    steps = [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
    return {
        "seconds": [s["seconds"] for s in steps],
        "first_loss": steps[0]["loss"],
        "peak_gib": peak,
    }


def time_trl(args: argparse.Namespace, folder: Path) -> Figures:
    peak = peak_gib(
        [
            sys.executable,
            __file__,
            args.task,
            args.data,
            "--model",
            args.model,
            "--steps",
            args.steps,
            "--run-trl",
            folder,
        ]
    )
    return json.loads((folder / "trl.json").read_text()) | {"peak_gib": peak}


def run_trl(args: argparse.Namespace, folder: Path) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    seconds: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.began)

    on_gpu, batch = torch.cuda.is_available(), BATCH[args.task]
    settings = {
        "output_dir": str(folder / "trl"),
        "max_steps": args.steps,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": batch,
        "gradient_checkpointing": False,
        "bf16": on_gpu,
        "use_cpu": not on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "model_init_kwargs": {"dtype": "bfloat16" if on_gpu else "float32"},
    }
    in_order = {"max_length": LENGTH[args.task], "train_sampling_strategy": "sequential"}
    common = {
        "model": args.model,
        "callbacks": [Clock()],
        "peft_config": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        "train_dataset": datasets.Dataset.from_json(
            str(folder / "rows.jsonl"), cache_dir=str(folder)
        ),
    }
    if args.task == "sft":
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings, **in_order), **common)
    elif args.task == "grpo":
        config = trl.GRPOConfig(**settings, max_completion_length=NEW_TOKENS, shuffle_dataset=False)
        reward = runpy.run_path(str(folder / "reward.py"))["digits"]
        trainer = trl.GRPOTrainer(args=config, reward_funcs=reward, **common)
    else:
        trainer = trl.DPOTrainer(
            args=trl.DPOConfig(**settings, **in_order, precompute_ref_log_probs=True), **common
        )
    trainer.train()
    (folder / "trl.json").write_text(
        json.dumps({"seconds": seconds, "first_loss": trainer.state.log_history[0]["loss"]})
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=list(BATCH))
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--skip", type=int, default=0, help="rows of the data to pass over")
    parser.add_argument("--sides", default="lfc,trl")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--need", type=float, default=0, help="fail below this speed ratio")
    parser.add_argument("--run-trl", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run_trl:
        run_trl(args, args.run_trl)
        return 0

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder, count = Path(scratch), args.steps * BATCH[args.task]
        (folder / "rows.jsonl").write_text(
            "".join(
                json.dumps(row) + "\n" for row in rows_of(args.task, args.data)[args.skip :][:count]
            )
        )
        (folder / "reward.py").write_text(REWARD)
        for side in args.sides.split(","):
            figures = {"lfc": time_lfc, "trl": time_trl}[side](args, folder)
            results[side] = figures | {
                "seconds": round(sum(figures["seconds"][1:]) / (args.steps - 1), 2)
            }
    for side, figures in results.items():
        print(side, json.dumps(figures))
    if len(results) < 2:
        return 0
    speed, memory = (
        results["trl"]["seconds"] / results["lfc"]["seconds"],
        results["lfc"]["peak_gib"] / results["trl"]["peak_gib"],
    )
    print(f"{args.task}: {speed:.2f}x TRL's speed, in {memory:.2f}x its memory")
    return int(speed < args.need)


if __name__ == "__main__":
    sys.exit(main())
