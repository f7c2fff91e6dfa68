#include "dialects/graph/Fusion.h"
#include "dialects/graph/Graph.h"

#include <numeric>

using namespace mlir;

namespace lfc::graph {
namespace {

LogicalResult verifyDimensions(Operation *op, ArrayRef<int64_t> dimensions, ShapedType type) {
  int64_t previous = -1;
  for (int64_t dimension : dimensions) {
    if (dimension <= previous || dimension >= type.getRank())
      return op->emitOpError() << "needs increasing dimensions of " << type << ", but has ["
                               << dimensions << "]";
    previous = dimension;
  }
  return success();
}

LogicalResult verifyParts(Operation *op, ShapedType whole, ValueRange parts, int64_t dimension) {
  if (failed(verifyDimensions(op, dimension, whole)))
    return failure();
  int64_t total = 0;
  for (Value part : parts) {
    Shape shape(shapeOf(part));
    if (typeOf(part).getRank() == whole.getRank())
      total += std::exchange(shape[dimension], whole.getDimSize(dimension));
    if (ArrayRef(shape) != whole.getShape())
      return op->emitOpError() << "has " << part.getType() << " as a part of " << whole;
  }
  if (total != whole.getDimSize(dimension))
    return op->emitOpError() << "has parts that add up to " << total << ", but needs "
                             << whole.getDimSize(dimension);
  return success();
}

} // namespace

LogicalResult BoundaryOp::verify() {
  if (static_cast<int64_t>(getAxes().size()) != getType().getRank())
    return emitOpError() << "names " << getAxes().size() << " axes of " << getType();
  return success();
}

LogicalResult IotaOp::verify() { return verifyDimensions(*this, getDimension(), getType()); }

LogicalResult RandomOp::verify() {
  if (shapeOf(getState()) != ArrayRef(randomStateWords) || getType().getRank() == 0)
    return emitOpError() << "needs a state of " << randomStateWords
                         << " words and a result with rows";
  return success();
}

LogicalResult BroadcastOp::verify() {
  Shape sorted(getDimensions());
  llvm::sort(sorted);
  if (failed(verifyDimensions(*this, sorted, getType())))
    return failure();
  if (!sorted.empty() && llvm::is_contained(getDimensions().drop_back(), getType().getRank() - 1))
    return emitOpError() << "may make only its input's last dimension the last";
  auto kept = llvm::map_range(getDimensions(), [&](int64_t d) { return getType().getDimSize(d); });
  if (!llvm::equal(kept, shapeOf(getInput())))
    return emitOpError() << "cannot put " << getInput().getType() << " at [" << getDimensions()
                         << "] of " << getType();
  return success();
}

LogicalResult ReshapeOp::verify() {
  if (getInput().getType().getNumElements() != getType().getNumElements())
    return emitOpError() << "turns " << getInput().getType().getNumElements() << " elements into "
                         << getType().getNumElements();
  return success();
}

LogicalResult SplitOp::verify() {
  return verifyParts(*this, getInput().getType(), getParts(), getDimension());
}

int64_t SplitOp::getStart(unsigned part) {
  int64_t start = 0;
  for (Value earlier : getParts().take_front(part))
    start += shapeOf(earlier)[getDimension()];
  return start;
}

LogicalResult ConcatOp::verify() {
  return verifyParts(*this, getType(), getParts(), getDimension());
}

LogicalResult SliceOp::verify() {
  Shape left(shapeOf(getInput()));
  for (auto share : getShares().getAsRange<ShareAttr>()) {
    if (failed(verifyDimensions(*this, share.getDimension(), getInput().getType())))
      return failure();
    int64_t &size = left[share.getDimension()];
    if (share.getCount() < 1 || size % (share.getCount() * (share.getZigzag() ? 2 : 1)) != 0 ||
        share.getCoordinate() < 0 ||
        share.getCoordinate() >= getCoordinates().getType().getNumElements())
      return emitOpError() << "cannot take " << share << " of " << size << " elements at "
                           << getCoordinates().getType();
    size /= share.getCount();
  }
  if (ArrayRef(left) != getType().getShape())
    return emitOpError() << "leaves shape [" << left << "], but returns " << getType();
  return success();
}

int64_t SliceOp::getRunLength() {
  int64_t left = columnsOf(shapeOf(getInput())), run = left;
  for (auto share : getShares().getAsRange<ShareAttr>())
    if (share.getDimension() == getType().getRank() - 1) {
      left /= share.getCount();
      run = std::gcd(run, share.getZigzag() ? left / 2 : left);
    }
  return run;
}

LogicalResult ReduceOp::verify() {
  if (failed(verifyDimensions(*this, getDimensions(), getInput().getType())))
    return failure();
  Shape kept(shapeOf(getInput()));
  for (int64_t dimension : llvm::reverse(getDimensions()))
    kept.erase(kept.begin() + dimension);
  if (ArrayRef(kept) != getType().getShape())
    return emitOpError() << "leaves shape [" << kept << "], but returns " << getType();
  return success();
}

bool ReduceOp::isRowReduction() {
  return getDimensions() == ArrayRef<int64_t>(getInput().getType().getRank() - 1);
}

LogicalResult StripSumOp::verify() {
  ArrayRef<int64_t> input = shapeOf(getInput()), result = getType().getShape();
  int64_t rows = rowsOf(input);
  if (result.size() != 2 || result[0] == 0 || result[1] != columnsOf(input) ||
      llvm::divideCeilSigned(rows, llvm::divideCeilSigned(rows, result[0])) != result[0])
    return emitOpError() << "cannot cut " << getInput().getType() << " into the strips of "
                         << getType() << " with none empty";
  return success();
}

LogicalResult FusionOp::verifyRegions() {
  return verifyFusionBody(*this, getBody().front(), getInputs().getTypes(), getResultTypes());
}

} // namespace lfc::graph
