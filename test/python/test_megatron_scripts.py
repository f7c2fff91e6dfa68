"""`lfc import --args`."""

import json

import numpy as np
import pytest
import yaml

import converted
from harness import CONFIGS
from lfc import InputError
from lfc.megatron.recipes import import_script
from token_files import write_tokens

MEGATRON = r"""#!/bin/bash
touch ran
GPUS=4 NODES=${NODES:-2}
TP=2
DATA=$1
MODEL=(
  --num-layers 6 --hidden-size $((16 * 4))  # a comment, with 'one quote
  --num-attention-heads 4 --group-query-attention --num-query-groups 2
  --ffn-hidden-size 96 --swiglu --normalization RMSNorm --disable-bias-linear --add-qkv-bias
  --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 256
  --vocab-size 257 --attention-dropout 0 --hidden-dropout 0
)
if [[ $TP -gt 1 ]]; then
  MODEL+=("--tensor-model-parallel-size $TP" --sequence-parallel)
fi
torchrun --nproc_per_node $GPUS --nnodes=$NODES pretrain_gpt.py ${MODEL[@]} \
  --pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 2 \
  --seq-length 32 --micro-batch-size 1 --global-batch-size 8 --train-samples 800 \
  --lr 1e-3 --min-lr 1e-5 --lr-decay-style cosine --lr-warmup-fraction 0.1 --adam-beta2 0.95 \
  --data-path 3 $DATA/web 1 $DATA/code --split 98,2,0 --eval-interval 50 --eval-iters 4 \
  --use-distributed-optimizer --use-flash-attn --rampup-batch-size 2 2 100 \
  --hub-token abc --tensorboard-dir logs/$(date +%s) 2>&1 | tee log
"""
MINDSPEED = r"""
export ASCEND_LAUNCH_BLOCKING=0
WORLD_SIZE=$((4*1))
CKPT_LOAD_DIR="your model ckpt path"
MLA_ARGS="
    --spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec \
    --multi-latent-attention --qk-layernorm --q-lora-rank 32 --kv-lora-rank 24 \
    --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16 \
    --rope-scaling-type yarn --rope-scaling-factor 4 --rope-scaling-mscale-all-dim 1.0 \
    --rope-scaling-original-max-position-embeddings 64
"
MOE_ARGS="
    --num-experts 8 --moe-router-topk 4 --moe-ffn-hidden-size 32 --n-shared-experts 1 \
    --first-k-dense-replace 1 --moe-layer-freq 1 --moe-router-score-function sigmoid \
    --moe-router-enable-expert-bias --moe-router-num-groups 4 --moe-router-group-topk 2 \
    --moe-router-load-balancing-type none --seq-aux --moe-aux-loss-coeff 0.0001 \
    --mtp-num-layers 1 --mtp-loss-scaling-factor 0.3
"
python -m torch.distributed.launch pretrain_gpt.py $MLA_ARGS $MOE_ARGS \
    --num-layers 4 --noop-layers 3 --schedules-method dualpipev --hidden-size 64 \
    --num-attention-heads 4 --ffn-hidden-size 96 --swiglu --normalization RMSNorm \
    --norm-epsilon 1e-6 --disable-bias-linear --untie-embeddings-and-output-weights \
    --max-position-embeddings 256 --padded-vocab-size 257 --seq-length 32 --bf16 \
    --pipeline-model-parallel-size 2 --expert-model-parallel-size 2 --swap-optimizer \
    --micro-batch-size 1 --global-batch-size 8 --hidden-dropout 0 --load $CKPT_LOAD_DIR
"""
SMALL = """
--num-layers 2 --hidden-size 64 --num-attention-heads 4 --max-position-embeddings 64
--seq-length 32 --micro-batch-size 1 --vocab-size 257
"""


def read_result(folder):
    config = folder / "model/config.json"
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text())
    return recipe, config.exists() and json.loads(config.read_text())


def translate(folder, script):
    (folder / "train.sh").write_text(script)
    (folder / "imported").mkdir()
    import_script([str(folder / "train.sh")], None, False, folder / "imported")
    return read_result(folder / "imported")


def test_a_megatron_script_becomes_a_recipe_that_compiles(project):
    (project / "train.sh").write_text(MEGATRON, "utf-8-sig", newline="\r\n")
    messages = project.run("lfc", "import", "--args", "train.sh", "sets", "-o", "new").stderr
    assert not (project / "ran").exists()
    recipe, config = read_result(project / "new")
    assert (config["model_type"], config["hidden_size"]) == ("qwen2", 64)
    assert recipe["parallel"] == {"dp": 2, "tp": 2, "pp": 2, "zero": 1, "layers": [4, 2]}
    assert (recipe["steps"], recipe["optimizer"]["warmup_steps"]) == (100, 10)
    assert recipe["data"]["path"][0] == {"path": str(project / "sets/web"), "weight": 3}
    assert (recipe["data"]["validation"], recipe["eval"]["every"]) == (0.02, 50)

    not_carried, _, rest = messages.partition("Not needed")
    assert [line.split(":")[0] for line in not_carried.splitlines()[1:]] == [
        "  --rampup-batch-size 2 2 100",
        "  --hub-token",
    ]
    assert "--use-flash-attn" in rest
    project.run("lfc", "compile", "new/recipe.yaml", "-o", "x.lfc")


