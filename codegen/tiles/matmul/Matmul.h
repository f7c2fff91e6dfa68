// Matmuls and grouped matmuls of bf16 on tensor cores, alone or with the prologues and the epilogue
// that `fuse-matmuls` has wrapped them with. A block computes one tile of the result, and sums over
// the whole depth in order, so every kernel is deterministic.

#pragma once

#include "codegen/tiles/Replacement.h"

namespace lfc::codegen {

std::optional<Offer> offerMatmul(const ReplacementRequest &request);
llvm::SmallVector<TileChoice, 1> emitMatmul(const KernelSite &site,
                                            const ReplacementRequest &request);
std::optional<std::pair<float, float>> matmulRangeOf(mlir::Operation *command, mlir::Value operand);

} // namespace lfc::codegen
