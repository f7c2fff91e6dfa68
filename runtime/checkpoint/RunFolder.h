#pragma once

#include "runtime/checkpoint/RunLock.h"
#include "runtime/ranks/Job.h"

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace lfc::runtime {

/// Begins the name of a folder in the output, in which a job's ranks show that they live.
inline constexpr std::string_view heartbeatsPrefix = ".heartbeats-";

/// A run's output folder. A checkpoint appears and disappears by rename, so however the process
/// ends, a folder named checkpoint-N is whole. All ranks make the calls that look at the disk or
/// change it together, and share their errors; rank 0 does the work.
class RunFolder {
public:
  /// Writes nothing. Throws InputError if another run is using the folder, or if a run would write
  /// over something in it that is not lfc's.
  RunFolder(std::filesystem::path path, Job &job, Log &log);

  /// For a run that writes rollouts.jsonl: throws InputError if that is there, but not a run's own.
  void checkRolloutsAreOwn();

  /// Creates and locks the folder, which every change to it needs first; again, it does nothing.
  /// Throws InputError.
  void claim(RunLock::WhenLost whenLost);
  /// For rank 0 alone. Throws RunError if another run has taken the folder since, or it was moved.
  void checkHeld() const { lock->checkHeld(); }
  /// Removes what a killed run left: a checkpoint half written or half deleted, and heartbeats.
  /// Sets the `damaged` aside, and marks those to stay that `keepEvery` names, or that their own
  /// recipe's did.
  void tidy(std::span<const uint64_t> damaged, std::optional<uint64_t> keepEvery);

  const std::filesystem::path &path() const { return folder; }
  std::filesystem::path metricsPath() const { return folder / "metrics.jsonl"; }
  std::filesystem::path rolloutsPath() const { return folder / "rollouts.jsonl"; }
  std::filesystem::path checkpointPath(uint64_t step) const;
  /// The checkpoints' steps, newest first.
  const std::vector<uint64_t> &steps() const { return saved; }
  /// The bytes that are free, or that `tidy` frees; empty if unknown. For one rank.
  std::optional<uint64_t> roomOnDisk() const;
  /// Whether `final` leads to this step's checkpoint.
  bool isFinal(uint64_t step) const;

  /// Creates the folder that is to become this step's checkpoint.
  std::filesystem::path beginDraft(uint64_t step);
  /// Those that one more checkpoint puts beyond the newest `keep`, and that are neither marked to
  /// stay nor at a multiple of `keepEvery`.
  std::vector<uint64_t> surplus(uint64_t keep, std::optional<uint64_t> keepEvery) const;

  /// These three are for rank 0 alone, on any thread. They throw RunError.
  void publishDraft(uint64_t step, std::optional<uint64_t> keepEvery) const;
  void discardDraft() const;
  /// Returns why it could not, if so.
  std::string remove(uint64_t step) const;
  /// And these tell each rank of it.
  void notePublished(uint64_t step) { saved.insert(saved.begin(), step); }
  void noteRemoved(uint64_t step) { std::erase(saved, step); }

  /// Until a checkpoint has them, the scores of DPO's reference pass lie here, as they would in it.
  /// `identity` tells one run's from another's.
  std::filesystem::path scoresPath(uint64_t identity) const;
  /// Replaces them with what `write` puts in the folder that it is given.
  void saveScores(uint64_t identity,
                  const std::function<void(const std::filesystem::path &)> &write);

  /// Renames a damaged checkpoint, so that nothing overwrites or prunes it.
  void setAside(uint64_t step);
  /// Points `final` at the checkpoint, and marks it to stay.
  void markFinal(uint64_t step);
  void clearFinal();

private:
  std::filesystem::path draftPath(uint64_t step) const;
  /// Has rank 0 do `work`, and names the file where that fails.
  void change(const std::function<void()> &work);

  std::filesystem::path folder;
  Job &job;
  Log &log;
  std::unique_ptr<RunLock> lock; ///< on rank 0
  std::vector<uint64_t> saved;
};

/// `path` itself if it is a checkpoint, or else the newest one of the run there, if any.
std::optional<std::filesystem::path> findCheckpoint(const std::filesystem::path &path);

/// The newest checkpoint of a run's folder, the one that a link such as `final` now leads to, or
/// else `path` itself.
std::filesystem::path findTrainedFolder(const std::filesystem::path &path);

/// What `model: PATH` stands for. It is the same, but for a model that shares its folder with the
/// checkpoints of an adapter.
std::filesystem::path findModelFolder(const std::filesystem::path &path);

/// If `path` is a checkpoint that its run may prune, marks it to stay. Throws RunError.
void keepCheckpoint(const std::filesystem::path &path);

} // namespace lfc::runtime
