// Saves a run's checkpoints, and prunes the old ones.
//
// A save is a chain of stages. In each, every rank has some work on files, which another thread
// does while training goes on. Once all are done the ranks confer, between two steps, and begin the
// next. Training thus waits only while the state is copied to its writers' host memory.

#pragma once

#include "runtime/checkpoint/Checkpoint.h"
#include "runtime/train/Start.h"

namespace lfc::runtime {

/// Throws InputError if the disk cannot hold the checkpoints that the run is sure to need, and
/// warns if it may need more. All ranks call it together.
void checkDiskSpace(const RunContext &context, const Start &start, const RunFolder &folder);

/// Unless said, all ranks make each call together, and share its errors.
class Checkpointer : RunContext {
public:
  Checkpointer(const RunContext &context, Start &start, RunFolder &folder);
  ~Checkpointer();

  /// Gets the memory for the copy ahead of need, as that takes longer than copying. For one rank.
  void prepare();

  /// Saves the present state, unless that is done. The first returns as soon as training can go on.
  void beginSave();
  void save();

  bool isUnderWay() const { return static_cast<bool>(conclude); }
  /// Whether this rank's work for the stage is still going on. For one rank.
  bool isBusy() const;
  /// Ends the stage, waiting if need be, and begins the next.
  void advance();
  void finish();

private:
  bool isSaved() const;
  void begin(std::function<void()> work, std::function<void()> then);
  void publish(Fingerprints fingerprints);
  void audit(const std::vector<uint64_t> &steps);
  void removeAll(const std::vector<uint64_t> &steps);
  void noteRemoved(const std::vector<uint64_t> &steps);
  /// Runs `work`, and where that fails says what has become of the checkpoints.
  void orGiveUp(const std::function<void()> &work);

  Start &start;
  RunFolder &folder;
  /// Checkpoints from before this one have been neither written nor loaded by this process.
  uint64_t firstStep;
  TensorTable weights, optimizer;
  uint64_t ownWeights, ownElements;
  bool copyFits = false;
  std::shared_ptr<std::byte> copy;

  /// Of the save that is under way. The other thread has these to itself during a stage.
  RunState state;
  fs::path draft;
  Fingerprints ownTerms;
  std::vector<std::string> warnings;
  std::function<void()> conclude;
  std::future<void> working;
};

} // namespace lfc::runtime
