#include "runtime/recipe/Equivalents.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <vector>

namespace lfc::recipe {
namespace {

struct Equivalent {
  /// With spaces between names. The first has those of transformers, PEFT and Axolotl too.
  std::string_view trl, megatron;
  std::string_view ours;
};

// clang-format off
constexpr Equivalent equivalents[] = {
  {"model_name_or_path base_model", "load", "`model`; `lfc import` converts a Megatron checkpoint"},
  {"dataset dataset_name datasets train_dataset", "data_path", "`data.path`"},
  {"eval_dataset val_set_size", "split", "`data.validation`: a path, or a share such as `1%`"},
  {"output_dir", "save", "`output`"},
  {"resume_from_checkpoint", "", "nothing, as the same command resumes; `from` starts a new run"},
  {"max_length max_seq_length sequence_len block_size", "", "`seq_length`"},
  {"packing sample_packing", "reset_attention_mask", "`data.pack: true`"},
  {"padding_free group_by_length", "", "nothing, as a step computes only its real tokens"},
  {"assistant_only_loss completion_only_loss train_on_inputs", "",
   "`task: sft` counts just the replies, and `task: pretrain` all tokens"},
  {"chat_template chat_template_path", "", "`data.template`"},
  {"dataset_text_field", "", "`data.fields: {text: NAME}`"},
  {"per_device_train_batch_size", "",
   "`micro_batch_size`, which is chosen for you; `global_batch_size` is what changes the result"},
  {"gradient_accumulation_steps batch_size", "",
   "`global_batch_size`, the sequences of a step on all GPUs; gradient accumulation follows from it"},
  {"max_steps", "train_iters", "`steps`"},
  {"num_train_epochs num_epochs", "", "`epochs`"},
  {"bf16", "bf16", "`precision: bf16`, the default on GPUs"},
  {"fp16", "fp16", "there is no fp16; use `precision: bf16` or `f32`"},
  {"dtype torch_dtype mixed_precision", "", "`precision`; master weights follow `optimizer.state`"},
  {"", "fp8_format fp8_recipe", "`precision: fp8`, with `fp8.scaling`"},
  {"device use_cpu", "", "`target`"},
  {"optim", "", "`optimizer.name`: `adamw` or `muon`, perhaps with `optimizer.state: 8bit`"},
  {"learning_rate", "", "`optimizer.lr`"},
  {"lr_scheduler_type lr_scheduler", "lr_decay_style", "`optimizer.schedule`"},
  {"warmup_ratio", "lr_warmup_iters lr_warmup_fraction", "`optimizer.warmup_steps`, in steps"},
  {"", "lr_decay_iters", "`optimizer.schedule_steps`"},
  {"adam_beta1 adam_beta2", "adam_beta1 adam_beta2", "`optimizer.betas`"},
  {"adam_epsilon", "adam_eps", "`optimizer.eps`"},
  {"max_grad_norm", "clip_grad", "`optimizer.clip_grad_norm`"},
  {"use_peft peft_config adapter", "", "`lora`, such as `lora: {rank: 16}`"},
  {"lora_r r", "", "`lora.rank`"},
  {"lora_alpha", "", "`lora.alpha`"},
  {"lora_dropout", "", "`lora.dropout`"},
  {"lora_target_modules target_modules", "", "`lora.targets`"},
  {"trainable_token_indices", "", "`tokens.train`"},
  {"load_in_4bit bnb_4bit_quant_type", "", "`lora.base: nf4`, which is QLoRA"},
  {"load_in_8bit", "", "there is no 8-bit base; use `lora.base: nf4`"},
  {"loss_type", "", "`dpo.loss` or `grpo.loss`"},
  {"reward_funcs reward_weights", "", "`grpo.rewards`"},
  {"num_generations", "", "`grpo.generations`"},
  {"max_completion_length", "", "`grpo.max_tokens` or `distill.max_tokens`"},
  {"num_iterations", "", "`grpo.iterations`"},
  {"importance_sampling_level", "", "`grpo.importance`"},
  {"use_vllm vllm_mode vllm_gpu_memory_utilization", "", "nothing, as lfc samples from the weights that it trains"},
  {"teacher_model teacher_model_name_or_path", "", "`distill.teacher`"},
  {"ref_model", "", "`dpo.reference`; it is never in memory beside the model"},
  {"gradient_checkpointing activation_checkpointing", "recompute_granularity recompute_activations",
   "`recompute`; by default, the least activation checkpointing that fits"},
  {"fsdp fsdp_config", "use_torch_fsdp2 use_megatron_fsdp",
   "`parallel: {dp: GPUS, zero: 3}`, as FSDP is ZeRO-3"},
  {"deepspeed zero_stage", "use_distributed_optimizer",
   "`parallel.dp`, with the ZeRO stage in `parallel.zero`, which is 1 by default"},
  {"num_processes nproc_per_node", "", "`parallel.dp`; or `parallel: auto`, which chooses a layout"},
  {"tp_size", "tensor_model_parallel_size", "`parallel.tp`"},
  {"", "sequence_parallel", "`parallel.sequence`, which is on by default"},
  {"", "pipeline_model_parallel_size", "`parallel.pp`"},
  {"", "num_layers_per_virtual_pipeline_stage", "`parallel.schedule: interleaved`, with `parallel.chunks`"},
  {"cp_size", "context_parallel_size", "`parallel.cp`"},
  {"", "expert_model_parallel_size", "`parallel.ep`"},
  {"activation_offloading offload_optimizer", "optimizer_cpu_offload", "`offload: [optimizer, activations]`, or either"},
  {"router_aux_loss_coef", "moe_aux_loss_coeff", "`moe.balance_loss`"},
  {"", "moe_z_loss_coeff", "`moe.z_loss`"},
  {"", "moe_expert_capacity_factor", "`moe.capacity_factor`"},
  {"attn_implementation flash_attention use_liger_kernel torch_compile", "use_flash_attn",
   "nothing, as the compiler chooses and fuses the kernels"},
  {"full_determinism", "deterministic_mode", "`deterministic: true`"},
  {"save_steps save_strategy", "save_interval", "`checkpoint.every`"},
  {"save_total_limit", "", "`checkpoint.keep`"},
  {"eval_steps eval_strategy", "eval_interval", "`eval.every`"},
  {"", "eval_iters", "`eval.batches`"},
  {"logging_steps", "log_interval tensorboard_dir",
   "nothing, as each step goes to `metrics.jsonl` and TensorBoard"},
};
// clang-format on

std::vector<std::string> wordsOf(std::string_view names) {
  std::vector<std::string> words;
  for (auto word : std::views::split(names, ' '))
    words.emplace_back(word.begin(), word.end());
  return words;
}

} // namespace

std::optional<std::string> explainEquivalent(std::string_view name) {
  std::string last(name.substr(name.rfind('.') + 1));
  last.erase(0, last.find_first_not_of('-'));
  std::ranges::replace(last, '-', '_');
  for (const auto &[trl, megatron, ours] : equivalents)
    if (std::ranges::count(wordsOf(trl), last) + std::ranges::count(wordsOf(megatron), last) > 0)
      return fmt::format("{} is another trainer's setting. In lfc: {}", last, ours);
  return std::nullopt;
}

std::optional<std::string> describeEquivalents(std::string_view trainer) {
  bool isTrl = trainer == "trl";
  if (!isTrl && trainer != "megatron")
    return std::nullopt;
  std::string table = fmt::format("| {} | lfc |\n|---|---|\n", isTrl ? "TRL" : "Megatron");
  for (const auto &[trl, megatron, ours] : equivalents) {
    std::string names;
    for (std::string name : wordsOf(isTrl ? trl : megatron)) {
      std::ranges::replace(name, '_', isTrl ? '_' : '-');
      names += fmt::format("{}`{}{}`", names.empty() ? "" : ", ", isTrl ? "" : "--", name);
    }
    if (!names.empty())
      table += fmt::format("| {} | {} |\n", names, ours);
  }
  return table;
}

} // namespace lfc::recipe
