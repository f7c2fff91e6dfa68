#include "models/families/QwenTower.h"

#include "models/blocks/Images.h"
#include "models/families/Common.h"

namespace lfc::models {
namespace {

std::vector<int64_t> readDeepStack(Config &vision) {
  constexpr llvm::StringLiteral key = "deepstack_visual_indexes";
  std::vector<int64_t> taps =
      vision.has(key) ? vision.integers(key) : std::vector<int64_t>{8, 16, 24};
  const int64_t depth = vision.integer("depth", 27, 1, Config::deepest);
  for (auto [index, tap] : llvm::enumerate(taps))
    if (tap >= depth || tap <= (index > 0 ? taps[index - 1] : -1))
      throw ConfigError("vision_config.{0} has {1}, but must list layers from 0 to {2}, in order",
                        key, tap, depth - 1);
  return taps;
}

Features runQwenTower(ModelBuilder &b, Config &vision, const ImageFormat &format, int64_t width,
                      llvm::ArrayRef<int64_t> taps) {
  LayerStack stack(b, vision,
                   {.hidden = 1152,
                    .depth = 27,
                    .norm = {Norm::Kind::Layer},
                    .keys = {.depth = "depth", .epsilon = ""},
                    .base = "model.visual.",
                    .prefix = "blocks.",
                    .mixer = {".norm1"},
                    .feedForward = {".norm2"}});
  Attention attention(stack, {.heads = 16,
                              .qkvBias = true,
                              .outputBias = true,
                              .positions = Positions::None,
                              .ofImages = true,
                              .form = Qkv::Fused,
                              .module = ".attn",
                              .qkv = ".qkv",
                              .output = ".proj",
                              .keys = {.heads = vision.either("num_attention_heads", "num_heads"),
                                       .kvHeads = "",
                                       .headSize = "",
                                       .dropout = "",
                                       .layerTypes = ""}});
  Mlp mlp(stack, {.width = 4304,
                  .activation = "gelu_pytorch_tanh",
                  .bias = true,
                  .form = MlpSettings::Form::Plain,
                  .up = ".linear_fc1",
                  .down = ".linear_fc2"});
  stack.assign({&attention, &mlp});

  auto merge = [&](const std::string &name, Tensor x, bool normsCells) {
    x = normsCells ? stack.norm(b, name + ".norm", joinCells(x, format), "joined")
                   : joinCells(stack.norm(b, name + ".norm", x), format);
    return projectCells(b, name + ".linear_fc", x, width, stack.stddev);
  };
  Features features(1);
  stack.afterLayer = [&](const std::string &, Tensor x, int64_t layer) {
    if (llvm::is_contained(taps, layer))
      features.push_back(merge(
          llvm::formatv("{0}deepstack_merger_list.{1}", stack.base, features.size() - 1), x, true));
    return x;
  };

  const auto side = static_cast<int64_t>(std::sqrt(vision.size("num_position_embeddings", 2304)));
  b.setName(stack.base + "patch_embed");
  const Patches patches(b, format);
  attention.rotate = patches.rotary(attention.headSize,
                                    vision.object("rope_parameters").positive("rope_theta", 1e4));
  Tensor x = patches.embed(stack.base + "patch_embed.proj", stack.hidden, stack.stddev,
                           vision.size("temporal_patch_size", 2));
  x = x + patches.embedPositions(stack.base + "pos_embed", side, stack.hidden, stack.stddev,
                                 /*alignsCorners=*/true);
  x = stack.run(x);
  features.front() = merge(stack.base + "merger", x, false);
  return features;
}

} // namespace

Tensor addQwenTower(Config &outer, LayerStack &stack, Decoder &decoder,
                    const QwenTowerDefaults &defaults) {
  ModelBuilder &b = stack.b;
  stack.base = "model.language_model.";
  decoder.head.tied = outer.flag("tie_word_embeddings", false);
  decoder.keys.tied = "";

  Config vision = outer.object("vision_config");
  vision.refuseUnless("in_channels", 3);
  vision.integer("temporal_patch_size", 2, 1, 8);
  outer.integer("vision_start_token_id", defaults.firstToken, 0, INT32_MAX);
  outer.integer("vision_end_token_id", defaults.firstToken + 1, 0, INT32_MAX);
  ImageFormat format = readImageFormat(b, outer, 16, defaults.imageToken, /*byDefault=*/false);
  if (format.patches == 0) {
    b.facts.sparePrefixes.emplace_back("model.visual.");
    return {};
  }
  if (int64_t width = vision.width("out_hidden_size", 3584); width != stack.hidden)
    throw ConfigError(
        "vision_config.out_hidden_size is {0}, but must be the text's hidden_size, {1}", width,
        stack.hidden);
  const auto taps = defaults.feedsLayers ? readDeepStack(vision) : std::vector<int64_t>();
  if (std::ssize(taps) > stack.depth)
    throw ConfigError(
        "vision_config.deepstack_visual_indexes feeds {0} layers, but the text has {1}",
        taps.size(), stack.depth);
  format.width = (1 + std::ssize(taps)) * stack.hidden;
  return addTower(stack, decoder, format,
                  [&] { return runQwenTower(b, vision, format, stack.hidden, taps); });
}

} // namespace lfc::models
