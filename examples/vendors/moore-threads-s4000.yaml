# Goes on pretraining ERNIE-4.5-21B-A3B on eight MTT S4000s:
#
#   lfc train examples/vendors/moore-threads-s4000.yaml data.path=corpus/
model: baidu/ERNIE-4.5-21B-A3B-Base-PT
target: musa:mp_22
offload: [optimizer] # the GPU has 48 GB
seq_length: 2048
global_batch_size: 256
parallel:
  dp: 8
  ep: 8
optimizer:
  lr: 3.0e-5
  warmup_steps: 100
