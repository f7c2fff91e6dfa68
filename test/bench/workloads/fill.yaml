# The GPU kit doubles the batch until the plan fills the GPU.
model: ../models/llama-1b
init: random
target: cuda:sm_90
precision: bf16
seq_length: 4096
micro_batch_size: 16
global_batch_size: 16
steps: 6
data: {path: random}
checkpoint: {every: never}
