#include "dialects/graph/ReverseSweep.h"
#include "dialects/graph/Sharding.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// The op that `symbol` names, or null after an error.
template <typename Op>
Op resolve(Operation *user, SymbolTableCollection &symbols, FlatSymbolRefAttr symbol) {
  auto found = symbols.lookupNearestSymbolFrom<Op>(user, symbol);
  if (!found)
    user->emitOpError() << "refers to " << symbol << ", which is no " << Op::getOperationName();
  return found;
}

LogicalResult verifyParameterUse(Operation *user, SymbolTableCollection &symbols,
                                 FlatSymbolRefAttr symbol, Value value) {
  auto parameter = resolve<ParameterOp>(user, symbols, symbol);
  if (!parameter)
    return failure();
  if (parameter.getType().getShape() != shapeOf(value))
    return user->emitOpError() << "has " << value.getType() << ", but " << symbol << " is "
                               << parameter.getType();
  return success();
}

LogicalResult verifyStateUse(Operation *user, SymbolTableCollection &symbols,
                             FlatSymbolRefAttr symbol, int64_t offset, ShapedType type) {
  auto state = resolve<StateOp>(user, symbols, symbol);
  if (!state)
    return failure();
  if (type.getElementType() != state.getType().getElementType() ||
      offset + type.getNumElements() > state.getType().getNumElements())
    return user->emitOpError() << "reaches " << type << " at " << offset << ", but " << symbol
                               << " is " << state.getType();
  return success();
}

} // namespace

LogicalResult ParameterOp::verify() {
  if (static_cast<int64_t>(getAxes().size()) != getType().getRank())
    return emitOpError() << "names " << getAxes().size() << " axes of " << getType();
  int64_t end = 0;
  for (auto segment : getSegments().getAsRange<SegmentAttr>()) {
    if (segment.getOffset() < end)
      return emitOpError() << "has segment " << segment.getName() << " at " << segment.getOffset()
                           << ", inside the one before, which ends at " << end;
    end = segment.getOffset() + segment.getNumElements();
  }
  if (end > getType().getNumElements())
    return emitOpError() << "has segments that end at " << end << ", outside " << getType();
  return success();
}

LogicalResult ParameterOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (!getGroupAttr())
    return success();
  auto group = resolve<GroupOp>(*this, symbols, getGroupAttr());
  if (!group)
    return failure();
  if (getOffset() + getType().getNumElements() > group.getLength())
    return emitOpError() << "has " << getType() << " at " << getOffset() << ", outside the "
                         << group.getLength() << " elements of its group";
  return success();
}

LogicalResult GroupOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (getShards() == 0 || getLength() % getShards() != 0 || (getShards() > 1) != (getZero() > 0))
    return emitOpError() << "cannot cut " << getLength() << " elements into " << getShards()
                         << " shards at stage " << getZero();
  if (static_cast<bool>(getGradientsAttr()) == (optimizerOf(*this) == Optimizer::Frozen))
    return emitOpError() << "needs gradients unless it is frozen, and only then";
  if (static_cast<bool>(getScalesAttr()) != hasFourBits(storageKindOf(*this)))
    return emitOpError() << "needs scales if it is kept as NF4 or MXFP4, and only then";
  if (getPacked() && getOptimizerAttr() &&
      !llvm::all_equal(llvm::map_range(getOptimizerAttr(),
                                       [](NamedAttribute state) { return state.getValue(); })))
    return emitOpError() << "is packed, so its optimizer needs one state for all names";
  SmallVector<FlatSymbolRefAttr> names;
  (*this)->getAttrDictionary().walk([&](FlatSymbolRefAttr name) { names.push_back(name); });
  for (FlatSymbolRefAttr name : names) {
    auto state = resolve<StateOp>(*this, symbols, name);
    if (!state)
      return failure();
    bool whole = name == getGatheredAttr() || (name == getComputeAttr() && getZero() < 3);
    int64_t needed = whole ? getLength() : getShardLength();
    if (getScalesAttr() && name == getMastersAttr())
      needed /= nf4PerWord;
    if (name == getScalesAttr() ? needed % (nf4PerWord * state.getType().getNumElements()) != 0
                                : state.getType().getNumElements() != needed)
      return emitOpError() << "needs " << name << " to have " << needed << " elements, not "
                           << state.getType().getNumElements();
  }
  return success();
}

LogicalResult WeightOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyParameterUse(*this, symbols, getParameterAttr(), getResult());
}

LogicalResult AccumulateOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyParameterUse(*this, symbols, getParameterAttr(), getValue());
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyStateUse(*this, symbols, getStateAttr(), getOffset(), getType());
}

LogicalResult WriteOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyStateUse(*this, symbols, getStateAttr(), getOffset(), getValue().getType());
}

LogicalResult InputOp::verify() {
  bool random = getName() == "random";
  if (random != getStream().has_value() || random != getSite().has_value())
    return emitOpError() << "needs a stream and a site if it is random, and only then";
  if (ExtentAttr extent = getExtentAttr();
      getName() == "extent" ? !extent
                            : extent && getType().getNumElements() % extent.getSize() != 0)
    return emitOpError() << "needs an extent that it is the size of, or that it can follow";
  if (getAxes() && static_cast<int64_t>(getAxes()->size()) != getType().getRank())
    return emitOpError() << "names " << getAxes()->size() << " axes of " << getType();
  return success();
}

void MinimizeOp::differentiate(ReverseSweep &sweep) {
  sweep.add(getValue(), [&] { return sweep.builder(getValue()).filled(1); });
}

/// The host gives each replica its own sequences, and all of any other dimension.
void InputOp::populateShardingRule(ShardingRule &rule) {
  rule.results = {rule.wholly(*this)};
  if (getAxes())
    for (auto [name, factor] :
         llvm::zip_equal(getAxes()->getAsValueRange<StringAttr>(), rule.factors))
      if (name == "batch")
        factor.fixed = rule.mesh.axesFor(name);
}

void TableOp::populateShardingRule(ShardingRule &rule) { rule.results = {rule.wholly(*this)}; }

} // namespace lfc::graph
