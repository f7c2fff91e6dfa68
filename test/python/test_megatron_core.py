"""Megatron itself saves and loads checkpoints, and its logits must be transformers'."""

import json
import subprocess
import sys

import pytest
import torch

import converted
import megatron_on_cpu
import reference
from harness import VOCABULARY

ON_CPU = """
    --seq-length 12 --micro-batch-size 1 --tokenizer-type NullTokenizer --use-cpu-initialization
    --transformer-impl local --no-masked-softmax-fusion --no-persist-layer-norm --no-rope-fusion
    --no-gradient-accumulation-fusion --moe-token-dispatcher-type allgather
"""
FRESH = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 64
    --padded-vocab-size 256 --init-method-std 0.2 --save-interval 1
"""
GATED = """
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --ffn-hidden-size 48 --rotary-base 100
"""
DENSE = GATED + "--group-query-attention --num-query-groups 2 "
EXPERTS = "--num-experts 8 --moe-ffn-hidden-size 12 --untie-embeddings-and-output-weights "
DEEPSEEK = f"""{GATED} {EXPERTS}
    --multi-latent-attention --qk-layernorm --kv-lora-rank 12 --qk-head-dim 8 --v-head-dim 6
    --qk-pos-emb-head-dim 4 --norm-epsilon 1e-6 --moe-layer-freq [0]+[1]*3
    --moe-shared-expert-intermediate-size 24
    --moe-router-topk 4 --moe-router-topk-scaling-factor 1.5
"""
DEEPSEEK_V3 = f"""{DEEPSEEK}
    --q-lora-rank 16 --rotary-scaling-factor 40 --mscale 0.9 --mscale-all-dim 0.7 --mtp-num-layers 1
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-num-groups 4 --moe-router-group-topk 2
"""
TP, PP, EP = (f" --{kind}-model-parallel-size " for kind in ("tensor", "pipeline", "expert"))

# The family that each must become, its format, and its flags.
SAVED = [
    ("gpt2", "torch", f"{TP} 2 {PP} 2 --num-layers-per-virtual-pipeline-stage 1"),
    ("llama", "torch_dist", f"{DENSE} --use-rope-scaling {TP} 2 {PP} 2"),
    (
        "qwen2",
        "torch",
        f"{DENSE} --add-qkv-bias {TP} 2 {PP} 2 --decoder-last-pipeline-num-layers 1",
    ),
    ("qwen3", "torch_dist", f"{DENSE} --qk-layernorm {PP} 4"),
    ("mixtral", "torch_dist", f"{DENSE} {EXPERTS} {TP} 2 {EP} 2"),
    (
        "qwen3_moe",
        "torch",
        f"{DENSE} {EXPERTS} --qk-layernorm --kv-channels 16 --moe-layer-freq 2 {TP} 2 {EP} 2",
    ),
    ("deepseek_v3", "torch", f"{DEEPSEEK_V3} {PP} 2 {EP} 2"),
    ("deepseek_v3", "torch_dist", f"{DEEPSEEK_V3} {TP} 2 {EP} 2"),
]
# The family, the changes to its config, and the layout for which it is exported.
LOADED = [
    ("gpt2", {}, {"tp": 2, "pp": 2, "padded_vocabulary": 384}),
    ("mistral", {"num_hidden_layers": 3}, {"tp": 2, "pp": 2, "chunks": 2, "layers": [1, 0, 2, 0]}),
    ("ernie4_5", {"use_bias": True}, {"tp": 2}),
    ("qwen2_moe", {}, {"tp": 2, "ep": 4, "expert_tp": 1}),
    ("deepseek_v2", {"q_lora_rank": 32}, {"tp": 2, "ep": 2}),
    ("deepseek_v3", {"num_experts_per_tok": 4}, {"pp": 2, "ep": 2}),
]


def assert_same_logits(model, file):
    with torch.no_grad():
        wanted = model.eval()(megatron_on_cpu.TOKENS).logits[..., :VOCABULARY]
    found = torch.load(file)[..., :VOCABULARY]
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4, msg=lambda why: f"{file}: {why}")


# One test, since importing Megatron takes longer than all of its jobs.
@pytest.mark.skipif(sys.version_info < (3, 12), reason="megatron-core needs Python 3.12")
@pytest.mark.long
def test_megatron_and_transformers_compute_the_same_from_converted_weights(project):
    jobs, sources = {}, {}
    for family, form, flags in SAVED:
        jobs[f"{family}-{form}"] = f"{FRESH} {flags} --ckpt-format {form} --save {family}-{form}"
    for family, changes, layout in LOADED:
        sources[family] = project.add_model(family, f"{family}-source", **changes)
        if family == "deepseek_v3":
            converted.add_prediction_layer(project / f"{family}-source", 2)
        converted.export(project / f"{family}-source", project / family, spec="local", **layout)
        flags = (project / family / "flags.txt").read_text().replace("'", "")
        jobs[family] = f"{flags} --ckpt-format torch --load {family}"
    listed = [
        {"flags": f"{ON_CPU} {flags}".split(), "logits": f"{name}.pt"}
        for name, flags in jobs.items()
    ]
    (project / "jobs.json").write_text(json.dumps(listed))
    done = subprocess.run(
        [sys.executable, megatron_on_cpu.__file__, "jobs.json"],
        cwd=project.folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "load_return" not in done.stdout  # which lists missing and unexpected tensors

    for family, form, _ in SAVED:
        folder = converted.import_(project / f"{family}-{form}", project / f"{family}-{form}-out")
        model = reference.load(folder, spare="model.layers.4.")
        assert model.config.model_type == family
        assert_same_logits(model, project / f"{family}-{form}.pt")
    for family, model in sources.items():
        assert_same_logits(model, project / f"{family}.pt")
