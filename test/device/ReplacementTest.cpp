// This program is also the child that tries the kernels.

#include "runtime/device/Slots.h"
#include "runtime/device/gpu/TrialProcess.h"
#include "runtime/device/gpu/check/TrialData.h"
#include "runtime/device/gpu/check/TrialResults.h"
#include "runtime/support/File.h"
#include "test/device/CudaTest.h"

#include <cuda.h>

#include <cmath>
#include <cstring>
#include <set>

namespace lfc::test {
namespace {

using schema::Content;
using testing::ElementsAre, testing::HasSubstr, testing::IsEmpty;

/// As on a GPU in exclusive mode, which a second process cannot use.
constexpr const char *exclusiveVariable = "MOCK_GPU_IS_EXCLUSIVE";

/// What each kernel adds to its result, in thousandths.
enum Mark { Commands, Fast, Faster, Slow, Mapped };

class Replacements : public CudaTest {
protected:
  Replacements() { checkLibraries(); }

  schema::ReplacementT &add(const std::vector<std::string> &kernels, bool preferred = true) {
    operands.push_back(program.addSine(1000));
    program.artifact.kernels.back()->name = "reference";
    return program.addReplacement(kernels, preferred);
  }

  /// Loads and runs the program, and returns who ran each command.
  std::vector<int> run() {
    testing::internal::CaptureStderr();
    auto device = open();
    warnings = testing::internal::GetCapturedStderr();
    Memory after = program.run(*device);
    std::vector<int> marks;
    marks.reserve(operands.size());
    for (const auto &[x, y] : operands)
      marks.push_back(
          static_cast<int>(std::lround(1e3 * (get(after, y, 999) - get(program.memory, y, 999) -
                                              std::sin(get(program.memory, x, 999))))));
    return marks;
  }

