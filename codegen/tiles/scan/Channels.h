// A delta rule whose decay differs from channel to channel. DeltaRuleExpansion.cpp has the algebra.
//
// The state meets K+, K- and Q+, which have their decays in them. Within a chunk, pairs of tokens
// are taken by *levels*: level 0 has each token with itself, and level n those that lie in the two
// halves of a block of 2^n. A pair's decay is split at the middle of that block, so both factors
// are at most 1. The factors of ScanPlan.h are all 1 but at a sample's start, and serve as masks.

#pragma once

#include "codegen/tiles/scan/ChunkKernel.h"

namespace lfc::codegen::scan {

/// Adds to the scores of one head's keys and queries with its keys, on and below the diagonal. It
/// also leaves K+, K-, Q+ and the whole chunk's decay in the workspace.
void findChannelScores(ChunkKernel &kernel, const ChunkKernel::Chunk &chunk, Expr head,
                       RegisterTile &ofKeys, RegisterTile &ofQueries);

} // namespace lfc::codegen::scan
