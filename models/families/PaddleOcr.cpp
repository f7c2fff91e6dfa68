#include "models/blocks/Images.h"
#include "models/families/Common.h"

namespace lfc::models {
namespace {

/// A SigLIP encoder over images at their own sizes. Its layers are the model's first.
Tensor runTower(ModelBuilder &b, Config &vision, const ImageFormat &format) {
  LayerStack stack(b, vision,
                   {.hidden = 1152,
                    .depth = 27,
                    .norm = {Norm::Kind::Layer},
                    .keys = {.epsilon = "layer_norm_eps"},
                    .base = "visual.vision_model.",
                    .prefix = "encoder.layers.",
                    .finalNorm = "post_layernorm",
                    .mixer = {".layer_norm1"},
                    .feedForward = {".layer_norm2"}});
  Attention attention(stack, {.heads = 16,
                              .qkvBias = true,
                              .outputBias = true,
                              .positions = Positions::None,
                              .ofImages = true,
                              .output = ".out_proj",
                              .keys = {.kvHeads = "", .headSize = "", .layerTypes = ""}});
  Mlp mlp(stack, {.width = 4304,
                  .activation = "gelu_pytorch_tanh",
                  .bias = true,
                  .form = MlpSettings::Form::Plain,
                  .up = ".fc1",
                  .down = ".fc2"});
  stack.assign({&attention, &mlp});

  const std::string name = stack.base + "embeddings";
  const int64_t side =
      vision.integer("image_size", 384, format.patchSize, 1 << 12) / format.patchSize;
  b.setName(name);
  const Patches patches(b, format);
  attention.rotate = patches.rotary(attention.headSize,
                                    vision.object("rope_parameters").positive("rope_theta", 1e4));
  Tensor x = patches.embed(name + ".patch_embedding", stack.hidden, stack.stddev);
  x = x + patches.embedPositions(name + ".position_embedding", side, stack.hidden, stack.stddev,
                                 /*alignsCorners=*/false); // as it was trained, unlike transformers
  return stack.normalize(stack.run(x));
}

} // namespace

ModelOutput buildPaddleOcr(ModelBuilder &b, Config &config) {
  // The published file has the text's settings at its top level.
  Config nested = config.object("text_config"), vision = config.object("vision_config");
  Config &text = config.has("text_config") ? nested : config;
  vision.refuseUnless("num_channels", 3);
  LayerStack stack(b, text, {.hidden = 1024, .depth = 18, .norm = {.epsilon = 1e-5}});
  bool tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", true));
  Decoder decoder{
      .vocabulary = 103424, .paddingToken = 0, .head = {.tied = tied}, .keys = {.tied = ""}};

  config.integer("vision_start_token_id", 101305, 0, INT32_MAX); // these two frame a prompt's image
  config.integer("vision_end_token_id", 101306, 0, INT32_MAX);
  ImageFormat format = readImageFormat(b, config, 14, 100295, /*byDefault=*/true);
  format.width = stack.hidden;
  b.facts.renamed = {"model.=model.language_model.", "visual.=model.visual.",
                     "mlp_AR.=model.projector."};
  b.facts.sparePrefixes = {"visual.", "mlp_AR."};
  if (format.patches > 0) {
    // Published files hold a second table of positions and a pooling head, which nothing uses.
    b.facts.sparePrefixes = {"visual.vision_model.embeddings.packing_position_embedding.",
                             "visual.vision_model.head."};
    Tensor encoded = addTower(stack, decoder, format, [&]() -> Features {
      Tensor x = runTower(b, vision, format); // to a pipeline, the rest is a layer of its own
      x = joinCells(Norm{Norm::Kind::Layer, 1e-5}(b, "mlp_AR.pre_norm", x), format);
      return {projectCells(b, "mlp_AR.linear_", x, stack.hidden, 0.02)};
    });
    if (encoded)
      return {.hidden = encoded};
  }

  Attention attention(stack,
                      {.heads = 16,
                       .kvHeads = 2,
                       .headSize = 128,
                       .rope = {.maxPositions = 131072, .theta = 5e5, .sections = {16, 24, 24}},
                       .keys = {.bias = "use_bias"}});
  Mlp mlp(stack, {.width = 3072, .bias = attention.settings.qkvBias});
  stack.assign({&attention, &mlp});
  return buildDecoder(stack, decoder);
}

} // namespace lfc::models
