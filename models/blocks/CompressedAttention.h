#pragma once

#include "models/blocks/LayerStack.h"
#include "models/blocks/Rotary.h"

namespace lfc::models {

/// DeepSeek-V4's attention. All heads share one vector for each token, as both key and value, and
/// see a window of those. Most layers also see *entries*, each of which pools a run of tokens: all
/// entries of long runs (HCA), or those of short runs that an indexer chooses (CSA).
class CompressedAttention : public Block {
public:
  enum class Kind { Sliding, Sparse, Heavy };

  CompressedAttention(const LayerStack &stack, std::vector<Kind> kinds, int64_t shortRun,
                      int64_t longRun);
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;

private:
  /// What the layers of one kind share.
  struct Compression {
    int64_t stride = 0, runs = 1; ///< as in `graph.compress`
    Rotary rotary;                ///< by the position of a run's first token
    /// For each query, the tokens that end the runs it sees. Null if an indexer must choose, or
    /// if no sequence has a whole run.
    Tensor ends;
  };

  Compression compressionFor(int64_t stride, int64_t runs, int64_t mostEntries) const;
  /// [batch, sequence, size]: each entry, at the token that ends its run.
  Tensor compress(const std::string &name, Tensor x, const Compression &compression, int64_t size);
  Tensor choose(const std::string &name, Tensor x, Tensor queryLatent);
  /// For each query, the tokens of its window.
  Tensor windowPlaces() const;

  Config &config = stack.config;
  std::vector<Kind> kinds;
  int64_t heads, headSize, queryRank, window, groups, groupRank;
  int64_t indexHeads, indexSize, chosenCount;
  RopeFrequencies compressedRope;
  Rotary slidingRotary, compressedRotary;
  Compression sparse, heavy;
  Tensor nearby;
};

} // namespace lfc::models
