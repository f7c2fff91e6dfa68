#include "runtime/device/Slots.h"
#include "runtime/device/host/ThreadPool.h"
#include "test/device/Allocations.h"
#include "test/device/EveryHost.h"

#include <gmock/gmock.h>

#include <fstream>

namespace lfc::test {
namespace {

using runtime::openDevice;
using testing::AllOf;
using testing::HasSubstr;

TEST(HostDevice, RunsEachWorkItemOnce) {
  for (int64_t items : {1, 5, 1001}) {
    Program program;
    auto [x, y] = program.addSine(items);
    Memory expected = program.memory;
    for (int64_t item = 0; item < items; ++item)
      set(expected, y, item, get(expected, y, item) + std::sin(get(expected, x, item)));
    onEveryHost(program, [&](const Memory &found) { EXPECT_TRUE(found == expected); });
  }
}

TEST(HostDevice, EveryKindOfCommandWorksOnItsMicroBatchsSlot) {
  Program program;
  program.addSine(10);
  program.addGemm({3, 4, 5, false, false, true});
  program.addAttention({"", 1, 8, 2, 1, 4, true, 0, 0.5F});
  Memory before = program.memory,
         after = program.run(*openDevice(program.pack(), runtime::soleJob()));

  schema::ProgramT &own = *program.artifact.programs[0];
  own.rings = {{0, before.size(), 3}};
  own.arena_bytes = 3 * before.size();
  own.entries.push_back(std::make_unique<schema::EntryT>());
  for (uint32_t microBatch = 0; microBatch < 8; ++microBatch)
    own.entries[0]->invocations.emplace_back(schema::Action::Run, 0, microBatch);
  const schema::Artifact &artifact = program.pack();
  EXPECT_EQ(runtime::TaskVariants(*artifact.programs()->Get(0), {}).all().size(), 3);

  auto device = openDevice(artifact, runtime::soleJob());
  device->upload(2 * before.size(), before);
  device->invoke({schema::Action::Run, 0, 5});
  for (size_t slot = 0; slot < 3; ++slot) {
    device->download(slot * before.size(), program.memory);
    EXPECT_TRUE(program.memory == (slot == 2 ? after : Memory(before.size()))) << slot;
  }
}

TEST(HostDevice, RanksDivideTheProcessors) {
  using runtime::host::threadCount;
  EXPECT_EQ(threadCount(2, 2), std::max(1, threadCount() / 2));
  EXPECT_EQ(threadCount(5000, 5000), 1);
}

TEST(HostDevice, ArenaStartsZeroed) {
  Program program;
  program.reserve(5 << 20);
  auto device = openDevice(program.pack(), runtime::soleJob());
  device->download(0, program.memory);
  EXPECT_TRUE(program.memory == Memory(program.memory.size()));
  EXPECT_EQ(device->allocatedBytes(), program.memory.size());
}

TEST(HostDevice, EvenTheFirstStepAllocatesNothing) {
  ScopedVariable threads("LFC_THREADS", "3");
  Program program;
  program.addSine(100);
  for (ElementType type : {ElementType::F32, ElementType::BF16}) {
    program.addGemm({200, 300, 500, true, true, true, true, type, type});
    program.addGroupedGemm({50, 20, 30, {0, 7, 7, 50}, true, false, false, type, type});
    program.addAttention({"", 2, 100, 4, 2, 16, true, 0, 0.1F, type});
  }
  const schema::Artifact &artifact = program.pack();
  int64_t beforeLoad = allocationCount();
  auto device = openDevice(artifact, runtime::soleJob());
  int64_t beforeStep = allocationCount();
  device->upload(0, program.memory);
  device->invoke({});
  device->download(0, program.memory);
  EXPECT_EQ(allocationCount(), beforeStep);
  EXPECT_GT(beforeStep, beforeLoad) << "the counter does not work";
  EXPECT_THAT(device->name(), HasSubstr("3 CPU threads"));
}

TEST(HostDevice, MeasuresItsPeakOnlyWhereTheArtifactHasNone) {
  Program program;
  EXPECT_GT(openDevice(program.pack(), runtime::soleJob())->peakFlops(), 0);
  program.artifact.target->peak_flops = 42;
  EXPECT_EQ(openDevice(program.pack(), runtime::soleJob())->peakFlops(), 42);
}

TEST(HostDevice, RefusesAnotherProcessor) {
  Program program;
  // No processor has both.
  program.artifact.target->features = {"neon", "avx512f"};
  EXPECT_THAT(refusal(program.pack()), testing::ContainsRegex("lacks: (neon|avx512f)"));
  program.artifact.target->architecture = "riscv64";
  EXPECT_THAT(refusal(program.pack()), HasSubstr("on riscv64, but this machine is"));
}

TEST(HostDevice, RefusesAnArenaThatCannotFit) {
  Program program;
  for (uint64_t bytes : {uint64_t{1} << 50, ~uint64_t{0}}) {
    program.artifact.programs[0]->arena_bytes = bytes;
    EXPECT_THAT(refusal(program.pack()), AllOf(HasSubstr("GiB"), HasSubstr("micro_batch_size")));
  }
}

TEST(HostDevice, RefusesCodeThatDoesNotLoad) {
  Program program;
  program.addSine(1);
  program.artifact.kernels[0]->name = "absent";
  EXPECT_THAT(refusal(program.pack()), HasSubstr("lacks its kernel 'absent'"));
  program.artifact.modules[0]->code.assign(100, 1);
  EXPECT_THAT(refusal(program.pack()), HasSubstr("cannot load the artifact's kernels"));
}

TEST(HostDevice, RefusesBadSettings) {
  Program program;
  for (const char *value : {"0", "-2", "two", "2x", ""}) {
    ScopedVariable threads("LFC_THREADS", value);
    EXPECT_THAT(refusal(program.pack()), HasSubstr("LFC_THREADS is"));
  }
}

runtime::host::GroupLimits
limitsOf(std::initializer_list<std::pair<const char *, const char *>> files) {
  std::string folder = testing::TempDir() + "lfc-groups-XXXXXX";
  std::filesystem::path root = mkdtemp(folder.data());
  for (auto [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  auto limits = runtime::host::readGroupLimits(root);
  std::filesystem::remove_all(root);
  return limits;
}

TEST(ControlGroups, TheTightestAncestorCounts) {
  auto limits = limitsOf({{"proc/self/cgroup", "0::/job/step\n"},
                          {"sys/fs/cgroup/job/step/cpu.max", "max 100000\n"},
                          {"sys/fs/cgroup/job/step/memory.max", "4096\n"},
                          {"sys/fs/cgroup/job/cpu.max", "250000 100000\n"},
                          {"sys/fs/cgroup/job/memory.max", "max\n"},
                          {"sys/fs/cgroup/cpu.max", "800000 100000\n"}});
  EXPECT_EQ(limits.processors, 2.5);
  EXPECT_EQ(limits.memoryBytes, 4096);
}

TEST(ControlGroups, VersionOne) {
  auto limits = limitsOf({{"proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job\n"},
                          {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "-1\n"},
                          {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n"},
                          {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n"},
                          {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(limits.processors, 3);
  EXPECT_EQ(limits.memoryBytes, std::nullopt);
}

TEST(ThreadPool, LosesNoItemWhenOversubscribedOrAsleep) {
  runtime::host::ThreadPool pool(16);
  for (int loop = 0; loop < 1000; ++loop) {
    std::vector<int> visits(loop % 40);
    pool.forEach(visits.size(), [&](int64_t item, int) {
      if (loop % 101 == 0) // long enough for the others to fall asleep
        std::this_thread::sleep_for(std::chrono::milliseconds(item % 3));
      ++visits[item];
    });
    ASSERT_EQ(visits, std::vector<int>(visits.size(), 1));
  }
}

TEST(ThreadPool, FlushesSubnormalsOnlyInsideALoop) {
  runtime::host::ThreadPool pool(2);
  volatile float tiny = 1e-30F;
  std::vector<float> matmuls(64, 1);
  pool.forEach(64, [&](int64_t item, int) { matmuls[item] = tiny * 1e-10F; });
  EXPECT_THAT(matmuls, testing::Each(0));
  EXPECT_GT(tiny * 1e-10F, 0);
}

} // namespace
} // namespace lfc::test
