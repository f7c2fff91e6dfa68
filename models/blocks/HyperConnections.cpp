#include "models/blocks/HyperConnections.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// The slices of `x` along its third dimension, which they then lack.
SmallVector<Tensor, 3> unstacked(Tensor x) {
  Shape shape(x.shape());
  shape.erase(shape.begin() + 2);
  auto slices = x.splitEvenly(2, x.shape()[2]);
  for (Tensor &slice : slices)
    slice = slice.reshape(shape);
  return slices;
}

/// The sum of `streams`, each times its own of `weights`, which are [batch, sequence, streams].
Tensor weightedSum(ArrayRef<Tensor> streams, Tensor weights) {
  Tensor sum;
  for (auto [stream, weight] : llvm::zip_equal(streams, unstacked(weights))) {
    Tensor term = stream * weight.alongRows(stream.shape().back());
    sum = sum ? sum + term : term;
  }
  return sum;
}

} // namespace

HyperConnections::HyperConnections(const LayerStack &stack)
    : stack(stack), count(stack.config.integer("hc_mult", 4, 1, 16)),
      iterations(stack.config.integer("hc_sinkhorn_iters", 20, 1, 100)),
      epsilon(stack.config.fraction("hc_eps", 1e-6)) {}

Tensor HyperConnections::spread(Tensor x) const {
  return x.broadcast({x.shape()[0], x.shape()[1], count, x.shape()[2]}, {0, 1, 3});
}

/// The streams' norm is applied after the matmul, where it is a few numbers for each token.
SmallVector<Tensor, 3> HyperConnections::logitsOf(const std::string &prefix, Tensor streams,
                                                  ArrayRef<int64_t> sizes) const {
  ModelBuilder &b = stack.b;
  const Axis outputs{"scores", llvm::sum_of(sizes)}, inputs{"all_streams", count * stack.hidden};
  Tensor flat = streams.reshape({streams.shape()[0], streams.shape()[1], inputs.size});
  Tensor matrix = b.weight(prefix + "fn", {outputs, inputs}, {.stddev = stack.stddev});
  Tensor all = matmul(flat, matrix, {.transposeRhs = true, .exact = true});
  Tensor meanSquare = (flat * flat).rowSum() * (1.0 / inputs.size);
  all = all * (meanSquare + stack.norm.epsilon).apply<math::RsqrtOp>().alongRows(outputs.size);

  auto parts = all.split(2, sizes);
  auto bases = b.weight(prefix + "base", outputs, {}).split(0, sizes);
  auto scales = b.weight(prefix + "scale", Axis{"scalar", std::ssize(sizes)}, {.mean = 1})
                    .splitEvenly(0, std::ssize(sizes));
  for (auto [part, base, scale] : llvm::zip_equal(parts, bases, scales))
    part = part * scale.reshape({}) + base.forEachRow(part.shape());
  return parts;
}

Tensor HyperConnections::read(Tensor streams, Tensor logits) const {
  return weightedSum(unstacked(streams), logits.apply<LogisticOp>() + epsilon);
}

/// A softmax over each row of [batch, sequence, from, to]; then columns and rows in turn are made
/// to add up to 1.
Tensor HyperConnections::sinkhorn(Tensor logits) const {
  Tensor largest = logits.apply<DetachOp>().reduce(ReduceKind::Max, 3);
  Tensor x = (logits - largest.alongRows(count)).apply<math::ExpOp>();
  x = x / x.rowSum().alongRows(count) + epsilon;
  for (int64_t iteration : llvm::seq(iterations)) {
    if (iteration > 0)
      x = x / (x.rowSum() + epsilon).alongRows(count);
    x = x / (x.reduce(ReduceKind::Sum, 2) + epsilon).broadcast(x.shape(), {0, 1, 3});
  }
  return x;
}

Connection HyperConnections::connect(const std::string &name, Tensor streams) const {
  stack.b.setName(name);
  const int64_t batch = streams.shape()[0], length = streams.shape()[1];
  auto logits = logitsOf(name + ".", streams, {count, count, count * count});
  auto add = [=, this](Tensor y) {
    stack.b.setName(name);
    Tensor mixing = sinkhorn(logits[2].reshape({batch, length, count, count}));
    auto olds = unstacked(streams);
    SmallVector<Tensor> news;
    for (auto [column, gain] : llvm::zip_equal(mixing.splitEvenly(3, count),
                                               unstacked(logits[1].apply<LogisticOp>() * 2))) {
      Tensor mixed = weightedSum(olds, column.reshape({batch, length, count}));
      news.push_back(
          (mixed + y * gain.alongRows(stack.hidden)).reshape({batch, length, 1, stack.hidden}));
    }
    return concat(news, 2);
  };
  return {read(streams, logits[0]), add};
}

Tensor HyperConnections::collapse(const std::string &prefix, Tensor streams) const {
  stack.b.setName(StringRef(prefix).rsplit('.').first);
  return read(streams, logitsOf(prefix, streams, count).front());
}

} // namespace lfc::models
