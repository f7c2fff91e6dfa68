# Teaches a small chat model sums by GRPO, as docs/grpo.md does:
#
#   examples/sums/make_data.py > sums.jsonl
#   lfc train examples/sums/grpo.yaml data.path=sums.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: grpo
lora: {rank: 16, alpha: 32}
grpo:
  rewards: [rewards.py:correct]
  max_tokens: 16
seq_length: 80
global_batch_size: 32  # 4 prompts, with 8 completions each
steps: 60
data: {validation: 5%}
eval: {every: 20, batches: 6}
optimizer: {lr: 1.0e-4}
