# The GPU kit times each tile choice of one layer, beside the library.
model: ../models/qwen3-8b
model_overrides: {num_hidden_layers: 1, vocab_size: 32768}
init: random
target: cuda:sm_90
precision: bf16
kernels: own
seq_length: 4096
micro_batch_size: 2
global_batch_size: 2
steps: 1
data: {path: random}
checkpoint: {every: never}
