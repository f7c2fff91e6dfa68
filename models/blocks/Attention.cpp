#include "models/blocks/Attention.h"

#include "models/blocks/Images.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// Each layer's window, or 0.
std::vector<int64_t> readWindows(Config &config, const AttentionSettings &s, int64_t layers) {
  const StringRef key = s.keys.layerTypes;
  std::vector<std::string> types =
      config.choices(key, layers, {"full_attention", "sliding_attention"});
  std::vector<int64_t> windows;
  for (int64_t layer = 0; layer < layers; ++layer) {
    bool slides = types.empty() ? s.window && (!s.slides || s.slides(layer))
                                : types[layer] == "sliding_attention";
    if (slides && !s.window)
      throw ConfigError("{0} makes layer {1} slide, but the model has no sliding window; turn one "
                        "on, or make it full_attention",
                        key, layer);
    windows.push_back(slides ? *s.window : 0);
  }
  if (!types.empty()) {
    config.hide("max_window_layers", key);
    if (s.window && !llvm::is_contained(types, "sliding_attention"))
      for (const char *hidden : {"sliding_window", "use_sliding_window"})
        config.hide(hidden, key);
  }
  return windows;
}

} // namespace

std::optional<int64_t> readWindow(Config &config, std::optional<int64_t> fallback) {
  if (config.isNull("sliding_window") || (!config.has("sliding_window") && !fallback))
    return std::nullopt;
  return config.integer("sliding_window", fallback.value_or(0), 1, INT32_MAX);
}

std::vector<bool> readRopeLayers(const LayerStack &stack) {
  Config &config = stack.config;
  // Despite its name, the list has a 1 for each layer that has RoPE.
  const std::vector<int64_t> listed = config.integers("no_rope_layers");
  const int64_t interval = config.size("no_rope_layer_interval", 4);
  if (!listed.empty())
    config.hide("no_rope_layer_interval", "no_rope_layers");
  if (!listed.empty() && std::ssize(listed) < stack.depth)
    throw ConfigError("no_rope_layers has {0} entries, but needs one for each of the {1} layers",
                      listed.size(), stack.depth);
  std::vector<bool> rotates(stack.depth);
  for (int64_t layer : llvm::seq(stack.depth))
    rotates[layer] = listed.empty() ? (layer + 1) % interval != 0 : listed[layer] != 0;
  return rotates;
}

Tensor splitHeads(Tensor x, int64_t size) {
  return x.reshape({x.shape()[0], x.shape()[1], x.shape()[2] / size, size});
}

Tensor attendByHeads(ModelBuilder &b, const std::string &name, Tensor query, Tensor key,
                     Tensor value, const ScoreSettings &settings) {
  b.setName(name);
  Shape shape(query.shape());
  shape.back() = value.shape().back();
  bool drops = static_cast<float>(settings.dropout) > 0 && b.isStochastic();
  Value random = drops ? b.randomState("attention_dropout", name) : Value();
  auto attribute = AttentionAttr::get(
      {.scale = b.getF32FloatAttr(settings.scale),
       .causal = !settings.ofImages,
       .window = settings.window < b.getSeqLength() ? settings.window : 0,
       .dropout = drops ? b.getF32FloatAttr(settings.dropout) : nullptr,
       .softcap = settings.softcap > 0 ? b.getF32FloatAttr(settings.softcap) : nullptr,
       .alibi = settings.alibi,
       .longest = b.batch.slots > 0 && b.separatesSequences() ? b.getSeqLength() : 0,
       .chunk = settings.chunk < b.getSeqLength() ? settings.chunk : 0,
       .gaps = b.batch.hasLongSpans && !settings.ofImages});
  bool isLong =
      b.batch.hasLongSpans || (b.batch.slots > 0 && static_cast<float>(settings.dropout) > 0);
  Value spans;
  if (settings.ofImages)
    spans = patchInput(b, "patch_spans", shape[1], spanWords, b.getI32Type());
  else if (b.separatesSequences())
    spans = b.microBatch().tokenInput("spans", isLong ? longSpanWords : spanWords);
  Type lse = typeOf(query).clone({shape[0], shape[2], shape[1]});
  auto attention = AttentionOp::create(b, typeOf(query).clone(shape), lse, query, key, value,
                                       random, nullptr, spans, settings.sinks, attribute);
  return b(attention.getOutput());
}

Tensor attend(ModelBuilder &b, const std::string &name, Tensor query, Tensor key, Tensor value,
              const ScoreSettings &settings) {
  Tensor y = attendByHeads(b, name, query, key, value, settings);
  ArrayRef<int64_t> shape = y.shape();
  return y.reshape({shape[0], shape[1], shape[2] * shape[3]});
}

Attention::Attention(const LayerStack &stack, AttentionSettings defaults)
    : Block(stack, defaults.module), settings(std::move(defaults)),
      heads(stack.config.integer(settings.keys.heads, settings.heads, 1, 4096)),
      windows(readWindows(stack.config, settings, stack.depth)) {
  Config &config = stack.config;
  AttentionSettings &s = settings;
  kvHeads = config.size(s.keys.kvHeads,
                        config.isNull(s.keys.kvHeads) ? heads : s.kvHeads.value_or(heads));
  config.requireDivisor(s.keys.kvHeads, kvHeads, s.keys.heads, heads);
  if (!config.has(s.keys.headSize) && !s.headSize)
    config.requireDivisor(s.keys.heads, heads, stack.keys.hidden, stack.hidden);
  headSize = config.integer(s.keys.headSize, s.headSize.value_or(stack.hidden / heads), 1,
                            Config::widest / heads);
  s.qkvBias = config.flag(s.keys.bias, s.qkvBias);
  s.outputBias = config.flag(s.keys.bias, s.outputBias);
  s.dropout = config.fraction(s.keys.dropout, s.dropout);
  if (s.positions == Positions::Rope)
    rotate = readRotary(stack, s.rope, headSize);
  if (s.slidingRope)
    rotateSliding = readRotary(stack, *s.slidingRope, headSize);
}

