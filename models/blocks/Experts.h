#pragma once

#include "models/blocks/Router.h"

namespace lfc::models {

/// The block that every mixture of experts shares.
struct Experts {
  /// Reads how many experts there are, and how many a token takes. A default of 0 means none.
  Experts(Config &config, llvm::StringRef countKey, int64_t count, llvm::StringRef chosenKey,
          int64_t chosen);

  Router router;
  int64_t width = 0;
  /// In training, the input is scaled by a random number this far from 1 at most.
  double jitter = 0;
  std::function<bool(int64_t layer)> isInLayer = [](int64_t) { return true; };

  /// All tokens also go through one MLP of this width, perhaps behind a scalar gate.
  int64_t sharedWidth = 0;
  bool gatesShared = false;

  // Names in a checkpoint.
  std::string module = ".mlp", sharedModule = ".shared_experts";
  std::array<std::string, 3> matrices = {"gate_proj", "up_proj", "down_proj"};
};

/// `dense` is the model's plain MLP, which a shared expert is like but for its width. The others
/// have its activation, and a gate if it has one. `layers` counts the layers that have experts.
Tensor mixtureOfExperts(ModelBuilder &b, const std::string &layerName, Tensor x,
                        const Experts &experts, Mlp dense, int64_t layers);

} // namespace lfc::models
