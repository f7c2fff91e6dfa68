#pragma once

#include "codegen/tiles/Replacement.h"

namespace lfc::codegen {

struct Bid {
  const Replacer *replacer = nullptr; ///< null where no family knows the command
  Offer offer;

  bool isTaken() const { return replacer && offer.obstacle.empty(); }
};

/// What the family of tensor-core kernels that the command belongs to says of it.
Bid bidFor(const ReplacementRequest &request);

/// An emulator's timings say nothing, and a timing could choose otherwise in the next run.
inline bool timesReplacements(const Target &target, bool deterministic) {
  return !target.host && !deterministic;
}

/// Equal for an attention and its gradient, which share lse's layout and dropout's mask, and so
/// must be run by the same kind of code. Null for any other command.
mlir::Attribute attentionFamilyOf(mlir::Operation *command);

} // namespace lfc::codegen
