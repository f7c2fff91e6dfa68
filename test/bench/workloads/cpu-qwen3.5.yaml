model: ../models/qwen3.5
init: random
target: cpu
precision: f32
seq_length: 512
micro_batch_size: 1
global_batch_size: 1
steps: 6
data: {path: random}
optimizer: {name: adamw, lr: 1.0e-4, clip_grad_norm: 1.0}
checkpoint: {every: never}
