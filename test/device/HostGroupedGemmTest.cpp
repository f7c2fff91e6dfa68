#include "test/device/EveryHost.h"
#include "test/device/Reference.h"

#include <fmt/core.h>

#include <cstring>

namespace lfc::test {
namespace {

using enum ElementType;

/// The same sizes in each form that the schema allows.
std::vector<GroupedGemmCase> everyForm(const GroupedGemmCase &sizes) {
  std::vector<GroupedGemmCase> forms;
  for (auto [input, output] : {std::pair(F32, F32), std::pair(BF16, F32), std::pair(BF16, BF16)})
    for (bool option : {false, true}) {
      GroupedGemmCase form = sizes;
      form.input = input, form.output = output;
      forms.emplace_back(form).transposeB = option;
      form.accumulate = option;
      if (option)
        forms.push_back(form);
      form.sumsRows = true;
      if (output == F32)
        forms.push_back(form);
    }
  return forms;
}

/// `meant` is what the device should make of the case's offsets.
void expectRight(const GroupedGemmCase &shape, const std::vector<int32_t> &meant) {
  SCOPED_TRACE(fmt::format("{}x{}x{}, transpose {}, sums {}, accumulate {}", shape.rows,
                           shape.width, shape.n, shape.transposeB, shape.sumsRows,
                           shape.accumulate));
  Program program;
  const schema::GroupedGemmT &gemm = program.addGroupedGemm(shape);
  if (!shape.accumulate) // then c must not be read
    for (int64_t element = 0, count = elementCount(*gemm.c); element < count; ++element)
      set(program.memory, *gemm.c, element, NAN);
  Memory expected = program.memory;
  referenceGroupedGemm(expected, gemm, meant);
  onEveryHost(
      program,
      [&](const Memory &found) {
        expectMatch(found, expected, {gemm.c.get()}, shape.output == BF16 ? 0x1p-7 : 2e-6);
      },
      shape.input == BF16);
}

void expectEveryFormRight(const GroupedGemmCase &sizes) {
  for (const GroupedGemmCase &form : everyForm(sizes))
    expectRight(form, form.offsets);
}

TEST(HostGroupedGemm, UnevenAndEmptyGroups) {
  expectEveryFormRight({90, 21, 53, {0, 0, 1, 18, 18, 18, 83, 90, 90}});
}

TEST(HostGroupedGemm, OneGroupHasEveryRow) { expectEveryFormRight({70, 50, 60, {0, 0, 70, 70}}); }

TEST(HostGroupedGemm, IgnoresTheRowsAfterTheLastGroup) {
  for (const GroupedGemmCase &form : everyForm({200, 21, 53, {0, 9, 9, 37}})) {
    Program program;
    const schema::GroupedGemmT &gemm = program.addGroupedGemm(form);
    for (const schema::ViewT *view : {gemm.a.get(), (form.sumsRows ? gemm.b : gemm.a).get()})
      for (int64_t element = 37 * view->shape[1]; element < elementCount(*view); ++element)
        set(program.memory, *view, element, NAN);
    Memory expected = program.memory;
    referenceGroupedGemm(expected, gemm, form.offsets);
    onEveryHost(
        program,
        [&](const Memory &found) {
          expectMatch(found, expected, {gemm.c.get()}, form.output == BF16 ? 0x1p-7 : 2e-6);
        },
        form.input == BF16);
  }
}

TEST(HostGroupedGemm, SeveralBlocksAlongEachDimension) {
  expectEveryFormRight({2500, 3, 5, {0, 384, 2500}});
  expectEveryFormRight({5, 2100, 3, {0, 2, 5}});
  expectEveryFormRight({5, 3, 2100, {0, 2, 5}});
}

TEST(HostGroupedGemm, AGroupMayNeedMoreScratchMemoryThanAllRowsWould) {
  // 400 rows are cut into two slices, and 384 are one.
  GroupedGemmCase shape{
      .rows = 400, .width = 100, .n = 48, .offsets = {0, 384, 400}, .sumsRows = true};
  expectRight(shape, shape.offsets);
}

TEST(HostGroupedGemm, StaysInsideItsViewsWhateverTheOffsetsAre) {
  for (const GroupedGemmCase &form :
       everyForm({30, 9, 17, {INT32_MIN, 12, -1, 5, 20, INT32_MAX, 31}}))
    expectRight(form, {0, 12, 12, 12, 20, 30, 30});
  for (int32_t offset : {-1, INT32_MAX}) {
    Program program;
    program.addGroupedGemm({30, 9, 17, {offset, offset, offset}});
    onEveryHost(program, [&](const Memory &found) { EXPECT_TRUE(found == program.memory); });
  }
}

TEST(HostGroupedGemm, EachRunReadsTheOffsetsOfItsOwnSlot) {
  Program program;
  const schema::GroupedGemmT &gemm = program.addGroupedGemm({30, 9, 17, {0, 10, 30}});
  uint64_t slotBytes = program.memory.size();
  schema::ProgramT &own = *program.artifact.programs[0];
  own.rings = {{0, slotBytes, 2}};
  own.arena_bytes = 2 * slotBytes;
  own.entries.push_back(std::make_unique<schema::EntryT>());
  own.entries[0]->invocations = {{schema::Action::Run, 0, 1}};
  auto device = runtime::openDevice(program.pack(), runtime::soleJob());
  for (const std::vector<int32_t> &offsets : {std::vector{0, 10, 30}, std::vector{0, 25, 30}}) {
    Memory expected = program.memory, found(slotBytes);
    std::memcpy(&expected[gemm.offsets->offset()], offsets.data(), gemm.offsets->bytes());
    device->upload(slotBytes, expected);
    device->invoke(own.entries[0]->invocations[0]);
    device->download(slotBytes, found);
    referenceGroupedGemm(expected, gemm, offsets);
    expectMatch(found, expected, {gemm.c.get()}, 2e-6);
  }
}

} // namespace
} // namespace lfc::test
