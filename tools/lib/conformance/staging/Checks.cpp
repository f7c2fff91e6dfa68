#include "tools/lib/conformance/staging/Checks.h"

#include <nlohmann/json.hpp>

namespace lfc::conformance {
namespace {

constexpr const char *llama = R"({"model_type": "llama", "vocab_size": 300, "hidden_size": 128,
  "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
  "num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.06})";
constexpr const char *gpt2 = R"({"model_type": "gpt2", "n_embd": 128, "n_layer": 1, "n_head": 4,
  "n_positions": 128})";
constexpr const char *biased = R"({"attention_bias": true, "mlp_bias": true})";
constexpr const char *windowed = R"({"model_type": "mistral", "sliding_window": 40, "head_dim": 128,
  "num_attention_heads": 2, "num_key_value_heads": 1})";
constexpr const char *latent = R"({"model_type": "deepseek_v2", "num_hidden_layers": 1,
  "first_k_dense_replace": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
  "q_lora_rank": null, "kv_lora_rank": 32, "num_experts_per_tok": 2})";
constexpr const char *routed =
    R"({"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2})";
/// In bf16, a near tie between two experts would go either way. So every token takes both.
constexpr const char *unrouted =
    R"({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2})";
/// With a window of 1 and one layer, a token's experts depend on its id alone. A few ids then leave
/// many groups empty, and give no near tie.
constexpr const char *sparse = R"({"model_type": "mixtral", "num_local_experts": 64,
  "num_experts_per_tok": 2, "intermediate_size": 64, "num_hidden_layers": 1, "sliding_window": 1})";
/// Each matmul has a K that ends within a block of 128.
constexpr const char *ragged = R"({"attention_bias": true, "mlp_bias": true, "hidden_size": 144,
  "intermediate_size": 272, "head_dim": 48, "num_hidden_layers": 1})";
/// Scores are of the order of the cap, so that it bends them.
constexpr const char *capped = R"({"model_type": "gemma2", "head_dim": 64, "num_hidden_layers": 1,
  "query_pre_attn_scalar": 16, "attn_logit_softcapping": 1.5, "sliding_window": 4096})";
constexpr const char *gemma2 = R"({"model_type": "gemma2", "head_dim": 256, "sliding_window": 40,
  "num_attention_heads": 2, "num_key_value_heads": 1, "query_pre_attn_scalar": 64,
  "attn_logit_softcapping": 1.5})";
constexpr const char *wide = R"({"head_dim": 256, "num_attention_heads": 2,
  "num_key_value_heads": 1, "num_hidden_layers": 1})";
/// Heads that are no power of two have slopes of two series.
constexpr const char *alibi = R"({"model_type": "bloom", "hidden_size": 192,
  "num_attention_heads": 6, "num_hidden_layers": 1})";
/// With no RoPE, attention reads q and k where the merged projection left them.
constexpr const char *unrotated = R"({"model_type": "smollm3", "no_rope_layers": [0, 0]})";
constexpr const char *dropping = R"({"attention_dropout": 0.5, "num_hidden_layers": 1})";

/// A few times what sums in another order come to.
constexpr Tolerance inF32 = {2e-4};
/// Two runs that round independently are √2 times as far apart as each is from f32. A library's
/// attention also rounds its probabilities to bf16, which the CPU's does not.
constexpr Tolerance inBf16 = {0.06, 2}, inFp8 = {0.3, 1.5};
/// Other masks move the results by up to 5%. A backward pass with the wrong one loses two thirds of
/// the fall.
constexpr Tolerance overMasks = {0.15};

constexpr const char *bf16 = "precision=bf16", *fp8 = "precision=fp8";
constexpr const char *muon = "optimizer={name: muon, ns_matmul_dtype: f32, lr: 0.01}";
constexpr const char *dp = "parallel.dp=2", *cp = "parallel.cp=2";
constexpr const char *sft = "task=sft", *packed = "data.pack=true", *longer = "seq_length=160";
constexpr const char *lora = "lora={rank: 16, alpha: 32}";
/// Only weights whose gradients pass through attention's backward pass.
constexpr const char *onlyQkv = R"(optimizer.groups=[{match: "*.q_proj.*", lr_scale: 1},
  {match: "*.k_proj.*", lr_scale: 1}, {match: "*.v_proj.*", lr_scale: 1},
  {match: "*", name: frozen}])";

} // namespace

