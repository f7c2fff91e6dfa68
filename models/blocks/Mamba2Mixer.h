#pragma once

#include "models/blocks/LayerStack.h"

namespace lfc::models {

/// Each family has keys of its own for these, so it reads them.
struct Mamba2Settings {
  int64_t heads = 0, headSize = 0;
  /// Each group of heads has one B and one C, of `stateSize`.
  int64_t groups = 0, stateSize = 0;
  int64_t kernelSize = 0, chunk = 0;
  graph::Activation activation = graph::Activation::Silu;
  bool projectionBias = false, convolutionBias = false;
  std::pair<double, double> timeStepLimits;
  /// Of initial weights: the bounds of the `steps` distribution, and a factor on out_proj's.
  std::array<double, 3> initialTimeSteps = {};
  double outputScale = 1;
};

/// A projection, a short convolution, a scan, a gated norm and a projection back.
class Mamba2Mixer : public Block {
public:
  Mamba2Mixer(const LayerStack &stack, const Mamba2Settings &settings,
              llvm::StringRef headsKey = "num_heads");
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;

  Mamba2Settings settings;
};

} // namespace lfc::models
