#include "passes/adapt/Fp8Scales.h"

#include "dialects/graph/Fusion.h"

#include "llvm/ADT/SetVector.h"

#include <numeric>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {
namespace {

/// Where an f32's exponent begins, and that of 1.
constexpr int64_t fractionBits = 23, bias = 127;

Tensor reinterpreted(Tensor x, Type element) {
  GraphBuilder &b = x.getBuilder();
  return b(arith::BitcastOp::create(b, typeOf(x).clone(element), x));
}

template <typename Op>
Tensor with(Tensor bits, int64_t number) {
  GraphBuilder &b = bits.getBuilder();
  return b(Op::create(b, bits, bits.filled(number)));
}

Tensor exponentOf(Tensor bits) { return with<arith::ShRUIOp>(bits, fractionBits); }

Tensor powerOfTwo(Tensor exponent) {
  return reinterpreted(with<arith::ShLIOp>(exponent, fractionBits),
                       exponent.getBuilder().getF32Type());
}

/// To the nearest FP8 number, ties to even; `x` is within their range. Their step is an eighth of
/// the power of two below, or of the least normal one. Adding a number with that step rounds to it.
Tensor nearest(Tensor x, Fp8Encoding encoding) {
  Tensor bits = reinterpreted(x.apply<math::AbsFOp>(), x.getBuilder().getI32Type());
  Tensor exponent = with<arith::MaxSIOp>(exponentOf(bits), bias + encoding.leastExponent);
  Tensor coarse = powerOfTwo(exponent + (fractionBits - 3)) * 1.5;
  return (x + coarse) - coarse;
}

Fp8Scale scaleWith(Tensor exponent) {
  Tensor factor = powerOfTwo(exponent);
  return {factor, powerOfTwo(2 * bias - exponent)};
}

/// For elements whose largest magnitude is `most`. The exponent is rounded up where the fraction is
/// above that of the largest number. It stays that of a normal number, which makes zeros of an
/// all-zero block.
Fp8Scale scaleFor(Tensor most, Fp8Encoding encoding) {
  auto shortfall = static_cast<int64_t>(encoding.shortfall * (1 << fractionBits));
  Tensor bits = reinterpreted(most, most.getBuilder().getI32Type());
  return scaleWith(
      with<arith::MaxSIOp>(exponentOf(bits + (shortfall - 1)) + -encoding.mostExponent, 1));
}

Tensor largestOf(ArrayRef<Tensor> parts) {
  // One block of threads reduces a row, and should not be left alone with a longer one.
  constexpr int64_t longestRow = 32768, usualRow = 2048;
  Tensor all = concat(llvm::map_to_vector(parts, [](Tensor part) { return part.flattened(); }), 0);
  if (int64_t count = all.shape()[0], row = std::gcd(count, usualRow);
      count > longestRow && row > 1)
    all = all.reshape({count / row, row}).reduce(ReduceKind::Max, 1);
  return all.reduce(ReduceKind::Max, 0);
}

/// `x` is [matrices, rows, columns], and `block` the sizes of a block along each.
Tensor roundBlocks(Tensor x, const Shape &block, Fp8Encoding encoding) {
  for (int64_t dimension : {1, 2})
    if (int64_t size = x.shape()[dimension], left = size % block[dimension];
        left != 0 && left != size) {
      SmallVector<Tensor> parts = x.split(dimension, {size - left, left});
      for (Tensor &part : parts)
        part = roundBlocks(part, block, encoding);
      return concat(parts, dimension);
    }

  Shape cut, among, within;
  for (auto [size, side] : llvm::zip_equal(x.shape(), block)) {
    int64_t inner = std::min(size, side);
    for (auto [length, dimensions] : {std::pair(size / inner, &among), std::pair(inner, &within)})
      if (length > 1) {
        dimensions->push_back(std::ssize(cut));
        cut.push_back(length);
      }
  }
  Tensor blocks = x.reshape(cut);
  GraphBuilder &b = x.getBuilder();
  Fp8Scale scale =
      scaleFor(blocks.widened().apply<math::AbsFOp>().reduce(ReduceKind::Max, within), encoding);
  scale.factor = b(scale.factor).broadcast(cut, among);
  scale.inverse = b(scale.inverse).broadcast(cut, among);
  return roundUnder(blocks, scale, encoding).reshape(x.shape());
}

/// Where the input of `op` begins in `source`, if it is nothing but a run of that.
std::optional<int64_t> offsetIn(Value source, QuantizeOp op) {
  Value value = op.getInput();
  if (auto scaled = value.getDefiningOp<arith::MulFOp>(); scaled && !op.getScales())
    if (auto widening = scaled.getLhs().getDefiningOp<arith::ExtFOp>())
      value = widening.getIn();
  int64_t offset = 0;
  for (; value != source; value = value.getDefiningOp()->getOperand(0)) {
    auto split = value.getDefiningOp<SplitOp>();
    if (split && shapeOf(value).size() == 1)
      offset += split.getStart(cast<OpResult>(value).getResultNumber());
    else if (!value.getDefiningOp<ReshapeOp>())
      return std::nullopt;
  }
  return offset;
}

} // namespace

Fp8Scale scaleOfAll(ArrayRef<Tensor> parts, Fp8Encoding encoding) {
  auto rows = llvm::map_to_vector(parts, [](Tensor part) {
    return part.widened().apply<math::AbsFOp>().reduce(ReduceKind::Max, part.rank() - 1);
  });
  return scaleFor(largestOf(rows), encoding);
}

Fp8Scale largestScale(ArrayRef<Tensor> factors) {
  Tensor most = largestOf(factors);
  return scaleWith(exponentOf(reinterpreted(most, most.getBuilder().getI32Type())));
}

Tensor roundUnder(Tensor x, Fp8Scale scale, Fp8Encoding encoding) {
  GraphBuilder &b = x.getBuilder();
  return (nearest(x.widened() * b(scale.inverse), encoding) * b(scale.factor)).to(x.element());
}

Tensor roundInBlocks(Tensor x, int64_t matrices, int64_t rows, int64_t columns,
                     Fp8Encoding encoding) {
  Tensor stack = x.reshape({matrices, rowsOf(x.shape()) / matrices, columnsOf(x.shape())});
  return roundBlocks(stack, {1, rows, columns}, encoding).reshape(x.shape());
}

SmallVector<WeightQuantization> onlyQuantizationsOf(Value source) {
  SmallVector<WeightQuantization> found;
  llvm::SetVector<Value> reached;
  reached.insert(source);
  for (size_t next = 0; next < reached.size(); ++next)
    for (Operation *user : reached[next].getUsers()) {
      auto gemm = dyn_cast<MatmulOp>(user);
      if (auto op = dyn_cast<QuantizeOp>(user)) {
        std::optional<int64_t> offset = offsetIn(source, op);
        if (!offset)
          return {};
        found.push_back({op, *offset});
      } else if (isFree(user) || user->hasTrait<OpTrait::Elementwise>() || isa<ReduceOp>(user)) {
        reached.insert_range(user->getResults());
      } else if (!gemm || gemm.getScales().empty() || gemm.getScales()[1] != reached[next]) {
        return {};
      }
    }
  return found;
}

} // namespace lfc::passes
