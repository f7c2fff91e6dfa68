#include "models/blocks/CompressedAttention.h"

#include "models/blocks/Attention.h"
#include "models/blocks/Indexer.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

RopeSettings ropeFor(Config &config, StringRef type, StringRef thetaKey, double theta,
                     int64_t headSize) {
  const bool isSized = config.has("qk_rope_head_dim");
  const double share =
      isSized ? (config.integer("qk_rope_head_dim", 0, 2, headSize) + 0.5) / headSize : 0.125;
  if (config.has("partial_rotary_factor"))
    config.hide("qk_rope_head_dim", "partial_rotary_factor");
  return {.maxPositions = 1 << 20,
          .theta = theta,
          .interleaved = true,
          .rotaryFactor = share,
          .dialect = RopeSettings::Dialect::DeepseekV4,
          .layerType = type,
          .scaledType = "compress",
          .thetaKey = thetaKey};
}

/// A token has two keys: its own vector, and the entry that it ends. -1 stays as it is.
Tensor keyNumbers(Tensor tokens, bool ofEntries) {
  return select(less(tokens, tokens.filled(0)), tokens, tokens * 2 + (ofEntries ? 1 : 0));
}

} // namespace

CompressedAttention::CompressedAttention(const LayerStack &stack, std::vector<Kind> kinds,
                                         int64_t shortRun, int64_t longRun)
    : Block(stack, ".self_attn"), kinds(std::move(kinds)),
      heads(config.integer("num_attention_heads", 64, 1, 4096)),
      headSize(config.integer("head_dim", 512, 2, Config::widest / heads)),
      queryRank(config.width("q_lora_rank", 1024)), window(config.size("sliding_window", 128)),
      groups(config.integer("o_groups", 8, 1, heads)),
      groupRank(config.integer("o_lora_rank", 1024, 1, Config::widest / groups)),
      indexHeads(config.integer("index_n_heads", 64, 1, 4096)),
      indexSize(config.integer("index_head_dim", 128, 2, 1024)),
      chosenCount(config.size("index_topk", 512)),
      compressedRope(readRopeFrequencies(
          config, ropeFor(config, "compress", "compress_rope_theta", 160000, headSize), headSize)),
      slidingRotary(
          readRotary(stack, ropeFor(config, "main", "rope_theta", 1e4, headSize), headSize)),
      compressedRotary(b, compressedRope, true), sparse(compressionFor(shortRun, 2, chosenCount)),
      heavy(compressionFor(longRun, 1, INT64_MAX)), nearby(keyNumbers(windowPlaces(), false)) {
  config.refuseUnless("num_key_value_heads", 1);
  config.refuseUnless("attention_bias", false);
  config.refuseUnless("attention_dropout", 0);
  config.requireDivisor("o_groups", groups, "num_attention_heads", heads);
  if (const int64_t turned = 2 * std::ssize(compressedRope.frequencies); indexSize < turned)
    throw ConfigError("index_head_dim is {0}, but must hold the {1} elements that RoPE turns",
                      indexSize, turned);
  if (compressedRope.whenLong)
    throw ConfigError("this family's rope_type may not follow a sequence's length; use yarn");
}

Tensor CompressedAttention::windowPlaces() const {
  const int64_t count = std::min(window, b.getSeqLength());
  Tensor position = b.allPositions().alongRows(count), distance = b.iota(position.shape(), 2);
  return select(less(position, distance), distance.filled(-1),
                b.keyPlaces().alongRows(count) - distance);
}

CompressedAttention::Compression CompressedAttention::compressionFor(int64_t stride, int64_t runs,
                                                                     int64_t mostEntries) const {
  Tensor positions = b.allPositions();
  Compression compression{
      stride, runs, Rotary(b, compressedRope, true, positions + static_cast<double>(1 - stride))};
  if (const int64_t count = b.getSeqLength() / stride; count > 0 && count <= mostEntries) {
    Tensor position = positions.alongRows(count);
    Tensor end = (b.iota(position.shape(), 2) + 1) * static_cast<double>(stride) + -1;
    compression.ends = select(less(position, end), end.filled(-1),
                              b.keyPlaces().alongRows(count) - position + end);
  }
  return compression;
}

