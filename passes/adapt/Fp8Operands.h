// Makes the FP8 operands of matmuls so that `fuse` finds few kernels, which store little else.

#pragma once

#include "passes/adapt/Fp8Scales.h"

#include "llvm/ADT/MapVector.h"

namespace lfc::passes {

/// How a matmul wants one of its operands. It is `transposed` if the sum runs down its columns.
struct Fp8Form {
  graph::Scaling scaling;
  bool transposed = false, grouped = false;
  /// Whether the target multiplies FP8. If not, the values are rounded and stay bf16.
  bool native = false;

  bool operator==(const Fp8Form &) const = default;
};

/// With no scales where it is not native.
struct Fp8Operand {
  mlir::Value values, scales;
};

/// A block's scales for whole tensors. What is recomputed has its original's scale, so the
/// backward pass finds no activation's amax again.
class TensorScales {
public:
  /// The block is as it was before any conversion.
  explicit TensorScales(mlir::Block &block);

  std::optional<Fp8Scale> find(mlir::Value value) const;
  void keep(mlir::Value value, Fp8Scale scale) { scales[originalOf(value)] = scale; }

private:
  mlir::Value originalOf(mlir::Value value) const { return originals.lookup_or(value, value); }

  llvm::DenseMap<mlir::Value, mlir::Value> originals;
  llvm::DenseMap<mlir::Value, Fp8Scale> scales;
};

/// The operands of one pass's matmuls, forward or backward. All forms of a value are made
/// together, where it is computed or else where the first is needed, so that one kernel makes them.
/// Only scales are kept from one pass for the other.
class Fp8Operands {
public:
  Fp8Operands(Fp8Encoding encoding, TensorScales &scales) : encoding(encoding), scales(scales) {}

  /// Uses come in their order. A weight that is `trained` is left to store-fp8-weights, which needs
  /// each pass to read it for itself.
  void want(mlir::OpOperand &use, Fp8Form form, bool trained);
  void convert();
  Fp8Operand get(mlir::Value value, Fp8Form form) const;

private:
  struct Needs {
    mlir::Operation *first = nullptr;
    llvm::SmallPtrSet<mlir::OpOperand *, 2> uses;
    bool trained = false;
    llvm::SmallVector<Fp8Form, 2> forms;
    llvm::SmallVector<Fp8Operand, 2> results;
  };
  class Conversion;

  Fp8Encoding encoding;
  TensorScales &scales;
  llvm::MapVector<mlir::Value, Needs> needs;
};

} // namespace lfc::passes
