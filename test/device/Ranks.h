// What the tests that run on all six ranks of a job share.

#pragma once

#include "runtime/launch/Launch.h"
#include "test/device/Bf16.h"
#include "test/device/Program.h"

#ifdef WITH_MOCK_GPUS
#include "test/device/mock/MockGpu.h"
#endif

#include <gtest/gtest.h>

#include <cstring>

namespace lfc::test {

using namespace schema;
using enum CollectiveKind;
using ElementType::BF16, ElementType::F32, ElementType::I32;

inline runtime::Job *job = nullptr;
inline bool onGpus = false;

constexpr int replicas = 3, rankCount = 2 * replicas;
enum ChannelIndex : uint32_t { Replicas, Everyone, Forward, Backward };

inline std::vector<int> membersOf(ChannelIndex channel) {
  if (channel == Everyone)
    return {3, 4, 5, 0, 1, 2};
  return job->rank() < replicas ? std::vector{0, 1, 2} : std::vector{3, 4, 5};
}

/// Whole and small, so that every sum is exact in bf16.
inline int valueOf(int64_t rank, int64_t index) {
  return (rank * 7 + index * 3 + index / 251) % 31 - 15;
}

template <typename Table>
Table &append(std::vector<std::unique_ptr<Table>> &tables) {
  return *tables.emplace_back(std::make_unique<Table>());
}

/// Each rank builds only its own program, and lets that stand for both.
struct RankProgram : Program {
  RankProgram() {
    artifact.mesh[0]->size = 2;
    append(artifact.mesh) = {{}, "dp", replicas};
    append(artifact.channels) = {{}, "replicas", {1}, {}};
    append(artifact.channels) = {{}, "everyone", {1}, {1, 0}};
    append(artifact.channels) = {{}, "forward", {}, {0, 1}};
    append(artifact.channels) = {{}, "backward", {}, {1, 0}};
    if (onGpus)
      aimAt("cuda:sm_90");
  }

  ProgramT &own() { return *artifact.programs[0]; }
  auto &commands() { return own().tasks[0]->commands; }

  uint32_t start(CollectiveKind kind, ChannelIndex channel, ElementType type, Range source,
                 Range target, uint32_t rows = 1, std::vector<uint32_t> sources = {}) {
    CollectiveT collective;
    collective.kind = kind;
    collective.channel = channel;
    collective.type = type;
    collective.source = std::make_unique<Range>(source);
    collective.target = std::make_unique<Range>(target);
    collective.rows = rows;
    collective.sources = std::move(sources);
    append(commands()).operation.Set(std::move(collective));
    return commands().size() - 1;
  }
  uint32_t startRouted(CollectiveKind kind, uint32_t routes, Range source, Range target) {
    uint32_t position = start(kind, Replicas, F32, source, target);
    commands().back()->operation.AsCollective()->routes = routes;
    return position;
  }
  void wait(uint32_t command) { append(commands()).operation.Set(WaitT{{}, command}); }

  void addTransfer(ChannelIndex channel, Range range) {
    TransferT &transfer = append(own().transfers);
    transfer.channel = channel;
    transfer.range = std::make_unique<Range>(range);
  }

  /// y += sin(x).
  void sine(Range x, Range y) {
    addSine(static_cast<int64_t>(x.bytes() / sizeof(float)));
    commands().back()->operation.AsLaunch()->arguments = {x.offset(), y.offset()};
  }

  Range zeros(uint64_t count) {
    Range range = reserve(count * sizeof(float));
    std::memset(&memory[range.offset()], 0, range.bytes());
    return range;
  }

  std::unique_ptr<runtime::Device> open() {
    own().arena_bytes = memory.size();
    append(artifact.programs) = ProgramT(own());
    return runtime::openDevice(pack(), *job);
  }
};

inline void put(Memory &memory, Range range, ElementType type, int64_t index, int value) {
  std::byte *base = &memory[range.offset()];
  if (type == I32)
    reinterpret_cast<int32_t *>(base)[index] = value;
  else
    writeElement(base, index, type == BF16, static_cast<float>(value));
}

inline float floatAt(const Memory &memory, Range range, int64_t index) {
  return readElement(&memory[range.offset()], index, false);
}

/// Adds a collective on blocks of `block` elements, and returns what fills in its result.
inline std::function<void(Memory &)> addCollective(RankProgram &program, CollectiveKind kind,
                                                   ChannelIndex channel, ElementType type,
                                                   int64_t block, uint32_t rows,
                                                   bool inPlace = false) {
  std::vector<int> members = membersOf(channel);
  int64_t size = std::ssize(members), width = type == BF16 ? 2 : 4;
  int64_t own = std::ranges::find(members, job->rank()) - members.begin();
  int64_t sourceRun = block * (kind == ReduceScatter || kind == AllToAll ? size : 1);
  int64_t targetRun = block * (kind == AllGather || kind == AllToAll ? size : 1);
  Range source = program.reserve(rows * sourceRun * width);
  Range target = inPlace ? source : program.reserve(rows * targetRun * width);
  for (int64_t index = 0; index < rows * sourceRun; ++index)
    put(program.memory, source, type, index, valueOf(job->rank(), index));
  std::vector<uint32_t> sources;
  for (int64_t member = 0; kind == Permute && member < size; ++member)
    sources.push_back((member + 1) % size);
  program.start(kind, channel, type, source, target, rows, sources);

  return [=](Memory &memory) {
    for (int64_t index = 0; index < rows * targetRun; ++index) {
      int64_t piece = index % targetRun / block;
      int64_t from = index / targetRun * sourceRun + index % block +
                     (kind == ReduceScatter || kind == AllToAll ? own * block : 0);
      int value = 0;
      if (kind == AllReduce || kind == ReduceScatter)
        for (int member : members)
          value += valueOf(member, from);
      else
        value = valueOf(members[kind == Permute ? sources[own] : piece], from);
      put(memory, target, type, index, value);
    }
  };
}

/// A mock GPU runs communication as early as it may, or as late, and a missing order shows in one.
class Ranks : public testing::TestWithParam<bool> {
#ifdef WITH_MOCK_GPUS
  void SetUp() override {
    mock::gpu.communicatesFirst = GetParam();
    handles = mock::gpu.liveHandles;
  }
  void TearDown() override {
    EXPECT_EQ(mock::gpu.liveHandles, handles);
    EXPECT_EQ(mock::gpu.retainedGpu, onGpus ? job->rank() : -1);
  }
  int handles = 0;
#endif
};

} // namespace lfc::test
