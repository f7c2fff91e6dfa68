#!/usr/bin/env python3
"""Times LoRA fine-tuning in TRL's SFTTrainer, set up the way an expert would for one GPU.

    trl_peer.py workloads/gpu-qwen3-8b-lora.yaml trl-liger --tokens staged/tokens/0

It takes the samples in their files' order, as lfc does with `data.shuffle=false`. The base is
random and in bf16, and the adapters and AdamW's state are in f32. Nothing is padded or recomputed.
Prints one JSON line, with each step's time and counts for compare.py.
"""

import argparse
import gc
import itertools
import json
import math
import os
import struct
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from peers import STARTED, Recipe, host_peak_bytes, model_config, runs_on_cpu

PEERS = ("trl", "trl-liger")
Sample = dict[str, list[int]]
Figures = dict[str, Any]
# For small tensors, which have a pool of their own, and for the libraries' code.
UNRESERVED_BYTES = 3 * 2**30
# For the loss head's tiles and a layer's backward pass.
WORKING_BYTES = 3 * 2**30


def read_sequences(prefix: str) -> list[list[int]]:
    """From token files as samples.py writes them. The GPU kit has no `lfc` package to read them."""
    import numpy as np

    header, index = struct.Struct("<9sQBQQ"), Path(f"{prefix}.idx")
    if not index.exists():
        raise SystemExit(f"there is no {index}; train on token files from samples.py")
    _, _, type_code, count, _ = header.unpack_from(index.read_bytes())
    if type_code != 4:
        raise SystemExit(f"{prefix}.bin must hold 32-bit tokens, as those of samples.py do")
    ends = np.fromfile(index, "<i4", count, offset=header.size).cumsum()
    return [part.tolist() for part in np.split(np.fromfile(f"{prefix}.bin", "<i4"), ends[:-1])]


def read_steps(prefix: Path, steps: int, batch: int) -> list[list[Sample]]:
    ids, labels = (read_sequences(f"{prefix}_packed_{k}_document") for k in ["input_ids", "labels"])
    samples = itertools.cycle(
        {"input_ids": i, "labels": t} for i, t in zip(ids, labels, strict=True)
    )
    return [list(itertools.islice(samples, batch)) for _ in range(steps)]


def micro_batches(step: list[Sample], count: int) -> list[Sample]:
    """Rows in TRL's packed form, with nearly equal numbers of tokens."""
    rows: list[Sample] = [{"input_ids": [], "labels": [], "seq_lengths": []} for _ in range(count)]
    for sample in sorted(step, key=lambda sample: -len(sample["input_ids"])):
        row = min(rows, key=lambda row: len(row["input_ids"]))
        row["input_ids"] += sample["input_ids"]
        row["labels"] += sample["labels"]
        row["seq_lengths"].append(len(sample["input_ids"]))
    return rows


def saved_bytes_per_token(config: Any, rank: int, liger: bool) -> int:
    """What the layers of a Llama or a Qwen3 keep for the backward pass."""
    query = config.num_attention_heads * config.head_dim
    key = config.num_key_value_heads * config.head_dim
    normed = 2 * config.hidden_size + (query + key if config.model_type == "qwen3" else 0)
    adapted = 2 * config.hidden_size + query + config.intermediate_size + 7 * rank
    values = normed + adapted + query + 2 * key + 2 * config.intermediate_size
    if not liger:  # the norms keep their inputs in f32, and SiLU's result is kept too
        values += normed + config.intermediate_size
    return int(2 * values * config.num_hidden_layers)


def attend_to_each(q: Any, k: Any, v: Any, starts: Any, scale: float | None) -> Any:
    """Tensors are [token, head, feature]."""
    import torch

    parts = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x[a:b].transpose(0, 1) for x in (q, k, v)),
            is_causal=True,
            scale=scale,
            enable_gqa=True,
        )
        for a, b in itertools.pairwise(starts.tolist())
        if a < b
    ]
    return torch.cat(parts, dim=1).transpose(0, 1)


def attend_flash(q: Any, k: Any, v: Any, starts: Any, longest: int, scale: float | None) -> Any:
    """The FlashAttention under torch.nn.attention.varlen, without its wrapper's time on the host.

    It takes fewer heads of keys than of queries, and the empty samples that TRL appends.
    """
    import torch

    return torch.ops.aten._flash_attention_forward(
        q, k, v, starts, starts, longest, longest, 0.0, True, False, scale=scale
    )[0]


