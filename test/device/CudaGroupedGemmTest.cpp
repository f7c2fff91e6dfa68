// CUTLASS's kernels cannot run here. Our code around them does, and plain loops stand in for them.

#include "runtime/artifact/Workspace.h"
#include "runtime/device/cuda/cutlass/Groups.h"
#include "runtime/device/gpu/Libraries.h"
#include "runtime/support/E4m3.h"
#include "test/device/Bf16.h"
#include "test/device/CudaTest.h"
#include "test/device/Reference.h"

#include <cstring>

namespace lfc::test {
namespace {

using namespace runtime::gpu;
using enum ElementType;
using mock::gpu;
using testing::HasSubstr;

/// The matmuls of a table, within the limits that CUTLASS has.
void multiply(const GroupedMatmul &matmul, GroupedForm form) {
  const GroupTable &table = matmul.table;
  bool sums = form == GroupedForm::SumsOfRows, transposes = form == GroupedForm::RowsTransposed;
  for (int32_t group = 0; group < matmul.groups; ++group) {
    auto [m, n, k] = table.extents[group];
    ASSERT_GT(k, 0);
    for (void **addresses : {table.a, table.b, table.c})
      ASSERT_EQ(std::bit_cast<uintptr_t>(addresses[group]) % 16, 0);
    int64_t aStride = table.aStrides[group], bStride = table.bStrides[group];
    for (int64_t i = 0; i < m; ++i)
      for (int64_t j = 0; j < n; ++j) {
        int64_t at = i * table.cStrides[group] + j;
        float sum = matmul.accumulate ? readElement(table.c[group], at, !sums) : 0;
        for (int64_t l = 0; l < k; ++l)
          sum += readElement(table.a[group], sums ? l * aStride + i : i * aStride + l, true) *
                 readElement(table.b[group], transposes ? j * bStride + l : l * bStride + j, true);
        writeElement(table.c[group], at, !sums, sum);
      }
  }
}

/// With `lag`, it takes the scales of b that belong to an earlier group.
void multiplyScaled(const GroupedMatmul &matmul, int lag) {
  const GroupTable &table = matmul.table;
  for (int32_t group = 0; group < matmul.groups; ++group) {
    int64_t m = table.extents[group].m, n = table.extents[group].n, k = table.extents[group].k;
    auto *a = static_cast<uint8_t *>(table.a[group]), *b = static_cast<uint8_t *>(table.b[group]);
    auto *aScales = static_cast<float *>(table.aScales[group]);
    auto *bScales = static_cast<float *>(table.bScales[std::max(group - lag, 0)]);
    for (int64_t i = 0; i < m; ++i)
      for (int64_t j = 0; j < n; ++j) {
        float sum = 0;
        for (int64_t l = 0; l < k; ++l)
          sum += e4m3Values[a[i * k + l]] * aScales[(i * k + l) / scaledColumns] *
                 e4m3Values[b[j * k + l]] * bScales[(j / scaledColumns * k + l) / scaledColumns];
        writeElement(table.c[group], i * n + j, true, sum);
      }
  }
}

class CudaGroupedGemm : public CudaTest, public testing::WithParamInterface<int> {
protected:
  static constexpr int64_t rows = 40, width = 16, n = 24, groups = 4;

  CudaGroupedGemm() {
    gpu.major = GetParam() / 10;
    gpu.minor = GetParam() % 10;
    program.aimAt("cuda:sm_" + std::to_string(GetParam()));
    gpu.standIns["describeGroups"] = [this](mock::LaunchSize size, const void *argument) {
      std::memcpy(&described, argument, sizeof described);
      return [matmul = described, size] {
        for (unsigned thread = 0; thread < size.threads; ++thread)
          describeShare(matmul, thread, size.threads);
      };
    };
    for (auto [name, form] : {std::pair("groupedRows", GroupedForm::Rows),
                              std::pair("groupedRowsTransposed", GroupedForm::RowsTransposed),
                              std::pair("groupedSumsOfRows", GroupedForm::SumsOfRows)})
      gpu.standIns[name] = [this, form](mock::LaunchSize size, const void *) {
        EXPECT_EQ(size.blocks, blocksPerMultiprocessor * gpu.multiprocessors);
        EXPECT_EQ(size.threads, GetParam() == 90 ? 384 : 256);
        return [matmul = described, form] { multiply(matmul, form); };
      };
  }

  schema::GroupedGemmT &add(bool sumsRows, bool option, int64_t columns = n) {
    schema::GroupedGemmT &gemm = program.addGroupedGemm(
        {rows, width, columns, std::vector<int32_t>(groups + 1), !sumsRows && option, sumsRows,
         option, BF16, sumsRows ? F32 : BF16});
    gemm.workspace = std::make_unique<schema::Range>(workspace);
    return gemm;
  }

