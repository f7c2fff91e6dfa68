// Where a named tensor's elements lie among the ranks; `Parameter`, `Cut` and `Bucket` in
// Artifact.fbs define it.
//
// A *named* index counts the elements of the whole tensor in row-major order, and a *local* index
// those of a rank's local tensor, padding included. The two run in the same order.

#pragma once

#include "runtime/artifact/Artifact_generated.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace lfc::runtime {

/// Indices from `begin` up to `end`.
struct Extent {
  uint64_t begin = 0;
  uint64_t end = 0;

  bool empty() const { return end <= begin; }
  uint64_t size() const { return empty() ? 0 : end - begin; }
  Extent within(Extent other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

/// Calls `take` with consecutive extents of at most `most` indices, which make up `whole`.
template <typename Take>
void forEachPiece(Extent whole, uint64_t most, const Take &take) {
  for (uint64_t begin = whole.begin; begin < whole.end; begin += most)
    take(Extent{begin, std::min(begin + most, whole.end)});
}

/// Elements that are neighbours both in the named tensor and in the local one.
struct Stretch {
  uint64_t named = 0;
  uint64_t local = 0;
  uint64_t count = 0;
};

/// One rank's part of one parameter.
class Placement {
public:
  Placement(const schema::Artifact &artifact, const schema::Parameter &parameter, int rank);

  /// The local indices that lie in this rank's shard.
  Extent stored() const { return shard; }
  /// Those of them that cover what the rank has of `named`, and nothing else but padding.
  Extent stored(Extent named) const { return localOf(named).within(shard); }
  /// How many of the shard's elements come before a stored one.
  uint64_t indexInShard(uint64_t local) const { return local + shift; }
  /// Goes through `local` in order, and leaves out its padding.
  void forEachStretch(Extent local, const std::function<void(Stretch)> &take) const;

  /// Whether no lower rank stores the same elements.
  bool isFirstReplica() const { return firstReplica; }
  /// The first replicas for which `stored(named)` is not empty. They hold each element once.
  static std::vector<int> holders(const schema::Artifact &artifact,
                                  const schema::Parameter &parameter, Extent named);

private:
  /// A cut dimension, merged with the whole ones that follow it.
  struct Dimension {
    uint64_t namedSize = 1;
    uint64_t localSize = 1;
    std::vector<Stretch> blocks; ///< in order, and none empty
  };

  static Dimension cutDimension(const schema::Cut &cut, uint64_t position);
  void append(Dimension dimension);
  uint64_t localFrom(uint64_t named) const;
  Extent localOf(Extent named) const { return {localFrom(named.begin), localFrom(named.end)}; }
  void visit(size_t depth, Stretch row, Extent local,
             const std::function<void(Stretch)> &take) const;

  std::vector<Dimension> dimensions;
  uint64_t namedSize = 1;
  uint64_t localSize = 1;
  Extent shard;
  uint64_t shift = 0; ///< from a local index to its place in the shard, modulo 2^64
  bool firstReplica = false;
};

} // namespace lfc::runtime