def attention(_module: Any, q: Any, k: Any, v: Any, mask: Any, **keys: Any) -> tuple[Any, None]:
    """transformers builds no mask for an attention that has registered no mask function."""
    if mask is not None or keys.get("sliding_window"):
        raise SystemExit("the TRL peers cover only plain causal attention")
    # Unlike indexing, squeezing makes no copy in the backward pass.
    q, k, v = (x.transpose(1, 2).squeeze(0) for x in (q, k, v))
    starts, scale = keys["cu_seq_lens_q"], keys["scaling"]
    if q.is_cuda:
        return attend_flash(q, k, v, starts, keys["max_length_q"], scale).unsqueeze(0), None
    return attend_to_each(q, k, v, starts, scale).unsqueeze(0), None


def check_flash() -> None:
    """The operator is private, so another PyTorch may read its arguments otherwise."""
    import torch

    starts = torch.tensor([0, 70, 72, 300, 300], dtype=torch.int32, device="cuda")
    inputs = [torch.randn(300, heads, 64, device="cuda").bfloat16() for heads in (6, 2, 2)]
    found = attend_flash(*inputs, starts, 228, None).float().cpu()
    expected = attend_to_each(*(x.float().cpu() for x in inputs), starts, None)
    if not (found - expected).norm() < 0.05 * expected.norm():
        raise SystemExit("PyTorch's flash attention differs from attention to each sample alone")


