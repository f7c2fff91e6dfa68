// FP8's scales and rounding in primitives, which give the values that `graph.quantize` does.

#pragma once

#include "dialects/graph/GraphBuilder.h"

namespace lfc::passes {

/// An encoding with three bits of fraction. Its largest number is (2 - `shortfall`) x
/// 2^`mostExponent`.
struct Fp8Encoding {
  int64_t leastExponent, mostExponent;
  double shortfall;
};
constexpr Fp8Encoding e4m3{-6, 8, 0.25}, e4m3fnuz{-7, 7, 0.125};

/// Powers of two: an FP8 number stands for itself times `factor`.
struct Fp8Scale {
  mlir::Value factor, inverse;
};

/// The one scale for all elements of these tensors. Each is read by rows, so that the kernel which
/// computes it can find its amax too.
Fp8Scale scaleOfAll(llvm::ArrayRef<graph::Tensor> parts, Fp8Encoding encoding);
/// The same, from the factors of its blocks.
Fp8Scale largestScale(llvm::ArrayRef<graph::Tensor> factors);

/// `x` with each element as FP8 holds it under `scale`. bf16 holds the result exactly.
graph::Tensor roundUnder(graph::Tensor x, Fp8Scale scale, Fp8Encoding encoding);
/// Likewise for so many `matrices`, with a scale for each block of `rows` x `columns`.
graph::Tensor roundInBlocks(graph::Tensor x, int64_t matrices, int64_t rows, int64_t columns,
                            Fp8Encoding encoding);

/// A quantization of a whole weight, which begins at `offset` among its source's elements.
struct WeightQuantization {
  graph::QuantizeOp op;
  int64_t offset;
};

/// Those of `source`, a weight or a flat run of weights. There are none if anything else needs it.
llvm::SmallVector<WeightQuantization> onlyQuantizationsOf(mlir::Value source);

} // namespace lfc::passes
