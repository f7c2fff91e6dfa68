#include "test/device/Ranks.h"

#include <unistd.h>

#include <filesystem>

#include "runtime/launch/FolderNote.h"
#include "runtime/ranks/Faults.h"
#include "runtime/ranks/Members.h"
#include "runtime/support/Error.h"
#include "runtime/support/Pulse.h"

namespace lfc::test {
namespace {

// The first stage makes a value for each micro-batch, in two slots. The second receives it in
// three, and sends its sine back from a slot of its own.
TEST_P(Ranks, TransfersPassThroughRings) {
  constexpr uint32_t microBatches = 7, forward = 0, backward = 1;
  bool isFirst = job->rank() < replicas;
  RankProgram program;
  auto ring = [&](uint64_t copies) {
    Range all = program.zeros(copies);
    program.own().rings.emplace_back(all.offset(), sizeof(float), copies);
    return Range(all.offset(), sizeof(float));
  };
  Range input = program.zeros(1), values = ring(isFirst ? 2 : 3), sines = ring(microBatches);
  program.addTransfer(Forward, values);
  program.addTransfer(Backward, sines);
  isFirst ? program.sine(input, values) : program.sine(values, sines);

  std::vector<Invocation> steps;
  auto add = [&](Action action, uint32_t index, uint32_t microBatch) {
    if (microBatch < microBatches)
      steps.emplace_back(action, index, microBatch);
  };
  for (uint32_t next = 0; next < microBatches + 2; ++next) {
    if (isFirst) {
      add(Action::Start, backward, next);
      add(Action::Wait, forward, next - 2);
      add(Action::Run, 0, next);
      add(Action::Start, forward, next);
    } else {
      add(Action::Start, forward, next);
      add(Action::Wait, forward, next - 2);
      add(Action::Run, 0, next - 2);
      add(Action::Start, backward, next - 2);
    }
  }
  for (uint32_t microBatch = 0; microBatch < microBatches; ++microBatch)
    add(Action::Wait, backward, microBatch);
  append(program.own().entries) = {{}, "train", steps};

  auto inputOf = [](uint32_t microBatch) {
    return 1.0F + microBatch + job->rank() % replicas * 10;
  };
  auto device = program.open();
  for (const Invocation &step : steps) {
    float value = inputOf(step.micro_batch());
    if (step.action() == Action::Run)
      device->upload(input.offset(), std::as_bytes(std::span(&value, 1)));
    device->invoke(step);
  }
  device->download(0, program.memory);
  std::array<float, 2> slots = {};
  for (uint32_t microBatch = 0; microBatch < microBatches; ++microBatch)
    EXPECT_FLOAT_EQ(floatAt(program.memory, sines, microBatch),
                    std::sin(slots[microBatch % 2] += std::sin(inputOf(microBatch))));
}

TEST(Devices, OneRanksRefusalIsEveryRanks) {
  RankProgram program;
  program.addSine(1);
  if (job->rank() >= 4)
    program.artifact.kernels[0]->name = "absent";
  std::string message;
  try {
    program.open();
  } catch (const runtime::Shared<InputError> &error) {
    message = error.what();
  }
  EXPECT_TRUE(message.starts_with("rank 4: ") && message.find("'absent'") != message.npos)
      << message;
}

#ifdef WITH_MOCK_GPUS
TEST(Devices, CommunicatorsWithoutRoomPointToTheLimit) {
  if (!onGpus)
    GTEST_SKIP() << "a host's need none";
  for (bool isCrowded : {false, true}) {
    RankProgram program;
    addCollective(program, AllReduce, Everyone, F32, 1, 1);
    program.wait(0);
    program.own().communicator_bytes = mock::gpu.totalBytes + (isCrowded ? 1 : 0);
    std::string message;
    mock::gpu.communicatorsFit = false;
    try {
      program.open();
    } catch (const RunError &error) {
      message = error.what();
    }
    mock::gpu.communicatorsFit = true;
    runtime::releaseKept();
    EXPECT_NE(message.find("make a communicator"), message.npos) << message;
    EXPECT_EQ(message.find("memory_limit") != message.npos, isCrowded) << message;
  }
}

TEST_P(Ranks, AnErrorLeavesWorkInFlightUntilItIsReported) {
  if (!onGpus)
    GTEST_SKIP() << "a host's work ends with its process";
  RankProgram program;
  append(program.artifact.channels) = {{}, "forward too", {}, {0, 1}};
  append(program.artifact.channels) = {{}, "backward too", {}, {1, 0}};
  for (uint32_t channel = Forward; channel < program.artifact.channels.size(); ++channel)
    program.addTransfer(static_cast<ChannelIndex>(channel), program.zeros(1));
  int before = mock::gpu.liveHandles;
  try {
    auto device = program.open();
    // Two receives that nobody answers, each on its own communicator.
    for (uint32_t transfer : {0, 2})
      device->invoke({Action::Start, transfer + (job->rank() < replicas ? 1 : 0), 0});
    throw RunError("a planted failure");
  } catch (const RunError &) {
    EXPECT_GT(mock::gpu.liveHandles, before);
  }
  runtime::releaseKept();
}

TEST_P(Ranks, WhateverBlocksOnAPeerCountsAsWaiting) {
  if (!onGpus)
    GTEST_SKIP() << "it watches the mock GPU";
  RankProgram program;
  addCollective(program, AllReduce, Everyone, F32, 1, 1);
  program.wait(0);
  program.addTransfer(Forward, program.zeros(1));
  int waiting = 0, stuck = 0;
  mock::gpu.onBlocking = [&] { ++(pulse::waiters > 0 ? waiting : stuck); };
  auto device = program.open();
  device->invoke({Action::Start, 0, 0});
  device->invoke({Action::Wait, 0, 0});
  program.run(*device);
  mock::gpu.onBlocking = nullptr;
  EXPECT_GT(waiting, 0);
  EXPECT_EQ(stuck, 0);
}
#endif

TEST(Jobs, CarryMessagesOfAnyLength) {
  auto textOf = [](int rank, size_t length) {
    std::string text(length, '\0');
    for (size_t index = 0; index < length; index += 1 + length / 999)
      text[index] = static_cast<char>(valueOf(rank, index));
    return text;
  };
  for (size_t length : {0, 1, 5'000'003})
    EXPECT_TRUE(runtime::broadcast(*job, textOf(job->rank(), length)) == textOf(0, length));
  for (size_t length : {3, 800'001}) {
    std::string own = textOf(job->rank(), length), all(rankCount * length, '\0');
    job->allGather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)));
    for (int rank = 0; rank < rankCount; ++rank)
      EXPECT_TRUE(all.substr(rank * length, length) == textOf(rank, length));
  }
}

