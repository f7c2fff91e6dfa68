// Attention's kernels on tensor cores, as replacements of `exec.attention` and its gradient.

#pragma once

#include "codegen/tiles/Replacement.h"

namespace lfc::codegen {

std::optional<Offer> offerAttention(const ReplacementRequest &request);
llvm::SmallVector<TileChoice, 1> emitAttention(const KernelSite &site,
                                               const ReplacementRequest &request);

} // namespace lfc::codegen
