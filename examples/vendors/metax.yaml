# Goes on pretraining ERNIE-4.5-21B-A3B on eight MetaX C500s:
#
#   lfc train examples/vendors/metax.yaml data.path=corpus/
model: baidu/ERNIE-4.5-21B-A3B-Base-PT
target: maca:xcore1000
recompute: full # the GPU has 64 GB
seq_length: 2048
global_batch_size: 256
parallel:
  dp: 8
  ep: 8
optimizer:
  lr: 3.0e-5
  warmup_steps: 100
