#include "models/blocks/Mamba2Mixer.h"
#include "models/families/Common.h"

namespace lfc::models {
namespace {

/// A letter for each layer: M for Mamba-2, * for attention, E for experts and - for an MLP.
std::string readLayerPattern(Config &config) {
  const llvm::StringRef key = config.either("layer_types", "layers_block_type");
  config.hide("num_hidden_layers", config.has(key) ? key : "hybrid_override_pattern");
  if (!config.has(key))
    return config.letters("hybrid_override_pattern", "ME*-", "ME*-");
  config.hide("hybrid_override_pattern", key);
  const llvm::StringMap<char> letters = {
      {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
      {"attention", '*'},        {"moe", 'E'},   {"mlp", '-'}};
  auto names = llvm::to_vector(letters.keys());
  llvm::sort(names);
  std::string pattern;
  for (const std::string &type : config.choices(key, std::nullopt, names))
    pattern += letters.lookup(type);
  return pattern;
}

Mamba2Settings readNemotronMamba(Config &config, int64_t depth) {
  const double leastStep = config.positive(config.either("mamba_dt_min", "time_step_min"), 0.001);
  return {.heads = config.integer("mamba_num_heads", 128, 1, 4096),
          .headSize = config.width("mamba_head_dim", 64),
          .groups = config.size(config.either("mamba_n_groups", "n_groups"), 8),
          .stateSize = config.integer("ssm_state_size", 128, 1, 4096),
          .kernelSize = config.integer(config.either("mamba_d_conv", "conv_kernel"), 4, 1, 16),
          .chunk = config.size(config.either("mamba_chunk_size", "chunk_size"), 128),
          .activation = readActivation(config, "mamba_hidden_act", "silu"),
          .projectionBias = config.flag("use_bias", false),
          .convolutionBias = config.flag(config.either("mamba_conv_bias", "use_conv_bias"), true),
          .timeStepLimits = {leastStep, INFINITY}, // as in transformers, whatever time_step_limit
          .initialTimeSteps = {leastStep,
                               config.positive(config.either("mamba_dt_max", "time_step_max"), 0.1),
                               config.fraction(
                                   config.either("mamba_dt_init_floor", "time_step_floor"), 1e-4)},
          .outputScale = config.flag("rescale_prenorm_residual", true) ? 1 / std::sqrt(depth) : 1};
}

} // namespace

ModelOutput buildNemotronH(ModelBuilder &b, Config &config) {
  config.refuseUnless("sliding_window", nullptr);
  config.refuseUnless("hidden_dropout", 0);
  config.refuseUnless("attention_bias", false);
  b.facts.renamed = {"backbone.=model."};
  b.facts.sparePrefixes = {"mtp."};
  b.facts.beyondPeft = {".out_proj", ".experts."};
  const std::string pattern = readLayerPattern(config);
  LayerStack stack(b, config,
                   {.depth = std::ssize(pattern),
                    .norm = {.epsilon = 1e-5},
                    .residual = {.exact = config.flag("residual_in_fp32", false)},
                    .keys = {.depth = "", .epsilon = "layer_norm_epsilon"},
                    .base = "backbone.",
                    .finalNorm = "norm_f",
                    .mixer = {".norm"},
                    .feedForward = {".norm"}});
  Mamba2Mixer mamba(stack, readNemotronMamba(config, stack.depth), "mamba_num_heads");
  Attention attention(stack, {.kvHeads = 8,
                              .headSize = 128,
                              .positions = Positions::None,
                              .module = ".mixer",
                              .keys = {.layerTypes = ""}});
  Mlp mlp(stack, {.width = 21504,
                  .activation = "relu2",
                  .bias = config.flag("mlp_bias", false),
                  .form = MlpSettings::Form::Plain,
                  .module = ".mixer",
                  .keys = {.activation = "mlp_hidden_act"}});
  Experts experts(mlp, config.either("num_local_experts", "n_routed_experts"), 8,
                  "num_experts_per_tok", 2);
  experts.width = config.width("moe_intermediate_size", 7688);
  experts.sharedWidth = config.width("moe_shared_expert_intermediate_size", 7688);
  experts.latentWidth = config.has("moe_latent_size") ? config.width("moe_latent_size", 1) : 0;
  experts.router.readBiasedSigmoid(config, 1, 1, 1);

  for (auto [layer, letter] : llvm::zip_equal(stack.layers, pattern))
    layer = letter == 'M'   ? Layer{.mixer = &mamba}
            : letter == '*' ? Layer{.mixer = &attention}
            : letter == 'E' ? Layer{.feedForward = &experts}
                            : Layer{.feedForward = &mlp};
  return buildDecoder(
      stack, {.vocabulary = 131072, .embedding = "embeddings", .keys = {.paddingToken = ""}});
}

} // namespace lfc::models