Tensor CompressedAttention::compress(const std::string &name, Tensor x,
                                     const Compression &compression, int64_t size) {
  const Axis channels{"latent", compression.runs * size};
  Tensor values = linear(b, name + ".kv_proj", x, "hidden", channels, {stack.stddev});
  Tensor logits = linear(b, name + ".gate_proj", x, "hidden", channels, {stack.stddev});
  b.setName(name);
  Tensor biases = b.weight(name + ".position_bias", {{"run", compression.stride}, channels}, {});
  Tensor positions = b.allPositions();
  logits = logits + exactRowsAt(biases, remainder(positions, compression.stride));
  Type type = typeOf(values).clone({x.shape()[0], x.shape()[1], size});
  Tensor pooled = b(CompressOp::create(b, type, values, logits, positions, compression.stride));
  pooled = stack.norm(b, name + ".kv_norm", pooled, "latent");
  return compression.rotary.turnEnds(splitHeads(pooled, size)).reshape(pooled.shape());
}

/// The scores lack the model's two constant factors, which change no order.
Tensor CompressedAttention::choose(const std::string &name, Tensor x, Tensor queryLatent) {
  Tensor key = compress(name, x, sparse, indexSize);
  Tensor query = linear(b, name + ".q_b_proj", queryLatent, "latent",
                        {"index_heads", indexHeads * indexSize}, {stack.stddev});
  Tensor weights = linear(b, name + ".scorer.weights_proj", x, "hidden",
                          {"index_heads", indexHeads}, {.stddev = stack.stddev, .exact = true});
  if (b.getSeqLength() / sparse.stride <= chosenCount) // the weights are still the checkpoint's
    return sparse.ends;
  b.setName(name);
  return chooseKeys(b, compressedRotary.turnEnds(splitHeads(query, indexSize)), key, weights,
                    chosenCount, sparse.stride);
}

Tensor CompressedAttention::forward(const std::string &name, Tensor x, int64_t layer) {
  const Kind kind = kinds[layer];
  const Rotary &rotary = kind == Kind::Sliding ? slidingRotary : compressedRotary;
  Tensor latent = linear(b, name + ".q_a_proj", x, "hidden", {"latent", queryRank}, {stack.stddev});
  latent = stack.norm(b, name + ".q_a_norm", latent, "latent");
  Tensor query =
      linear(b, name + ".q_b_proj", latent, "latent", {"heads", heads * headSize}, {stack.stddev});
  b.offerSlices(name + ".q_b_proj.weight", "heads", slicesOf(0, headSize));
  const Norm bare{.epsilon = stack.norm.epsilon, .parameter = ""};
  query = rotary.turnEnds(bare(b, name + ".q_b_norm", splitHeads(query, headSize), "head_size"));
  Tensor own = linear(b, name + ".kv_proj", x, "hidden", {"latent", headSize}, {stack.stddev});
  Tensor key =
      rotary.turnEnds(splitHeads(stack.norm(b, name + ".kv_norm", own, "latent"), headSize));

  Tensor entries, ends;
  if (kind != Kind::Sliding) {
    entries = compress(name + ".compressor", x, kind == Kind::Sparse ? sparse : heavy, headSize);
    ends = kind == Kind::Sparse ? choose(name + ".compressor.indexer", x, latent) : heavy.ends;
  }
  b.setName(name);
  Tensor sinks = b.weight(name + ".sinks", Axis{"heads", heads}, {}), y;
  const double scale = 1 / std::sqrt(headSize);
  if (ends)
    y = b(SparseAttentionOp::create(
        b, query.getType(), query, concat({key.reshape(own.shape()), entries}, 2), nullptr, sinks,
        concat({nearby, keyNumbers(ends, true)}, 2), b.getF32FloatAttr(scale)));
  else
    y = splitHeads(
        attend(b, name, query, key, key, {.scale = scale, .window = window, .sinks = sinks}),
        headSize);
  // The values were turned as keys, so this leaves each turned by its distance from the query.
  y = rotary.reversed().turnEnds(y).reshape({x.shape()[0], x.shape()[1], heads * headSize});

  b.setName(name + ".o_a_proj");
  Tensor blocks = b.weight(name + ".o_a_proj.weight",
                           {{"heads", groups * groupRank}, {"group", heads * headSize / groups}},
                           {.stddev = stack.stddev});
  y = b(BlockMatmulOp::create(b, typeOf(y).clone({x.shape()[0], x.shape()[1], groups * groupRank}),
                              y, blocks));
  return linear(b, name + ".o_b_proj", y, "heads", {"hidden", stack.hidden}, {stack.stddev});
}

} // namespace lfc::models
