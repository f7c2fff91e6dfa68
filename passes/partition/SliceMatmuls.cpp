#include "dialects/dist/Mesh.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_SLICEMATMULS
#include "passes/Passes.h.inc"

namespace {

/// The most slices, up to `wanted`, that are equal and leave aligned columns aligned.
int64_t sliceCount(int64_t columns, int64_t wanted) {
  constexpr int64_t alignment = 8;
  int64_t units = columns % alignment == 0 ? columns / alignment : columns;
  while (units % wanted != 0)
    --wanted;
  return wanted;
}

Tensor repeat(CollectiveOp op, Tensor slice) {
  return collective(op.getKind(), slice, op.getChannel(), op.getJoined(), op.getDealt());
}

bool isPlain(MatmulOp gemm) {
  return gemm && !gemm.getTransposeLhs() && !gemm.getInit() && typeOf(gemm.getRhs()).getRank() == 2;
}

/// Each slice of columns is summed while the next is multiplied.
void sliceColumns(MatmulOp gemm, CollectiveOp sum, int64_t wanted) {
  GraphBuilder b(gemm);
  int64_t count = sliceCount(shapeOf(gemm).back(), wanted);
  auto weights = b(gemm.getRhs()).splitEvenly(gemm.getTransposeRhs() ? 0 : 1, count);
  auto biases =
      gemm.getBias() ? b(gemm.getBias()).splitEvenly(0, count) : SmallVector<Tensor, 3>(count);
  SmallVector<Tensor> sums;
  for (auto [weight, bias] : llvm::zip_equal(weights, biases))
    sums.push_back(repeat(sum, matmul(b(gemm.getLhs()), weight,
                                      {.transposeRhs = gemm.getTransposeRhs(),
                                       .bias = bias,
                                       .element = typeOf(gemm).getElementType()})));
  b.setInsertionPoint(sum);
  b.actFor(sum);
  sum.getResult().replaceAllUsesWith(concat(sums, sums.front().rank() - 1));
}

/// Each slice of the input's columns is multiplied while the next is gathered.
void sliceTerms(CollectiveOp gather, MatmulOp gemm, int64_t wanted) {
  GraphBuilder b(gemm);
  Tensor input = b(gather.getInput());
  int64_t count = sliceCount(input.shape().back(), wanted);
  auto inputs = input.splitEvenly(input.rank() - 1, count);
  auto weights = b(gemm.getRhs()).splitEvenly(gemm.getTransposeRhs() ? 1 : 0, count);
  Tensor next = repeat(gather, inputs[0]), sum;
  for (int64_t slice = 0; slice < count; ++slice) {
    Tensor current = next;
    if (slice + 1 < count)
      next = repeat(gather, inputs[slice + 1]);
    sum = matmul(current, weights[slice],
                 {.transposeRhs = gemm.getTransposeRhs(),
                  .bias = slice == 0 ? gemm.getBias() : Value(),
                  .init = sum,
                  .element = typeOf(gemm).getElementType()});
  }
  gemm.getResult().replaceAllUsesWith(sum);
}

struct SliceMatmuls : impl::SliceMatmulsBase<SliceMatmuls> {
  using Base::Base;

  void runOnOperation() override {
    if (slices <= 1)
      return;
    Block &block = getOperation().front();
    for (CollectiveOp op : llvm::to_vector(block.getOps<CollectiveOp>())) {
      int64_t last = op.getType().getRank() - 1;
      auto before = op.getInput().getDefiningOp<MatmulOp>();
      auto after = op->hasOneUse() ? dyn_cast<MatmulOp>(*op->user_begin()) : nullptr;
      if (sums(op.getKind()) && op.getDealt() != last && isPlain(before) && before->hasOneUse())
        sliceColumns(before, op, slices);
      else if (op.getKind() == CollectiveKind::AllGather && op.getJoined() != last &&
               isPlain(after) && after.getLhs() == op.getResult())
        sliceTerms(op, after, slices);
    }
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