  std::vector<std::pair<schema::ViewT, schema::ViewT>> operands;
  std::string warnings;
};

TEST_F(Replacements, ThePreferredRunEvenIfSlowerAndCandidatesOnlyIfFaster) {
  add({"slow"});
  add({"slow"}, false);
  add({"fast"}, false);
  add({"fast", "faster", "slow"}, false);
  EXPECT_THAT(run(), ElementsAre(Slow, Commands, Fast, Faster));
  EXPECT_THAT(warnings, IsEmpty());
  EXPECT_EQ(launchesAtLoad, 0); // the child made them
}

TEST_F(Replacements, WithNoTimingTheCommandsStand) {
  add({"fast", "faster"});
  add({"fast"}, false);
  {
    ScopedVariable unchecked("LFC_CHECK_LIBRARIES", "0");
    EXPECT_THAT(run(), ElementsAre(Fast, Commands));
  }
  program.artifact.deterministic = true;
  EXPECT_THAT(run(), ElementsAre(Fast, Commands));
}

TEST_F(Replacements, AFamilyGoesTogether) {
  uint32_t timed = add({"fast"}, false).family;
  add({"slow"}, false).family = timed;
  uint32_t checked = add({"fast"}).family;
  add({"skipsTail"}).family = checked;
  EXPECT_THAT(run(), ElementsAre(Commands, Commands, Commands, Commands));
}

TEST_F(Replacements, WrongOnesAreLeftOutWithAMessage) {
  for (const char *kernel : {"skipsTail", "drifts", "overruns", "absent"})
    add({kernel});
  add({"skipsTail", "slow"});
  add({"fast"});
  program.artifact.modules.back()->code.assign(64, 0);
  EXPECT_THAT(run(), ElementsAre(Commands, Commands, Commands, Commands, Slow, Commands));
  for (const char *words :
       {"kernel for the sine in model.layers.3.mlp failed its check on the Mock GPU: element 99",
        "of its norm", "wrote outside its results", "cannot find the artifact's kernel 'absent'",
        "That tile size is not used", "cannot load", "a plain kernel runs in its place"})
    EXPECT_THAT(warnings, HasSubstr(words));
}

TEST_F(Replacements, FaultsCrashesAndHangsEndOnlyTheChildAndAreRemembered) {
  ScopedVariable patience("LFC_KERNEL_TIMEOUT", "2");
  for (const char *kernel : {"faulting", "fast", "crashes", "hangs"})
    add({kernel});
  add({"slow", "faulting"});
  EXPECT_THAT(run(), ElementsAre(Commands, Fast, Commands, Commands, Slow));
  for (const char *words : {"(error 700)", "signal 6 ended it", "it hung for "})
    EXPECT_THAT(warnings, HasSubstr(words));

  // Another trial would now take this process down.
  ScopedVariable exclusive(exclusiveVariable, "1");
  std::string first = warnings;
  EXPECT_THAT(run(), ElementsAre(Commands, Fast, Commands, Commands, Slow));
  EXPECT_EQ(warnings, first);
}

TEST_F(Replacements, WithNoChildAFaultEndsOneRunButNotTheNext) {
  ScopedVariable exclusive(exclusiveVariable, "1");
  add({"faulting"});
  add({"skipsTail", "fast"});
  EXPECT_THAT([&] { open(); }, testing::ThrowsMessage<RunError>(
                                   HasSubstr("run again, which leaves that kernel out")));
  mock::gpu.hasFaulted = false;
  EXPECT_THAT(run(), ElementsAre(Commands, Fast));
  EXPECT_GT(launchesAtLoad, 0);
}

TEST_F(Replacements, WhatTheDriverRefusedIsNotRemembered) {
  ScopedVariable exclusive(exclusiveVariable, "1");
  add({"absent"});
  for (int load = 0; load < 2; ++load) {
    EXPECT_THAT(run(), ElementsAre(Commands));
    EXPECT_GT(launchesAtLoad, 0);
  }
}

TEST_F(Replacements, KernelsThatDidNotCompileAreLeftOutUnchecked) {
  ScopedVariable unchecked("LFC_CHECK_LIBRARIES", "0");
  add({"fast"});
  program.artifact.modules.back()->code.clear();
  EXPECT_THAT(run(), ElementsAre(Commands));
}

TEST_F(Replacements, AnotherGpuOrADamagedCacheIsTriedAgain) {
  ScopedVariable exclusive(exclusiveVariable, "1");
  add({"fast"});
  auto isTried = [&] { return run(), launchesAtLoad > 0; };
  EXPECT_TRUE(isTried());
  EXPECT_FALSE(isTried());
  for (const auto &entry : std::filesystem::directory_iterator(cache + "/replacements"))
    writeFile(entry.path(), "{}");
  EXPECT_TRUE(isTried());
  mock::gpu.major = 8;
  program.aimAt("cuda:sm_80");
  EXPECT_TRUE(isTried());
}

TEST_F(Replacements, OneMayCoverALibraryCallWhoseResultItLeavesOut) {
  schema::ViewT c = *program.addGemm({.m = 8, .n = 8, .k = 8}).c;
  schema::ReplacementT &replacement = add({"fast"}, false);
  auto &commands = program.artifact.programs[0]->tasks[0]->commands;
  commands[0]->replacement = std::move(commands[1]->replacement);
  replacement.commands = 2;
  auto &internal = replacement.trial->operands.emplace_back(std::make_unique<schema::OperandT>());
  internal->view = std::make_unique<schema::ViewT>(c);
  internal->effect = schema::Effect::Undefined;
  EXPECT_THAT(run(), ElementsAre(Fast));

  auto device = open();
  EXPECT_EQ(get(program.run(*device), c, 0), get(program.memory, c, 0));
  std::vector<runtime::Timing> timings = device->measure([&] { device->invoke({}); });
  ASSERT_EQ(timings.size(), 1);
  EXPECT_TRUE(timings[0].isReplaced);
  EXPECT_DOUBLE_EQ(timings[0].seconds, 1);
}

TEST_F(Replacements, KernelsGetSharedMemoryAndTensorMaps) {
  for (uint32_t sharedBytes : {200 << 10, 228 << 10}) {
    add({"mapped"});
    schema::KernelT &kernel = *program.artifact.kernels.back();
    kernel.shared_bytes = sharedBytes;
    kernel.tensor_maps.push_back(std::make_unique<schema::TensorMapT>(
        schema::TensorMapT{{}, 0, 2, {200, 10}, {400}, {32, 8}, 64}));
  }
  EXPECT_THAT(run(), ElementsAre(Mapped, Commands));
  EXPECT_THAT(warnings, HasSubstr("does not give the kernel 'mapped' 233472 bytes of shared"));
  EXPECT_THAT(
      mock::gpu.tensorMaps,
      ElementsAre(ElementsAre(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 200, 10, 400, 32, 8,
                              CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)));
  EXPECT_EQ(open()->allocatedBytes(), program.memory.size() + sizeof(CUtensorMap));
}

TEST_F(Replacements, TheHostRunsThePreferredInEachSlotOfARing) {
  program = Program();
  add({"slow", "fast"});
  add({"fast"}, false);
  EXPECT_THAT(run(), ElementsAre(Slow, Commands));

  schema::ProgramT &own = *program.artifact.programs[0];
  own.rings = {{0, program.memory.size(), 2}};
  own.entries.push_back(std::make_unique<schema::EntryT>());
  own.entries[0]->invocations = {{schema::Action::Run, 0, 1}};
  runtime::TaskVariants variants(*program.pack().programs()->Get(0), {{0, 1}});
  const schema::Launch &launch =
      *variants.all().at(0)->commands()->Get(0)->operation_as_Launches()->launches()->Get(0);
  EXPECT_EQ(program.artifact.kernels[launch.kernel()]->name, "fast");
  EXPECT_EQ(launch.arguments()->Get(1), operands[0].second.offset + program.memory.size());
}

/// A trial, and an arena on the host for it.
struct HostTrial {
  schema::OperandT &add(schema::ViewT view, schema::Effect effect = schema::Effect::Result) {
    auto &operand = trial.operands.emplace_back(std::make_unique<schema::OperandT>());
    operand->view = std::make_unique<schema::ViewT>(std::move(view));
    operand->effect = effect;
    operand->low = operand->high = 1;
    return *operand;
  }

