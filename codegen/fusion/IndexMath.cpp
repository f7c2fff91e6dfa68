#include "codegen/fusion/IndexMath.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace lfc::codegen {

Value IndexMath::constant(int64_t value) const {
  return arith::ConstantOp::create(b, b.getIntegerAttr(type, value));
}

Value IndexMath::from(Value value) const {
  if (value.getType() == type)
    return value;
  if (value.getType().isIndex())
    return arith::IndexCastUIOp::create(b, type, value);
  if (value.getType().getIntOrFloatBitWidth() < type.getWidth())
    return arith::ExtUIOp::create(b, type, value);
  return arith::TruncIOp::create(b, type, value);
}

Value IndexMath::address(Value value) const {
  return arith::IndexCastUIOp::create(b, b.getIndexType(), value);
}

Value IndexMath::add(Value a, Value c) const { return b.createOrFold<arith::AddIOp>(a, c); }

Value IndexMath::multiply(Value a, int64_t c) const {
  return b.createOrFold<arith::MulIOp>(a, constant(c));
}

Value IndexMath::divide(Value a, int64_t c) const {
  return b.createOrFold<arith::DivUIOp>(a, constant(c));
}

Value IndexMath::remainder(Value a, int64_t c) const {
  return b.createOrFold<arith::RemUIOp>(a, constant(c));
}

Value IndexMath::atMost(Value a, int64_t c) const {
  return arith::MinUIOp::create(b, a, constant(c));
}

Value IndexMath::isBelow(Value a, int64_t c) const {
  return arith::CmpIOp::create(b, arith::CmpIPredicate::ult, a, constant(c));
}

Coordinates IndexMath::delinearize(Value flat, ArrayRef<int64_t> shape) const {
  Coordinates coordinates(shape.size());
  for (size_t d = shape.size(); d-- > 1;) {
    coordinates[d] = remainder(flat, shape[d]);
    flat = divide(flat, shape[d]);
  }
  if (!shape.empty())
    coordinates[0] = flat;
  return coordinates;
}

Value IndexMath::join(Value outer, int64_t size, Value inner) const {
  auto quotient = outer.getDefiningOp<arith::DivUIOp>();
  auto rest = inner.getDefiningOp<arith::RemUIOp>();
  if (quotient && rest && quotient.getLhs() == rest.getLhs() &&
      getConstantIntValue(quotient.getRhs()) == size && getConstantIntValue(rest.getRhs()) == size)
    return rest.getLhs();
  return add(multiply(outer, size), inner);
}

Value IndexMath::linearize(ArrayRef<Value> coordinates, ArrayRef<int64_t> shape,
                           ArrayRef<int64_t> strides) const {
  Value total = constant(0), run = total; // `run` spans dimensions with no gap between them
  for (size_t d = 0; d < shape.size(); ++d) {
    run = join(run, shape[d], coordinates[d]);
    if (d + 1 == shape.size() || strides[d] != strides[d + 1] * shape[d + 1])
      total = add(multiply(std::exchange(run, constant(0)), strides[d]), total);
  }
  return total;
}

Value IndexMath::linearize(ArrayRef<Value> coordinates, ArrayRef<int64_t> shape) const {
  return linearize(coordinates, shape, computeStrides(shape));
}

} // namespace lfc::codegen
