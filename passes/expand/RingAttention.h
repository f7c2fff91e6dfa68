#pragma once

#include "passes/expand/AttentionBlocks.h"

namespace lfc::passes {

/// A causal attention's results, or with six operands its gradient's, where the sequence is dealt
/// in zigzag over the mesh's ring.
llvm::SmallVector<graph::Tensor> ringAttention(AttentionBlocks &blocks, const dist::Mesh &mesh,
                                               llvm::ArrayRef<graph::Tensor> operands);

} // namespace lfc::passes
