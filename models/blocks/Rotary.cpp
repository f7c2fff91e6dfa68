#include "models/blocks/Rotary.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// The position that each frequency follows, at each token.
Tensor positionsByFrequency(ModelBuilder &b, const RopeFrequencies &rope,
                            ArrayRef<Tensor> positions) {
  int64_t count = std::ssize(rope.frequencies);
  if (positions.empty()) {
    Tensor own = b.positions();
    return own ? own.alongRows(count) : b.iota({b.batch.length, count}, 0);
  }
  Tensor chosen = positions.front().alongRows(count);
  if (positions.size() == 1)
    return chosen;
  Tensor axes = b.table<int32_t>(count, rope.axes).forEachRow(chosen.shape());
  for (int64_t axis : llvm::seq<int64_t>(1, std::ssize(positions)))
    chosen = select(equal(axes, axes.filled(axis)), positions[axis].alongRows(count), chosen);
  return chosen;
}

/// Each token's frequencies and attention factor by its sequence's length: [batch, sequence, pairs]
std::pair<Tensor, Tensor> followLengths(ModelBuilder &b, const RopeFrequencies &rope,
                                        const LongSequences &longer) {
  const int64_t count = std::ssize(rope.frequencies);
  const auto threshold = static_cast<double>(longer.threshold);
  if (b.generates()) // tells the host when a KV cache goes stale
    b.report("length_threshold", b.table<float>({1}, {static_cast<float>(threshold)}));
  Tensor excess = b.tokenInput("sequence_lengths").widened().alongRows(count) + -threshold;
  auto forEachToken = [&](ArrayRef<float> values) {
    return b.table<float>(count, values).forEachRow(excess.shape());
  };
  Tensor lowered = forEachToken(longer.frequencies);
  if (longer.growth > 0) {
    Tensor stretch = atLeast(excess, 0) * (longer.growth / threshold) + 1;
    Tensor powers = b.iota(excess.shape(), 2).widened() * (-1.0 / static_cast<double>(count - 1));
    lowered = lowered * (stretch.apply<math::LogOp>() * powers).apply<math::ExpOp>();
  }
  Tensor isLong = less(excess.filled(0), excess);
  return {
      select(isLong, lowered, forEachToken(rope.frequencies)),
      select(isLong, excess.filled(longer.attentionFactor), excess.filled(rope.attentionFactor))};
}

} // namespace

PositionScale::PositionScale(ModelBuilder &b, double gain, int64_t period, int64_t shift) {
  if (gain == 0 || b.getSeqLength() + shift <= period)
    return;
  Tensor own = b.positions();
  Tensor place = own ? own : b.iota({b.batch.length}, 0);
  Tensor periods = quotient(place + static_cast<double>(shift), period).widened();
  factors = (periods + 1).apply<math::LogOp>() * gain + 1;
}

Tensor PositionScale::operator()(Tensor x) const {
  if (!factors)
    return x;
  return x * factors.broadcast(x.shape(), factors.rank() == 1 ? Shape{1} : Shape{0, 1});
}

Rotary::Rotary(ModelBuilder &b, const RopeFrequencies &rope, bool interleaved,
               ArrayRef<Tensor> positions)
    : interleaved(interleaved), scoreFactor(rope.scoreFactor) {
  Tensor position = positionsByFrequency(b, rope, positions).widened();
  queryScale = PositionScale(b, rope.queryGain, rope.queryPeriod);
  if (rope.whenLong && b.getSeqLength() > rope.whenLong->threshold) {
    auto [frequencies, factors] = followLengths(b, rope, *rope.whenLong);
    if (position.rank() == 2)
      position = position.broadcast(frequencies.shape(), {1, 2});
    Tensor angles = position * frequencies;
    cosines = angles.apply<math::CosOp>() * factors;
    sines = angles.apply<math::SinOp>() * factors;
    return;
  }
  Tensor table = b.table<float>(rope.frequencies.size(), rope.frequencies);
  Tensor angles = position * table.forEachRow(position.shape());
  cosines = angles.apply<math::CosOp>() * rope.attentionFactor;
  sines = angles.apply<math::SinOp>() * rope.attentionFactor;
}

Tensor Rotary::operator()(Tensor x) const {
  int64_t half = cosines.shape().back();
  if (int64_t rest = x.shape().back() - 2 * half; rest > 0) {
    auto parts = x.split(3, {2 * half, rest});
    return concat({(*this)(parts[0]), parts[1]}, 3);
  }
  Shape pairs(x.shape());
  if (interleaved) {
    pairs.back() = half;
    pairs.push_back(2);
  }
  return turn(x.reshape(pairs).splitEvenly(std::ssize(pairs) - 1, 2)).reshape(x.shape());
}

Tensor Rotary::turnEnds(Tensor x) const {
  const int64_t turned = 2 * cosines.shape().back(), rest = x.shape().back() - turned;
  if (rest == 0)
    return (*this)(x);
  auto parts = x.split(3, {rest, turned});
  return concat({parts[0], (*this)(parts[1])}, 3);
}

Tensor Rotary::turn(ArrayRef<Tensor> halves) const {
  Shape dimensions = cosines.rank() == 2 ? Shape{1, 3} : Shape{0, 1, 3};
  Tensor cos = cosines.broadcast(halves[0].shape(), dimensions);
  Tensor sin = sines.broadcast(halves[0].shape(), dimensions);
  return concat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin},
                halves[0].rank() - 1);
}

} // namespace lfc::models