def test_a_mindspeed_script_becomes_a_recipe_that_compiles(project, capsys):
    recipe, config = translate(project.folder, MINDSPEED)
    assert (config["model_type"], config["num_hidden_layers"]) == ("deepseek_v3", 3)
    assert (config["n_group"], config["rope_scaling"]["factor"]) == (4, 4)
    assert recipe["parallel"]["layers"] == [1, 1, 1, 1]  # the last is the prediction layer
    assert recipe["moe"] == {"balance_loss": 0.0001, "bias_update_rate": 0.001, "mtp_loss": 0.3}
    assert (recipe["init"], recipe["offload"]) == ("pretrained", ["optimizer"])
    assert "--load your model ckpt path: convert it" in capsys.readouterr().err
    project.run("lfc", "compile", "imported/recipe.yaml", "--emit=cut-stages")


def test_a_script_takes_flags_of_its_own_after_two_dashes(project):
    reading = "while (( $# )); do case $1 in --lr) LR=$2; shift;; esac; shift; done\n"
    (project / "train.sh").write_text(
        f"{reading}pretrain_gpt.py {' '.join(SMALL.split())} --lr $LR"
    )
    command = ["lfc", "import", "--args", "train.sh", "-o", "new"]
    project.refuses([*command, "--lr", "0.25"], "after --")
    project.run(*command, "--", "--lr", "0.25")
    assert read_result(project / "new")[0]["optimizer"]["lr"] == 0.25


def test_run_gets_what_reading_refuses(project):
    (project / "job").mkdir()
    (project / "train.sh").write_text(
        "cd job\nL=$(echo 6)\nWORLD_SIZE=2\n"
        f"python pretrain_gpt.py {' '.join(SMALL.split())} --num-layers $L --data-path web"
    )
    command = ["lfc", "import", "--args", "train.sh", "-o", "new"]
    project.refuses(command, "train.sh:2", "$(echo 6)", "--run")
    project.run(*command, "--run")
    recipe, config = read_result(project / "new")
    assert (config["n_layer"], recipe["parallel"]["dp"]) == (6, 2)
    assert recipe["data"]["path"] == str(project / "job/web")


def test_the_vocabulary_is_counted_in_its_file(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({str(n): n for n in range(300)}))
    flags = SMALL.replace("--vocab-size 257", f"--vocab-file {tmp_path}/vocab.json")
    assert translate(tmp_path, flags)[1]["vocab_size"] == 300


@pytest.mark.parametrize(
    "flags", ["--split 90,6,4", "--split 90,0,10", "--split 9,1 --eval-iters 0"]
)
def test_only_the_train_split_is_trained_on(tmp_path, flags):
    recipe, _ = translate(tmp_path, f"{SMALL} --data-path web {flags}")
    assert recipe["data"]["validation"] == 0.1


def test_a_blend_without_weights_goes_by_the_sizes_that_the_run_finds(project):
    paths = [str(project / name) for name in ("web", "code")]
    flags = f"{SMALL} --data-path {' '.join(paths)} --global-batch-size 4 --train-iters 3 --lr 1e-3"
    translate(project.folder, flags)
    write_tokens(project / "web", np.arange(32 * 9 + 1) % 100)
    write_tokens(project / "code", np.arange(32 * 3 + 1) % 50 + 150)

    def losses(output, *weights):
        blend = [{"path": p, "weight": w} for p, w in zip(paths, weights, strict=False)]
        setting = [f"data.path={json.dumps(blend)}"] if blend else []
        project.run("lfc", "train", "imported/recipe.yaml", f"output={output}", *setting)
        return project.metrics("loss", output)

    assert losses("imported-run") == losses("by-size", 3, 1) != losses("equal", 1, 1)


def test_a_script_for_an_encoder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"pretrain_bert\.py, but"):
        translate(tmp_path, f"torchrun pretrain_bert.py {' '.join(SMALL.split())}")


