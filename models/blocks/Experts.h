#pragma once

#include "models/blocks/Mlp.h"
#include "models/blocks/Router.h"

namespace lfc::models {

/// A mixture of experts (MoE).
class Experts : public Block {
public:
  /// Reads how many experts there are, and how many a token takes. A default of 0 means none.
  /// A shared expert is like `dense`. The others have its activation and limit, and a gate if it
  /// has one.
  Experts(const Mlp &dense, llvm::StringRef countKey, int64_t count, llvm::StringRef topKKey,
          int64_t topK);
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;
  /// The routed experts alone, whose router sees `forRouter`.
  Tensor mix(const std::string &name, Tensor x, Tensor forRouter);
  /// For a family whose checkpoints hold a layer's experts as two tensors, in one of `stackings`.
  void stackInCheckpoints(llvm::StringRef stacking);

  Mlp dense;
  Router router;
  int64_t width = dense.settings.width;
  /// In training, the input is scaled by a random number this far from 1 at most.
  double jitter = 0;
  /// All tokens also go through one MLP of this width, perhaps behind a scalar gate.
  int64_t sharedWidth = 0;
  bool gatesShared = false;
  /// The routed experts may work in a narrower space, between two projections.
  int64_t latentWidth = 0;
  /// Whether the routed experts have biases, and `graph.experts`' `up_offset` if they have one.
  bool hasBiases = false;
  std::optional<double> upOffset;
  /// Whether the weight of a token's only expert scales that one's input, and not its output.
  bool weighsInput = false;

  // Names in a checkpoint.
  std::string sharedModule = ".shared_experts";
  std::array<std::string, 3> matrices = {"gate_proj", "up_proj", "down_proj"};
  std::array<std::string, 2> stacks = {".experts.gate_up_proj", ".experts.down_proj"};
};

/// With Mixtral's keys, names and router. The numbers are the family's defaults.
Experts mixtralExperts(const LayerStack &stack, int64_t width, int64_t count, int64_t topK);

} // namespace lfc::models
