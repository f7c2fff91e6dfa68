#include "models/blocks/Decoder.h"

#include "models/blocks/Images.h"

namespace lfc::models {
namespace {

HeadSizes readHeadSizes(Config &config, const Decoder &family) {
  const DecoderKeys &keys = family.keys;
  int64_t hidden = family.readHidden(config), heads = family.readHeads(config);
  int64_t kvHeads = config.isNull(keys.kvHeads) ? heads : family.kvHeads.value_or(heads);
  kvHeads = config.size(keys.kvHeads, kvHeads);
  if (heads % kvHeads != 0)
    throw ConfigError("{0} is {1}, but must divide {2}, {3}", keys.kvHeads, kvHeads, keys.heads,
                      heads);
  if (family.latent && kvHeads != heads)
    throw ConfigError("{0} is {1}, but latent attention has one for each of the {2} heads",
                      keys.kvHeads, kvHeads, heads);
  if (family.latent)
    return {heads, kvHeads, family.latent->rotatedSize};
  if (!config.has(keys.headSize) && !family.headSize && hidden % heads != 0)
    throw ConfigError("{0} is {1}, but must divide {2}, {3}", keys.heads, heads, keys.hidden,
                      hidden);
  return {heads, kvHeads,
          config.integer(keys.headSize, family.headSize.value_or(hidden / heads), 1,
                         Config::widest / heads)};
}

std::optional<Rotary> readRotary(ModelBuilder &b, Config &config, const Decoder &family,
                                 int64_t headSize) {
  if (family.attention.alibi)
    return std::nullopt;
  int64_t maxPositions =
      config.integer(family.keys.maxPositions, family.maxPositions, 1, INT32_MAX);
  Waves waves = readWaves(config, family.rotary, headSize, maxPositions);
  b.setName(family.names.base + "rotary_emb");
  return Rotary(b, waves, family.rotary.interleaved,
                family.placeImages ? gridPositions(b) : llvm::SmallVector<Tensor, 3>());
}

/// Each layer's window, or 0.
std::vector<int64_t> readWindows(Config &config, const Decoder &family) {
  int64_t layers = family.readLayers(config);
  std::vector<std::string> types =
      config.choices("layer_types", layers, {"full_attention", "sliding_attention"});
  std::vector<int64_t> windows;
  for (int64_t layer = 0; layer < layers; ++layer) {
    bool slides =
        types.empty() ? family.window && family.slides(layer) : types[layer] == "sliding_attention";
    if (slides && !family.window)
      throw ConfigError("layer_types makes layer {0} slide, but the model has no sliding window; "
                        "turn one on, or make it full_attention",
                        layer);
    windows.push_back(slides ? *family.window : 0);
  }
  if (!types.empty()) {
    config.hide("max_window_layers", "layer_types");
    if (family.window && !llvm::is_contained(types, "sliding_attention"))
      for (const char *key : {"sliding_window", "use_sliding_window"})
        config.hide(key, "layer_types");
  }
  return windows;
}

/// Like PyTorch, this counts a negative id from the end.
std::optional<int64_t> readPaddingRow(Config &config, const Decoder &family, int64_t vocabulary) {
  llvm::StringRef key = family.keys.paddingToken;
  if (!config.has(key))
    return config.isNull(key) ? std::nullopt : family.paddingToken;
  return (config.integer(key, 0, -vocabulary, vocabulary - 1) + vocabulary) % vocabulary;
}

class DecoderBuilder {
public:
  DecoderBuilder(ModelBuilder &b, Config &config, const Decoder &family)
      : b(b), config(config), family(family), names(family.names), norm(family.norm),
        mlp(family.mlp), windows(readWindows(config, family)), layers(std::ssize(windows)),
        vocabulary{"vocabulary", config.size(family.keys.vocabulary, family.vocabulary)},
        deviation(config.positive("initializer_range", family.deviation)) {
    norm.epsilon = config.positive(family.keys.epsilon, norm.epsilon);
    mlp.width = config.width(family.keys.intermediate, family.intermediate);
    mlp.activation = readActivation(config, family.keys.activation, family.activation);
    mlp.settings.deviation = deviation;
    HeadSizes sizes = readHeadSizes(config, family);
    shared = {sizes, norm, deviation, config.share("attention_dropout", 0),
              readRotary(b, config, family, sizes.size)};
    attention.emplace(b, family.attention, shared);
    if (family.prediction && family.prediction->isTrained(b))
      prediction = &*family.prediction;
    routers = llvm::count_if(llvm::seq(layers + 1), [&](int64_t layer) { return isSparse(layer); });
  }

