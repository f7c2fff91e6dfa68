#include "runtime/profile/Work.h"

#include <gtest/gtest.h>

namespace lfc::test {
namespace {

std::unique_ptr<schema::ViewT> floats(const std::vector<int64_t> &shape) {
  auto view = std::make_unique<schema::ViewT>();
  view->type = schema::ElementType::F32;
  view->shape = shape;
  view->strides.assign(shape.size(), 1); // the schema needs some
  return view;
}

/// Of 7 rows in 2 groups, with matrices of 3 by 5.
double floatsMoved(bool sumsRows, bool accumulate) {
  schema::GroupedGemmT gemm;
  gemm.a = floats({7, 3});
  (sumsRows ? gemm.c : gemm.b) = floats({2, 3, 5});
  (sumsRows ? gemm.b : gemm.c) = floats({7, 5});
  gemm.offsets = std::make_unique<schema::Range>(0, 12);
  gemm.sums_rows = sumsRows;
  gemm.accumulate = accumulate;
  schema::CommandT command;
  command.flops = 2.0 * 7 * 3 * 5;
  command.operation.Set(std::move(gemm));
  flatbuffers::FlatBufferBuilder builder;
  auto packed = schema::Command::Pack(builder, &command);
  auto work = runtime::workOf(*flatbuffers::GetTemporaryPointer(builder, packed));
  return work.value_or(runtime::Work()).bytes / sizeof(float);
}

TEST(Work, AGroupedMatmulThatAccumulatesMovesOnlyItsResultTwice) {
  EXPECT_EQ(floatsMoved(false, false), 21 + 30 + 35);
  EXPECT_EQ(floatsMoved(false, true), 21 + 30 + 2 * 35);
  EXPECT_EQ(floatsMoved(true, true), 21 + 35 + 2 * 30);
}

} // namespace
} // namespace lfc::test
