#include "codegen/Philox.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace lfc::codegen {

std::array<Value, 4> emitPhilox(OpBuilder &builder, Location location, std::array<Value, 4> counter,
                                std::array<Value, 2> key) {
  constexpr std::array<uint32_t, 2> multipliers = {0xD2511F53, 0xCD9E8D57};
  constexpr std::array<uint32_t, 2> keySteps = {0x9E3779B9, 0xBB67AE85};
  Type word = counter[0].getType();
  auto literal = [&](Type type, uint32_t value) {
    return createScalarOrSplatConstant(builder, location, type, APInt(32, value));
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
  Type real = builder.getF32Type();
  if (auto vector = dyn_cast<VectorType>(word.getType()))
    real = vector.clone(real);
  Value shift = createScalarOrSplatConstant(builder, location, word.getType(), 8);
  Value top = arith::ShRUIOp::create(builder, location, word, shift);
  Value scale = createScalarOrSplatConstant(builder, location, real, APFloat(0x1p-24F));
  return arith::MulFOp::create(builder, location,
                               arith::SIToFPOp::create(builder, location, real, top), scale);
}

} // namespace lfc::codegen
