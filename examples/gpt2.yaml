# Goes on training GPT-2 (124M parameters) on your text:
#
#   lfc train examples/gpt2.yaml data.path=book.txt
#
# This is a short run, sized for a CPU. On a GPU, take whole sequences and a whole pass over the text:
#
#   ... seq_length=1024 micro_batch_size=8 global_batch_size=8 epochs=1
model: openai-community/gpt2
seq_length: 256
micro_batch_size: 2
global_batch_size: 2
steps: 40
optimizer:
  lr: 1.0e-4
  warmup_steps: 4
