#include "models/blocks/Heads.h"
#include "models/blocks/StateSpace.h"
#include "models/families/Families.h"

namespace lfc::models {
namespace {

StateSpace readMixer(Config &config, int64_t hidden, int64_t layers) {
  StateSpace mixer{
      .heads = config.integer("num_heads", 128, 1, 4096),
      .headSize = config.width("head_dim", 64),
      .groups = config.size("n_groups", 8),
      .stateSize = config.integer("state_size", 128, 1, 4096),
      .taps = config.integer("conv_kernel", 4, 1, 16),
      .chunk = config.size("chunk_size", 256),
      .activation = readActivation(config, "hidden_act", "silu"),
      .epsilon = config.positive("layer_norm_epsilon", 1e-5),
      .projectionBias = config.flag("use_bias", false),
      .convolutionBias = config.flag("use_conv_bias", true),
      .stepLimits = config.interval("time_step_limit"),
      .deviation = config.positive("initializer_range", 0.1),
      .freshSteps = {config.positive("time_step_min", 0.001), config.positive("time_step_max", 0.1),
                     config.share("time_step_floor", 1e-4)},
      .outputScale = config.flag("rescale_prenorm_residual", false) ? 1 / std::sqrt(layers) : 1};
  int64_t expand = config.integer("expand", 2, 1, Config::widest / hidden);
  if (mixer.heads * mixer.headSize != hidden * expand)
    throw ConfigError("num_heads x head_dim is {0} x {1}, but must equal hidden_size x expand, {2}",
                      mixer.heads, mixer.headSize, hidden * expand);
  if (mixer.heads % mixer.groups != 0)
    throw ConfigError("n_groups is {0}, but must divide num_heads, {1}", mixer.groups, mixer.heads);
  if (mixer.groups * mixer.stateSize > Config::widest)
    throw ConfigError("n_groups x state_size is {0} x {1}, but may be at most {2}", mixer.groups,
                      mixer.stateSize, Config::widest);
  return mixer;
}

} // namespace

ModelFacts buildMamba2(ModelBuilder &b, Config &config) {
  const Axis hidden{"hidden", config.width("hidden_size", 4096)};
  const Axis vocabulary{"vocabulary", config.size("vocab_size", 32768)};
  const int64_t layers = config.integer("num_hidden_layers", 64, 1, 1024);
  const StateSpace mixer = readMixer(config, hidden.size, layers);
  const bool isExact = config.flag("residual_in_fp32", true);

  Embedding embedding = embed(b, "backbone.embeddings", b.tokenInput("tokens"), vocabulary,
                              hidden.size, {.deviation = mixer.deviation});
  Tensor x = boundary(b, embedding.rows, isExact);
  for (int64_t layer = 0; layer < layers; ++layer) {
    b.layer = layer;
    std::string name = "backbone.layers." + std::to_string(layer);
    Tensor y = rmsNorm(b, name + ".norm", x, hidden.name, mixer.epsilon);
    x = boundary(b, x + stateSpaceMixer(b, name + ".mixer", y, mixer), isExact);
  }
  b.layer.reset();
  addHead(b, rmsNorm(b, "backbone.norm_f", x, hidden.name, mixer.epsilon), embedding,
          {config.flag("tie_word_embeddings", false), mixer.deviation});
  return {.vocabulary = vocabulary.size, .basePrefix = "backbone.", .beyondPeft = {".out_proj"}};
}

} // namespace lfc::models