  /// Fills the arena, and returns how much of that the host had to draw.
  uint64_t fill(uint64_t bytes) {
    trial.tolerance = 0.01F;
    packed = packTable(trial);
    arena.assign(bytes, std::byte{0xff});
    uint64_t drawn = 0;
    for (const auto &[offset, length, pattern] : runtime::gpu::TrialData(table()).fills) {
      for (uint64_t done = 0; done < length; done += pattern.size())
        std::memcpy(&arena[offset + done], pattern.data(), std::min(pattern.size(), length - done));
      drawn += pattern.size();
    }
    return drawn;
  }

  std::string differenceAfter(const std::function<void(float *)> &change) const {
    runtime::gpu::Image changed = arena;
    change(reinterpret_cast<float *>(changed.data()));
    runtime::gpu::TrialResults results(table(), arena.size());
    auto imageOf = [&](const runtime::gpu::Image &whole) {
      runtime::gpu::Image image(results.imageBytes());
      for (const auto &[arenaOffset, imageOffset, bytes] : results.parts)
        std::memcpy(&image[imageOffset], &whole[arenaOffset], bytes);
      return image;
    };
    return results.differenceOf(imageOf(changed), imageOf(arena));
  }

  const schema::Trial &table() const { return *flatbuffers::GetRoot<schema::Trial>(packed.data()); }

