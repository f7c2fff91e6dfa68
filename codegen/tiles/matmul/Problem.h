#pragma once

#include "dialects/exec/MatmulFusion.h"

namespace lfc::codegen::matmul {

using View = mlir::TypedValue<mlir::MemRefType>;

/// A launch that the matmul's kernel stands in for.
struct FusedLaunch {
  FusedLaunch() = default;
  explicit FusedLaunch(exec::LaunchOp launch);

  explicit operator bool() const { return static_cast<bool>(launch); }

  mutable exec::LaunchOp launch;
  mutable exec::KernelOp kernel;
};

/// Where an FP8 operand's scales lie. One serves `scaleBlock` elements along the depth of so many
/// `lines`, which are a's rows or b's columns.
struct Scales {
  View view;
  int64_t lines = graph::scaleBlock;
  /// In `view`, to the next matrix, lines and depth. All are 0 where a tensor has one scale.
  int64_t matrixStride = 0, lineStride = 0, depthStride = 0;
};

struct Operand {
  /// Whether its prologue does more than to gather rows.
  bool isComputed() const { return prologue && !exec::gatherOf(prologue.kernel); }

  View view;
  /// Whether the stored rows are what is summed over: a transposed a, or a b that is not.
  bool rowsAreDepth = false;
  FusedLaunch prologue;
  Scales scales;
};

/// What a grouped matmul's offsets cut.
enum class Grouping { None, Rows, Depth };

/// Every kind of matmul in one form: c[rows, columns] = scale x a[rows, depth] x b[depth, columns]
/// plus the terms that there are. A view of three dimensions has a matrix for each of `matrices`.
struct Problem {
  explicit Problem(const exec::MatmulFusion &fusion);

  int64_t parts() const { return epilogue ? split.parts : 1; }
  int64_t partColumns() const { return columns / parts(); }
  bool isFp8() const { return static_cast<bool>(a.scales.view); }

  Operand a, b;
  /// The factors of a low-rank term, with null views if there is none.
  Operand lowRankA, lowRankB;
  View c;
  /// These may be null.
  View bias, addend, offsets;
  bool accumulates = false, isSymmetric = false;
  float scale = 1, addendScale = 1;

  /// The size of a batch, or the number of groups.
  int64_t matrices = 1;
  int64_t rows = 0, columns = 0;
  /// FP8 is counted in pairs, as the tiles hold it.
  int64_t depth = 0;
  Grouping grouping = Grouping::None;
  /// How many rows all groups together have, on average.
  int64_t groupedRows = 0;
  /// Null, or how much of a's first dimension matters.
  graph::ExtentAttr extent;

  FusedLaunch epilogue;
  exec::Epilogue split;
  /// The epilogue's view of c.
  mlir::Value resultAsInput;
  bool storesResult = true;
};

} // namespace lfc::codegen::matmul
