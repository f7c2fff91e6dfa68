// All three of attention's main kernels are a *sweep*. A block owns some rows, of queries or of
// keys, and visits the others a tile at a time. Each round it takes dot products of its own rows
// with the visited ones, turns those into weights, and adds the visited rows to its sums by them.
//
//              owns      visits    dot products      sums
//   forward    q         k, v      q . k             out += p v
//   dq         q, d_out  k, v      q . k, d_out . v  dq += ds k
//   dk, dv     k, v      q, d_out  k . q, v . d_out  dk += ds^T q, dv += p^T d_out
//
// Every sum has one owner, so there are no atomics. This file chooses a sweep's tiles.

#pragma once

#include "codegen/tiles/TileBuilder.h"

#include <array>

namespace lfc::codegen::tiles {

/// A sweep visits two tensors: one of the keys' size, and one of the values'.
enum Side { KeySide, ValueSide };

struct SweepShape {
  struct Tensor {
    int64_t size = 0;
    bool isDotted = false, isSummed = false;
  };
  std::array<Tensor, 2> tensors;
  /// So many independent matrices of scores, each with so many rows to own.
  int64_t matrices = 0, ownRows = 0;
  /// A guess at how many rows an own row meets in a head, and how many heads a block visits.
  int64_t typicalRows = 0, visitedHeads = 1;
  /// Whether it keeps a running softmax.
  bool isForward = false;
  /// What the mask, the score function and dropout take of each thread.
  int64_t otherRegisters = 0;
};

struct Tiling {
  /// `warpColumns` of the warps lie along the columns of the scores and of the sums.
  int64_t warps = 0, warpColumns = 1;
  /// The rows that a block owns, and that it visits in a round.
  int64_t own = 0, visited = 0;
  /// Sums that are too wide for the registers are cut into so many, each with a block of its own.
  int64_t slices = 1;
  /// Of the visited tiles in shared memory. With 0 not even one fits beside the own rows, and both
  /// are streamed through it, `streamedColumns` at a time.
  int64_t stages = 2;
  /// Whether the own rows stay in registers, and not in shared memory.
  bool holdsFragments = false;

  static constexpr int64_t streamedColumns = 64, leastVisited = 16;

  /// The columns of a block's sums, and of the tile in shared memory, padded for the tensor cores.
  int64_t sumWidth(const SweepShape::Tensor &tensor, const TileLimits &limits) const;
  int64_t tileWidth(const SweepShape::Tensor &tensor, const TileLimits &limits) const;
  int64_t blocks(const SweepShape &shape) const {
    return shape.matrices * ceilDiv(shape.ownRows, own) * slices;
  }
};

/// All that fit the GPU's registers and shared memory, the likely fastest first. Perhaps none.
std::vector<Tiling> tilingsFor(const SweepShape &shape, const GpuDescription &gpu);

} // namespace lfc::codegen::tiles
