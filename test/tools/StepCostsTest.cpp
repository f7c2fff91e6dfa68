#include "runtime/support/Error.h"
#include "tools/lib/planner/costs/Calibration.h"
#include "tools/lib/planner/costs/Prediction.h"
#include "tools/lib/planner/costs/Traffic.h"

#include <gmock/gmock.h>

namespace lfc::costs {
namespace {

using namespace schema;

auto sent(const char *channel, const char *kind, uint64_t bytes) {
  return testing::FieldsAre(channel, kind, bytes, testing::_);
}

/// A GPU whose kernels do 1 TFLOP/s, and its GEMMs 2 in f32 and 4 in bf16. It moves 1 GB/s, and has
/// links of 100 and 10 B/s and no delays.
Cluster roundCluster(double devicesPerHost, bool isCpu = false) {
  ClusterFile file{.values = {{"devices_per_host", devicesPerHost},
                              {"tflops.generated", 1},
                              {"tflops.own_matmul", 3},
                              {"tflops.f32", 2},
                              {"tflops.bf16", 4},
                              {"gigabytes_per_second.memory", 1},
                              {"gigabytes_per_second.within_host", 1e-7},
                              {"gigabytes_per_second.between_hosts", 1e-8},
                              {"microseconds.command", 0},
                              {"microseconds.within_host", 0},
                              {"microseconds.between_hosts", 0}}};
  return {{"gpu", isCpu}, file, 8};
}

template <typename Table>
Table &append(std::vector<std::unique_ptr<Table>> &tables) {
  return *tables.emplace_back(std::make_unique<Table>());
}

/// Two stages of four replicas, on the GPipe schedule, with three micro-batches.
class StepCosts : public testing::Test {
protected:
  enum Direction : uint32_t { Forward, Backward }; // numbers tasks, transfers and channels

  StepCosts() {
    artifact.target = std::make_unique<TargetT>();
    artifact.optimizer = std::make_unique<OptimizerT>();
    artifact.model = std::make_unique<ModelT>();
    artifact.batching = std::make_unique<BatchingT>();
    artifact.input_block = std::make_unique<Range>();
    append(artifact.mesh) = {{}, "pp", 2};
    append(artifact.mesh) = {{}, "dp", 4};
    append(artifact.channels) = {{}, "stages", {}, {0, 1}};
    append(artifact.channels) = {{}, "stages", {}, {1, 0}};
    append(artifact.channels) = {{}, "replicas", {1}, {}};
    append(artifact.channels) = {{}, "tied", {1}, {0, 1}};
    for (uint32_t rank : {0, 1}) {
      ProgramT &program = append(artifact.programs);
      append(program.entries).name = "train";
      for (Direction direction : {Forward, Backward}) {
        append(program.tasks).parts = direction == Forward ? "F" : "IW";
        TransferT &transfer = append(program.transfers);
        transfer.channel = direction;
        transfer.range = std::make_unique<Range>(0, 100 + direction);
        for (uint32_t micro = 0; micro < 3; ++micro) {
          auto &train = step(rank);
          train.emplace_back(Action::Run, direction, micro);
          train.insert(train.end() - (rank == direction ? 0 : 1),
                       {{Action::Start, direction, micro}, {Action::Wait, direction, micro}});
        }
      }
    }
  }

  std::vector<Invocation> &step(uint32_t rank) {
    return artifact.programs[rank]->entries[0]->invocations;
  }

  void addCollective(CollectiveKind kind, uint32_t channel, uint64_t source, uint64_t target) {
    CollectiveT collective;
    collective.kind = kind;
    collective.channel = channel;
    collective.source = std::make_unique<Range>(0, source);
    collective.target = std::make_unique<Range>(source, target);
    append(artifact.programs[0]->tasks[Forward]->commands).operation.Set(std::move(collective));
  }

  void addKernel(uint32_t rank, Direction task, double flops, uint64_t bytes) {
    CommandT &command = append(artifact.programs[rank]->tasks[task]->commands);
    command.operation.Set(LaunchT());
    command.flops = flops;
    command.bytes = bytes;
  }

  /// Of square matrices.
  void addGemm(ElementType type, int64_t size) {
    GemmT gemm;
    for (std::unique_ptr<ViewT> *view : {&gemm.a, &gemm.b, &gemm.c}) {
      *view = std::make_unique<ViewT>();
      (*view)->type = type;
      (*view)->shape = (*view)->strides = {size, size};
    }
    CommandT &command = append(artifact.programs[0]->tasks[Forward]->commands);
    command.operation.Set(std::move(gemm));
    command.flops = 2.0 * double(size * size * size);
  }

