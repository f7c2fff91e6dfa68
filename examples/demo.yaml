# Trains a Llama of half a million parameters from nothing. Its tokens are bytes, so any text will
# do and nothing is downloaded:
#
#   lfc train examples/demo.yaml data.path=book.txt
model: ./bytes
init: random
target: cpu
seq_length: 128
micro_batch_size: 16
global_batch_size: 16
steps: 400
data:
  validation: 0.02
optimizer:
  lr: 3.0e-3
  warmup_steps: 20
