#pragma once

#include "runtime/data/Sequence.h"
#include "runtime/ranks/Job.h"
#include "runtime/support/Log.h"
#include "runtime/data/DataOptions.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lfc::runtime {

/// An endless sequence of rows. Each is a pure function of its position, so a count of rows is all
/// the state there is, whatever the batch size.
class Dataset {
public:
  /// A run of one set's rows, or endless random tokens where there is no set.
  struct Source {
    std::shared_ptr<const RowSource> set;
    uint64_t firstRow = 0;
    uint64_t rows = 0;
    double weight = 1;
  };

  Dataset(std::vector<Source> sources, RowFormat format, bool shuffle, uint64_t seed);

  /// The sum of the sources' rows; empty if one is endless.
  std::optional<uint64_t> epochRows() const { return rowsInEpoch; }
  /// The rows of the batch at `position`: `batchSize`, or fewer where an epoch ends.
  uint64_t batchRows(uint64_t position, uint64_t batchSize) const;
  /// How many batches lead from position `begin` to `end`.
  uint64_t batchCount(uint64_t begin, uint64_t end, uint64_t batchSize) const;

  // These three allocate nothing.

  /// A row of a set. For random tokens there is no set, and the row counts all that were drawn.
  struct Place {
    const RowSource *set;
    uint64_t row, key;
  };
  Place locate(uint64_t position) const;
  void readRow(uint64_t position, Row &row) const;
  /// Of `rows` rows from `position` on.
  RowSize sizeOf(uint64_t position, uint64_t rows = 1) const;

  /// Identifies the sources by content and weight. Checkpoints compare this text.
  std::string fingerprint() const;
  void checkUnchanged() const;

private:
  std::vector<Source> sources;
  /// Of the rows that earlier sources leave, the share that each takes, in units of 2^-32.
  std::vector<uint64_t> shares;
  RowFormat format;
  bool shuffle;
  uint64_t seed;
  std::optional<uint64_t> rowsInEpoch;
};

/// `rows` rows of a data set from `position` on. The rest of a global batch counts for nothing.
struct Batch {
  const Dataset *data = nullptr;
  uint64_t position = 0;
  uint64_t rows = 0;

  bool operator==(const Batch &) const = default;
};

struct Data {
  Dataset training;
  std::optional<Dataset> validation;

  /// Throws RunError if a file has been rewritten or cut short since it was opened.
  void checkUnchanged() const;
};

/// Opens and checks every file, on all ranks together. Throws InputError.
Data openData(const DataOptions &options, RowFormat format, uint64_t seed, Job &job, Log &log);

} // namespace lfc::runtime
