// `graph.convolution` and its gradient, which expand into sums of shifted tokens.

#include "dialects/graph/DecodeState.h"
#include "dialects/graph/Recurrence.h"
#include "dialects/graph/ReverseSweep.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// Each sequence of [batch, sequence, ...] moved later by so many tokens, and round its end. It is
/// a window on the sequence twice over, so it is an index map and no copy. A token's own term is
/// read so too, or it would need a second copy of `x` where padding has to be cleared.
Tensor rotated(Tensor x, int64_t tokens) {
  int64_t length = x.shape()[1];
  tokens = llvm::mod(tokens, length);
  Shape twice(x.shape()), joined(x.shape()), places = {0};
  twice.insert(twice.begin() + 1, 2);
  joined[1] *= 2;
  llvm::append_range(places, llvm::seq<int64_t>(2, x.rank() + 1));
  Shape sizes = {length - tokens, length, tokens};
  llvm::erase(sizes, 0);
  return x.broadcast(twice, places).reshape(joined).split(1, sizes)[1];
}

class ConvolutionKernel {
public:
  ConvolutionKernel(ArrayRef<int64_t> shape, Tensor weight, Tensor given)
      : shape(shape), kernelSize(weight.shape().back()),
        positions(given ? given : weight.getBuilder().iota(shape.drop_back(), 1)) {
    // The weights of one offset are copied together, to be read as vectors.
    Tensor byOffset = weight.reshape({shape.back(), kernelSize}).transpose({1, 0});
    weights = byOffset.apply<CopyOp>().splitEvenly(0, kernelSize);
  }

  Tensor convolve(Tensor x) const {
    return weightedSum([&](int64_t distance) { return earlier(x, distance); });
  }

  Tensor inputGradient(Tensor g) const {
    return weightedSum([&](int64_t distance) { return later(g, distance); });
  }

  Tensor weightGradient(Tensor x, Tensor g) const {
    auto sums = llvm::map_to_vector(llvm::seq(kernelSize), [&](int64_t offset) {
      return (g * earlier(x, kernelSize - 1 - offset)).reduce(ReduceKind::Sum, {0, 1});
    });
    Tensor byOffset = concat(sums, 0).reshape({kernelSize, shape.back()});
    return byOffset.transpose({1, 0}).apply<CopyOp>().reshape({shape.back(), 1, kernelSize});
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
    Tensor moved = rotated(x, distance);
    return distance == 0 ? moved : whereReaching(positions, distance, moved);
  }

  /// A token that comes round from the sequence's start has too low a position to reach back.
  Tensor later(Tensor x, int64_t distance) const {
    // At no distance the mask holds everywhere, but lets the sum stop at the last real token.
    Tensor position = distance == 0 ? positions : rotated(positions, -distance);
    return whereReaching(position, distance, rotated(x, -distance));
  }

  Shape shape;
  int64_t kernelSize;
  Tensor positions;
  SmallVector<Tensor, 3> weights;
};

/// On a ring, each piece of a sequence is convolved after a *halo*: the last inputs of the piece
/// before it. Without one, these change nothing.
class Halo {
public:
  Halo(const DeviceMesh &mesh, Value weight)
      : ring(mesh), size(ring.hasRing() ? shapeOf(weight).back() - 1 : 0) {}

  Tensor fetched(Tensor x) const {
    if (size == 0)
      return x;
    x = ring.parted(x);
    const int64_t rest = x.shape()[1] - size;
    Tensor last = rest == 0 ? x : x.split(1, {rest, size}).back();
    return concat({ring.passOn(last, Direction::Forward), x}, 1);
  }

  /// With zeros for a halo. Null stays null.
  Tensor blank(Tensor x) const {
    if (size == 0 || !x)
      return x;
    x = ring.parted(x);
    Shape halo(x.shape());
    halo[1] = size;
    return concat({x.getBuilder().constant(typeOf(x).clone(halo), 0), x}, 1);
  }

  Tensor dropped(Tensor x) const { return size == 0 ? x : ring.joined(parts(x).back()); }

  /// The gradient of `fetched`.
  Tensor returned(Tensor g) const {
    if (size == 0)
      return g;
    auto own = parts(g);
    Tensor last = ring.passOn(own.front(), Direction::Backward);
    Shape rest(own.back().shape());
    rest[1] -= size;
    if (rest[1] > 0)
      last = concat({g.getBuilder().constant(typeOf(g).clone(rest), 0), last}, 1);
    return ring.joined(own.back() + last);
  }

private:
  SmallVector<Tensor, 3> parts(Tensor x) const { return x.split(1, {size, x.shape()[1] - size}); }

  RingPieces ring;
  int64_t size;
};

