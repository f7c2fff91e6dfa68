#include "models/blocks/Mamba2Mixer.h"
#include "models/families/Common.h"

namespace lfc::models {

ModelOutput buildMamba2(ModelBuilder &b, Config &config) {
  b.facts.beyondPeft = {".out_proj"};
  LayerStack stack(b, config,
                   {.depth = 64,
                    .stddev = 0.1,
                    .norm = {.epsilon = 1e-5},
                    .residual = {.exact = config.flag("residual_in_fp32", true)},
                    .keys = {.epsilon = "layer_norm_epsilon"},
                    .base = "backbone.",
                    .finalNorm = "norm_f",
                    .mixer = {".norm"}});
  const Mamba2Settings s{.heads = config.integer("num_heads", 128, 1, 4096),
                         .headSize = config.width("head_dim", 64),
                         .groups = config.size("n_groups", 8),
                         .stateSize = config.integer("state_size", 128, 1, 4096),
                         .kernelSize = config.integer("conv_kernel", 4, 1, 16),
                         .chunk = config.size("chunk_size", 256),
                         .activation = readActivation(config, "hidden_act", "silu"),
                         .projectionBias = config.flag("use_bias", false),
                         .convolutionBias = config.flag("use_conv_bias", true),
                         .timeStepLimits = config.interval("time_step_limit"),
                         .initialTimeSteps = {config.positive("time_step_min", 0.001),
                                              config.positive("time_step_max", 0.1),
                                              config.fraction("time_step_floor", 1e-4)},
                         .outputScale = config.flag("rescale_prenorm_residual", false)
                                            ? 1 / std::sqrt(stack.depth)
                                            : 1};
  int64_t inner = stack.hidden * config.integer("expand", 2, 1, Config::widest / stack.hidden);
  if (s.heads * s.headSize != inner)
    throw ConfigError("num_heads x head_dim is {0} x {1}, but must equal hidden_size x expand, {2}",
                      s.heads, s.headSize, inner);
  Mamba2Mixer mixer(stack, s);
  stack.assign({.mixer = &mixer});
  return buildDecoder(
      stack, {.vocabulary = 32768, .embedding = "embeddings", .keys = {.paddingToken = ""}});
}

} // namespace lfc::models
