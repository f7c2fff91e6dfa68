#include "models/blocks/DeltaNet.h"
#include "models/blocks/LatentAttention.h"
#include "models/families/Common.h"

namespace lfc::models {
namespace {

/// Whether each layer has full attention. `published` counts layers from 1.
std::vector<bool> readKimiLayers(Config &config, Config &published, int64_t depth) {
  const auto types = config.choices("layer_types", depth, {"full_attention", "linear_attention"});
  const auto full = published.integers("full_attn_layers"),
             linear = published.integers("kda_layers");
  const bool isListed = published.has("full_attn_layers") && published.has("kda_layers");
  std::vector<bool> attends;
  for (int64_t layer : llvm::seq(depth)) {
    const bool isFull = llvm::is_contained(full, layer + 1);
    if (types.empty() && isListed && isFull == llvm::is_contained(linear, layer + 1))
      throw ConfigError("linear_attn_config must have layer {0} in either full_attn_layers or "
                        "kda_layers, but has it in {1}",
                        layer + 1, isFull ? "both" : "neither");
    attends.push_back(!types.empty() ? types[layer] == "full_attention"
                      : isListed     ? isFull
                                     : layer > 0 && layer % 4 == 0);
  }
  return attends;
}

DeltaNetSettings readKimiDeltaNet(Config &config, Config &published) {
  auto read = [&](llvm::StringRef key, llvm::StringRef winner, int64_t fallback, int64_t most) {
    const int64_t value =
        published.integer(winner, config.integer(key, fallback, 1, most), 1, most);
    if (published.has(winner))
      config.hide(key, "linear_attn_config." + winner);
    return value;
  };
  const int64_t heads = read("linear_num_heads", "num_heads", 32, 4096);
  const int64_t size = read("linear_head_dim", "head_dim", 128, 1024);
  return {heads, heads, size, size,
          read("linear_conv_kernel_dim", "short_conv_kernel_size", 4, 16)};
}

Experts kimiExperts(const Mlp &dense) {
  Config &config = dense.stack.config;
  config.refuseUnless("moe_layer_freq", 1);
  config.refuseUnless("moe_router_activation_func", "sigmoid");
  config.refuseUnless("num_expert_group", 1);
  Experts experts(dense, config.either("num_local_experts", "num_experts"), 256,
                  config.either("num_experts_per_tok", "num_experts_per_token"), 8);
  experts.module = ".block_sparse_moe";
  experts.matrices = {"w1", "w3", "w2"};
  experts.width = config.width("moe_intermediate_size", 1024);
  experts.sharedWidth =
      experts.width * config.integer(config.either("n_shared_experts", "num_shared_experts"), 1, 1,
                                     Config::widest / experts.width);
  experts.router.readBiasedSigmoid(config, 1, 1, 2.446);
  experts.router.renormalizes =
      config.flag(config.either("norm_topk_prob", "moe_renormalize"), true);
  return experts;
}

} // namespace

ModelOutput buildKimiLinear(ModelBuilder &b, Config &config) {
  config.refuseUnless("mla_use_nope", true);
  config.refuseUnless("tie_word_embeddings", false); // transformers would not tie them
  LayerStack stack(b, config, {.hidden = 2304, .depth = 27, .norm = {.epsilon = 1e-5}});
  Config published = config.object("linear_attn_config");
  KimiDeltaAttention linear(stack, readKimiDeltaNet(config, published));
  LatentAttention attention(
      stack,
      {.kvHeads = 32, .queryRank = 0, .valueSize = 128, .rotates = false, .layerTypesKey = ""});
  Experts experts = kimiExperts(Mlp(stack, {.width = 9216}));

  const auto attends = readKimiLayers(config, published, stack.depth);
  const auto types = config.choices("mlp_layer_types", stack.depth, {"dense", "sparse"});
  const int64_t dense = config.integer("first_k_dense_replace", 1, 0, INT32_MAX);
  if (!types.empty())
    config.hide("first_k_dense_replace", "mlp_layer_types");
  b.facts.renamed = {".self_attn.=.self_attn.forget_gate.", ".block_sparse_moe.=.mlp."};
  for (int64_t index : llvm::seq(stack.depth)) {
    Layer &layer = stack.layers[index];
    layer = {attends[index] ? static_cast<Block *>(&attention) : &linear, &experts};
    if (types.empty() ? index >= dense : types[index] == "sparse")
      continue;
    layer.feedForward = &experts.dense;
    // As published, a dense layer has `mlp`, but transformers saves it under the experts' name.
    b.facts.renamed.push_back(llvm::formatv(".{0}.mlp.=.{0}.block_sparse_moe.", index));
  }
  return buildDecoder(stack, {.vocabulary = 163840, .paddingToken = 163839});
}

} // namespace lfc::models
