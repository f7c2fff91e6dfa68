#include "models/blocks/ShortConvolution.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {

SmallVector<Tensor, 3> convolve(ModelBuilder &b, const std::string &name, ArrayRef<Tensor> parts,
                                StringRef axis, int64_t kernelSize, const Initializer &initializer,
                                bool bias) {
  Tensor positions = b.separatesSequences() ? b.positions() : Tensor();
  b.setName(name);
  auto widths = llvm::map_to_vector(parts, [](Tensor part) { return part.shape().back(); });
  Axis channels{axis, llvm::sum_of(widths)};
  auto weights = b.weight(name + ".weight", {channels, {"scalar", 1}, {"kernel_size", kernelSize}},
                          initializer)
                     .split(0, widths);
  auto biases = bias ? b.weight(name + ".bias", channels, {}).split(0, widths)
                     : SmallVector<Tensor, 3>(parts.size());
  SmallVector<Tensor, 3> results;
  for (auto [part, weight, shift] : llvm::zip_equal(parts, weights, biases)) {
    Tensor sum = b(ConvolutionOp::create(b, part.getType(), part, weight, positions));
    results.push_back(shift ? sum + shift.forEachRow(sum.shape()) : sum);
  }
  return results;
}

Tensor ShortConvolution::forward(const std::string &name, Tensor x, int64_t /*layer*/) {
  const LinearSettings settings{stack.stddev, bias};
  // The gate before the convolution, the one after it, and its input.
  auto parts = linear(b, name + ".in_proj", x, "hidden", {"heads", 3 * stack.hidden}, settings)
                   .splitEvenly(2, 3);
  Tensor mixed = convolve(b, name + ".conv", parts[0] * parts[2], "heads", kernelSize,
                          {.stddev = stack.stddev}, bias)
                     .front();
  return linear(b, name + ".out_proj", parts[1] * mixed, "heads", {"hidden", stack.hidden},
                settings);
}

} // namespace lfc::models
