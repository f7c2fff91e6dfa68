// Linear attention by the gated delta rule.

#pragma once

#include "models/blocks/LayerStack.h"

namespace lfc::models {

/// Each family has keys of its own for these, so it reads them.
struct DeltaNetSettings {
  /// Consecutive heads share the query and key of one of the `keyHeads`.
  int64_t heads = 0, keyHeads = 0;
  int64_t keySize = 0, valueSize = 0, kernelSize = 0;
};

/// Projections, a short convolution, the delta rule, a gated norm and a projection back.
class DeltaNet : public Block {
protected:
  DeltaNet(const LayerStack &stack, std::string module, const DeltaNetSettings &settings);

  /// A linear layer with no bias, whose results are cut by heads.
  Tensor toHeads(const std::string &name, Tensor x, int64_t width,
                 llvm::StringRef from = "hidden") const;
  /// `convolved` is the query, key and value. `steps` and `rates`, A_log, make the decay, and have
  /// its shape. `strengths` makes beta. The result has split heads.
  Tensor applyRule(llvm::ArrayRef<Tensor> convolved, Tensor steps, Tensor rates,
                   Tensor strengths) const;
  /// Norms each head, and joins them behind `gate`.
  Tensor gatedNorm(const std::string &name, Tensor y, Tensor gate, graph::Activation kind) const;

  DeltaNetSettings settings;
  graph::Activation activation;
};

/// Gated DeltaNet, as Qwen3-Next and Qwen3.5 have it: a decay for each head.
class GatedDeltaNet : public DeltaNet {
public:
  /// If it is `interleaved`, two matrices hold all projections, each key head's in turn.
  GatedDeltaNet(const LayerStack &stack, const DeltaNetSettings &settings, bool interleaved)
      : DeltaNet(stack, ".linear_attn", settings), interleaved(interleaved) {}
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;

private:
  /// The query, key, value, gate, strengths and steps.
  llvm::SmallVector<Tensor> project(const std::string &name, Tensor x) const;

  bool interleaved;
};

/// Kimi Delta Attention (KDA): a decay for each channel of a key, and gates of low rank.
class KimiDeltaAttention : public DeltaNet {
public:
  KimiDeltaAttention(const LayerStack &stack, const DeltaNetSettings &settings)
      : DeltaNet(stack, ".self_attn", settings) {}
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;
};

} // namespace lfc::models