TEST(Rendezvous, IgnoresWhatAKilledJobLeft) {
  std::string key = runtime::broadcast(*job, runtime::uniqueToken());
  std::filesystem::path output = testing::TempDir() + key + "/out";
  runtime::FolderNote stale(output, key + std::to_string(job->rank()),
                            job->rank() == 0 ? "0123456789abcdef\nstale" : "0123456789abcdef");
  runtime::gatherValues(*job, 0);
  runtime::Launcher launcher = {.rank = job->rank(), .size = rankCount, .jobKey = key};
  EXPECT_EQ(runtime::shareThroughFolder(launcher, output, job->rank() == 0 ? "fresh\n" : ""),
            "fresh\n");
  EXPECT_FALSE(runtime::FolderNote::read(output, key + std::to_string(job->rank())));
}

TEST(Rendezvous, GivesUpOnARankThatSeesAnotherFolder) {
  ScopedVariable limit("LFC_JOIN_SECONDS", "0");
  runtime::Launcher launcher = {.rank = job->rank(), .size = rankCount};
  EXPECT_THROW(
      runtime::shareThroughFolder(launcher, testing::TempDir() + runtime::uniqueToken(), ""),
      InputError);
}

TEST(Members, FollowTheOrderOfTheChannelsAxes) {
  RankProgram program;
  append(program.artifact.mesh) = {{}, "tp", 2};
  program.artifact.channels[0]->axes = {2, 1};
  const Artifact &artifact = program.pack();
  runtime::Members members(artifact, *artifact.channels()->Get(0), 9);
  EXPECT_EQ(members.ranks, (std::vector{6, 8, 10, 7, 9, 11}));
  EXPECT_EQ(members.own, 4);
  EXPECT_EQ(runtime::Members(artifact, *artifact.channels()->Get(Backward), 3).ranks,
            (std::vector{9, 3}));
}

TEST_P(Ranks, AReplacementThatFailsOnOneRankRunsOnNone) {
  if (!onGpus)
    GTEST_SKIP() << "the host tries nothing";
  std::string cache = testing::TempDir() + "lfc-cache-" + std::to_string(getpid());
  ScopedVariable cacheVariable("LFC_CACHE", cache.c_str());
  RankProgram program;
  auto [x, y] = program.addSine(100);
  program.addReplacement({job->rank() == replicas ? "skipsTail" : "fast", "slow"}, true);
  Memory after = program.run(*program.open());
  std::filesystem::remove_all(cache);
  constexpr float markOfSlow = 3e-3F;
  EXPECT_NEAR(get(after, y, 0),
              get(program.memory, y, 0) + std::sin(get(program.memory, x, 0)) + markOfSlow, 1e-5);
}

} // namespace
} // namespace lfc::test
