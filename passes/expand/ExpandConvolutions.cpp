#include "dialects/graph/GraphBuilder.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDCONVOLUTIONS
#include "passes/Passes.h.inc"

namespace {

/// Each row of [batch, sequence, ...] moved later by so many tokens, and round its end. It is a
/// window on the row twice over, so it is an index map and no copy.
Tensor rotated(Tensor x, int64_t tokens) {
  int64_t length = x.shape()[1];
  tokens = llvm::mod(tokens, length);
  if (tokens == 0)
    return x;
  Shape twice(x.shape()), joined(x.shape()), places = {0};
  twice.insert(twice.begin() + 1, 2);
  joined[1] *= 2;
  llvm::append_range(places, llvm::seq<int64_t>(2, x.rank() + 1));
  return x.broadcast(twice, places).reshape(joined).split(1, {length - tokens, length, tokens})[1];
}

class Taps {
public:
  template <typename Op>
  Taps(GraphBuilder &b, Op op)
      : shape(shapeOf(op.getInput())), count(shapeOf(op.getWeight()).back()),
        positions(op.getPositions() ? b(op.getPositions())
                                    : b.iota(ArrayRef(shape).drop_back(), 1)) {
    // A tap's weights are copied together, to be read as vectors.
    Tensor byTap = b(op.getWeight()).reshape({shape.back(), count}).transpose({1, 0});
    weights = byTap.apply<CopyOp>().splitEvenly(0, count);
  }

  Tensor convolve(Tensor x) const {
    return weightedSum([&](int64_t distance) { return earlier(x, distance); });
  }

  Tensor inputGradient(Tensor g) const {
    return weightedSum([&](int64_t distance) { return later(g, distance); });
  }

  Tensor weightGradient(Tensor x, Tensor g) const {
    auto sums = llvm::map_to_vector(llvm::seq(count), [&](int64_t tap) {
      return (g * earlier(x, count - 1 - tap)).reduce(ReduceKind::Sum, {0, 1});
    });
    Tensor byTap = concat(sums, 0).reshape({count, shape.back()});
    return byTap.transpose({1, 0}).apply<CopyOp>().reshape({shape.back(), 1, count});
  }

private:
  Tensor weightedSum(function_ref<Tensor(int64_t)> atDistance) const {
    Tensor sum;
    for (auto [distance, weight] : llvm::enumerate(llvm::reverse(weights))) {
      Tensor tokens = atDistance(static_cast<int64_t>(distance));
      Tensor term = tokens * weight.flattened().forEachRow(shape);
      sum = sum ? sum + term : term;
    }
    return sum;
  }

  /// `x` where the token with this position has so many before it in its sample, and else zero.
  Tensor whereReaching(Tensor position, int64_t distance, Tensor x) const {
    Tensor each = position.alongRows(shape.back());
    return keepWhere(less(each.filled(distance - 1), each), x);
  }

  Tensor earlier(Tensor x, int64_t distance) const {
    return distance == 0 ? x : whereReaching(positions, distance, rotated(x, distance));
  }

  /// A token that comes round from the row's start has too low a position to reach back.
  Tensor later(Tensor x, int64_t distance) const {
    if (distance == 0) // a view, or this term would join the kernel that makes `x`, and be stored
      return x.flattened().reshape(shape);
    Tensor moved = rotated(x, -distance);
    return whereReaching(rotated(positions, -distance), distance, moved);
  }

  Shape shape;
  int64_t count;
  Tensor positions;
  SmallVector<Tensor, 3> weights;
};

struct ExpandConvolutions : impl::ExpandConvolutionsBase<ExpandConvolutions> {
  void runOnOperation() override {
    Block &block = getOperation().front();
    for (ConvolutionOp op : block.getOps<ConvolutionOp>()) {
      GraphBuilder b(op);
      op.getResult().replaceAllUsesWith(Taps(b, op).convolve(b(op.getInput())));
    }
    for (ConvolutionGradOp op : block.getOps<ConvolutionGradOp>()) {
      GraphBuilder b(op);
      Taps taps(b, op);
      Tensor g = b(op.getDResult());
      op.getDWeight().replaceAllUsesWith(taps.weightGradient(b(op.getInput()), g));
      op.getDInput().replaceAllUsesWith(taps.inputGradient(g));
    }
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
