#include "models/blocks/Indexer.h"

#include "models/blocks/Attention.h"

using namespace lfc::graph;

namespace lfc::models {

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
  mlir::Value spans;
  if (b.separatesSequences())
    spans = b.microBatch().tokenInput("spans", b.batch.hasLongSpans ? longSpanWords : spanWords);
  Tensor places = b.iota(x.shape().take_front(2), 1);
  mlir::Type type = typeOf(places).clone({x.shape()[0], x.shape()[1], count});
  chosen = b(ChooseKeysOp::create(b, type, query, key, weights, places, spans));
  return chosen;
}

} // namespace lfc::models
