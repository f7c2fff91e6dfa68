// Resolves a program's rings and replacements, so that a device deals in plain offsets and
// commands.

#pragma once

#include "runtime/artifact/Tables.h"

#include <map>
#include <vector>

namespace lfc::runtime {

/// The tile choice for each kind of replacement that is to be made.
using TileChoices = std::map<uint32_t, uint32_t>;

/// Where nothing is tried or timed: the first, of those that are preferred.
TileChoices preferredChoices(const schema::Program &program);

/// A copy of each task for every combination of slots that the program's entries run it on.
///
/// Commands keep their positions. Of those that are replaced the first becomes the `Launches` of
/// the choice, and the others empty ones.
class TaskVariants {
public:
  TaskVariants(const schema::Program &program, const TileChoices &tileChoices);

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

/// Whether it is what a replacement has left of a command.
inline bool isEmpty(const schema::Command &command) {
  const schema::Launches *own = command.operation_as_Launches();
  return own && own->launches()->size() == 0;
}

/// Where the transfer's range lies in each slot. Micro-batch m takes entry m % size.
std::vector<uint64_t> slotOffsets(const schema::Program &program, const schema::Transfer &transfer);

} // namespace lfc::runtime
