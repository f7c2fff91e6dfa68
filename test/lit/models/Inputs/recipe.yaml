model: .
target: cpu
seq_length: 64
micro_batch_size: 2
global_batch_size: 4
