#pragma once

#include "dialects/exec/Exec.h"
#include "dialects/graph/Fusion.h"

namespace lfc::codegen {

/// What the emitters need to know of a kernel, whatever the target.
class KernelPlan : public graph::FusionAnalysis {
public:
  explicit KernelPlan(exec::KernelOp kernel);

  /// The kernel's pointers, as flat memrefs: its inputs, then the outputs that overwrite none.
  llvm::SmallVector<mlir::MemRefType> argumentTypes() const;
  unsigned argumentOfOutput(unsigned output) const { return outputArguments[output]; }
  mlir::MemRefType layoutOf(unsigned argument) const { return layouts[argument]; }

  /// The most neighbouring elements of the domain, a power of two up to `most`, that are neighbours
  /// in every tensor. With `aligned`, such a vector also starts at a multiple of its size.
  int64_t vectorWidth(int64_t most, bool aligned) const;

  /// The input that says how many of the domain's equal runs are needed, or null for all.
  mlir::Value limit() const { return runs > 0 ? getBody().getArguments().back() : mlir::Value(); }
  int64_t limitRuns() const { return runs; }
  /// Whether whole work items may be left out. Every strip sum must be stored, if only as zeros.
  bool skipsItems() const { return limit() && getDomain().strips == 0; }

  /// bf16 or FP8.
  bool touchesNarrowReals() const;
  bool needsWideIndices() const;

  int64_t rows() const { return graph::rowsOf(getDomain().shape); }
  int64_t columns() const { return graph::columnsOf(getDomain().shape); }
  /// A row kernel's units of work.
  int64_t strips() const { return getDomain().strips != 0 ? getDomain().strips : rows(); }
  int64_t stripRows() const { return llvm::divideCeilSigned(rows(), strips()); }

private:
  int64_t alignment;
  int64_t runs;
  llvm::SmallVector<mlir::MemRefType> layouts;
  llvm::SmallVector<unsigned> outputArguments;
};

/// The dimension along which a tensor's vectors lie: its last that is longer than 1.
int64_t vectorDimension(llvm::ArrayRef<int64_t> shape);
/// Whether a vector of the result is one of the input, rather than one element repeated.
bool followsVectors(graph::BroadcastOp op);
/// Whether it undoes an interleaving, so that a vector of a part comes from two of the input.
bool separatesPairs(graph::SplitOp op);

/// A view as a kernel receives it: flat, from its first element to its last.
mlir::MemRefType flatTypeOf(mlir::MemRefType view);

} // namespace lfc::codegen
