#include "test/runtime/ToyRun.h"

#include <gmock/gmock.h>

#include <cmath>

namespace lfc::test {
namespace {

using namespace runtime;
using namespace testing;

struct Crash {};

class Resume : public ToyRun {
protected:
  /// Ends a run during that step without letting it save.
  void crashAt(uint32_t step) {
    journal.afterUpdate = [step](uint32_t current) {
      if (current == step)
        throw Crash();
    };
    EXPECT_THROW(run(), Crash);
    journal.afterUpdate = nullptr;
  }

  void expectSameAsUnbroken() {
    std::string weights = finalWeights();
    std::vector<double> losses = metric("loss");
    options.output = temp / "unbroken";
    run();
    EXPECT_EQ(losses, metric("loss"));
    EXPECT_TRUE(weights == finalWeights());
  }

  void startPhase(bool keepOptimizer, bool continueData) {
    options.from = {options.output, keepOptimizer, continueData};
    options.output = temp / "phase";
  }
};

TEST_F(Resume, AnInterruptedRunEndsAsAnUnbrokenOne) {
  options.steps = 9;
  options.data.shuffle = true;
  options.optimizer.schedule = Schedule::Cosine;
  options.checkpoint.everySteps = 5;
  journal.poisoned = {1};
  terminateAt(2);
  run();
  crashAt(8);
  fs::path metrics = options.output / "metrics.jsonl";
  std::string lines = get(metrics);
  put(metrics, lines + R"({"step": 8, "lo)");
  put(options.output / ".checkpoint.partial/model.safetensors", "half");

  shape.microBatchSize = 1;
  ASSERT_EQ(run(), Outcome::Done);
  EXPECT_EQ(journal.updates.size(), 4);
  EXPECT_THAT(get(metrics), StartsWith(lines.substr(0, lines.find(R"({"step": 6)"))));
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-5", "checkpoint-9", "final"));
  expectSameAsUnbroken();
}

TEST_F(Resume, ReportsNewSettingsAndKeepsItsSequence) {
  options.steps = 1;
  run();
  options.steps.reset();
  options.optimizer.lr = 0.2;
  shape.globalBatchSize = 2;
  run();
  EXPECT_THAT(sequenceStarts(), ElementsAre(16, 20, 24, 28, 32, 36));
  EXPECT_THAT(log, HasSubstr("steps was 1, and is now 4"));
  EXPECT_THAT(log, HasSubstr("global_batch_size was 4, and is now 2"));
  EXPECT_THAT(log, HasSubstr("optimizer.lr was 0.1, and is now 0.2"));
}

TEST_F(Resume, AFinishedRunIsLeftAlone) {
  run();
  auto before = snapshot(temp.path());
  EXPECT_EQ(run(), Outcome::Done);
  EXPECT_THAT(log, AllOf(HasSubstr("already finished"), Not(HasSubstr("no effect"))));
  options.optimizer.lr = 0.2;
  EXPECT_EQ(run(), Outcome::Done);
  EXPECT_THAT(log, HasSubstr("no effect:\n  optimizer.lr was 0.1, and is now 0.2"));
  EXPECT_TRUE(snapshot(temp.path()) == before);
  options.steps = 5;
  EXPECT_THAT(refusal(), HasSubstr("already saved step 6"));
  options.steps.reset();
  EXPECT_THAT(refusal(), HasSubstr("after 2 epochs"));
}

TEST_F(Resume, ARunMayEndAtItsLastCheckpoint) {
  options.checkpoint.everySteps = 2;
  crashAt(4);
  options.steps = 2;
  EXPECT_EQ(run(), Outcome::Done);
  EXPECT_THAT(metric("step"), ElementsAre(1, 2));
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-2", "final"));
}

TEST_F(Resume, AnEarlierEndIsNeverPruned) {
  options.checkpoint = {.everySteps = 1, .keep = 1};
  run();
  options.steps = 9;
  crashAt(9);
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-6", "checkpoint-8"));
  run();
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-6", "checkpoint-9", "final"));
}

TEST_F(Resume, MilestonesOutliveOtherSettings) {
  options.checkpoint = {.everySteps = 1, .keep = 1, .keepEvery = 2};
  run();
  options.checkpoint.keepEvery.reset();
  options.steps = 9;
  run();
  EXPECT_THAT(outputs(),
              ElementsAre("checkpoint-2", "checkpoint-4", "checkpoint-6", "checkpoint-9", "final"));
}

TEST_F(Resume, KeepsTheMilestonesThatTheFirstReleaseLeftUnmarked) {
  options.recipe = "checkpoint:\n  keep: 9\n  keep_every: 4\n";
  options.checkpoint = {.everySteps = 2, .keep = 9};
  run();
  ASSERT_FALSE(fs::exists(options.output / "checkpoint-4/keep"));
  options.checkpoint.keep = 1;
  options.steps = 7;
  run();
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-4", "checkpoint-6", "checkpoint-7", "final"));
}

TEST_F(Resume, NoticesAChangedState) {
  options.checkpoint.everySteps = 3;
  run();
  fs::path file = options.output / "checkpoint-6/lfc_state.json";
  std::string state = get(file);
  state.at(state.find(R"("row": 20)") + 7) = '3';
  put(file, state);
  run();
  EXPECT_THAT(log, HasSubstr("lfc_state.json has changed"));
  expectSameAsUnbroken();
}

TEST_F(Resume, ADamagedCheckpointIsNoModel) {
  run();
  options.model = options.output / "final";
  options.output = temp / "next";
  std::string weights = get(options.model / "model.safetensors");
  weights.at(weights.size() - 4) ^= 1;
  put(options.model / "model.safetensors", weights);
  EXPECT_THAT(refusal(), HasSubstr("have changed since they were saved"));
  fs::remove(options.model / "lfc_state.json");
  EXPECT_THAT(refusal(), HasSubstr("lfc_state.json"));
  fs::remove(options.model / "recipe.yaml");
  EXPECT_EQ(run(), Outcome::Done);
}

TEST_F(Resume, RefusesAnotherRun) {
  options.steps = 2;
  run();
  options.steps = 4;
  RunOptions same = options;
  auto expectRefusal = [&](const std::string &difference) {
    EXPECT_THAT(refusal(), AllOf(HasSubstr(difference), HasSubstr("from.checkpoint=")));
    options = same;
    shape = {};
  };
  options.seed = 1;
  expectRefusal("seeds.data was 0, and is now 1");
  options.seeds.attentionDropout = 1;
  expectRefusal("seeds.attention_dropout was 0");
  options.data.shuffle = true;
  expectRefusal("data.shuffle was false");
  options.data.validationShare = 0.2;
  expectRefusal("data.validation (share) was none, and is now 0.2");
  shape.seqLength = 8;
  expectRefusal("seq_length was 4, and is now 8");
  options.init = Init::Random;
  expectRefusal("and is now random");
  options.modelOverrides = R"({"width": 2})";
  shape.config = R"({"model_type": "toy", "width": 2})";
  expectRefusal("model (width in its config) was 1, and is now 2");
  writeTokens(temp / "other", counting(43, 1));
  options.data.paths = {{temp / "other"}};
  expectRefusal("data.path was 43 tokens");
  writeModel(1);
  expectRefusal("model (starting weights) was");
}

TEST_F(Resume, FollowsContentsRatherThanPaths) {
  put(options.model / "tokenizer.json", "words");
  options.steps = 2;
  run();
  writeTokens(temp / "moved", counting(43), 8, 2);
  options.data.paths = {{temp / "moved"}};
  fs::remove_all(std::exchange(options.model, ""));
  options.steps = 4;
  run();
  EXPECT_EQ(journal.updates.size(), 2);
  EXPECT_EQ(get(options.output / "final/tokenizer.json"), "words");

  options.model = temp / "model";
  writeModel(1);
  EXPECT_THAT(refusal(), HasSubstr("starting weights"));
}

TEST_F(Resume, SetsADamagedCheckpointAside) {
  options.checkpoint.everySteps = 2;
  run();
  for (const char *file : {"model.safetensors", "optimizer/state.safetensors", "lfc_state.json"}) {
    flipLastByte(options.output / "checkpoint-6" / file);
    run();
    EXPECT_THAT(log, HasSubstr("checkpoint-6 does not load"));
    EXPECT_EQ(journal.updates.size(), 2);
  }
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-4", "checkpoint-6", "checkpoint-6.damaged",
                                     "checkpoint-6.damaged-2", "checkpoint-6.damaged-3", "final"));
  expectSameAsUnbroken();
}

