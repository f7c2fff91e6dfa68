#include "runtime/support/Hash.h"
#include "test/runtime/ToyRun.h"

#include <gmock/gmock.h>

#include <cmath>
#include <csignal>
#include <ctime>

namespace lfc::test {
namespace {

using namespace runtime;
using namespace testing;
using Train = ToyRun;

TEST_F(Train, AnEpochEndsWithAShortBatch) {
  options.steps.reset();
  ASSERT_EQ(run(), Outcome::Done);
  EXPECT_THAT(sequenceStarts(), ElementsAre(0, 4, 8, 12, 16, 20, 24, 28, 32, 36));
  ASSERT_EQ(journal.microBatches.size(), 6);
  EXPECT_THAT(journal.microBatches[1].tokens, ElementsAre(8, 9, 10, 11, 12, 13, 14, 15));
  EXPECT_THAT(journal.microBatches[1].targets, ElementsAre(9, 10, 11, 12, 13, 14, 15, 16));
  EXPECT_EQ(journal.microBatches[1].targetCount, 16);
  EXPECT_THAT(journal.microBatches[5].targets, Each(Lt(0)));
  EXPECT_EQ(journal.microBatches[5].targetCount, 8);
  EXPECT_THAT(metric("step"), ElementsAre(1, 2, 3));
  EXPECT_THAT(metric("tokens"), ElementsAre(16, 16, 8));
  EXPECT_THAT(metric("total_tokens"), ElementsAre(16, 32, 40));
}

TEST_F(Train, EpochsMayBeAFraction) {
  options.steps.reset();
  options.epochs = 1.5;
  run();
  EXPECT_THAT(metric("tokens"), ElementsAre(16, 16, 8, 16, 4));
}

TEST_F(Train, ReportsAFallingLoss) {
  run();
  std::vector<double> loss = metric("loss");
  EXPECT_NEAR(loss[0], std::log(256), 1e-5);
  EXPECT_LT(loss[3], loss[0] - 0.1);
  EXPECT_NEAR(metric("grad_norm")[0], std::sqrt(1.0 / 16 - 1.0 / 256), 1e-5);
  EXPECT_THAT(metric("seconds"), AllOf(SizeIs(6), Each(Gt(0))));
  EXPECT_THAT(metric("device_bytes"),
              AllOf(SizeIs(6), Each(toyArtifact().programs[0]->arena_bytes)));
  EXPECT_THAT(log, ContainsRegex("\nstep 1/6  loss 5.5452  [0-9]+ tokens/s  [0-9]+% MFU  "
                                 "[0-9ms]+ left\n"));
}

TEST_F(Train, ReportsTheRoutersForEachSequenceThatCounts) {
  run();
  EXPECT_THAT(metric("balance_loss"), IsEmpty());

  shape.hasRouter = true;
  options.output = temp / "routed";
  options.init = Init::Random;
  options.steps = 3;
  options.data.validationPath = temp / "data";
  run();
  EXPECT_THAT(metric("val_loss"), SizeIs(1));
  EXPECT_THAT(metric("balance_loss"), ElementsAre(0.75, 0.75, 1.5));
  EXPECT_THAT(metric("z_loss"), ElementsAre(1.5, 1.5, 3));
  EXPECT_THAT(metric("busiest_expert"), ElementsAre(3, 3, 6));
}

TEST_F(Train, ATensorWithoutOptimizerStateIsResumedButNotCounted) {
  shape = {.replicas = 2, .hasRouter = true};
  options.init = Init::Random;
  run();
  EXPECT_THAT(log, HasSubstr("training 256 parameters"));
  options.steps = 7;
  run();
  EXPECT_THAT(log, HasSubstr("resuming"));
  EXPECT_TRUE(finalWeights().ends_with(bytesOf<float>({7})));
  EXPECT_THAT(get(options.output / "final/optimizer/state.safetensors"),
              AllOf(HasSubstr(toyParameter), Not(HasSubstr("router"))));
}

TEST_F(Train, HandsOverTheOptimizersScalars) {
  options.optimizer = {.lr = 0.5, .beta1 = 0.5, .beta2 = 0.75, .eps = 0.125, .weightDecay = 0.25};
  options.optimizer.clipGradNorm.reset();
  options.optimizer.warmupSteps = 4;
  run();
  EXPECT_EQ(scalar(1, "learning_rate"), 0.25);
  EXPECT_EQ(metric("lr")[1], 0.25);
  EXPECT_EQ(scalar(1, "beta1"), 0.5);
  EXPECT_EQ(scalar(1, "beta2"), 0.75);
  EXPECT_EQ(scalar(1, "epsilon"), 0.125);
  EXPECT_EQ(scalar(1, "weight_decay"), 0.25);
  EXPECT_EQ(scalar(1, "clip_grad_norm"), INFINITY);
  EXPECT_EQ(scalar(1, "bias_correction1"), 0.75);
  EXPECT_EQ(scalar(1, "bias_correction2"), 0.4375);
}

TEST_F(Train, RandomStatesFollowTheStreamStepAndSequence) {
  options.seed = 3;
  options.seeds.hiddenDropout = 9;
  run();
  const schema::RandomState &state = journal.microBatches[3].random;
  EXPECT_EQ(state.key(), hashText("site", 9));
  EXPECT_EQ(state.step(), 2);
  EXPECT_EQ(state.first_row(), 2);
  std::set<uint64_t> librarySeeds;
  for (const ToyJournal::MicroBatch &batch : journal.microBatches)
    librarySeeds.insert(batch.random.library_seed());
  EXPECT_EQ(librarySeeds.size(), 12);
}

TEST_F(Train, FreshWeightsFollowTheirSeed) {
  options.init = Init::Random;
  options.model.clear();
  auto weightsWith = [&](uint64_t seed, std::optional<uint64_t> initSeed) {
    fs::remove_all(options.output);
    options.seed = seed;
    options.seeds.init = initSeed;
    run();
    return finalWeights();
  };
  EXPECT_EQ(weightsWith(1, {}), weightsWith(2, 1));
  EXPECT_NE(weightsWith(1, {}), weightsWith(2, {}));
}

TEST_F(Train, ValidationIsTheMeanOverItsSequences) {
  // Five sequences, whose targets the next step trains on: the two losses must agree.
  writeTokens(temp / "data", std::vector<int64_t>(17, 7));
  writeTokens(temp / "held", std::vector<int64_t>(21, 7));
  options.data.validationPath = temp / "held";
  options.eval.every = 4;
  run();
  EXPECT_THAT(metric("val_loss"), ElementsAre(DoubleNear(metric("loss")[4], 1e-5), _));
}

TEST_F(Train, ValidationStopsAfterItsBatches) {
  std::vector<int64_t> tokens(17, 7);
  writeTokens(temp / "data", tokens);
  tokens.resize(100, 8);
  writeTokens(temp / "held", tokens);
  options.data.validationPath = temp / "held";
  options.eval = {.every = 5, .batches = 1};
  run();
  EXPECT_NEAR(metric("val_loss")[0], metric("loss")[5], 1e-5);
}

TEST_F(Train, ASkippedStepIsLoggedAndIsNoUpdate) {
  journal.poisoned = {2};
  ASSERT_EQ(run(), Outcome::Done);
  EXPECT_THAT(metric("skipped"), ElementsAre(1));
  EXPECT_TRUE(std::isnan(metric("grad_norm")[1]));
  EXPECT_FLOAT_EQ(scalar(2, "bias_correction1"), 1 - 0.81);
  EXPECT_THAT(log, ContainsRegex("step 2/6[^\n]*skipped"));
}

TEST_F(Train, SeveralSkippedStepsEndTheRun) {
  options.steps = 20;
  options.checkpoint.everySteps = 1;
  journal.poisoned = {3, 4, 5, 6, 7};
  EXPECT_THAT(errorOf<RunError>([&] { run(); }),
              AllOf(HasSubstr("not finite in steps 3 to 7"), Not(HasSubstr("precision")),
                    HasSubstr("checkpoint-2; if that has diverged too, start from an earlier")));
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-1", "checkpoint-2"));
}

TEST_F(Train, ARunOfNothingButSkippedStepsFails) {
  options.steps = 2;
  journal.poisoned = {1, 2};
  EXPECT_THAT(errorOf<RunError>([&] { run(); }), HasSubstr("steps 1 to 2"));
}

TEST_F(Train, PoisonShowsAReadOfScratchMemory) {
  options.checkpoint.everySeconds.reset();
  shape.readsScratch = true;
  EXPECT_EQ(run(), Outcome::Done);
  setenv("LFC_POISON", "1", 1);
  EXPECT_THAT(errorOf<RunError>([&] { run(); }), HasSubstr("not finite in steps 1 to 5"));
  setenv("LFC_POISON", "yes", 1);
  EXPECT_THAT(refusal(), HasSubstr("LFC_POISON is 'yes', but must be 0 or 1"));
  unsetenv("LFC_POISON");
}

TEST_F(Train, AStepAllocatesNothing) {
  options.steps = 50;
  options.data = {.paths = {{temp / "data", 2}, {"random", 1}}, .validationPath = "random"};
  options.eval = {.every = 7, .batches = 2};
  options.optimizer.schedule = Schedule::Cosine;
  options.timeLimitSeconds = 1e6;
  journal.record = false;
  journal.poisoned = {20};
  std::array<uint64_t, 51> counts{};
  journal.afterUpdate = [&](uint32_t step) { counts.at(step) = allocationCount(); };
  uint64_t before = allocationCount();
  run();
  EXPECT_GT(counts[1], before);
  EXPECT_EQ(counts[50], counts[1]);
}

TEST_F(Train, SignalsAndLimitsSaveAndStop) {
  terminateAt(2);
  EXPECT_EQ(run(), Outcome::Unfinished);
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-2"));
  std::raise(SIGTERM); // as a scheduler may, while the program winds up
  std::signal(SIGTERM, SIG_DFL);

  journal.afterUpdate = [](uint32_t) {
    std::raise(SIGINT);
    std::raise(SIGPIPE); // as when Ctrl-C has also ended a `tee` that read the log
  };
  EXPECT_EQ(run(), Outcome::Unfinished);
  EXPECT_THAT(log, HasSubstr("after step 3 of 6 because of SIGINT"));
  EXPECT_THAT(log, HasSubstr("finishing the step, then saving; Ctrl-C again stops without"));

  journal.afterUpdate = nullptr;
  options.timeLimitSeconds = 1e-9;
  EXPECT_EQ(run(), Outcome::Unfinished);
  EXPECT_THAT(log, HasSubstr("after step 4 of 6 because of time_limit"));

  options.timeLimitSeconds.reset();
  setenv("SLURM_JOB_END_TIME", std::to_string(std::time(nullptr)).c_str(), 1);
  EXPECT_EQ(run(), Outcome::Unfinished);
  EXPECT_THAT(log, HasSubstr("after step 5 of 6 because of the Slurm"));

  options.steps = 9;
  setenv("SLURM_JOB_END_TIME", std::to_string(std::time(nullptr) + 86400).c_str(), 1);
  EXPECT_EQ(run(), Outcome::Done);
}

TEST_F(Train, AHangUpSavesUnlessItIsIgnored) {
  journal.afterUpdate = [](uint32_t) { std::raise(SIGHUP); };
  auto usual = std::signal(SIGHUP, SIG_DFL);
  EXPECT_EQ(run(), Outcome::Unfinished);
  EXPECT_THAT(log, HasSubstr("after step 1 of 6 because of SIGHUP"));
  std::signal(SIGHUP, SIG_IGN);
  EXPECT_EQ(run(), Outcome::Done);
  std::signal(SIGHUP, usual);
}

TEST_F(Train, NamesTheKeysThatTheScheduleDoesNotRead) {
  options.optimizer = {.schedule = Schedule::Constant,
                       .minLr = 0,
                       .scheduleSteps = 6,
                       .decaySteps = 2,
                       .decayShape = DecayShape::Cosine};
  run();
  for (std::string key : {"min_lr", "schedule_steps", "decay_steps", "decay_shape"})
    EXPECT_THAT(log, HasSubstr("optimizer." + key + " has no effect"));
  options.optimizer.schedule = Schedule::Wsd;
  options.steps = 7;
  run();
  EXPECT_THAT(log, Not(HasSubstr("no effect")));
}

TEST_F(Train, ACheckpointIsAModelFolder) {
  put(options.model / "tokenizer.json", "words");
  put(options.model / "README.md", "about");
  run();
  fs::path final = options.output / "final";
  EXPECT_EQ(fs::read_symlink(final), "checkpoint-6");
  EXPECT_EQ(get(final / "tokenizer.json"), "words");
  EXPECT_EQ(get(final / "recipe.yaml"), options.recipe);
  EXPECT_FALSE(fs::exists(final / "README.md"));
  EXPECT_THAT(get(final / "config.json"), AllOf(HasSubstr("float32"), Not(HasSubstr("bfloat16"))));

  options.model = final;
  options.output = temp / "next";
  run();
  EXPECT_LT(metric("loss")[0], std::log(256) - 0.1);
}

TEST_F(Train, OldCheckpointsArePruned) {
  options.steps = 9;
  options.checkpoint = {.everySteps = 2, .keep = 2, .keepEvery = 3};
  run();
  EXPECT_THAT(outputs(),
              ElementsAre("checkpoint-3", "checkpoint-6", "checkpoint-8", "checkpoint-9", "final"));
}

TEST_F(Train, CheckpointsFollowTheClock) {
  options.checkpoint.everySeconds = 1e-9;
  run();
  EXPECT_THAT(outputs(), ElementsAre("checkpoint-5", "checkpoint-6", "final"));
}

TEST_F(Train, NeverMeansNoCheckpoint) {
  options.checkpoint.everySeconds.reset();
  run();
  run();
  EXPECT_THAT(outputs(), IsEmpty());
  EXPECT_THAT(metric("step"), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(Train, TwoRunsCannotShareAFolder) {
  std::string message;
  journal.afterUpdate = [&](uint32_t step) {
    if (step == 2)
      message = errorOf([&] { run(); });
  };
  EXPECT_EQ(run(), Outcome::Done);
  EXPECT_THAT(message, HasSubstr("another run is using"));
  EXPECT_THAT(metric("step"), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(Train, RefusesAnInputThatItCannotSupply) {
  adjustArtifact = [](schema::ArtifactT &toy) { toy.inputs.back()->name = "unheard_of"; };
  EXPECT_THAT(refusal(), HasSubstr("an input named unheard_of"));
  adjustArtifact = [](schema::ArtifactT &toy) { toy.inputs[4]->type = schema::ElementType::F32; };
  EXPECT_THAT(refusal(), HasSubstr("input coordinates has 4 elements of F32"));
}

TEST_F(Train, WeightsThatWereTrainedThroughAGraphNeedOne) {
  auto addGraph = [](schema::ArtifactT &toy) { toy.model->graph = "module {}"; };
  adjustArtifact = addGraph;
  run();
  fs::path trained = std::exchange(options.output, temp / "next");
  auto isRefused = AllOf(HasSubstr("trained through"), HasSubstr("graph.mlir"));

  adjustArtifact = nullptr;
  options.from = {trained};
  EXPECT_THAT(refusal(), isRefused);
  options.from.reset();
  options.model = trained / "final";
  EXPECT_THAT(refusal(), isRefused);
  adjustArtifact = addGraph;
  EXPECT_EQ(run(), Outcome::Done);
}

TEST_F(Train, BadInputTouchesNothing) {
  using O = RunOptions;
  const std::vector<std::pair<std::string, void (*)(O &)>> cases = {
      {"optimizer.min_lr is 1", [](O &o) { o.optimizer = {.minLr = 1}; }},
      {"is `never`", [](O &o) { o.checkpoint = {.everySeconds = {}, .keepEvery = 2}; }},
      {"data.validation: there is no", [](O &o) { o.data.validationPath = o.model / "none"; }},
      {"width is 2, but the artifact has 1", [](O &o) { o.modelOverrides = R"({"width": 2})"; }},
      {"no model folder", [](O &o) { o.model.clear(); }},
      {"neither a checkpoint", [](O &o) { o.from = {o.model}; }},
      {"Not a directory", [](O &o) { o.output = o.model / "config.json"; }},
  };
  RunOptions good = options;
  for (const auto &[message, spoil] : cases) {
    spoil(options);
    EXPECT_THAT(refusal(), HasSubstr(message));
    options = good;
  }
  fs::remove(options.model / "model.safetensors");
  EXPECT_THAT(refusal(), HasSubstr("has no weights"));
  writeTokens(temp / "data", counting(257));
  EXPECT_THAT(refusal(), HasSubstr("has id 256"));
  options.steps.reset();
  options.data.paths = {{"random"}};
  EXPECT_THAT(refusal(), HasSubstr("no epochs; set steps"));
}

} // namespace
} // namespace lfc::test
