# Fine-tunes a small chat model with LoRA on your conversations:
#
#   lfc train examples/sft.yaml data.path=chats.jsonl
#   lfc generate runs/sft --chat
#
# docs/tutorial.md goes through it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: sft
lora: {rank: 8, alpha: 16}
seq_length: 2048
data:
  too_long: cut
optimizer:
  lr: 5.0e-4
  warmup_steps: 2