  schema::Range workspace = program.reserve(schema::groupedGemmWorkspaceBytes(groups, width, n));
  GroupedMatmul described{};
  int blocksPerMultiprocessor = 1;
};

TEST_P(CudaGroupedGemm, EachReplayFollowsItsOffsets) {
  using Offsets = std::vector<int32_t>;
  // What the offsets are, and what the device should make of them.
  const std::pair<Offsets, Offsets> sharings[] = {
      {{0, 3, 3, 17, 40}, {0, 3, 3, 17, 40}},
      {{0, 0, 11, 12, 12}, {0, 0, 11, 12, 12}},
      {{INT32_MIN, -1, 5, 41, INT32_MAX}, {0, 0, 5, 40, 40}}};
  for (int form = 0; form < 4; ++form) {
    program.artifact.programs[0]->tasks[0]->commands.clear();
    const schema::GroupedGemmT &gemm = add(form / 2, form % 2);
    auto device = open();
    for (const auto &[offsets, meant] : sharings) {
      SCOPED_TRACE(testing::PrintToString(std::pair(form, offsets)));
      std::memcpy(&program.memory[gemm.offsets->offset()], offsets.data(), gemm.offsets->bytes());
      std::fill_n(&program.memory[workspace.offset()], workspace.bytes(), std::byte{0xff});
      Memory expected = program.memory, found = program.run(*device);
      referenceGroupedGemm(expected, gemm, meant);
      std::copy_n(&expected[workspace.offset()], workspace.bytes(), &found[workspace.offset()]);
      expectMatch(found, expected, {gemm.c.get()}, gemm.sums_rows ? 2e-6 : 0x1p-7);
    }
  }
  EXPECT_EQ(gpu.eagerLaunches, 0);
}

TEST_P(CudaGroupedGemm, HasMoreBlocksThanMultiprocessorsBesideCollectives) {
  add(true, true); // its epilogue has the most descriptors
  const schema::Artifact &artifact = program.pack();
  Gpu own(GpuInfo::first(Binding(*artifact.target())), program.memory.size());
  Tuner tuner(own);
  Libraries libraries(own, tuner, {.besideCollectives = true});
  blocksPerMultiprocessor = 3;
  libraries.prepare (*artifact.programs()->Get(0)->tasks()->Get(0)->commands()->Get(0))();
  own.finish();
  EXPECT_EQ(gpu.eagerLaunches, 2);
}

TEST_P(CudaGroupedGemm, TheFirstLoadFindsAKernelThatSkipsEmptyGroups) {
  checkLibraries();
  for (int form = 0; form < 4; ++form)
    add(form / 2, form % 2);
  EXPECT_EQ(refusal(program.pack()), "accepted");

  std::filesystem::remove_all(cache);
  gpu.standIns["groupedSumsOfRows"] = [this](mock::LaunchSize, const void *) {
    return [matmul = described] {
      for (int32_t group = 0; group < matmul.groups; ++group)
        if (matmul.offsets[group] == matmul.offsets[group + 1])
          matmul.table.extents[group].m = 0;
      multiply(matmul, GroupedForm::SumsOfRows);
    };
  };
  EXPECT_THAT(refusal(program.pack()),
              testing::AllOf(HasSubstr("CUTLASS differs"), HasSubstr("the weights' gradient")));
}

TEST_P(CudaGroupedGemm, TheFirstLoadFindsAKernelThatMisreadsScales) {
  if (GetParam() != 90)
    GTEST_SKIP() << "only sm_90 has FP8 kernels";
  checkLibraries();
  schema::GroupedGemmT &gemm = program.addGroupedGemm(
      {12, 256, 128, std::vector<int32_t>(groups + 1), true, false, false, BF16, BF16});
  gemm.a->type = gemm.b->type = E4M3;
  gemm.scales = std::make_unique<schema::ScalesT>();
  gemm.scales->a = std::make_unique<schema::Range>(program.reserve(256));
  gemm.scales->b = std::make_unique<schema::Range>(program.reserve(256));
  gemm.scales->scaling = schema::Scaling::Squares;
  gemm.workspace = std::make_unique<schema::Range>(workspace);
  for (int lag : {1, 0}) {
    gpu.standIns["groupedScaledRows"] = [this, lag](mock::LaunchSize, const void *) {
      return [matmul = described, lag] { multiplyScaled(matmul, lag); };
    };
    EXPECT_THAT(refusal(program.pack()), HasSubstr(lag > 0 ? "from E4M3 to BF16" : "accepted"));
  }
}

TEST_P(CudaGroupedGemm, RefusesWhatTheKernelsCannotTake) {
  add(false, false).workspace.reset();
  EXPECT_THAT(refusal(program.pack()), HasSubstr("bytes of workspace, and the artifact has 0"));
  program.artifact.programs[0]->tasks[0]->commands.clear();
  add(false, false, 20);
  EXPECT_THAT(refusal(program.pack()), HasSubstr("multiples of 16 bytes"));
}

INSTANTIATE_TEST_SUITE_P(Chips, CudaGroupedGemm, testing::Values(86, 90),
                         testing::PrintToStringParamName());

} // namespace
} // namespace lfc::test
