// Elements that lie more than 2^32 apart, in memory of which only a few pages are ever touched.

#include "test/gpu/Harness.h"

#include <gtest/gtest.h>

#include <array>
#include <sys/mman.h>

namespace lfc::test {
namespace {

constexpr int64_t far = int64_t{1} << 32;

class LargeIndex : public testing::Test {
protected:
  void SetUp() override {
    void *mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED)
      GTEST_SKIP() << "this machine does not lend 16 GiB of addresses";
    memory = static_cast<float *>(mapped);
  }

  void TearDown() override {
    if (memory)
      munmap(memory, bytes);
  }

  static constexpr size_t bytes = (far + 16) * sizeof(float);
  float *memory = nullptr;
  Kernels kernels;
};

TEST_F(LargeIndex, Gemm) {
  Tensor column(Element::F32, {2, 1});
  column.strides[0] = far;
  kernels.addGemm(column, Tensor(Element::F32, {1, 1}), nullptr, column, {});
  memory[0] = 2;
  memory[far] = 3;
  float factor = 5;
  kernels.run("gemm", {memory, &factor, memory + 1});
  EXPECT_EQ(memory[1], 10);
  EXPECT_EQ(memory[far + 1], 15);
}

TEST_F(LargeIndex, Attention) {
  Tensor heads(Element::F32, {1, 2, 1, 1});
  heads.strides[1] = far;
  kernels.addAttention(heads);
  // Queries and keys are 0, so the second query takes the mean of both values.
  memory[2] = 2;
  memory[far + 2] = 6;
  std::array<float, 2> lse{};
  kernels.run("attention", {memory, memory + 1, memory + 2, memory + 3, lse.data()});
  EXPECT_EQ(memory[3], 2);
  EXPECT_EQ(memory[far + 3], 4);
}

TEST_F(LargeIndex, ScatterAdd) {
  Tensor rows = Tensor::random(Element::F32, {1, 4}, 0, 1);
  Tensor table(Element::F32, {1, 4});
  int32_t id = far / 4;
  table.shape[0] = id + 1;
  kernels.addScatterAdd(rows, Tensor(Element::I32, {1}), table, -1);
  kernels.run("scatter", {rows.data(), &id, memory});
  EXPECT_EQ(std::vector<double>(memory + far, memory + far + 4), rows.values());
}

} // namespace
} // namespace lfc::test
