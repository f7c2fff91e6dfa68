// How a scan is cut into chunks and blocks, and what its kernels hand one another.

#pragma once

#include "codegen/ScanProblem.h"
#include "codegen/gpu/KernelBuilder.h"

namespace lfc::codegen::scan {

/// The columns of a row of 128 bytes, which is how wide a shared tile's panels are.
constexpr int64_t panel = 64;

/// What is known of each token of a chunk and head before any matmul.
enum class Factor {
  /// The sum of the log decays from the chunk's start through the token, in base 2.
  Log,
  /// The decay from the chunk's start through the token, and on from the token to the chunk's end.
  /// Where a sample starts on the way, it is -1 less the number of tokens before that is reached.
  FromStart,
  ToEnd,
  Step,
  Skip,
  /// A delta rule's, whose steps are 1. It is not quite 0, since its gradient is divided by it.
  Beta
};
constexpr int64_t factorCount = 6;

/// A run of equal matrices in the workspace. `type` reaches from the workspace's start, so that
/// they are those from `first` on.
struct Section {
  mlir::MemRefType type;
  int64_t first = 0;

  int64_t bytes() const;
};

/// What a kernel with a pipeline needs of the plan.
struct Blocks {
  int64_t count = 0, stages = 0;
  /// The columns of the state, and the heads, that each has. A delta rule's state is carried by
  /// rows.
  int64_t columns = 0, heads = 1;
};

/// An *item* is one head's part of one chunk. Items are numbered by sequence, chunk and head.
struct Plan : ScanProblem {
  /// Nothing if no tiles fit the GPU, which has an `mma`.
  static std::optional<Plan> of(const ScanProblem &problem, const GpuDescription &gpu);

  explicit Plan(const ScanProblem &problem) : ScanProblem(problem) {}

  int64_t items() const { return batch * chunks * heads; }
  int64_t slicesOf(const Blocks &blocks) const { return ceilDiv(stateSize, blocks.columns); }
  /// How many blocks carry one state.
  int64_t stateSlices() const { return ceilDiv(isDelta ? headSize : stateSize, ofStates.columns); }
  /// How many blocks share a group's heads.
  int64_t sharesOf(const Blocks &blocks) const { return headsInGroup / blocks.heads; }

  /// What the kernels move beyond each operand once, if a cache holds what neighbouring blocks
  /// share.
  int64_t extraBytes() const;

  /// A chunk's tokens, and the state's shape in tiles: powers of two.
  int64_t tokens = 0, rows = 0, columns = 0;
  int64_t chunks = 0;
  /// The tokens whose weights are in registers together.
  int64_t span = 0;
  /// The channels whose decays are in shared memory together, if each has its own.
  int64_t channels = 0;
  /// Of a block that has a row for each token, and of one that has the state's rows.
  int64_t chunkWarps = 0, stateWarps = 0;
  Blocks ofStates, ofHeads, ofGroups, ofInverses;

  /// A delta rule's, in bf16: [items, tokens, head size], and T and P, [items, tokens, tokens].
  Section updates, inverses, scores;
  /// With a decay for each channel: K+, K- and Q+, [items, tokens, state size] in bf16; and the
  /// whole chunk's decay, [items, 1, state size] in f32.
  Section keysFromStart, keysToEnd, queriesFromStart, across;
  /// [items, head size, state size] in bf16: the state that a chunk begins with, and the gradient
  /// of that which it ends with.
  Section states, dStates;
  /// The rest are f32. [items, factors, tokens]
  Section factors;
  /// The terms of the decay's gradient, which Decays.cpp explains: [items, parts, tokens], but for
  /// the last, which has a state's rows for tokens.
  Section asLater, asEarlier, leaving, passing;
  /// [parts x batch x groups, length, state size], where several blocks or kernels each give a
  /// part.
  Section dQueries, dKeys;
  int64_t workspaceBytes = 0;
};

} // namespace lfc::codegen::scan
