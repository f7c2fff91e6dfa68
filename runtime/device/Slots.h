// Resolves a program's rings, so that a device deals in plain offsets.

#pragma once

#include "runtime/artifact/Tables.h"

#include <vector>

namespace lfc::runtime {

/// A copy of each task for every combination of slots that the program's entries run it on.
class TaskVariants {
public:
  explicit TaskVariants(const schema::Program &program);

  const std::vector<const schema::Task *> &all() const { return variants; }

  /// The place in `all` of what a `Run` invocation runs.
  uint32_t indexFor(const schema::Invocation &run) const {
    const std::vector<uint32_t> &choices = byMicroBatch[run.index()];
    return choices.size() == 1 ? choices.front() : choices.at(run.micro_batch());
  }

private:
  std::vector<const schema::Task *> variants;
  /// For each task; one entry serves all micro-batches.
  std::vector<std::vector<uint32_t>> byMicroBatch;
  std::vector<flatbuffers::DetachedBuffer> storage;
};

/// Where the transfer's range lies in each slot. Micro-batch m takes entry m % size.
std::vector<uint64_t> slotOffsets(const schema::Program &program, const schema::Transfer &transfer);

} // namespace lfc::runtime
