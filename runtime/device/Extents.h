// What an artifact's extents come to, and what that makes of a command.

#pragma once

#include "runtime/artifact/Tables.h"

#include <span>
#include <vector>

namespace lfc::runtime {

/// A command's extent, as it is whenever this is asked.
struct Share {
  /// Null for a command that has none.
  const uint32_t *count = nullptr;
  int64_t size = 1;

  /// How many of these rows the command works on.
  int64_t of(int64_t rows) const { return count ? rows / size * *count : rows; }
  double fraction() const { return count ? *count / static_cast<double>(size) : 1; }
};

class Extents {
public:
  explicit Extents(const schema::Artifact &artifact);

  void set(std::span<const uint32_t> now, uint64_t samples = 0);
  Share shareOf(const schema::Command &command) const;
  /// For two commands that have extents.
  bool followOneCount(const schema::Command &first, const schema::Command &second) const;
  /// A bound on the samples in any spans, of which there are few: 16, 64, 256 and so on. 0 for
  /// none.
  uint64_t segments() const { return segmentBound; }

private:
  const schema::Artifact &artifact;
  std::vector<uint32_t> counts;
  uint64_t segmentBound = 0;
};

/// A copy of a command without an extent, on just the rows that `share` now leaves it, which may be
/// none. An attention gets the bound on its `segments`.
class ShortCommand {
public:
  ShortCommand(const schema::Command &command, Share share, uint64_t segments = 0);

  const schema::Command &operator*() const {
    return *flatbuffers::GetRoot<schema::Command>(storage.data());
  }

private:
  flatbuffers::DetachedBuffer storage;
};

} // namespace lfc::runtime