// Adam's epsilon is large, so that an update follows its gradient's size and not only its sign.
const char *const recipeText = R"(
model: .
init: random
precision: f32
kernels: library
seq_length: 96
micro_batch_size: 1
global_batch_size: 2
steps: 2
timeout: 3m
optimizer: {lr: 0.1, eps: 0.1, schedule: constant}
)";

std::span<const Check> allChecks() {
  constexpr const char *matmuls = "products.library", *collectives = "collectives.files";
  constexpr const char *attention = "attention.library";
  const std::vector<std::string> every = {"products", "experts", "attention"};
  using enum Data;
  using enum Procedure;
  // clang-format off
  static const std::vector<Check> checks = {
      {"kernels", "elementwise, row and column kernels, scatter, generated matmuls and attention",
       {}, "chip", "{}", {}, inF32},
      {"kernels-bf16", "the same in bf16, on tensor cores", {}, "chip", "{}", {bf16}, inBf16},
      {"kernels-dropout", "layer norm, GELU and random masks", {}, "chip", gpt2, {}, inF32},
      {"kernels-window", "attention in a window, with heads of 128", {}, "chip", windowed, {}, inF32},
      {"kernels-experts", "routing, sorting and generated grouped matmuls",
       {}, "chip", routed, {}, inF32},
      {"kernels-packed", "attention over packed samples of many lengths, and padding after them",
       {}, "chip", "{}", {sft, packed, longer}, inF32, {}, Samples},
      {"kernels-cache", "generating: prefill, scoring and decoding over a KV cache",
       {}, "chip", "{}", {"precision=f32"}, inF32, {}, Random, Serve},
      {"offload", "copies to and from host memory",
       {}, "chip", "{}", {"offload=[optimizer, activations]"}, inF32},

      {"tensor-cores-packed", "lfc's own attention, with a soft cap, a window and packed samples",
       {}, "chip", gemma2, {bf16, sft, packed, longer}, inBf16, {}, Samples},
      {"tensor-cores-dropout", "the same with dropout, and matmuls with biases and GELU",
       {}, "chip", gpt2, {bf16}, inBf16},
      {"tensor-cores-experts", "its grouped matmuls, with their gathers and SwiGLU",
       {}, "chip", unrouted, {bf16}, inBf16},
      {"tensor-cores-lora", "its matmuls, grouped ones too, with an adapter's term",
       {}, "chip", unrouted, {bf16, sft, lora, longer}, inBf16, {}, Samples},
      {"tensor-cores-cache", "its attention over a KV cache",
       {}, "chip", "{}", {bf16}, inBf16, {}, Random, Serve},

      {"products", "the library's matmuls, with biases", {"products"}, matmuls, biased, {}, inF32},
      {"products-bf16", "the same from bf16, to bf16 and f32",
       {"products"}, matmuls, biased, {bf16}, inBf16},
      {"products-batched", "Muon's batches", {"products"}, matmuls, "{}", {muon}, inF32},
      {"products-fp8", "FP8 with a scale for each tensor",
       {"products"}, "products.fp8", "{}", {fp8, "fp8.scaling=tensor"}, inFp8},
      {"products-fp8-blocks", "FP8 with a scale for each block, biases, and a last block cut short",
       {"products", "experts"}, "products.fp8", ragged, {fp8, "seq_length=144"}, inFp8},
      {"attention", "the library's attention, with GQA and a window",
       {"attention"}, attention, windowed, {bf16}, inBf16},
      {"attention-latent", "the same with keys of 192 and values of 128",
       {"attention"}, "attention.latent", latent, {bf16}, inBf16},
      {"attention-packed", "packed samples of many lengths, and padding after them",
       {"attention"}, attention, "{}", {bf16, sft, packed, longer}, inBf16, {}, Samples},
      {"attention-samples", "the same samples without data.pack, in a window",
       {"attention"}, attention, windowed,
       {bf16, sft, longer, "micro_batch_size=2", "global_batch_size=6"}, inBf16, {}, Samples},
      {"attention-slices", "packed samples whose q, k and v are slices of one tensor",
       {"attention"}, attention, unrotated, {bf16, sft, packed, longer}, inBf16, {}, Samples},
      {"attention-softcap", "a soft cap", {"attention"}, attention, capped, {bf16}, inBf16},
      {"attention-alibi", "ALiBi", {"attention"}, attention, alibi, {bf16}, inBf16},
      {"attention-256", "heads of 256", {"attention"}, attention, wide, {bf16}, inBf16},
      {"attention-gemma2", "a soft cap, a window, heads of 256 and packed samples at once",
       {"attention"}, attention, gemma2, {bf16, sft, packed, longer}, inBf16, {}, Samples},
      {"attention-dropout", "that the backward pass has the forward pass's mask, new in each step",
       {"attention"}, attention, dropping, {bf16, onlyQkv}, overMasks, {}, OneBatch, Descend},
      {"attention-cache", "generating over a KV cache",
       {"attention"}, attention, "{}", {bf16}, inBf16, {}, Random, Serve},
      {"experts", "the library's grouped matmuls",
       {"experts"}, "experts.library", unrouted, {bf16}, inBf16},
      {"experts-uneven", "64 groups, uneven and empty, that change between two micro-batches",
       {"experts"}, "experts.library", sparse,
       {bf16, "micro_batch_size=3", "global_batch_size=6", "optimizer.lr=0"}, inBf16, {}, FewTokens},
      {"experts-lora", "the same added to an adapter's",
       {"experts"}, "experts.library", unrouted, {bf16, lora}, inBf16},
      {"experts-fp8", "FP8 with a scale for each block, native or rounded",
       {"products", "experts"}, "chip", unrouted, {fp8, "seq_length=128"}, inFp8},

      {"all-reduce", "replicas", {}, collectives, "{}", {}, inF32, {dp, "parallel.zero=0"}},
      {"gather-scatter", "all-gather and reduce-scatter, in bf16",
       {}, collectives, "{}", {bf16}, inBf16, {"parallel.tp=2"}},
      {"send-receive", "a pipeline", {}, collectives, "{}", {}, inF32, {"parallel.pp=2"}},
      {"permute", "ring attention", {}, collectives, "{}", {}, inF32, {cp}},
      {"all-to-all", "attention by heads",
       {}, collectives, "{}", {}, inF32, {cp, "parallel.cp_mode=ulysses"}},
      {"expert-exchange", "tokens to their experts and back",
       {}, collectives, routed, {}, inF32, {dp, "parallel.ep=2"}},
      {"muon-owners", "shards to their owners and back", {}, collectives, "{}", {muon}, inF32, {dp}},

      {"training", "eight steps in bf16, with every library",
       every, "chip", "{}", {bf16, "steps=8", "kernels=auto"}, inBf16},
      {"warm-cache", "a second run, which tunes nothing before it captures",
       every, "chip", unrouted, {bf16, "kernels=auto"}, inBf16, {}, Random, TrainTwice},
      {"deterministic", "two runs that agree in every bit",
       every, "chip", unrouted, {bf16, "deterministic=true"}, inBf16, {}, Random, Reproduce},
      {"lora", "adapters, on samples of many lengths",
       every, "chip", "{}", {bf16, sft, lora, longer, "global_batch_size=6"}, inBf16, {}, Samples},
      {"dpo", "pairs that share a prompt, and the reference's scores",
       every, "chip", "{}", {bf16, "task=dpo", "global_batch_size=3"}, inBf16, {}, Pairs},
      {"layouts", "dp, pp and ep at once on four ranks, with every library",
       every, collectives, unrouted, {bf16, "global_batch_size=4"}, inBf16,
       {dp, "parallel.pp=2", "parallel.ep=2"}},
  };
  // clang-format on
  return checks;
}

std::string configOf(const Check &check) {
  nlohmann::json config = nlohmann::json::parse(llama), own = nlohmann::json::parse(check.config);
  if (own.contains("n_embd"))
    config = {{"vocab_size", config["vocab_size"]},
              {"initializer_range", config["initializer_range"]}};
  config.update(own);
  return config.dump();
}

} // namespace lfc::conformance