  schema::TrialT trial;
  flatbuffers::DetachedBuffer packed;
  runtime::gpu::Image arena;
};

std::vector<int32_t> drawn(Content content, std::vector<int64_t> shape, uint64_t bound) {
  HostTrial host;
  schema::OperandT &operand = host.add({{}, 0, ElementType::I32, std::move(shape), {}});
  operand.content = content;
  operand.bound = bound;
  int64_t count = 1;
  for (size_t axis = operand.view->shape.size(); axis-- > 0; count *= operand.view->shape[axis])
    operand.view->strides.insert(operand.view->strides.begin(), count);
  host.fill(4 * count);
  const auto *first = reinterpret_cast<const int32_t *>(host.arena.data());
  return {first, first + count};
}

TEST(TrialData, SlicesOfALargeTensorRepeatTogether) {
  constexpr int64_t rows = 3000, width = 512;
  HostTrial host;
  for (int slice : {0, 1, 2}) {
    schema::OperandT &operand = host.add({{},
                                          uint64_t{4} * 128 * slice,
                                          ElementType::F32,
                                          {2, rows / 2, 4, 32},
                                          {rows / 2 * width, width, 32, 1}});
    operand.low = static_cast<float>(2 * slice);
    operand.high = operand.low + 1;
  }
  EXPECT_LT(host.fill(4 * rows * width), host.arena.size() / 10);
  const auto *values = reinterpret_cast<const float *>(host.arena.data());
  for (int64_t index = 0; index < rows * width; ++index)
    if (int64_t slice = index % width / 128; slice == 3)
      ASSERT_TRUE(std::isnan(values[index])) << index;
    else
      ASSERT_NEAR(values[index], 2 * slice + 0.5, 0.5) << index;
}

TEST(TrialResults, ALargeResultShowsAnyWrongTileAndAnOverrun) {
  constexpr int64_t rows = 2048, columns = 4096;
  HostTrial host;
  host.add({{}, 0, ElementType::F32, {rows, columns}, {columns, 1}});
  host.fill(4 * rows * columns + 64);
  EXPECT_EQ(host.differenceAfter([](float *) {}), "");
  for (int64_t corner : {int64_t{0}, 640 * columns + 1152, (rows - 63) * columns - 64})
    EXPECT_THAT(host.differenceAfter([&](float *values) {
      for (int64_t row = 0; row < 64; ++row)
        std::fill_n(values + corner + row * columns, 64, 3.0F);
    }),
                HasSubstr("is 3 and should be 1"));
  EXPECT_THAT(host.differenceAfter([](float *values) { values[rows * columns] = 0; }),
              HasSubstr("wrote outside"));
}

TEST(TrialResults, AFewFp8BlocksMayHaveTheNextScale) {
  constexpr int64_t count = 64;
  HostTrial host;
  host.add({{}, 0, ElementType::E4M3, {count}, {1}});
  host.add({{}, count, ElementType::F32, {count}, {1}});
  host.fill(5 * count);
  auto differenceWith = [&](int scales, float factor) {
    return host.differenceAfter(
        [&](float *values) { std::fill_n(values + count / 4, scales, factor); });
  };
  EXPECT_EQ(differenceWith(4, 2), "");
  EXPECT_THAT(differenceWith(5, 2), HasSubstr("is 2 and should be 1"));
  EXPECT_THAT(differenceWith(1, 4), HasSubstr("is 4 and should be 1"));
}

TEST(TrialData, IntegersAreValid) {
  for (int32_t bound : {1, 6, 12, 35}) {
    std::vector<int32_t> indices = drawn(Content::Indices, {bound}, bound);
    EXPECT_EQ(std::set(indices.begin(), indices.end()).size(), bound);
    EXPECT_EQ(std::ranges::max(indices), bound - 1);
  }

  std::vector<int32_t> offsets = drawn(Content::Offsets, {6}, 1000);
  EXPECT_TRUE(std::ranges::is_sorted(offsets));
  EXPECT_THAT(offsets, ElementsAre(0, offsets[2], testing::_, testing::_, testing::_, 1000));

  std::vector<int32_t> spans = drawn(Content::Spans, {2, 50, 5}, 16);
  for (size_t token = 0; token < 100; ++token) {
    int32_t place = token % 50, begin = spans[5 * token], end = spans[5 * token + 1];
    EXPECT_TRUE(begin <= place && place < end && end <= std::min(begin + 16, 50));
    EXPECT_EQ(spans[5 * (token - place + begin) + 1], end);
  }

  EXPECT_THAT(drawn(Content::Origin, {4}, 64), ElementsAre(0, 0, 64, 64));
  auto place = testing::AllOf(testing::Ge(16), testing::Le(64));
  EXPECT_THAT(drawn(Content::CacheOrigin, {2, 4}, 64), ElementsAre(0, 0, place, 0, 0, 0, place, 0));
}

} // namespace
} // namespace lfc::test

int main(int argc, char **argv) try {
  using namespace lfc::runtime::gpu;
  if (argc < 2 || argv[1] != std::string_view(trialFlag)) {
    testing::InitGoogleTest(&argc, argv);
    return RUN_ALL_TESTS();
  }
  lfc::test::mock::gpu.driverWorks = !std::getenv(lfc::test::exclusiveVariable);
  std::string bytes = lfc::readFile("/proc/self/fd/0");
  serveTrials(*lfc::schema::GetArtifact(bytes.data()), {argv + 2, argv + argc});
  return 0;
} catch (const std::exception &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
