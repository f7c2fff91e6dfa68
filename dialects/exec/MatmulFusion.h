// What may run inside a matmul's kernel.
//
// A *prologue* is a fusion that makes an operand. It is evaluated on the way into shared memory,
// once for each tile of the result that reads the element, and its own output is never written.
//
// A *low-rank term* is a short matmul that the main one accumulates onto, as an adapter's is. It is
// added in the registers, and never written alone.
//
// An *epilogue* is a fusion that reads the result, and is evaluated on each tile of it. It may cut
// the result's columns into equal *parts* and combine them element by element, as SwiGLU does with
// gate and up; a block then owns the same columns of every part.
//
// No block has whole rows. So the sums of rows are finished by a second kernel, and a fusion that
// needs them for more, as a norm after a residual add does, leaves that *remainder* to one.
// FP8's scales need only a tile of 128 x 128, so a fusion that quantizes runs whole.

#pragma once

#include "dialects/exec/Exec.h"

namespace lfc::exec {

/// The `kind` of an `exec.replaceable` that holds a matmul and fusions.
constexpr llvm::StringLiteral matmulKind = "matmul";

struct Epilogue {
  /// A value of the kernel's body that is one part of the result, perhaps widened.
  struct Read {
    mlir::Value value;
    int64_t part = 0;
  };

  /// How `kernel` can follow a matmul, whose result of so many `columns` is its `input`.
  static std::optional<Epilogue> of(KernelOp kernel, unsigned input, int64_t columns);

  int64_t parts = 1;
  llvm::SmallVector<Read, 2> reads;
  /// Whether it quantizes, and whether it then needs tiles that start at multiples of 128 rows.
  bool quantizes = false, needsAlignedRows = false;
  /// Unless it quantizes: the kernel's outputs, by who computes them. At most one of the last two
  /// lists is filled.
  llvm::SmallVector<unsigned> elements, rowSums, remainder;
  /// What the remainder reads that the matmul's kernel has read or written too.
  int64_t bytesReadAgain = 0;
};

/// Whether `kernel` has one output, any vector of which it can compute alone.
bool canBePrologue(KernelOp kernel);

/// The look-up that is all that a prologue does, with the input that is its dense table. Such rows
/// can be copied as they are.
std::optional<std::pair<graph::EmbeddingOp, unsigned>> gatherOf(KernelOp kernel);

/// Whether two views span some of the same bytes.
bool overlap(mlir::Value first, mlir::Value second);

/// An `exec.gemm` or `exec.grouped_gemm`, and the launches that its kernel stands in for too.
struct MatmulFusion {
  /// Of a bare matmul, or of what `fuse-matmuls` has wrapped. Nothing for any other command.
  static std::optional<MatmulFusion> of(mlir::Operation *command);

  mlir::Operation *matmul = nullptr;
  /// This, the prologues of a and of b, and the epilogue may be null.
  mlir::Operation *lowRankTerm = nullptr;
  std::array<LaunchOp, 2> prologues;
  LaunchOp epilogue;
  /// Which of the epilogue's inputs is the result.
  unsigned resultInput = 0;
  /// Whether a command after the epilogue reads the result.
  bool storesResult = true;
};

} // namespace lfc::exec