Tensor Attention::project(const std::string &name, Tensor x, bool sharesKv) {
  const AttentionSettings &s = settings;
  const int64_t size = headSize, group = heads / kvHeads;
  auto toHeads = [&](const std::string &part, StringRef axis, int64_t count,
                     const std::string &norm = "") {
    Tensor all = linear(b, name + part, x, "hidden", {axis, count * size},
                        {stack.stddev, s.qkvBias, s.inputMajor});
    b.offerSlices(name + part + ".weight", "heads", slicesOf(s.inputMajor ? 1 : 0, size));
    return s.normsAcrossHeads && !norm.empty() ? stack.norm(b, name + norm, all, axis) : all;
  };
  if (s.form == Qkv::Separate) {
    const int64_t count = s.gatesOutput ? 2 : 1;
    auto parts = splitHeads(toHeads(".q_proj", "heads", count * heads, s.queryNorm), count * size)
                     .splitEvenly(3, count);
    gates = s.gatesOutput ? parts.back() : Tensor();
    if (calls++ % layersPerKv == 0 && !sharesKv) {
      keys = splitHeads(toHeads(".k_proj", "kv_heads", kvHeads, s.keyNorm), size);
      values = projectsOnce ? keys : splitHeads(toHeads(".v_proj", "kv_heads", kvHeads), size);
    }
    return parts.front();
  }
  Tensor all = toHeads(s.qkv, s.qkvAxis, heads + 2 * kvHeads);
  auto parts = s.form == Qkv::Fused
                   ? all.split(2, {heads * size, kvHeads * size, kvHeads * size})
                   : splitHeads(all, (group + 2) * size).split(3, {group * size, size, size});
  auto shaped = [&](Tensor part, int64_t own) {
    return part.reshape({x.shape()[0], x.shape()[1], own, size});
  };
  keys = shaped(parts[1], kvHeads);
  values = shaped(parts[2], kvHeads);
  return shaped(parts[0], heads);
}

Tensor Attention::forward(const std::string &name, Tensor x, int64_t layer) {
  const AttentionSettings &s = settings;
  const int64_t window = layer < stack.depth ? windows[layer] : 0;
  std::optional<Rotary> rope = window > 0 && rotateSliding ? rotateSliding : rotate;
  if (s.rotates && !s.rotates(layer))
    rope.reset();
  const Norm bare{.epsilon = stack.norm.epsilon, .parameter = ""};
  const Norm &headNorm = normsHaveWeights ? stack.norm : bare;
  auto prepare = [&](Tensor split, const std::string &norm) {
    bool norms = !norm.empty() && !s.normsAcrossHeads, normsFirst = norms && !s.normsAfterRope;
    if (normsFirst && rope && rope->turnsHalves(headSize))
      return rope->turn(headNorm.inParts(b, name + norm, split, "head_size", 2));
    if (normsFirst)
      split = headNorm(b, name + norm, split, "head_size");
    b.setName(name);
    if (rope)
      split = (*rope)(split);
    return norms && !normsFirst ? headNorm(b, name + norm, split, "head_size") : split;
  };
  const bool sharesKv = layer >= firstSharingLayer;
  Tensor q = prepare(project(name, x, sharesKv), s.queryNorm);
  q = rope ? rope->scaleQueries(q) : queryScale(q);
  if (!sharesKv) {
    readyKeys = prepare(keys, s.keyNorm);
    readyValues = normsValues ? bare(b, name + ".v_norm", values, "head_size") : values;
  }
  Tensor sinks = hasSinks
                     ? b.weight(name + ".sinks", Axis{"heads", heads}, {.stddev = stack.stddev})
                     : Tensor();
  double scale = s.scale.value_or(1 / std::sqrt(headSize)) / (s.dividesByLayer ? layer + 1 : 1);
  Tensor y = attend(b, name, q, readyKeys, readyValues,
                    {scale, window, s.dropout, s.softcap, s.positions == Positions::Alibi,
                     s.ofImages, chunks.empty() ? 0 : chunks[layer], sinks});
  if (gates)
    y = y * gates.reshape(y.shape()).apply<LogisticOp>();
  return linear(b, name + s.output, y, "heads", {"hidden", stack.hidden},
                {s.outputStddev.value_or(stack.stddev), s.outputBias, s.inputMajor});
}

Rotary readRotary(const LayerStack &stack, const RopeSettings &settings, int64_t headSize) {
  ModelBuilder &b = stack.b;
  RopeFrequencies rope = readRopeFrequencies(stack.config, settings, headSize);
  b.facts.ignoredSuffixes.emplace_back("rotary_emb.inv_freq");
  b.setName(stack.base + "rotary_emb");
  return {b, rope, settings.interleaved,
          b.facts.images ? gridPositions(b) : SmallVector<Tensor, 3>()};
}

} // namespace lfc::models
