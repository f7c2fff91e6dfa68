#pragma once

#include "codegen/gpu/attention/ScalarFunction.h"

namespace lfc::codegen {

/// (score: f32, head: i32, query: i32, key: i32) -> f32, where the score is scale x q . k and the
/// head is numbered among those of all ranks. Null leaves scores as they are.
struct ScoreFunction {
  enum Argument { Score, Head, Query, Key };
  static mlir::FailureOr<ScoreFunction> of(const ScalarFunction &value) {
    mlir::FailureOr<ScalarFunction> withDerivative = value.withDerivative();
    if (failed(withDerivative))
      return mlir::failure();
    return ScoreFunction{value, *withDerivative};
  }

  explicit operator bool() const { return static_cast<bool>(value); }
  bool readsPositions() const { return value && (value.reads(Query) || value.reads(Key)); }

  ScalarFunction value, withDerivative;
};

} // namespace lfc::codegen
