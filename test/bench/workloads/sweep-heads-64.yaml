# The GPU kit's tile sweep for a small model, whose matmuls have biases and few tiles.
model: ../models/gpt2
model_overrides: {n_layer: 1}
init: random
target: cuda:sm_90
precision: bf16
kernels: own
seq_length: 1024
micro_batch_size: 32
global_batch_size: 32
steps: 1
data: {path: random}
checkpoint: {every: never}