TEST_F(Resume, DoesNotPruneADamagedCheckpoint) {
  options.checkpoint = {.everySteps = 1, .keep = 3};
  crashAt(4);
  flipLastByte(options.output / "checkpoint-2/model.safetensors");
  run();
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-2.damaged", "checkpoint-4", "checkpoint-5",
                                     "checkpoint-6", "final"));
}

TEST_F(Resume, RefusesWhenNoCheckpointLoads) {
  options.checkpoint.everySteps = 3;
  run();
  fs::remove(options.output / "checkpoint-3/lfc_state.json");
  fs::resize_file(options.output / "checkpoint-6/model.safetensors", 200);
  EXPECT_THAT(refusal(), HasSubstr("none of them loads"));
}

TEST_F(Resume, AFailedSaveLeavesEarlierCheckpointsWhole) {
  options.checkpoint = {.everySteps = 2, .keep = 1};
  terminateAt(2);
  run();
  journal.afterUpdate = nullptr;
  for (bool inBackground : {true, false}) {
    options.checkpoint.inBackground = inBackground;
    FileSizeLimit limit(2000); // the weights fit, and the optimizer's state does not
    std::string message = errorOf<RunError>([&] { run(); });
    EXPECT_THAT(message, StartsWith("saving step 4 failed"));
    EXPECT_THAT(message, HasSubstr("state.safetensors: File too large"));
    EXPECT_THAT(outputs(), ElementsAre("checkpoint-2"));
  }
  run();
  expectSameAsUnbroken();
}

