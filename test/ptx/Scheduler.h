#pragma once

#include "test/ptx/Block.h"

namespace lfc::ptx {

/// Runs the warps in turn until all have exited. The lanes of a warp part at a branch, and meet
/// again at the first instruction that they have in common.
void runBlock(Block &block);

} // namespace lfc::ptx
