// A model in a few numbers, from which to guess at layouts. This header needs no MLIR.

#pragma once

#include "runtime/options/Parallelism.h"

#include <functional>

namespace lfc {

/// Amounts are for the forward pass of one row, and sums over all layers.
struct ModelSurvey {
  /// What `precision: auto` came to.
  std::string precision;
  int64_t layers = 0, experts = 0, kvHeads = 1;
  double tokens = 0, hidden = 0, vocabulary = 0;

  /// Parameters: of the layers but for experts, of experts, and of the embedding and the head.
  double layerParameters = 0, expertParameters = 0, outerParameters = 0;
  /// The share of them that has gradients and optimizer state.
  double trainedShare = 1;

  /// Of matmuls that widen their input, of the layers' other dense ones, and so on.
  double wideningFlops = 0, narrowingFlops = 0, expertFlops = 0, attentionFlops = 0, headFlops = 0;

  /// Elements of the results of those that widen, and of attention; of the keys and values that it
  /// reads; of the rows that go to experts, and of what those make of them in between.
  double widened = 0, attended = 0, keysAndValues = 0, routed = 0, expertInner = 0;

  /// Why a layout cannot work with a micro-batch size; empty if it can.
  std::function<std::string(const Parallelism &, int64_t)> findClash;
};

} // namespace lfc
