#include "models/blocks/Indexer.h"

#include "models/blocks/Attention.h"

using namespace lfc::graph;

namespace lfc::models {

Tensor chooseKeys(ModelBuilder &b, Tensor query, Tensor key, Tensor weights, int64_t count,
                  int64_t stride) {
  mlir::Value spans;
  if (b.separatesSequences())
    spans = b.microBatch().tokenInput("spans", b.batch.hasLongSpans ? longSpanWords : spanWords);
  Tensor places = b.iota(key.shape().take_front(2), 1);
  mlir::Type type = typeOf(places).clone({key.shape()[0], key.shape()[1], count});
  return b(ChooseKeysOp::create(b, type, query, key, weights, places, spans, stride));
}

Indexer::Indexer(const LayerStack &stack, IndexerSettings defaults, const Rotary &rotary,
                 int64_t ropeSize)
    : stack(stack), settings(std::move(defaults)), rotary(rotary.withPairs(settings.interleaved)),
      headSize(stack.config.integer("index_head_dim", 128, ropeSize, 1024)),
      count(stack.config.size("index_topk", 2048)) {
  settings.heads = stack.config.integer("index_n_heads", settings.heads, 1, 4096);
}

/// The scores lack the model's two constant factors, which change no order.
Tensor Indexer::choose(const std::string &name, Tensor x, Tensor queryLatent, int64_t layer) {
  if (layer < std::ssize(settings.shares) && settings.shares[layer])
    return chosen;
  ModelBuilder &b = stack.b;
  Tensor query = linear(b, name + ".wq_b", queryLatent, "latent",
                        {"index_heads", settings.heads * headSize}, {stack.stddev});
  Tensor key = linear(b, name + ".wk", x, "hidden", {"index_size", headSize}, {stack.stddev});
  key = Norm{.kind = Norm::Kind::Layer}(b, name + ".k_norm", key, "index_size");
  Tensor weights = linear(b, name + ".weights_proj", x, "hidden", {"index_heads", settings.heads},
                          {.stddev = stack.stddev, .exact = true});
  if (b.getSeqLength() <= count) // the weights are still the checkpoint's
    return chosen;

  b.setName(name);
  query = rotary(splitHeads(query, headSize));
  key = rotary(splitHeads(key, headSize)).reshape(key.shape());
  chosen = chooseKeys(b, query, key, weights, count);
  return chosen;
}

} // namespace lfc::models
