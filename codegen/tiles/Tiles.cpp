#include "codegen/tiles/Tiles.h"

#include "mlir/IR/TypeUtilities.h"

#include <numeric>

namespace lfc::codegen::tiles {

size_t RegisterTile::registerOf(Offset offset) const {
  const auto &registers = layout.registers;
  if (llvm::all_of(registers, [](Offset own) { return own.row == 0; }))
    offset.row = 0;
  if (llvm::all_of(registers, [](Offset own) { return own.column == 0; }))
    offset.column = 0;
  const Offset *found = llvm::find(registers, offset);
  assert(found != registers.end() && "the element is of another layout");
  return found - registers.begin();
}

RegisterTile RegisterTile::transposed() const {
  RegisterTile turned = *this;
  turned.layout = layout.transposed();
  return turned;
}

SharedTile SharedTile::transposed() const {
  SharedTile turned = *this;
  turned.isTransposed = !isTransposed;
  return turned;
}

SharedTile SharedTile::slice(Offset from, int64_t rowCount, int64_t columnCount) const {
  assert(from.row + rowCount <= rows() && from.column + columnCount <= columns());
  Offset size{rowCount, columnCount};
  SharedTile part = *this;
  part.first = first + (isTransposed ? from.transposed() : from);
  part.stored = isTransposed ? size.transposed() : size;
  return part;
}

GlobalTile GlobalTile::endingAt(Expr end) const {
  GlobalTile shorter = *this;
  shorter.rowEnd = end;
  return shorter;
}

GlobalTile GlobalTile::withRows(std::function<Row(const Element &)> row) const {
  GlobalTile gathered = *this;
  gathered.rowAt = std::move(row);
  return gathered;
}

int64_t GlobalTile::accessWidth() const {
  int64_t bytes = elementBytesOf(array);
  int64_t width = std::gcd(std::gcd(alignment, int64_t{16}) / bytes, type.getShape().back());
  llvm::SmallVector<int64_t> strides = stridesOf(type);
  for (int64_t stride : llvm::drop_end(strides))
    width = std::gcd(width, stride);
  return width;
}

int64_t elementBytesOf(mlir::Value array) {
  return mlir::getElementTypeOrSelf(array).getIntOrFloatBitWidth() / 8;
}

} // namespace lfc::codegen::tiles
