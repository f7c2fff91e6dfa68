// Whole runs on several ranks. `runRanks` fails any in which the ranks do not end alike.

#include "test/runtime/ToyRun.h"

#include <gmock/gmock.h>

namespace lfc::test {
namespace {

using namespace runtime;
using namespace testing;
using schema::Action;

/// Two pipeline ranks of two replicas.
class Ranks : public ToyRun {
protected:
  Ranks() { useLayout(2, 2); }

  void useLayout(uint32_t pipelineRanks, uint32_t replicas) {
    shape.pipelineRanks = pipelineRanks;
    shape.replicas = replicas;
    shape.microBatchSize = 1;
  }

  void expectSameAsOneRank() {
    std::vector<double> losses = metric("loss");
    useLayout(1, 1);
    options.output = temp / "alone";
    run();
    EXPECT_THAT(losses, Pointwise(DoubleNear(1e-5), metric("loss")));
  }

  size_t timesLogged(const std::string &text) const {
    size_t count = 0;
    for (size_t at = log.find(text); at != std::string::npos; at = log.find(text, at + 1))
      ++count;
    return count;
  }
};

TEST_F(Ranks, ReplicasTakeTheirOwnSequences) {
  shape.microBatchSize = 2;
  shape.globalBatchSize = 8;
  options.steps = 2;
  run();
  EXPECT_THAT(sequenceStarts(0), ElementsAre(0, 4, 16, 20, 32, 36));
  EXPECT_THAT(sequenceStarts(1), ElementsAre(8, 12, 24, 28));
  EXPECT_EQ(sequenceStarts(3), sequenceStarts(1));
  std::set<uint64_t> librarySeeds;
  for (int rank = 0; rank < 4; ++rank) {
    const ToyJournal::MicroBatch &second = journalOf(rank).microBatches[1];
    EXPECT_THAT(second.coordinates, ElementsAre(rank / 2, rank % 2));
    EXPECT_EQ(second.random.first_row(), 4);
    EXPECT_EQ(second.targetCount, 32);
    librarySeeds.insert(second.random.library_seed());
  }
  EXPECT_EQ(librarySeeds.size(), 4);
}

TEST_F(Ranks, EachRunsItsOwnProgram) {
  options.steps = 1;
  run();
  EXPECT_THAT(journalOf(1).actions, ElementsAre(Action::Run, Action::Run, Action::Run, Action::Run,
                                                Action::Start, Action::Wait));
  EXPECT_THAT(journalOf(2).actions, ElementsAre(Action::Run, Action::Start, Action::Wait,
                                                Action::Run, Action::Run, Action::Run));
}

TEST_F(Ranks, TrainAsOneDoesAndReportOnce) {
  options.data.validationShare = 0.3;
  ASSERT_EQ(run(), Outcome::Done);
  EXPECT_EQ(timesLogged("on 4 ranks (pp=2 x dp=2), each with a toy"), 1);
  EXPECT_EQ(timesLogged("step 1/6"), 1);
  EXPECT_EQ(timesLogged("saved"), 1);
  EXPECT_THAT(metric("step"), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THAT(metric("device_bytes"), Each(toyArtifact().programs[0]->arena_bytes + 3));
  std::vector<double> validation = metric("val_loss");
  expectSameAsOneRank();
  EXPECT_THAT(validation, Pointwise(DoubleNear(1e-5), metric("val_loss")));
}

TEST_F(Ranks, ARunResumesUnderOtherLayouts) {
  options.steps = 2;
  run();
  useLayout(1, 4);
  options.steps = 4;
  run();
  EXPECT_THAT(log, HasSubstr("the layout was pp=2 x dp=2, and is now dp=4"));
  useLayout(1, 1);
  options.steps = 6;
  run();
  EXPECT_THAT(log, HasSubstr("the layout was dp=4, and is now one rank"));
  expectSameAsOneRank();
}

TEST_F(Ranks, AllStopWhenOneMust) {
  adjustRank = [](int rank, RunOptions &own) {
    if (rank == 3)
      own.timeLimitSeconds = 1e-9;
  };
  EXPECT_EQ(run(), Outcome::Unfinished);
  EXPECT_THAT(log, HasSubstr("after step 1 of 6 because of time_limit"));
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-1"));
}

TEST_F(Ranks, AllSaveWhenOneClockSaysSo) {
  adjustRank = [](int rank, RunOptions &own) {
    if (rank == 2)
      own.checkpoint.everySeconds = 1e-9;
  };
  run();
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-5", "checkpoint-6", "final"));
}

TEST_F(Ranks, AllPassOverADamagedCheckpoint) {
  options.checkpoint = {.everySteps = 1, .keep = 3};
  options.steps = 3;
  run();
  flipLastByte(options.output / "checkpoint-3/optimizer/state.safetensors");
  flipLastByte(options.output / "checkpoint-1/model.safetensors");
  options.steps = 6;
  run();
  EXPECT_EQ(timesLogged("checkpoint-3 does not load"), 1);
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-1.damaged", "checkpoint-3.damaged", "checkpoint-4",
                                     "checkpoint-5", "checkpoint-6", "final"));
  expectSameAsOneRank();
}

TEST_F(Ranks, AFailureOnOneRankWhileSavingEndsAll) {
  options.checkpoint.everySteps = 2;
  journalOf(1).afterUpdate = [&](uint32_t step) { journalOf(1).losesWeights = step == 4; };
  EXPECT_THAT(errorOf<RunError>([&] { run(); }),
              testing::StartsWith("saving step 4 failed: rank 1: the device is lost. Earlier"));
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-2"));
}

TEST_F(Ranks, AFullDiskUnderTheMetricsEndsAll) {
  std::optional<FileSizeLimit> limit;
  journal.afterUpdate = [&](uint32_t step) {
    if (step == 3)
      limit.emplace(10);
  };
  std::string message = errorOf<RunError>([&] { run(); });
  limit.reset();
  EXPECT_THAT(message, HasSubstr("metrics.jsonl: File too large"));
  EXPECT_EQ(journalOf(3).updates.size(), 3);
}

TEST_F(Ranks, SkippedStepsEndAll) {
  for (int rank = 0; rank < 4; ++rank)
    journalOf(rank).poisoned = {2, 3, 4, 5, 6};
  EXPECT_THAT(errorOf<RunError>([&] { run(); }), HasSubstr("not finite in steps 2 to 6"));
}

TEST_F(Ranks, AllRefuseWhatOneCannotUse) {
  std::string elsewhere = temp / "elsewhere";
  adjustRank = [&](int rank, RunOptions &own) {
    if (rank == 2)
      own.data.paths = {{elsewhere}};
  };
  EXPECT_THAT(refusal(), StartsWith("rank 2: data.path: there is no file"));
  writeTokens(elsewhere, counting(50));
  EXPECT_THAT(refusal(), HasSubstr("has 50 tokens, but 43 on rank 0"));
  adjustRank = [&](int rank, RunOptions &own) {
    if (rank == 1)
      own.model = elsewhere;
  };
  EXPECT_THAT(refusal(), StartsWith("rank 1: cannot read"));
  adjustRank = nullptr;
  writeTokens(elsewhere, counting(300));
  options.data.validationPath = elsewhere;
  EXPECT_THAT(refusal(), StartsWith("rank 1: data.validation: token 256"));
}

TEST_F(Ranks, ShareEveryRefusal) {
  using O = RunOptions;
  const std::vector<std::pair<std::string, void (*)(O &)>> cases = {
      {"steps is 0", [](O &o) { o.steps = 0; }},
      {"already saved step 6", [](O &o) { o.steps = 5; }},
      {"this is another run", [](O &o) { o.seed = 1; }},
      {"takes all", [](O &o) { o.data.validationShare = 0.99; }},
      {"the artifact has 1", [](O &o) { o.modelOverrides = R"({"width": 2})"; }},
      {"Not a directory", [](O &o) { o.output = o.model / "config.json"; }},
      {"neither a checkpoint", [](O &o) { o.from = {o.model}, o.output += "2"; }},
      {"no model folder", [](O &o) { o.model.clear(), o.output += "2"; }},
  };
  run();
  RunOptions good = options;
  for (const auto &[message, spoil] : cases) {
    spoil(options);
    EXPECT_THAT(refusal(), HasSubstr(message));
    options = good;
  }
  fs::remove(options.output / "checkpoint-6/lfc_state.json");
  EXPECT_THAT(refusal(), HasSubstr("none of them loads"));
}

TEST_F(Ranks, TheJobMustFitTheArtifact) {
  schema::ArtifactT wider = toyArtifact(shape);
  append(wider.mesh) = {{}, "tp_kv", 2};
  append(wider.mesh) = {{}, "tp_q", 3};
  auto artifact = ArtifactFile::fromBytes(packArtifact(wider), "toy");
  EXPECT_THAT(errorOf([&] { train(artifact, options); }),
              HasSubstr("for 24 ranks (pp=2 x dp=2 x tp=6), but this job has 1"));
}

TEST_F(Ranks, AStepAllocatesNothing) {
  options.steps = 20;
  for (int rank = 0; rank < 4; ++rank)
    journalOf(rank).record = false;
  std::array<uint64_t, 21> counts{};
  journal.afterUpdate = [&](uint32_t step) { counts.at(step) = allocationCount(); };
  run();
  EXPECT_EQ(counts[20], counts[2]);
}

} // namespace
} // namespace lfc::test
