#pragma once

#include "runtime/ranks/Job.h"
#include "runtime/support/File.h"
#include "runtime/support/Log.h"

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

namespace lfc::runtime {

/// A run's output folder. A checkpoint appears and disappears by rename, so however the process
/// ends, a folder named checkpoint-N is whole. All ranks make the calls that look at the disk or
/// change it together, and share their errors; rank 0 does the work.
class RunFolder {
public:
  /// Writes nothing. Throws InputError if another run is using the folder.
  RunFolder(std::filesystem::path path, Job &job, Log &log);

  /// Creates and locks the folder, which every change to it needs first. Throws InputError.
  void claim();
  /// Removes a checkpoint that a killed run left half written or half deleted.
  void clearScratch();

  const std::filesystem::path &path() const { return folder; }
  std::filesystem::path metricsPath() const { return folder / "metrics.jsonl"; }
  std::filesystem::path checkpointPath(uint64_t step) const;
  /// The checkpoints' steps, newest first.
  const std::vector<uint64_t> &steps() const { return saved; }
  /// Whether `final` leads to this step's checkpoint.
  bool isFinal(uint64_t step) const;

  /// Has `write`, on all ranks, fill a new folder, which then becomes the newest checkpoint.
  void publish(uint64_t step, const std::function<void(const std::filesystem::path &)> &write);
  /// Those beyond the newest `keep` that are neither marked to stay nor at a multiple of
  /// `keepEvery`.
  std::vector<uint64_t> surplus(uint64_t keep, std::optional<uint64_t> keepEvery) const;
  void remove(uint64_t step);
  /// Renames a damaged checkpoint, so that nothing overwrites or prunes it.
  void setAside(uint64_t step);
  /// Points `final` at the checkpoint, and marks it to stay.
  void markFinal(uint64_t step);
  void clearFinal();

private:
  void lock(bool create);
  /// Has rank 0 do `work`, and names the file where that fails.
  void change(const std::function<void()> &work);

  std::filesystem::path folder;
  Job &job;
  Log &log;
  Descriptor lockFile;
  std::vector<uint64_t> saved;
};

/// `path` itself if it is a checkpoint, or else the newest one of the run there, if any.
std::optional<std::filesystem::path> findCheckpoint(const std::filesystem::path &path);

/// What `model: PATH` stands for: the newest checkpoint of a run's folder, or else `path` itself.
std::filesystem::path findModelFolder(const std::filesystem::path &path);

} // namespace lfc::runtime
