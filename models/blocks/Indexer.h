#pragma once

#include "models/blocks/LayerStack.h"
#include "models/blocks/Rotary.h"

namespace lfc::models {

struct IndexerSettings {
  int64_t heads = 64;
  bool interleaved = false; ///< its RoPE
  /// For each layer, whether it has no indexer, and takes the last choice again. Empty for none.
  std::vector<bool> shares;
};

/// `graph.choose_keys` among the keys of each query's sample.
Tensor chooseKeys(ModelBuilder &b, Tensor query, Tensor key, Tensor weights, int64_t count,
                  int64_t stride = 1);

/// DeepSeek's lightning indexer, which chooses the keys that each query attends to. The loss has no
/// gradient through that choice, so nothing trains it.
class Indexer {
public:
  /// Its heads begin with `ropeSize` elements that `rotary`'s angles turn.
  Indexer(const LayerStack &stack, IndexerSettings defaults, const Rotary &rotary,
          int64_t ropeSize);

  /// i32 [batch, sequence, keys], from a layer's input and its queries' latent. Null if no sequence
  /// is so long that any key is left out.
  Tensor choose(const std::string &name, Tensor x, Tensor queryLatent, int64_t layer);

private:
  const LayerStack &stack;
  IndexerSettings settings;
  Rotary rotary;
  int64_t headSize, count;
  Tensor chosen;
};

} // namespace lfc::models