TEST_F(Resume, RefusesANewerFormat) {
  options.checkpoint.everySteps = 3;
  run();
  put(options.output / "checkpoint-6/lfc_state.json", R"({"format_version": 2})");
  EXPECT_THAT(refusal(), HasSubstr("format version 2, but this lfc reads versions up to 1"));
}

// The fixture is step 2 of this very run, and the sequences are those that followed when it was
// made.
TEST_F(Resume, OpensFormatVersion1) {
  options.data = {.paths = {{temp / "data", 3}, {"random", 1}}, .validationPath = "random"};
  options.seed = 7;
  fs::create_directory(options.output);
  fs::copy(LFC_FIXTURES "/checkpoint-v1", options.output / "checkpoint-2",
           fs::copy_options::recursive);
  run();
  EXPECT_THAT(sequenceStarts(),
              ElementsAre(12, 20, 16, 24, 36, 36, 201, 0, 20, 24, 63, 32, 28, 16, 231, 8));
  std::vector<double> resumed = metric("loss");
  options.output = temp / "unbroken";
  run();
  std::vector<double> unbroken = metric("loss");
  EXPECT_THAT(resumed,
              Pointwise(DoubleNear(1e-5), std::vector(unbroken.begin() + 2, unbroken.end())));
}

TEST_F(Resume, APhaseThatKeepsEverythingContinuesTheRun) {
  options.steps = 2;
  run();
  startPhase(/*keepOptimizer=*/true, /*continueData=*/true);
  options.steps = 4;
  terminateAt(1);
  run();
  journal.afterUpdate = nullptr;
  run();
  EXPECT_THAT(metric("step"), ElementsAre(1, 2, 3, 4));
  std::string weights = finalWeights();

  options.from.reset();
  options.steps = 6;
  options.output = temp / "unbroken";
  run();
  EXPECT_TRUE(weights == finalWeights());
}

TEST_F(Resume, APhaseMayStartItsOptimizerAndDataAfresh) {
  options.steps = 2;
  run();
  fs::path earlier = options.output / "final";
  startPhase(/*keepOptimizer=*/false, /*continueData=*/false);
  options.from->checkpoint = earlier;
  run();
  EXPECT_EQ(sequenceStarts()[0], 0);
  EXPECT_FLOAT_EQ(scalar(0, "bias_correction1"), 0.1);
  std::string weights = finalWeights();

  options.from.reset();
  options.model = earlier;
  options.output = temp / "plain";
  run();
  EXPECT_TRUE(weights == finalWeights());
}

TEST_F(Resume, APhaseOutlivesChangesToItsSourceRun) {
  RunOptions source = options;
  run();
  startPhase(/*keepOptimizer=*/true, /*continueData=*/false);
  run();
  RunOptions phase = options;
  auto extend = [&](RunOptions &which) {
    which.steps = *which.steps + 1;
    options = which;
    EXPECT_EQ(run(), Outcome::Done);
    EXPECT_EQ(journal.updates.size(), 1);
  };
  extend(source);
  extend(phase);
  put(source.output / "checkpoint-7/lfc_state.json", "{");
  extend(phase);

  fs::remove_all(source.output);
  options = source;
  options.seed = 1;
  run();
  options = phase;
  EXPECT_THAT(refusal(), HasSubstr("from (source run) was"));
}

TEST_F(Resume, APhaseWithoutOptimizerStateMustResetIt) {
  run();
  fs::remove_all(options.output / "final/optimizer");
  startPhase(/*keepOptimizer=*/true, /*continueData=*/false);
  EXPECT_THAT(refusal(), HasSubstr("from.optimizer=reset"));
  options.from->keepOptimizer = false;
  EXPECT_EQ(run(), Outcome::Done);
}

TEST_F(Resume, APhaseCannotContinueOtherData) {
  run();
  startPhase(/*keepOptimizer=*/true, /*continueData=*/true);
  shape.seqLength = 8;
  EXPECT_THAT(refusal(), AllOf(HasSubstr("seq_length was 4"), HasSubstr("from.data=restart")));
  options.from->continueData = false;
  EXPECT_EQ(run(), Outcome::Done);
}

} // namespace
} // namespace lfc::test