def reserve_memory() -> None:
    """One block in PyTorch's cache keeps cudaMalloc out of the steps, whose sizes all differ."""
    import torch

    torch.cuda.empty_cache()
    size = max(0, torch.cuda.mem_get_info()[0] - UNRESERVED_BYTES)
    torch.empty(size, dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()


class Run:
    """A model with adapters, which trains once."""

    def __init__(self, recipe: Recipe, config: dict[str, Any], liger: bool) -> None:
        import peft
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        self.on_gpu, self.liger = not runs_on_cpu(recipe), liger
        self.mixed = self.on_gpu or recipe.get("precision") == "bf16"
        self.lora = {"rank": 8, "alpha": 16, "targets": "all-linear", "dropout": 0} | recipe["lora"]
        adapters = peft.LoraConfig(
            r=self.lora["rank"],
            lora_alpha=self.lora["alpha"],
            lora_dropout=self.lora["dropout"],
            target_modules=self.lora["targets"],
            task_type="CAUSAL_LM",
        )
        with torch.device("cuda" if self.on_gpu else "cpu"):
            base = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config | {"use_cache": False}),
                dtype=torch.bfloat16 if self.mixed else torch.float32,
                attn_implementation="varlen",
            )
            self.model = peft.get_peft_model(base, adapters)

    def tokens_that_fit(self) -> int:
        import torch

        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        room = torch.cuda.mem_get_info()[0] + cached - UNRESERVED_BYTES - WORKING_BYTES
        each = saved_bytes_per_token(self.model.config, self.lora["rank"], self.liger)
        return max(1, int(room) // each)

    def trainer(self, steps: list[list[Sample]], accumulation: int, folder: str) -> Any:
        import datasets
        import tokenizers
        import transformers
        import trl

        settings = trl.SFTConfig(
            output_dir=folder,
            max_steps=len(steps),
            per_device_train_batch_size=1,  # a row is a whole micro-batch
            gradient_accumulation_steps=accumulation,
            train_sampling_strategy="sequential",
            padding_free=True,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            dataloader_num_workers=int(os.access("/dev/shm", os.W_OK)),
            dataloader_pin_memory=self.on_gpu,
            gradient_checkpointing=False,
            use_liger_kernel=self.liger,
            bf16=self.mixed,
            use_cpu=not self.on_gpu,
            optim="adamw_torch_fused",
            learning_rate=1e-4,
            adam_beta2=0.95,
            weight_decay=0.1,
            max_grad_norm=1.0,
            logging_strategy="no",
            logging_nan_inf_filter=False,  # it waits for the GPU after each micro-batch
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        # The trainer asks for a tokenizer, but takes only its padding token.
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
        # With a step to spare, the loader's worker is not shut down within the last one.
        rows = [row for step in [*steps, steps[0]] for row in micro_batches(step, accumulation)]
        trainer = trl.SFTTrainer(
            model=self.model,
            args=settings,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, pad_token="<pad>"
            ),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def train(self, steps: list[list[Sample]], accumulation: int, is_timed: bool = True) -> Figures:
        import torch
        from peft.helpers import disable_input_dtype_casting
        from transformers import TrainerCallback

        on_gpu, seen, times, events = self.on_gpu, [], [], []

        class Clock(TrainerCallback):
            """Events time the GPU's work, and let the host run ahead of it."""

            def on_step_end(self, *_: Any, **__: Any) -> None:
                times.append(time.perf_counter())
                if on_gpu:
                    events.append(torch.cuda.Event(enable_timing=True))
                    events[-1].record()

            def on_train_begin(self, *_: Any, **__: Any) -> None:
                if on_gpu and is_timed:
                    reserve_memory()  # no sooner, as the trainer starts by emptying the cache
                self.on_step_end()

        self.model.register_forward_pre_hook(lambda _, __, x: seen.append(x), with_kwargs=True)
        # PEFT would copy each adapter's input to f32, only for autocast to copy it back.
        with tempfile.TemporaryDirectory() as folder, disable_input_dtype_casting(self.model):
            trainer = self.trainer(steps, accumulation, folder)
            trainer.add_callback(Clock())
            loss = trainer.train().training_loss
        if not math.isfinite(loss):
            raise SystemExit("the loss is not finite")
        seconds = [b - a for a, b in itertools.pairwise(times)]
        if on_gpu:
            torch.cuda.synchronize()
            seconds = [a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(events)]
        by_step = [seen[i : i + accumulation] for i in range(0, len(seen), accumulation)]
        peak = torch.cuda.max_memory_allocated() if on_gpu else host_peak_bytes()
        return {
            "micro_batches": accumulation,
            "peak_gib": round(peak / 2**30, 2),
            "first_step_s": round(times[1] - STARTED, 1),
            "mean_loss": round(loss, 3),
            "steps": [
                {
                    "seconds": round(each, 5),
                    # As lfc counts them: a sample's last token is only a target.
                    "input_tokens": sum(int((x["position_ids"] > 0).sum()) for x in inputs),
                    "tokens": sum(int((x["labels"] >= 0).sum()) for x in inputs),
                }
                for each, inputs in zip(seconds, by_step, strict=True)
            ],
        }


def measure(
    recipe: Recipe, config: dict[str, Any], steps: list[list[Sample]], liger: bool, least: int
) -> Figures:
    import torch
    from transformers import AttentionInterface

    AttentionInterface.register("varlen", attention)
    if not runs_on_cpu(recipe):
        check_flash()
    one_layer = config | {"num_hidden_layers": 1}
    one_layer.pop("layer_types", None)
    most_tokens = max(sum(len(sample["input_ids"]) for sample in step) for step in steps)
    accumulation = least
    while accumulation <= len(steps[0]):
        run = Run(recipe, config, liger)
        if run.on_gpu:
            needed = math.ceil(most_tokens / run.tokens_that_fit())
            accumulation = min(max(accumulation, needed), len(steps[0]))
        try:
            # One layer meets every shape first, so that no timed step compiles or loads a kernel.
            Run(recipe, one_layer, liger).train(steps, accumulation, is_timed=False)
            gc.collect()
            return run.train(steps, accumulation)
        except torch.OutOfMemoryError:
            print(f"out of memory with {accumulation} micro-batches a step", file=sys.stderr)
        del run
        gc.collect()
        torch.cuda.empty_cache()
        accumulation += 1
    raise SystemExit("not even one sample fits the memory")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("recipe", type=Path)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--tokens", type=Path, required=True, help="the token files' prefix")
    parser.add_argument("--steps", type=int, help="in place of the recipe's")
    parser.add_argument("--micro-batches", type=int, default=1, help="at least so many a step")
    args = parser.parse_args()
    recipe = yaml.safe_load(args.recipe.read_text())
    if recipe.get("task") != "sft" or "lora" not in recipe:
        raise SystemExit("the TRL peers cover only task: sft with lora")
    if not 1 <= args.micro_batches <= recipe["global_batch_size"]:
        parser.error("--micro-batches must be from 1 to global_batch_size")

    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    steps = read_steps(args.tokens, args.steps or recipe["steps"], recipe["global_batch_size"])
    config = model_config(recipe, args.recipe.parent)
    figures = measure(recipe, config, steps, args.peer == "trl-liger", args.micro_batches)
    print(json.dumps({"workload": args.recipe.stem, "peer": args.peer} | figures))


if __name__ == "__main__":
    main()
