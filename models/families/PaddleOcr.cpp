#include "models/blocks/Decoder.h"
#include "models/blocks/Images.h"
#include "models/families/Families.h"

namespace lfc::models {
namespace {

/// A SigLIP encoder over images at their own sizes. Its layers are the model's first.
Tensor runTower(ModelBuilder &b, Config &vision, const ImageFormat &format) {
  const std::string name = "visual.vision_model.";
  const int64_t width = vision.width("hidden_size", 1152),
                heads = vision.size("num_attention_heads", 16);
  if (width % heads != 0)
    throw ConfigError(
        "vision_config.num_attention_heads is {0}, but must divide its hidden_size, {1}", heads,
        width);
  const int64_t side =
      vision.integer("image_size", 384, format.patchSize, 1 << 12) / format.patchSize;
  const double deviation = vision.positive("initializer_range", 0.02);
  const Norm norm{Norm::Kind::Layer, vision.positive("layer_norm_eps", 1e-6)};
  const Mlp mlp{.form = Mlp::Form::Plain,
                .up = ".fc1",
                .down = ".fc2",
                .width = vision.width("intermediate_size", 4304),
                .activation = readActivation(vision, "hidden_act", "gelu_pytorch_tanh"),
                .settings = {deviation, true}};

  b.setName(name + "embeddings");
  const Patches patches(b, format);
  AttentionLayers attention(
      b, {.qkvBias = true, .outputBias = true, .output = ".out_proj"},
      {.sizes = {heads, heads, width / heads},
       .deviation = deviation,
       .dropout = vision.share("attention_dropout", 0),
       .rotate = patches.rotary(width / heads,
                                vision.object("rope_parameters").positive("rope_theta", 1e4)),
       .ofImages = true});
  Tensor x = patches.embed(name + "embeddings.patch_embedding", width, deviation);
  x = boundary(
      b, x + patches.embedPlaces(name + "embeddings.position_embedding", side, width, deviation));
  const int64_t layers = vision.integer("num_hidden_layers", 27, 1, 1024);
  for (b.layer = 0; *b.layer < layers; ++*b.layer) {
    std::string own = name + "encoder.layers." + std::to_string(*b.layer);
    x = boundary(b, x + attention.next(own + ".self_attn", norm(b, own + ".layer_norm1", x)));
    x = boundary(b, x + mlp(b, own + ".mlp", norm(b, own + ".layer_norm2", x)));
  }
  return norm(b, name + "post_layernorm", x);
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

ModelFacts buildPaddleOcr(ModelBuilder &b, Config &config) {
  // The published file has the text's settings at its top level.
  Config nested = config.object("text_config"), vision = config.object("vision_config");
  Config &text = config.has("text_config") ? nested : config;
  vision.refuseUnless("num_channels", 3);
  bool bias = text.flag("use_bias", false);
  Decoder family{
      .vocabulary = 103424,
      .hidden = 1024,
      .layers = 18,
      .heads = 16,
      .intermediate = 3072,
      .maxPositions = 131072,
      .kvHeads = 2,
      .headSize = 128,
      .paddingToken = 0,
      .norm = {.epsilon = 1e-5},
      .rotary = {.theta = 5e5, .sections = {16, 24, 24}},
      .attention = {.qkvBias = bias, .outputBias = bias},
      .mlp = {.settings = {.bias = bias}},
      .head = {.tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", true))},
      .keys = {.tied = ""}};

  const int64_t mergeSize = vision.integer("spatial_merge_size", 2, 1, 8);
  const ImageFormat format{patchBudget(b, mergeSize), vision.integer("patch_size", 14, 1, 64),
                           mergeSize, config.integer("image_token_id", 100295, 0, INT32_MAX),
                           family.readHidden(text),
                           // M-RoPE's axes are the time, the row and the column.
                           /*rowSteps=*/{0, 1, 0}, /*columnSteps=*/{0, 0, 1}};
  const bool encodes = b.getMode() == ModelBuilder::Mode::Encode;
  Tensor cells;
  if (format.patches > 0 && (encodes || b.getObjective().task != Task::Generate))
    cells = projectCells(b, runTower(b, vision, format), format);
  if (encodes) {
    b.report("cells", cells);
    return {.images = format};
  }
  if (format.patches > 0)
    family.placeImages = [&](Tensor embedded) {
      return placeCells(b, embedded, cells, mergeSize * mergeSize);
    };

  ModelFacts facts = buildDecoder(b, text, family);
  // Published files hold a second table of places and a pooling head, which nothing uses.
  facts.sparePrefixes = {"visual.vision_model.embeddings.packing_position_embedding.",
                         "visual.vision_model.head."};
  facts.renamed = {"model.=model.language_model.", "visual.=model.visual.",
                   "mlp_AR.=model.projector."};
  if (format.patches > 0)
    facts.images = format;
  else
    facts.sparePrefixes = {"visual.", "mlp_AR."};
  return facts;
}

} // namespace lfc::models
