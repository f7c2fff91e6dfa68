#pragma once

#include "runtime/train/Train.h"
#include "test/runtime/Fixtures.h"
#include "test/runtime/ToyModel.h"

#include <gtest/gtest.h>

namespace lfc::test {

/// A model folder with zero logits, and ten sequences in which token i has id i. The options train
/// on them in order for six steps, with three steps an epoch.
class ToyRun : public testing::Test {
protected:
  ToyRun();

  /// Runs on as many ranks as `shape` has. Starts the journals' records and the log afresh.
  runtime::Outcome run();
  /// The message with which the run is refused. Fails the test if any file changed.
  std::string refusal();

  void writeModel(float logit);
  /// A key's value in each line of metrics.jsonl that has it; NaN for null.
  std::vector<double> metric(const std::string &key) const;
  /// The output folder's entries but for the metrics and the lock, sorted.
  std::vector<std::string> outputs() const;
  std::string finalWeights() const { return get(options.output / "final/model.safetensors"); }
  /// The first token of each sequence that the last run trained on.
  std::vector<int32_t> sequenceStarts(int rank = 0);
  float scalar(size_t update, std::string_view name) const;
  /// Has SIGTERM arrive during that step.
  void terminateAt(uint32_t step);
  ToyJournal &journalOf(int rank) { return rank == 0 ? journal : otherJournals.at(rank - 1); }

  TempFolder temp;
  ToyShape shape;
  runtime::RunOptions options;
  /// Changes a rank's own copy of the options.
  std::function<void(int rank, runtime::RunOptions &)> adjustRank;
  std::function<void(schema::ArtifactT &)> adjustArtifact;
  ToyJournal journal;
  std::array<ToyJournal, 3> otherJournals;
  std::string log;
};

} // namespace lfc::test
