#include "models/blocks/Mamba2Mixer.h"
#include "models/families/Common.h"

namespace lfc::models {
namespace {

Mamba2Settings readGraniteMamba(Config &config, int64_t hidden) {
  config.refuseUnless("mamba_n_groups", 1); // its norm is over all heads
  const int64_t heads = config.integer("mamba_n_heads", 128, 1, 4096);
  const int64_t inner = config.integer("mamba_expand", 2, 1, 64) * hidden;
  config.requireDivisor("mamba_n_heads", heads, "mamba_expand x hidden_size", inner);
  if (!config.equals("mamba_d_head", "auto"))
    config.refuseUnless("mamba_d_head", inner / heads);
  return {.heads = heads,
          .headSize = inner / heads,
          .groups = 1,
          .stateSize = config.integer("mamba_d_state", 256, 1, 4096),
          .kernelSize = config.integer("mamba_d_conv", 4, 1, 16),
          .chunk = config.size("mamba_chunk_size", 256),
          .activation = readActivation(config, "hidden_act", "silu"),
          .projectionBias = config.flag("mamba_proj_bias", false),
          .convolutionBias = config.flag("mamba_conv_bias", true),
          .timeStepLimits = config.interval("time_step_limit"),
          .initialTimeSteps = {0.001, 0.1, 1e-4}};
}

/// Its modules hang on the layer, as the shared MLP does.
Experts graniteExperts(Mlp shared) {
  Config &config = shared.stack.config;
  const std::string block = ".block_sparse_moe", sharedModule = std::exchange(shared.module, "");
  Experts experts(shared, "num_local_experts", 8, "num_experts_per_tok", 2);
  experts.width = config.width("intermediate_size", 11008);
  experts.sharedWidth = shared.settings.width;
  experts.sharedModule = sharedModule;
  experts.stackInCheckpoints("output_major");
  experts.stacks = {block + ".input_linear.weight", block + ".output_linear.weight"};
  shared.b.facts.beyondPeft = {block + "."};
  experts.router.module = block + ".router.layer";
  experts.router.renormalizes = true;
  experts.router.balanceLoss = config.fraction("router_aux_loss_coef", 0.001);
  shared.b.facts.renamed = {experts.stacks[0] + "=" + block + ".experts.gate_up_proj",
                            experts.stacks[1] + "=" + block + ".experts.down_proj",
                            ".router.layer.weight=.router.weight"};
  return experts;
}

} // namespace

ModelOutput buildGraniteMoeHybrid(ModelBuilder &b, Config &config) {
  config.refuseUnless("normalization_function", "rmsnorm");
  LayerStack stack(b, config, {.residual = {.scale = config.positive("residual_multiplier", 1)}});
  const std::vector<std::string> types =
      config.choices(config.either("layers_block_type", "layer_types"), stack.depth,
                     {"attention", "full_attention", "linear_attention", "mamba"});
  Mamba2Mixer mamba(stack, readGraniteMamba(config, stack.hidden), "mamba_n_heads");
  mamba.module = ".mamba";
  const bool rotates = config.choice("position_embedding_type", "nope", {"nope", "rope"}) == "rope";
  Attention attention(stack, {.positions = rotates ? Positions::Rope : Positions::None,
                              .scale = config.positive("attention_multiplier", 1),
                              .keys = {.layerTypes = "", .bias = "attention_bias"}});
  Mlp mlp(stack, {.width = 1024,
                  .form = MlpSettings::Form::Fused,
                  .module = ".shared_mlp",
                  .up = ".input_linear",
                  .down = ".output_linear",
                  .keys = {.width = "shared_intermediate_size"}});
  std::optional<Experts> experts;
  if (!config.equals("num_local_experts", 0))
    experts.emplace(graniteExperts(mlp));
  Block *feedForward = experts ? static_cast<Block *>(&*experts) : &mlp;

  stack.assign({&mamba, feedForward});
  stack.assign({&attention, feedForward}, [&](int64_t layer) {
    return !types.empty() && (types[layer] == "attention" || types[layer] == "full_attention");
  });
  return buildDecoder(stack, {.vocabulary = 32000,
                              .embeddingScale = config.positive("embedding_multiplier", 1),
                              .head = {.scale = 1 / config.positive("logits_scaling", 1)}});
}

} // namespace lfc::models
