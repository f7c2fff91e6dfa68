# Fine-tunes PaddleOCR-VL with LoRA on your pages, on one GPU:
#
#   lfc train examples/paddleocr-vl-lora.yaml data.path=pages.jsonl
#   lfc generate runs/paddleocr-vl-lora --image page.png --prompt "OCR:"
#
# docs/images.md says what a record holds.
model: PaddlePaddle/PaddleOCR-VL
task: sft
lora: {rank: 8, alpha: 32}
seq_length: 16384
global_batch_size: 8
epochs: 2
data:
  pack: true
optimizer:
  lr: 1.0e-4
  warmup_steps: 10