  void addWait(uint32_t command) {
    append(artifact.programs[0]->tasks[Forward]->commands).operation.Set(WaitT{{}, command});
  }

  const Artifact &pack() {
    builder.Finish(Artifact::Pack(builder, &artifact));
    return *GetArtifact(builder.GetBufferPointer());
  }

  ArtifactT artifact;
  flatbuffers::FlatBufferBuilder builder;
};

TEST_F(StepCosts, TrafficIsThatOfARing) {
  addCollective(CollectiveKind::AllGather, 2, 4, 16);
  addCollective(CollectiveKind::AllToAll, 2, 40, 40);
  addCollective(CollectiveKind::Permute, 2, 44, 44);
  addCollective(CollectiveKind::ReduceScatter, 2, 400, 100);
  addCollective(CollectiveKind::AllReduce, 3, 800, 800);
  const Artifact &packed = pack();
  EXPECT_THAT(stepTraffic(packed, 0),
              testing::ElementsAre(
                  sent("replicas", "all-gather", 3UL * 12),
                  sent("replicas", "all-to-all", 3UL * 30), sent("replicas", "permute", 3UL * 44),
                  sent("replicas", "reduce-scatter", 3UL * 300),
                  sent("stages", "transfer", 3UL * 100), sent("tied", "all-reduce", 3UL * 1400)));
  EXPECT_THAT(stepTraffic(packed, 1), testing::ElementsAre(sent("stages", "transfer", 3UL * 101)));
}

TEST_F(StepCosts, OnlyAPreferredReplacementIsPriced) {
  for (bool preferred : {true, false}) {
    addKernel(0, Forward, 6e12, 0);
    auto &replacement = artifact.programs[0]->tasks[Forward]->commands.back()->replacement;
    replacement = std::make_unique<ReplacementT>();
    replacement->commands = 2;
    replacement->preferred = preferred;
    replacement->flops = 6e12;
    replacement->bytes = 1e9;
    addKernel(0, Forward, 0, 5'000'000'000);
  }
  Spending spending = predictStep(pack(), roundCluster(8)).tasks[0][Forward].spending;
  EXPECT_DOUBLE_EQ(spending.matmuls, 2);
  EXPECT_DOUBLE_EQ(spending.fallbacks, 6);
  EXPECT_DOUBLE_EQ(spending.kernels, 5);
}

TEST_F(StepCosts, TrafficLeavesOutFurtherRounds) {
  addCollective(CollectiveKind::ToExperts, 2, 40, 160);
  RepeatT repeat;
  repeat.commands = 1;
  repeat.round = std::make_unique<Range>();
  append(artifact.programs[0]->tasks[Forward]->commands).operation.Set(std::move(repeat));
  addCollective(CollectiveKind::ToExperts, 2, 40, 160);
  addCollective(CollectiveKind::FromExperts, 2, 320, 80);
  EXPECT_THAT(stepTraffic(pack(), 0),
              testing::ElementsAre(sent("replicas", "from experts", 3UL * 60),
                                   sent("replicas", "to experts", 3UL * 30),
                                   sent("stages", "transfer", 3UL * 100)));
}

TEST_F(StepCosts, GPipeIdlesForOneMicroBatchInFour) { EXPECT_EQ(idleShare(pack()), 0.25); }

TEST_F(StepCosts, TrafficNamesItsAxes) {
  addCollective(CollectiveKind::AllReduce, 3, 800, 800);
  std::vector<Traffic> traffic = stepTraffic(pack(), 0);
  EXPECT_THAT(traffic[0].axes, testing::ElementsAre("pp"));
  EXPECT_THAT(traffic[1].axes, testing::ElementsAre("pp", "dp"));
}

TEST_F(StepCosts, AStepIsItsTasksAndTheTransfersBetweenThem) {
  for (uint32_t rank : {0, 1}) {
    addKernel(rank, Forward, 20e12, 1'000'000'000); // the arithmetic takes longer
    addKernel(rank, Backward, 1e12, 40'000'000'000);
  }
  // Here a rank waits for each transfer, of 1 s or 10 s, so the three sends of one hold it up.
  const Artifact &packed = pack();
  EXPECT_NEAR(predictStep(packed, roundCluster(8)).stepSeconds(), 4 * 60 + 3 * 2.01, 1e-6);
  Prediction apart = predictStep(packed, roundCluster(4));
  EXPECT_NEAR(apart.stepSeconds(), 4 * 60 + 3 * 20.1, 1e-6);
  EXPECT_NEAR(apart.spending.fallbacks, 3 * 60, 1e-6);
  EXPECT_NEAR(apart.spending.fallbacks + apart.spending.idle, apart.stepSeconds(), 1e-6);
}

TEST_F(StepCosts, AMatmulTakesItsArithmeticOrItsBytes) {
  addGemm(ElementType::F32, 100'000);  // 1,000 s of arithmetic, beside 120 s for its bytes
  addGemm(ElementType::BF16, 100'000); // 500 s, beside 60 s
  addGemm(ElementType::BF16, 10'000);  // 0.5 s, beside 0.6 s
  Spending spending = predictStep(pack(), roundCluster(8)).spending;
  // One rank of two runs them, for three micro-batches.
  EXPECT_NEAR(spending.matmuls, 1.5 * 1500.6, 1e-6);
  EXPECT_EQ(spending.attention + spending.fallbacks + spending.kernels, 0);
}

TEST_F(StepCosts, ArithmeticHidesACollectiveOnAGpuAlone) {
  addCollective(CollectiveKind::ReduceScatter, 2, 400, 100); // 3 s
  addKernel(0, Forward, 0, 2'000'000'000);
  addWait(0);
  const Artifact &packed = pack();
  TaskTime time = predictStep(packed, roundCluster(8)).tasks[0][Forward];
  EXPECT_NEAR(time.seconds(), 3, 1e-9);
  EXPECT_NEAR(time.spending.communication, 1, 1e-9);
  // Eight ranks share the CPU's rates.
  EXPECT_NEAR(predictStep(packed, roundCluster(8, true)).tasks[0][Forward].seconds(), 3 + 16, 1e-9);
}

TEST_F(StepCosts, ChannelsShareALink) {
  addCollective(CollectiveKind::ReduceScatter, 2, 400, 100); // 3 s
  addCollective(CollectiveKind::ReduceScatter, 3, 800, 100); // 7 s
  addWait(0);
  addWait(1);
  EXPECT_NEAR(predictStep(pack(), roundCluster(8)).tasks[0][Forward].seconds(), 10, 1e-9);
}

TEST_F(StepCosts, RingsShareAHostsLinksOutAndAllToAllsDoNot) {
  const Artifact &packed = pack();
  Reach reach = reachOf(packed, *packed.channels()->Get(3), 1, 4);
  EXPECT_THAT(reach, testing::FieldsAre(8, 4));
  EXPECT_THAT(reachOf(packed, *packed.channels()->Get(2), 1, 2), testing::FieldsAre(4, 2));
  EXPECT_NEAR(linkTimeOf(Pattern::Ring, 700, reach, roundCluster(4)).seconds(), 17.5, 1e-9);
  EXPECT_NEAR(linkTimeOf(Pattern::Scatter, 700, reach, roundCluster(4)).seconds(), 40, 1e-9);
}

TEST_F(StepCosts, CalibratingFindsTheRatesThatAProfileHad) {
  addKernel(0, Forward, 6e12, 0);
  addCollective(CollectiveKind::ReduceScatter, 2, 8'000'000'000, 2'000'000'000);
  addWait(1);
  addKernel(0, Forward, 0, 10'000'000'000);
  Invocation run(Action::Run, Forward, 0);
  runtime::Profile profile{
      .artifact = pack(),
      .ranksOnHost = 2,
      .steps = 1,
      .timings = {{run, 0, 0, 2}, {run, 1, 2, 0}, {run, 2, 2, 3}, {run, 3, 5, 4}}};
  auto values = calibrate(profile).values;
  // As it is a CPU, they are those of both ranks together.
  EXPECT_NEAR(values["tflops.generated"], 2 * 3, 1e-3);
  EXPECT_NEAR(values["gigabytes_per_second.memory"], 2 * 2.5, 1e-3);
  EXPECT_NEAR(values["gigabytes_per_second.between_hosts"], 1, 1e-3);
  EXPECT_EQ(values["devices_per_host"], 2);
  EXPECT_EQ(values.size(), 4U);
}

TEST_F(StepCosts, RanksThatWaitForEachOtherAreRefused) {
  std::ranges::rotate(step(1), step(1).begin() + std::ssize(step(1)) / 2);
  EXPECT_THROW(idleShare(pack()), InputError);
}

} // namespace
} // namespace lfc::costs
