"""Writes each fuzzer's first inputs, and the words that it may insert: seeds.py LFC FOLDER."""

import json
import re
import struct
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NEXT = b"<next file>"
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 32}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 8}
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "moe_num_experts"], 4)
SMALL |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_k": 2, "n_group": 2}
SMALL |= {"topk_group": 1, "first_k_dense_replace": 1, "pad_token_id": 0}
ROPES = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4, "mscale": 1.0},
    {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    | {"original_max_position_embeddings": 8},
]


def words_in(*patterns):
    """The sources' short string literals, which are their keys and values."""
    text = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    found = set(re.findall(r'"([\w.:-]{2,40})"', text))
    return found | {part for word in found for part in word.split(".") if part}


def configs():
    registry = (ROOT / "models/families/Families.cpp").read_text()
    for number, family in enumerate(re.findall(r'\{"(\w+)", ', registry)):
        yield json.dumps(SMALL | {"model_type": family})
        yield json.dumps(SMALL | {"model_type": family, "rope_scaling": ROPES[number % len(ROPES)]})


def artifacts(lfc, folder):
    (folder / "recipe.yaml").write_text("{model: ., seq_length: 8, global_batch_size: 4}")
    for family, settings in [
        ("llama", ["lora={base: nf4}", "task=dpo"]),
        ("mixtral", ["parallel={dp: 2, ep: 2, ep_reserve: 1}", "optimizer.name=muon"]),
        ("llama", ["parallel={pp: 2, tp: 2}", "offload=[optimizer]", "precision=fp8"]),
        ("llama", ["target=emulated:cuda:sm_90", "kernels=own", "task=sft"]),
    ]:
        config = SMALL | {"model_type": family, "num_hidden_layers": 1}
        (folder / "config.json").write_text(json.dumps(config))
        command = [lfc, "compile", "recipe.yaml", "target=cpu", *settings, "-o", "x.lfc"]
        subprocess.run(command, cwd=folder, check=True, stderr=subprocess.DEVNULL)
        yield (folder / "x.lfc").read_bytes()[:-8]


def indices():
    for code, size in [(1, 1), (4, 4), (5, 8), (8, 2)]:
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
        yield header + struct.pack("<2i2q3q", 2, 3, 0, 2 * size, 0, 1, 2) + NEXT + bytes(5 * size)


def safetensors():
    tensors = {
        "a": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]},
        "b": {"dtype": "BF16", "shape": [4], "data_offsets": [16, 24]},
    }
    header = json.dumps(tensors | {"__metadata__": {"format": "pt"}}).encode()
    file = struct.pack("<Q", len(header)) + header + bytes(24)
    yield file
    homes = dict.fromkeys(tensors, "shard.safetensors")
    yield file + NEXT + json.dumps({"weight_map": homes}).encode()


def recipes():
    for path in sorted(ROOT.glob("examples/**/*.yaml")):
        yield re.sub(r"#.*", "", path.read_text())
    yield "model_overrides: &a {lr: 1e-4}\noptimizer: {<<: *a}\n"
    rules = "[{match: '*.w', slice: {split: out, sizes: [1, 2]}}, {match: b, name: frozen}]"
    yield f"optimizer: {{name: muon, groups: {rules}}}<next file>data.path=[{{path: a, weight: 2}}]"


def descriptions():
    yield from (path.read_text() for path in sorted(ROOT.glob("codegen/targets/*.yaml")))
    yield "name: mine\nlike: cuda:h100\nmemory: 40GiB\n"
    yield "devices_per_host: 4\ntflops: {bf16: 500}\nmicroseconds: {command: 1}\n"


def suites():
    check = {"name": "a", "covers": "", "status": "", "detail": "", "fallback": "", "ranks": 2}
    check |= {"calls_libraries": True, "procedure": "train"}
    check |= {"expected": {"loss": {"values": [5.5, 0], "tolerance": 0.01}}}
    suite = {"format_version": 1, "target": "a:b", "emulated": True, "only_compiled": False}
    yield json.dumps(suite | {"description": {"chip": ["b"]}, "checks": [check]})


def main():
    lfc, folder = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for name, seeds, words in [
        ("artifact", artifacts(lfc, folder), {"train"}),
        ("config", configs(), words_in("models/**/*.cpp") | {"null", "Infinity", "1e400"}),
        (
            "description",
            descriptions(),
            words_in("tools/lib/compiler/targets/*.cpp", "tools/lib/planner/costs/*.*"),
        ),
        ("index", indices(), {"MMIDIDX"}),
        ("recipe", recipes(), words_in("runtime/recipe/*.cpp")),
        ("safetensors", safetensors(), words_in("runtime/weights/Safetensors.*") | {"../"}),
        (
            "suite",
            suites(),
            words_in("tools/lib/conformance/Manifest.cpp") | {"null", "NaN", "1e99"},
        ),
    ]:
        (folder / name).mkdir(exist_ok=True)
        for number, seed in enumerate(seeds):
            data = seed.encode() if isinstance(seed, str) else seed
            (folder / name / f"seed-{number}").write_bytes(data)
        (folder / f"{name}.words").write_text("".join(f'"{word}"\n' for word in sorted(words)))


if __name__ == "__main__":
    main()