/// A rank has whole sequences, or its pieces of a ring, and the channels that its heads of a scan
/// will need.
std::array<TensorMapping, 3> mapConvolution(ShardingRule &rule, Value input) {
  DimMapping batch = rule.factor(shapeOf(input)[0]);
  DimMapping channels = rule.factor(shapeOf(input)[2], rule.mesh.attentionHeads());
  DimMapping sequence = rule.factor(shapeOf(input)[1], rule.mesh.ring());
  return {{{{batch, sequence, channels}}, {{channels, {}, {}}}, {{batch, sequence}}}};
}

template <typename Op>
LogicalResult verifyConvolution(Op op) {
  ArrayRef<int64_t> input = shapeOf(op.getInput()), weight = shapeOf(op.getWeight());
  if (input.size() != 3 || weight.size() != 3 || weight[0] != input[2] || weight[1] != 1)
    return op.emitOpError()
           << "needs [batch, sequence, channels] and [channels, 1, kernel size], but has "
           << op.getInput().getType() << " and " << op.getWeight().getType();
  return verifyPositions(op, op.getPositions(), op.getInput());
}

} // namespace

LogicalResult verifyPositions(Operation *op, Value positions, Value tokens) {
  if (positions && shapeOf(positions) != shapeOf(tokens).take_front(2))
    return op->emitOpError() << "needs a position for each token of " << tokens.getType()
                             << ", but has " << positions.getType();
  return success();
}

LogicalResult ConvolutionOp::verify() { return verifyConvolution(*this); }
LogicalResult ConvolutionGradOp::verify() { return verifyConvolution(*this); }

Cost ConvolutionOp::getCost() {
  return {2.0 * getType().getNumElements() * shapeOf(getWeight()).back()};
}

void ConvolutionOp::differentiate(ReverseSweep &sweep) {
  Tensor g = sweep.gradientOf(getResult());
  GraphBuilder &b = sweep.builder;
  auto grad = ConvolutionGradOp::create(b, getType(), getWeight().getType(), getInput(),
                                        getWeight(), g, getPositions());
  sweep.addEach(getOperands(), grad->getResults());
}

void ConvolutionOp::populateShardingRule(ShardingRule &rule) {
  auto [input, weight, positions] = mapConvolution(rule, getInput());
  rule.operands = {input, weight, positions};
  rule.operands.truncate(getNumOperands());
  rule.results = {input};
  rule.results[0].returnsTo = 0;
}

void ConvolutionGradOp::populateShardingRule(ShardingRule &rule) {
  auto [input, weight, positions] = mapConvolution(rule, getInput());
  rule.operands = {input, weight, input, positions};
  rule.operands.truncate(getNumOperands());
  rule.results = {input, weight};
  rule.results[0].returnsTo = 0;
}

DecodeKind ConvolutionOp::getDecodeKind() {
  return shapeOf(getWeight()).back() > 1 ? DecodeKind::Recurrent : DecodeKind::None;
}

/// The earlier inputs go before the new ones, and the last of the real ones are kept.
SmallVector<Value> ConvolutionOp::decode(DecodeState &state) {
  GraphBuilder &b = state.builder;
  Tensor x = state.bySequence(getInput());
  int64_t sequences = state.sequences, width = state.width;
  int64_t kept = shapeOf(getWeight()).back() - 1, channels = x.shape().back();
  Tensor all = concat({state.recall({sequences, kept, channels}), x}, 1);
  Tensor whole = b(ConvolutionOp::create(b, all.getType(), all, getWeight(), nullptr));
  Tensor result = state.byToken(whole.split(1, {kept, width}).back());

  Tensor first = b.iota(sequences, 0) * static_cast<double>(kept + width) + state.lengths;
  Tensor places = first.alongRows(kept) + b.iota({sequences, kept}, 1);
  state.keep(rowsAt(all.reshape({sequences * (kept + width), channels}), places));
  return {result};
}

SmallVector<Value> ConvolutionOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  Halo halo(mesh, getWeight());
  Tensor x = halo.fetched(b(getInput()));
  ConvolutionKernel kernel(x.shape(), b(getWeight()), halo.blank(b(getPositions())));
  return {halo.dropped(kernel.convolve(x))};
}

SmallVector<Value> ConvolutionGradOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  Halo halo(mesh, getWeight());
  Tensor x = halo.fetched(b(getInput())), g = halo.blank(b(getDResult()));
  ConvolutionKernel kernel(x.shape(), b(getWeight()), halo.blank(b(getPositions())));
  Tensor dWeight = kernel.weightGradient(x, g);
  return {halo.returned(kernel.inputGradient(g)), dWeight};
}

} // namespace lfc::graph
