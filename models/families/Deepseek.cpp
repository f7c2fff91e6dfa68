// DeepSeek, and the families that have its experts and its layer for multi-token prediction.

#include "models/blocks/LatentAttention.h"
#include "models/families/Common.h"
#include "models/objectives/MultiTokenPrediction.h"

namespace lfc::models {
namespace {

/// Gives the layers from `first_k_dense_replace` on the experts, and returns what one more would
/// be. The numbers are the family's defaults, as is the router's scale.
Layer assignDeepseekLayers(LayerStack &stack, Block &attention, Experts &experts, int64_t width,
                           int64_t shared, int64_t dense) {
  Config &config = stack.config;
  config.refuseUnless("moe_layer_freq", 1);
  experts.width = config.width("moe_intermediate_size", width);
  experts.sharedWidth =
      experts.width * config.integer("n_shared_experts", shared, 1, Config::widest / experts.width);
  experts.router.scale = config.positive("routed_scaling_factor", experts.router.scale);
  experts.router.balanceLoss = config.fraction("aux_loss_alpha", 0);
  dense = config.integer("first_k_dense_replace", dense, 0, INT32_MAX);
  const Layer early{&attention, &experts.dense}, late{&attention, &experts};
  stack.assign(late);
  stack.assign(early, [&](int64_t layer) { return layer < dense; });
  return stack.depth < dense ? early : late;
}

/// Its layers are numbered on from the model's own.
MultiTokenPrediction readDeepseekMtp(Config &config, int64_t first, Layer layer) {
  llvm::StringRef key = config.either("num_nextn_predict_layers", "num_mtp_layers");
  std::string name = "model.layers." + std::to_string(first);
  MultiTokenPrediction mtp{
      .depth = config.integer(key, 1, 0, 1024),
      .depthKey = key,
      .layer = layer,
      .followsFinalNorm = true,
      .embeddingNorm = name + ".enorm",
      .hiddenNorm = name + ".hnorm",
      .projection = name + ".eh_proj",
      .block = name,
      .finalNorm = name + ".shared_head.norm",
      .copies = {name + ".embed_tokens.weight", name + ".shared_head.head.weight"}};
  for (int64_t index : llvm::seq(first, first + mtp.depth))
    mtp.prefixes.push_back(llvm::formatv("model.layers.{0}.", index));
  return mtp;
}

Experts routedExperts(const LayerStack &stack, int64_t denseWidth, int64_t count, int64_t topK) {
  return {Mlp(stack, {.width = denseWidth}),
          stack.config.either("num_local_experts", "n_routed_experts"), count,
          "num_experts_per_tok", topK};
}

bool readInterleaving(Config &config) {
  return !config.isNull("rope_interleave") && config.flag("rope_interleave", true);
}

/// `mlp_layer_types`, which comes before `first_k_dense_replace`. False if there is none.
bool assignListedMlps(LayerStack &stack, Experts &experts) {
  const auto types = stack.config.choices("mlp_layer_types", stack.depth, {"dense", "sparse"});
  if (!types.empty())
    stack.config.hide("first_k_dense_replace", "mlp_layer_types");
  for (auto [layer, type] : llvm::zip(stack.layers, types))
    layer.feedForward = type == "dense" ? static_cast<Block *>(&experts.dense) : &experts;
  return !types.empty();
}

/// Which of GLM-5's layers have no indexer: by a list, a pattern, or else a period.
std::vector<bool> readSharedIndexers(const LayerStack &stack) {
  Config &config = stack.config;
  const auto types = config.choices("indexer_types", stack.depth, {"full", "shared"});
  const std::string pattern = types.empty() && config.has("index_topk_pattern")
                                  ? config.letters("index_topk_pattern", "", "FS")
                                  : "";
  const int64_t period = config.size("index_topk_freq", 1);
  const int64_t offset = config.integer("index_skip_topk_offset", 2, 0, Config::deepest);
  if (!types.empty() || !pattern.empty())
    for (const char *key : {"index_topk_freq", "index_skip_topk_offset"})
      config.hide(key, types.empty() ? "index_topk_pattern" : "indexer_types");
  if (!pattern.empty() && std::ssize(pattern) < stack.depth)
    throw ConfigError(
        "index_topk_pattern has {0} letters, but needs one for each of the {1} layers",
        pattern.size(), stack.depth);
  std::vector<bool> shares(stack.depth);
  for (int64_t layer : llvm::seq(stack.depth))
    shares[layer] = !types.empty()     ? types[layer] == "shared"
                    : !pattern.empty() ? pattern[layer] == 'S'
                                       : std::max<int64_t>(layer - offset + 1, 0) % period != 0;
  if (shares.front())
    throw ConfigError("indexer_types makes the first layer shared, but no indexer comes before it; "
                      "make it full");
  return shares;
}

/// DeepSeek-V3.2's layers, which GLM-5 has too.
ModelOutput buildIndexed(LayerStack &stack, const LatentAttentionSettings &defaults,
                         int64_t denseWidth, int64_t groups, int64_t chosenGroups,
                         int64_t vocabulary) {
  Config &config = stack.config;
  config.refuseUnless("rope_interleave", true);
  config.refuseUnless("indexer_rope_interleave", defaults.indexer->interleaved);
  config.refuseUnless("mlp_bias", false);
  LatentAttention attention(stack, defaults);
  Experts experts = routedExperts(stack, denseWidth, 256, 8);
  experts.router.readBiasedSigmoid(config, groups, chosenGroups, 2.5);
  Layer next = assignDeepseekLayers(stack, attention, experts, 2048, 1, 3);
  assignListedMlps(stack, experts);
  return buildWithMtp(stack, {.vocabulary = vocabulary},
                      readDeepseekMtp(config, stack.depth, next));
}

} // namespace

ModelOutput buildDeepseekV2(ModelBuilder &b, Config &config) {
  config.refuseUnless("scoring_func", "softmax");
  config.refuseUnless("norm_topk_prob", false); // transformers and DeepSeek's code disagree on it
  LayerStack stack(b, config);
  LatentAttention attention(stack, {.valueSize = 128, .rope = {.interleaved = true}});
  Mlp mlp(stack, {.bias = config.flag("mlp_bias", false)});
  Experts experts(mlp, config.either("num_experts", "n_routed_experts"), 64, "num_experts_per_tok",
                  0);
  if (config.choice("topk_method", "greedy", {"greedy", "group_limited_greedy"}) != "greedy")
    experts.router.readGroups(config, 1, 1, 1);
  assignDeepseekLayers(stack, attention, experts, 1407, 2, 0);
  return buildDecoder(stack, {.vocabulary = 102400});
}

ModelOutput buildDeepseekV3(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 7168, .depth = 61});
  LatentAttention attention(
      stack, {.heads = 128,
              .kvHeads = 128,
              .valueSize = 128,
              .rope = {.maxPositions = 4096, .interleaved = readInterleaving(config)}});
  Experts experts = routedExperts(stack, 18432, 256, 8);
  experts.router.readBiasedSigmoid(config, 8, 4, 2.5);
  Layer next = assignDeepseekLayers(stack, attention, experts, 2048, 1, 3);
  return buildWithMtp(stack, {.vocabulary = 129280}, readDeepseekMtp(config, stack.depth, next));
}

