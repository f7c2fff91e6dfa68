#include "runtime/train/Plan.h"
#include "test/runtime/Fixtures.h"

#include <gmock/gmock.h>

namespace lfc::test {
namespace {

using namespace runtime;

void expectRates(const OptimizerOptions &options, uint64_t steps,
                 const std::vector<double> &expected) {
  LearningRate rate(options, steps);
  for (size_t step = 1; step <= expected.size(); ++step)
    EXPECT_NEAR(rate.at(step), expected[step - 1], 1e-12) << "at step " << step;
}

TEST(Schedule, DefaultsToACosineDownToATenth) { expectRates({}, 2, {1.65e-4, 3e-5}); }

TEST(Schedule, WarmsUpAndThenDecays) {
  OptimizerOptions options{.lr = 10, .warmupSteps = 2, .minLr = 2};
  expectRates(options, 5, {5, 10, 8, 4, 2});
  options.schedule = Schedule::Linear;
  expectRates(options, 6, {5, 10, 8, 6, 4, 2});
  options.scheduleSteps = 4;
  expectRates(options, 6, {5, 10, 6, 2, 2, 2});
  options.schedule = Schedule::Constant;
  expectRates(options, 6, {5, 10, 10, 10, 10, 10});
}

TEST(Schedule, AWarmUpMayOutlastTheRun) {
  expectRates({.lr = 10, .warmupSteps = 10}, 3, {1, 2, 3});
}

TEST(Schedule, WsdDecaysOverItsLastSteps) {
  OptimizerOptions options{.lr = 10, .schedule = Schedule::Wsd, .minLr = 2};
  EXPECT_EQ(LearningRate(options, 20).at(18), 10);
  EXPECT_EQ(LearningRate(options, 20).at(19), 6);
  options.decaySteps = 4;
  expectRates(options, 6, {10, 10, 8, 6, 4, 2});
  options.decayShape = DecayShape::OneMinusSqrt;
  expectRates(options, 6, {10, 10, 6});
  options.decaySteps = 3;
  options.decayShape = DecayShape::Cosine;
  expectRates(options, 4, {10, 8, 4, 2});
  EXPECT_THAT(errorOf([&] { LearningRate(options, 2).at(1); }),
              testing::HasSubstr("decay_steps is 3, but the schedule has only 2"));
}

} // namespace
} // namespace lfc::test
