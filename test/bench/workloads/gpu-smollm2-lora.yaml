# The GPU kit replaces the data with samples of uneven length, from ../samples.py.
model: ../models/smollm2
init: random
task: sft
lora: {rank: 16, alpha: 32}
target: cuda:sm_90
precision: bf16
seq_length: 2048
global_batch_size: 32
steps: 18
data: {path: random}
checkpoint: {every: never}
