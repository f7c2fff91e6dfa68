#!/usr/bin/env python3
"""Times greedy decoding of a Llama-style model on the CPU, in lfc and in llama.cpp.

    decode.py HuggingFaceTB/SmolLM2-135M --llama-cpp /opt/llama.cpp/bin

Both decode 64 tokens a sequence after short prompts, on all cores, with weights of one width. They
take turns, and the medians are compared. llama.cpp's figure has no sampling in it. It needs `gguf`.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
import transformers

PROMPT, PROMPT_TOKENS = "{}. The history of the steam engine begins with", 10
TOKENS, REPEATS = 64, 3
# llama.cpp is faster in f16 than in bf16.
TYPES = {"f32": gguf.GGMLQuantizationType.F32, "bf16": gguf.GGMLQuantizationType.F16}


def write_gguf(name: str, precision: str, path: Path) -> None:
    """For timing only: it has no tokenizer, and keeps transformers' order of rotated channels."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        kind = TYPES[precision if weight.ndim > 1 else "f32"]
        stored = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(key, [".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def rate_of_lfc(programs: Path, model: str, precision: str, batch: int) -> float:
    prompts = [f"--prompt={PROMPT.format(number)}" for number in range(batch)]
    settings = "target=cpu", f"precision={precision}", f"--max-tokens={TOKENS + 1}"
    done = run(programs / "lfc", "generate", model, *settings, *prompts)
    return float(re.findall(r"([\d,.]+) tokens/s", done.stderr)[-1].replace(",", ""))


def rate_of_peer(programs: Path, file: Path, batch: int) -> float:
    sizes = "-npp", PROMPT_TOKENS, "-ntg", TOKENS, "-npl", batch, "-c", 4096
    settings = "-t", len(os.sched_getaffinity(0)), "-fa", "on", "--output-format", "jsonl"
    done = run(programs / "llama-batched-bench", "-m", file, *sizes, *settings)
    return float(json.loads(done.stdout.strip().splitlines()[-1])["speed_tg"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder of lfc")
    parser.add_argument("--precisions", nargs="+", choices=TYPES, default=list(TYPES))
    args = parser.parse_args()
    for precision in args.precisions:
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(args.model, precision, file := Path(folder, "model.gguf"))
            for batch in 1, 8:
                runs = [
                    (
                        rate_of_lfc(args.bin, args.model, precision, batch),
                        rate_of_peer(args.llama_cpp, file, batch),
                    )
                    for _ in range(REPEATS)
                ]
                ours, theirs = map(statistics.median, zip(*runs, strict=True))
                rates = f"lfc {ours:.1f}, llama.cpp {theirs:.1f} tokens/s"
                print(f"{precision}, batch {batch}: {rates}: {ours / theirs:.2f}x", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