  ModelFacts build() {
    Embedding embedding = lookUp(b.tokenInput("tokens"));
    Tensor x = embedding.rows * family.embeddingScale;
    if (family.placeImages)
      x = family.placeImages(x);
    if (!names.embeddingNorm.empty())
      x = norm(b, names.base + names.embeddingNorm, boundary(b, x));
    x = boundary(b, x);
    const int64_t first = b.layer ? *b.layer + 1 : 0;
    for (int64_t layer = 0; layer < layers; ++layer) {
      b.layer = first + layer;
      x = addLayer(names.base + names.layers + std::to_string(layer), x, layer);
    }

    // The prediction layer is one more to a pipeline, so all that it reads is a part of it or comes
    // before it, and the head follows it.
    b.layer = first + layers;
    const bool normsFirst = prediction && prediction->followsFinalNorm;
    if (normsFirst)
      x = norm(b, names.base + names.finalNorm, x);
    Tensor ahead;
    if (prediction && b.isTraining()) {
      ahead =
          joinNextTokens(b, *prediction, lookUp(nextTokens(b)).rows, x, norm.epsilon, mlp.settings);
      ahead = addLayer(prediction->block, ahead, layers);
    }
    b.layer.reset();
    if (!normsFirst)
      x = norm(b, names.base + names.finalNorm, x);
    Head head = family.head;
    head.tied = config.flag(family.keys.tied, head.tied);
    head.deviation = deviation;
    addHead(b, x, embedding, head, ahead ? norm(b, prediction->finalNorm, ahead) : Tensor());

    ModelFacts facts{.vocabulary = vocabulary.size,
                     .basePrefix = names.base,
                     .ignoredSuffixes = {"rotary_emb.inv_freq"},
                     .head = head.name};
    if (family.prediction)
      family.prediction->addUnusedTensors(facts, prediction != nullptr);
    return facts;
  }

private:
  bool isSparse(int64_t layer) const {
    return layer == layers ? prediction && prediction->hasExperts
                           : family.experts && family.experts->isInLayer(layer);
  }

  Embedding lookUp(Tensor ids) {
    return embed(b, names.base + names.embedding, ids, vocabulary, family.readHidden(config),
                 {0, deviation, readPaddingRow(config, family, vocabulary.size)});
  }

  Tensor addLayer(const std::string &name, Tensor x, int64_t layer) {
    auto addBlock = [&](const std::string &before, const std::string &module,
                        const std::string &after, auto body) {
      Tensor normed = norm(b, name + before, x), y = body(name + module, normed);
      if (!after.empty())
        y = norm(b, name + after, y);
      y = dropout(b, name + module + ".dropout", y, family.blockDropout) * family.blockScale;
      x = boundary(b, (family.addsToNormed ? normed : x) + y);
    };
    addBlock(names.beforeAttention, names.attention, names.afterAttention,
             [&](const std::string &own, Tensor y) {
               return family.latent
                          ? latentAttention(b, own, y, *family.latent, shared.sizes.heads,
                                            *shared.rotate, {deviation, family.attention.qkvBias},
                                            shared.dropout)
                          : attention->next(own, y, layer < layers ? windows[layer] : 0);
             });
    addBlock(names.beforeMlp, names.mlp, names.afterMlp, [&](const std::string &own, Tensor y) {
      return isSparse(layer) ? mixtureOfExperts(b, name, y, *family.experts, mlp, routers)
                             : mlp(b, own, y);
    });
    return x;
  }

  ModelBuilder &b;
  Config &config;
  const Decoder &family;
  const DecoderNames &names;
  Norm norm;
  Mlp mlp;
  const std::vector<int64_t> windows;
  const int64_t layers;
  const Axis vocabulary;
  const double deviation;
  AttentionLayers::Shared shared;
  std::optional<AttentionLayers> attention;
  const Prediction *prediction = nullptr; ///< if it is trained
  int64_t routers = 0;
};

} // namespace

std::optional<int64_t> readWindow(Config &config, std::optional<int64_t> fallback) {
  if (config.isNull("sliding_window") || (!config.has("sliding_window") && !fallback))
    return std::nullopt;
  return config.integer("sliding_window", fallback.value_or(0), 1, INT32_MAX);
}

ModelFacts buildDecoder(ModelBuilder &b, Config &config, const Decoder &family) {
  return DecoderBuilder(b, config, family).build();
}

} // namespace lfc::models
