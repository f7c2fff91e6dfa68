# Fine-tunes all of PaddleOCR-VL on your pages, on one GPU:
#
#   lfc train examples/paddleocr-vl.yaml data.path=pages.jsonl
#
# docs/images.md says what a record holds.
model: PaddlePaddle/PaddleOCR-VL
task: sft
seq_length: 16384
global_batch_size: 8
epochs: 2
data:
  pack: true
optimizer:
  lr: 5.0e-6
  warmup_steps: 10
