#include "codegen/Philox.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

/// `element`, or a vector of it as wide as `model`.
Type shapedLike(Value model, Type element) {
  auto vector = dyn_cast<VectorType>(model.getType());
  return vector ? vector.clone(element) : element;
}

Value constant(OpBuilder &builder, Location location, Type type, TypedAttr value) {
  if (auto vector = dyn_cast<VectorType>(type))
    value = DenseElementsAttr::get(vector, value);
  return arith::ConstantOp::create(builder, location, value);
}

} // namespace

std::array<Value, 4> emitPhilox(OpBuilder &builder, Location location, std::array<Value, 4> counter,
                                std::array<Value, 2> key) {
  constexpr std::array<uint32_t, 2> multipliers = {0xD2511F53, 0xCD9E8D57};
  constexpr std::array<uint32_t, 2> keySteps = {0x9E3779B9, 0xBB67AE85};
  Type word = counter[0].getType();
  auto literal = [&](Type type, uint32_t value) {
    return constant(builder, location, type,
                    builder.getI32IntegerAttr(static_cast<int32_t>(value)));
  };
  auto mix = [&](Value high, Value other, Value keyWord) -> Value {
    if (isa<VectorType>(word))
      keyWord = vector::BroadcastOp::create(builder, location, word, keyWord);
    Value mixed = arith::XOrIOp::create(builder, location, high, other);
    return arith::XOrIOp::create(builder, location, mixed, keyWord);
  };
  for (int round = 0; round < 10; ++round) {
    auto p = arith::MulUIExtendedOp::create(builder, location, counter[0],
                                            literal(word, multipliers[0]));
    auto q = arith::MulUIExtendedOp::create(builder, location, counter[2],
                                            literal(word, multipliers[1]));
    counter = {mix(q.getHigh(), counter[1], key[0]), q.getLow(),
               mix(p.getHigh(), counter[3], key[1]), p.getLow()};
    for (int half : {0, 1})
      key[half] = arith::AddIOp::create(builder, location, key[half],
                                        literal(builder.getI32Type(), keySteps[half]));
  }
  return counter;
}

Value emitUniform(OpBuilder &builder, Location location, Value word) {
  Type real = shapedLike(word, builder.getF32Type());
  Value shift = constant(builder, location, word.getType(), builder.getI32IntegerAttr(8));
  Value top = arith::ShRUIOp::create(builder, location, word, shift);
  Value scale = constant(builder, location, real, builder.getF32FloatAttr(0x1p-24F));
  return arith::MulFOp::create(builder, location,
                               arith::SIToFPOp::create(builder, location, real, top), scale);
}

} // namespace lfc::codegen
