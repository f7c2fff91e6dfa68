#include "passes/optimizer/PackedWords.h"

#include <limits>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {
namespace {

constexpr uint32_t goldenFraction = 0x9E3779B9;

Tensor wordsLike(Tensor like, uint32_t bits) { return like.filled(static_cast<int32_t>(bits)); }

template <typename Op>
Tensor onBits(Tensor x, uint32_t literal) {
  Tensor other = wordsLike(x, literal);
  return x.getBuilder()(Op::create(x.getBuilder(), x, other));
}

Tensor reinterpreted(Tensor x) {
  GraphBuilder &b = x.getBuilder();
  Type other = x.element().isF32() ? Type(b.getI32Type()) : b.getF32Type();
  return b(arith::BitcastOp::create(b, typeOf(x).clone(other), x));
}

/// In units of the lowest bit, for a value that is to lose so many.
Tensor ditherFor(Tensor bits, Tensor dither, int droppedBits) {
  return onBits<arith::ShRUIOp>(dither.forEachRow(bits.shape()), 32 - droppedBits);
}

} // namespace

// The fractional parts of the golden ratio, and of the square roots of 2 and 3.
Dithers::Dithers(Tensor stepNumber)
    : ofMasters(onBits<arith::MulIOp>(stepNumber, goldenFraction)),
      ofSigned(onBits<arith::MulIOp>(stepNumber, 0xBB67AE85)),
      ofUnsigned(onBits<arith::MulIOp>(stepNumber, 0x6A09E667)) {}

Tensor Dithers::ofMoments(const PackedField &field, Tensor masters) const {
  Tensor leading = onBits<arith::ShRUIOp>(reinterpreted(masters), 18);
  return onBits<arith::MulIOp>(leading, goldenFraction) + (field.isSigned ? ofSigned : ofUnsigned);
}

Tensor decodeField(const PackedField &field, Tensor words) {
  Tensor code =
      onBits<arith::AndIOp>(onBits<arith::ShRUIOp>(words, field.lowestBit), field.greatestCode());
  Tensor size = onBits<arith::ShLIOp>(code + field.base(), field.droppedBits());
  Tensor bits = select(equal(code, code.filled(0)), code, size);
  return reinterpreted(field.isSigned ? bits + onBits<arith::AndIOp>(words, f32SignBit) : bits);
}

Tensor encodeField(const PackedField &field, Tensor values, Tensor dither) {
  GraphBuilder &b = values.getBuilder();
  Tensor bits = reinterpreted(values), size = onBits<arith::AndIOp>(bits, ~f32SignBit);
  dither = ditherFor(size, dither, field.droppedBits());
  Tensor code = onBits<arith::ShRUIOp>(size + dither, field.droppedBits()) + -field.base();
  Tensor least = field.isSigned ? size.filled(0) : onBits<arith::MinSIOp>(size, 1);
  code = onBits<arith::MinSIOp>(b(arith::MaxSIOp::create(b, code, least)), field.greatestCode());
  Tensor words = onBits<arith::ShLIOp>(code, field.lowestBit);
  return field.isSigned ? words + onBits<arith::AndIOp>(bits, f32SignBit) : words;
}

Tensor joinMasters(SplitMasters masters) {
  Tensor correction =
      onBits<arith::ShRSIOp>(onBits<arith::ShLIOp>(masters.words, 32 - correctionBits), 16);
  return reinterpreted(reinterpreted(masters.weights.widened()) + correction);
}

SplitMasters splitMasters(Tensor masters, Tensor dither) {
  // Some processors make a subnormal bf16 zero, which a negative correction would turn into a NaN.
  Tensor isTiny =
      less(masters.apply<math::AbsFOp>(), masters.filled(std::numeric_limits<float>::min()));
  Tensor bits = reinterpreted(select(isTiny, masters.filled(0), masters));
  bits = bits + (dither ? ditherFor(bits, dither, masterDroppedBits)
                        : wordsLike(bits, 1U << (masterDroppedBits - 1)));
  Tensor nearest = reinterpreted(onBits<arith::AndIOp>(bits + 0x8000, 0xFFFF0000));
  return {nearest.to(masters.getBuilder().getBF16Type()),
          onBits<arith::AndIOp>(onBits<arith::ShRUIOp>(bits, masterDroppedBits), correctionMask)};
}

} // namespace lfc::passes
