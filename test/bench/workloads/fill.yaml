# The GPU kit finds the largest batch that fits. Sequences are short, so that it fits closely.
model: ../models/llama-1b
init: random
target: cuda:sm_90
precision: bf16
seq_length: 256
micro_batch_size: 128
global_batch_size: 128
steps: 6
data: {path: random}
checkpoint: {every: never}