def test_a_named_model_is_used_and_compared_with_the_flags(llama):
    tuning = "--stage sft --lora-r 4 --lora-target-modules linear_qkv --load mcore --finetune"
    (llama / "flags.txt").write_text(SMALL + tuning)
    command = ["lfc", "import", "--args", "flags.txt", "--model", "model", "-o", "new"]
    llama.refuses(command, "kv_heads is 2 in model, but 4 in flags.txt", "--allow-mismatch")
    done = llama.run(*command, "--allow-mismatch")
    assert "warning: kv_heads is 2 in model, but 4 in flags.txt" in done.stderr
    recipe, config = read_result(llama / "new")
    assert (recipe["model"], recipe["init"], config) == (str(llama / "model"), "pretrained", False)
    assert (recipe["task"], recipe["lora"]["targets"]) == ("sft", ["q_proj", "k_proj", "v_proj"])
    llama.run("lfc", "compile", "new/recipe.yaml", "--emit=model")


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen2_moe", "deepseek_v2"])
def test_the_flags_of_an_export_describe_its_model(project, family):
    project.add_model(family, **{"mlp_only_layers": [0]} if family == "qwen2_moe" else {})
    flags = (converted.export(project / "model", project / "megatron") / "flags.txt").read_text()
    _, config = translate(project.folder, f"{flags} --seq-length 32 --micro-batch-size 1")
    assert (CONFIGS[family] | {"model_type": family}).items() <= config.items()


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("--num-layers-per-virtual-pipeline-stage 2", [2, 2, 2, 2]),
        ("--num-layer-list 5,3", [5, 3]),
        ("--noop-layers 0,6,7", [3, 2]),
        ("--pipeline-model-parallel-layout 'Et*3|(tt|)*2t,L'", [3, 2, 2, 1]),
        ("--account-for-embedding-in-pipeline-split --num-layers 7", [3, 4]),
    ],
)
def test_stages_keep_their_layers(tmp_path, flags, layers):
    recipe, _ = translate(
        tmp_path, f"{SMALL} --num-layers 8 --pipeline-model-parallel-size 2 {flags}"
    )
    assert recipe["parallel"]["layers"] == layers
    assert recipe["parallel"].get("chunks", 1) == len(layers) // 2


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("python train.py --epochs 3", "no command in"),
        ('A=1\nB="open\n', r"train\.sh:2: lfc cannot parse"),
        (f"{SMALL} --seed $(date +%s)", r"train\.sh:4: .*date.*--run"),
        ("N=$(nproc)\ntorchrun --nproc-per-node $N a.py --num-layers 2", r"train\.sh:1: .*nproc"),
        ("a.py --num-layers 2\na.py --num-layers 3", r"train\.sh:1 and .*train\.sh:2"),
        ("f() { f; }; f", "without end"),
        ("run.py --num-layers $N --vocab-size 8", r"(?s)--num-layers is empty.*\$N"),
        (f"{SMALL} --position-embedding-type alibi", "alibi.*--model"),
        (f"{SMALL} --num-experts 4 --moe-layer-freq [1]*3", "each of 2 layers"),
        (f"{SMALL} --stage ppo", "one of pretrain, sft"),
        (SMALL.replace("--vocab-size 257", "--vocab-file absent"), "--model, or add --vocab-size"),
        (f"{SMALL} --optimizer sgd", "(?s)lacks sgd.*--allow-mismatch"),
        (f"{SMALL} --lr-decay-style inverse-square-root", "lacks inverse-square-root"),
        (f"{SMALL} --lr-decay-style WSD", "--lr-wsd-decay-style is not set: lfc lacks exponential"),
        (f"{SMALL} --global-batch-size 3 --micro-batch-size 2", "--global-batch-size is `3`"),
        (f"srun python a.py {' '.join(SMALL.split())}", "--global-batch-size is not set"),
        (f"{SMALL} --lora-target-modules linear_q", "lora.targets lacks linear_q"),
        (f"{SMALL} --stage simpo --simpo-loss-type hinge", "--simpo-loss-type is `hinge`"),
        (MINDSPEED.replace("--hidden-dropout 0", ""), "Megatron drops 0.1"),
        (MINDSPEED.replace("--mtp-num-layers 1", "--mtp-num-layers 2"), "--mtp-num-layers is `2`"),
        (MINDSPEED.replace("--bf16", "--moe-expert-capacity-factor 1"), "drops by position"),
        (MINDSPEED.replace("1e-6", "1e-5"), "latent.epsilon is 1e-05 in Megatron"),
    ],
)
def test_a_script_that_gives_no_recipe_is_refused(tmp_path, script, cause):
    with pytest.raises(InputError, match=cause):
        translate(tmp_path, script)


def test_a_value_that_a_recipe_cannot_have_is_refused(project):
    (project / "flags.txt").write_text(f"{SMALL} --adam-beta1 2")
    project.refuses(["lfc", "import", "--args", "flags.txt", "-o", "new"], "optimizer.betas")
