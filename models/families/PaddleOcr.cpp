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
  x = x + patches.embedPositions(name + ".position_embedding", side, stack.hidden, stack.stddev);
  return stack.normalize(stack.run(x));
}

/// Makes one token's embedding from each cell's patches. It is a layer of its own to a pipeline.
Tensor projectCells(ModelBuilder &b, Tensor x, const ImageFormat &format) {
  const int64_t perCell = format.mergeSize * format.mergeSize;
  const Axis joined{"intermediate", perCell * x.shape().back()};
  const LinearSettings settings{0.02, true};
  x = Norm{Norm::Kind::Layer, 1e-5}(b, "mlp_AR.pre_norm", x)
          .reshape({x.shape()[0], format.patches / perCell, joined.size});
  x = activate(graph::Activation::Gelu,
               linear(b, "mlp_AR.linear_1", x, "joined", joined, settings));
  return linear(b, "mlp_AR.linear_2", x, joined.name, {"hidden", format.width}, settings);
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
  const int64_t mergeSize = vision.integer("spatial_merge_size", 2, 1, 8);
  const ImageFormat format{patchBudget(b, mergeSize), vision.integer("patch_size", 14, 1, 64),
                           mergeSize, config.integer("image_token_id", 100295, 0, INT32_MAX),
                           stack.hidden,
                           // M-RoPE's axes are the time, the row and the column.
                           /*rowSteps=*/{0, 1, 0}, /*columnSteps=*/{0, 0, 1}};
  b.facts.renamed = {"model.=model.language_model.", "visual.=model.visual.",
                     "mlp_AR.=model.projector."};
  b.facts.sparePrefixes = {"visual.", "mlp_AR."};
  if (format.patches > 0) {
    b.facts.images = format;
    // Published files hold a second table of positions and a pooling head, which nothing uses.
    b.facts.sparePrefixes = {"visual.vision_model.embeddings.packing_position_embedding.",
                             "visual.vision_model.head."};
    const bool encodes = b.mode == ModelBuilder::Mode::Encode;
    Tensor cells;
    if (encodes || b.objective.task != Task::Generate)
      cells = projectCells(b, runTower(b, vision, format), format);
    if (encodes)
      return {.hidden = cells};
    decoder.afterEmbedding = [&, cells](Tensor x) {
      return placeCells(b, x, cells, mergeSize * mergeSize);
    };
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