ModelOutput buildDeepseekV32(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 7168, .depth = 61});
  const LatentAttentionSettings attention{.heads = 128,
                                          .kvHeads = 128,
                                          .valueSize = 128,
                                          .rope = {.maxPositions = 163840, .interleaved = true},
                                          .indexer = IndexerSettings()};
  return buildIndexed(stack, attention, 18432, 8, 4, 129280);
}

ModelOutput buildGlmMoeDsa(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 6144, .depth = 78, .norm = {.epsilon = 1e-5}});
  const LatentAttentionSettings attention{.heads = 64,
                                          .kvHeads = 64,
                                          .queryRank = 2048,
                                          .nopeSize = 192,
                                          .valueSize = 256,
                                          .rope = {.maxPositions = 202752, .interleaved = true},
                                          .indexer =
                                              IndexerSettings{32, true, readSharedIndexers(stack)}};
  return buildIndexed(stack, attention, 12288, 1, 1, 154880);
}

ModelOutput buildGlm4Moe(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.depth = 46, .norm = {.epsilon = 1e-5}});
  const bool norms = config.flag("use_qk_norm", false);
  Attention attention(stack, {.heads = 96,
                              .kvHeads = 8,
                              .qkvBias = config.flag("attention_bias", false),
                              .rope = {.maxPositions = 131072, .rotaryFactor = 0.5},
                              .queryNorm = norms ? ".q_norm" : "",
                              .keyNorm = norms ? ".k_norm" : ""});
  Experts experts = routedExperts(stack, 10944, 128, 8);
  experts.router.readBiasedSigmoid(config, 1, 1, 1);
  Layer next = assignDeepseekLayers(stack, attention, experts, 1408, 1, 1);
  return buildWithMtp(stack, {.vocabulary = 151552}, readDeepseekMtp(config, stack.depth, next));
}

ModelOutput buildGlm4MoeLite(ModelBuilder &b, Config &config) {
  LayerStack stack(b, config, {.hidden = 2048, .depth = 47, .norm = {.epsilon = 1e-5}});
  LatentAttention attention(
      stack, {.heads = 20,
              .kvHeads = 20,
              .queryRank = 768,
              .nopeSize = 192,
              .valueSize = 256,
              .rope = {.maxPositions = 202752, .interleaved = readInterleaving(config)}});
  Experts experts = routedExperts(stack, 10240, 64, 4);
  experts.router.readBiasedSigmoid(config, 1, 1, 1.8);
  Layer next = assignDeepseekLayers(stack, attention, experts, 1536, 1, 1);
  if (!assignListedMlps(stack, experts)) // transformers would not read it
    config.refuseUnless("first_k_dense_replace", 1);
  return buildWithMtp(stack, {.vocabulary = 154880}, readDeepseekMtp(config, stack.depth, next));
}

} // namespace lfc::models
