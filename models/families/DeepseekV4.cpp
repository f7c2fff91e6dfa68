#include "models/blocks/CompressedAttention.h"
#include "models/blocks/HyperConnections.h"
#include "models/families/Common.h"

namespace lfc::models {
namespace {

using Kind = CompressedAttention::Kind;

/// Tensors have the names that transformers holds them under, as adapters need. DeepSeek's files
/// and those of `save_pretrained` have these others.
constexpr std::array otherNames = {
    "head.=lm_head.",
    "embed_tokens.=embed.",
    "hc_head.hc_=hc_head_",
    ".self_attn.=.attn.",
    ".mlp.=.ffn.",
    ".input_layernorm.=.attn_norm.",
    ".post_attention_layernorm.=.ffn_norm.",
    ".attn_hc.=.hc_attn_",
    ".ffn_hc.=.hc_ffn_",
    ".sinks=.attn_sink",
    ".compressor.indexer.=.indexer.compressor.",
    ".compressor.indexer.scorer.weights_proj.=.indexer.weights_proj.",
    ".compressor.indexer.q_b_proj.=.indexer.wq_b.",
    "attn.kv_norm.=attn.norm.",
    "compressor.kv_norm.=compressor.norm.",
    "indexer.kv_norm.=indexer.norm.",
    ".position_bias=.ape",
    ".q_a_proj.=.wq_a.",
    ".q_a_norm.=.q_norm.",
    ".q_b_proj.=.wq_b.",
    ".kv_proj.=.wkv.",
    ".gate_proj.=.wgate.",
    ".o_a_proj.=.wo_a.",
    ".o_b_proj.=.wo_b.",
    ".gate.e_score_correction_bias=.gate.bias",
    "shared_experts.gate_proj.=shared_experts.w1.",
    "shared_experts.down_proj.=shared_experts.w2.",
    "shared_experts.up_proj.=shared_experts.w3."};

template <typename List>
void requireAllLayers(const LayerStack &stack, llvm::StringRef key, const List &list) {
  if (!list.empty() && std::ssize(list) < stack.depth)
    throw ConfigError("{0} has {1} entries, but needs one for each of the {2} layers", key,
                      list.size(), stack.depth);
}

/// By a list of names, or else of DeepSeek's own numbers, which only stand for the kinds.
std::vector<Kind> readKinds(const LayerStack &stack) {
  Config &config = stack.config;
  const std::vector<llvm::StringRef> names = {"sliding_attention", "compressed_sparse_attention",
                                              "heavily_compressed_attention"};
  constexpr std::array<int64_t, 3> numbers = {0, 4, 128};
  const auto types = config.choices("layer_types", std::nullopt, names);
  const std::vector<int64_t> ratios = config.integers("compress_ratios");
  if (!types.empty())
    config.hide("compress_ratios", "layer_types");
  requireAllLayers(stack, "layer_types", types);
  requireAllLayers(stack, "compress_ratios", types.empty() ? ratios : std::vector<int64_t>());
  std::vector<Kind> kinds;
  for (int64_t layer : llvm::seq(stack.depth)) {
    const int64_t index = !types.empty()    ? llvm::find(names, types[layer]) - names.begin()
                          : !ratios.empty() ? llvm::find(numbers, ratios[layer]) - numbers.begin()
                          : layer > 2 && layer % 2 == 1 ? 1
                                                        : 2;
    if (index == std::ssize(numbers))
      throw ConfigError("compress_ratios has {0}, but may have only 0, 4 and 128; for other "
                        "lengths of runs, set compress_rates",
                        ratios[layer]);
    kinds.push_back(static_cast<Kind>(index));
  }
  return kinds;
}

int64_t readRun(Config &config, llvm::StringRef olderKey, llvm::StringRef type, int64_t fallback) {
  return config.integer(olderKey, config.object("compress_rates").integer(type, fallback, 2, 4096),
                        2, 4096);
}

} // namespace

ModelOutput buildDeepseekV4(ModelBuilder &b, Config &config) {
  config.refuseUnless("mlp_bias", false);
  config.refuseUnless("n_shared_experts", 1);
  config.refuseUnless("norm_topk_prob", true);
  config.refuseUnless("topk_method", "noaux_tc");
  config.refuseUnless("router_jitter_noise", 0);
  LayerStack stack(b, config, {.depth = 43});
  HyperConnections streams(stack);
  stack.connect = std::bind_front(&HyperConnections::connect, &streams);
  stack.mixer.connection = ".attn_hc";
  stack.feedForward.connection = ".ffn_hc";
  CompressedAttention attention(
      stack, readKinds(stack),
      readRun(config, "compress_rate_csa", "compressed_sparse_attention", 4),
      readRun(config, "compress_rate_hca", "heavily_compressed_attention", 128));
  const Decoder decoder{.vocabulary = 129280,
                        .afterEmbedding = std::bind_front(&HyperConnections::spread, &streams),
                        .head = {.name = "head"}};

  Mlp shared(stack,
             {.width = 2048,
              .limit = config.positive("swiglu_limit", 10),
              .keys = {.width = config.either("intermediate_size", "moe_intermediate_size")}});
  Experts experts(shared, config.either("num_local_experts", "n_routed_experts"), 256,
                  "num_experts_per_tok", 6);
  experts.sharedWidth = experts.width;
  experts.matrices = {"w1", "w3", "w2"};
  Router &router = experts.router;
  router.score =
      config.choice("scoring_func", "sqrtsoftplus", {"sigmoid", "sqrtsoftplus"}) == "sigmoid"
          ? Router::Score::Sigmoid
          : Router::Score::SqrtSoftplus;
  router.renormalizes = true;
  router.scale = config.positive("routed_scaling_factor", 1.5);
  router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  Experts hashed = experts;
  hashed.router.tableName = ".gate.tid2eid";
  hashed.router.vocabulary = config.size("vocab_size", decoder.vocabulary);
  router.biasName = ".gate.e_score_correction_bias";
  router.biasShape = {router.experts};

  const auto types = config.choices("mlp_layer_types", std::nullopt, {"hash_moe", "moe"});
  const int64_t hashedLayers = config.integer("num_hash_layers", 3, 0, Config::deepest);
  requireAllLayers(stack, "mlp_layer_types", types);
  if (!types.empty())
    config.hide("num_hash_layers", "mlp_layer_types");
  stack.assign({&attention, &experts});
  stack.assign({&attention, &hashed}, [&](int64_t layer) {
    return types.empty() ? layer < hashedLayers : types[layer] == "hash_moe";
  });

  b.facts.renamed.assign(otherNames.begin(), otherNames.end());
  b.facts.sparePrefixes = {"mtp."};
  ModelOutput output = decoder.runLayers(stack);
  b.layer.reset();
  output.hidden = stack.normalize(streams.collapse("model.hc_head.hc_", output.hidden));
  return output;
}

} // namespace lfc::models
