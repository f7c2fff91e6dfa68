#pragma once

#include "models/blocks/LayerStack.h"

namespace lfc::models {

/// A causal depthwise convolution between two gates, which LFM2 has in the place of attention.
class ShortConvolution : public Block {
public:
  ShortConvolution(const LayerStack &stack, int64_t kernelSize, bool bias)
      : Block(stack, ".conv"), kernelSize(kernelSize), bias(bias) {}
  Tensor forward(const std::string &name, Tensor x, int64_t layer) override;

private:
  int64_t kernelSize;
  bool bias;
};

/// The `parts` are one tensor in a checkpoint. Each is convolved on its own, so that ranks can
/// share each, and none reaches across the start of a packed sample.
llvm::SmallVector<Tensor, 3> convolve(ModelBuilder &b, const std::string &name,
                                      llvm::ArrayRef<Tensor> parts, llvm::StringRef axis,
                                      int64_t kernelSize, const Initializer &initializer,
                                      bool bias);

} // namespace lfc::models
