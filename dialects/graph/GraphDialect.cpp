#include "dialects/graph/Model.h"
#include "dialects/graph/Sharding.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#include "dialects/graph/GraphDialect.cpp.inc"
#include "dialects/graph/GraphEnums.cpp.inc"
#include "dialects/graph/Rules.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/graph/GraphAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/graph/GraphOps.cpp.inc"

using namespace mlir;

namespace lfc::graph {
namespace {

constexpr StringLiteral layerKey = "graph.layer";
constexpr StringLiteral phaseKey = "graph.phase";
constexpr StringLiteral extentKey = "graph.extent";
constexpr std::array<StringLiteral, 4> phaseNames = {"forward", "recompute", "input_gradient",
                                                     "weight_gradient"};

} // namespace

void GraphDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/graph/GraphAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialects/graph/GraphOps.cpp.inc"
      >();
  attachUpstreamRules(getContext());
}

LogicalResult GraphDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  if (attribute.getName() == modelKey)
    return verifyModelFacts(op, attribute.getValue());
  if ((attribute.getName() == layerKey || attribute.getName() == rewindLimitKey) &&
      isa<IntegerAttr>(attribute.getValue()))
    return success();
  if ((attribute.getName() == extentKey && isa<ExtentAttr>(attribute.getValue())) ||
      (attribute.getName() == batchKey && isa<BatchAttr>(attribute.getValue())))
    return success();
  auto name = dyn_cast<StringAttr>(attribute.getValue());
  if (attribute.getName() == phaseKey && name && llvm::is_contained(phaseNames, name.getValue()))
    return success();
  return op->emitOpError() << "has " << attribute.getName() << " = " << attribute.getValue()
                           << ", which is no layer's number, phase, extent or batch";
}

ExtentAttr extentOf(Operation *op) { return op->getAttrOfType<ExtentAttr>(extentKey); }

void setExtent(Operation *op, ExtentAttr extent) {
  if (extent)
    op->setDiscardableAttr(extentKey, extent);
  else
    op->removeDiscardableAttr(extentKey);
}

bool covers(ExtentAttr outer, ExtentAttr inner) {
  return outer && inner && outer.getName() == inner.getName() &&
         outer.getUnit() % inner.getUnit() == 0 &&
         outer.getFirst() * outer.getUnit() == inner.getFirst() * inner.getUnit() &&
         outer.getSize() * outer.getUnit() == inner.getSize() * inner.getUnit();
}

LogicalResult ExtentAttr::verify(function_ref<InFlightDiagnostic()> emitError, StringAttr /*name*/,
                                 int64_t size, int64_t unit, int64_t first, bool /*second*/) {
  if (size < 1 || unit < 1 || first < 0)
    return emitError() << "an extent needs a size and a unit above 0, and no negative start";
  return success();
}

Phase phaseOf(Operation *op) {
  auto name = op->getAttrOfType<StringAttr>(phaseKey);
  if (!name)
    return Phase::Forward;
  return static_cast<Phase>(llvm::find(phaseNames, name.getValue()) - phaseNames.begin());
}

void setPhase(Operation *op, Phase phase) {
  if (phase == Phase::Forward)
    op->removeDiscardableAttr(phaseKey);
  else
    op->setDiscardableAttr(
        phaseKey, StringAttr::get(op->getContext(), phaseNames[static_cast<size_t>(phase)]));
}

std::optional<int64_t> layerOf(Operation *op) {
  if (auto layer = op->getAttrOfType<IntegerAttr>(layerKey))
    return layer.getInt();
  return std::nullopt;
}

void setLayer(Operation *op, std::optional<int64_t> layer) {
  if (layer)
    op->setDiscardableAttr(layerKey, Builder(op->getContext()).getI64IntegerAttr(*layer));
  else
    op->removeDiscardableAttr(layerKey);
}

bool isCheckpointed(Operation *op, Checkpointing mode, Checkpointing least) {
  return mode >= least && layerOf(op);
}

bool isModelTensor(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.hasStaticShape() && tensor.getNumElements() > 0 &&
         (tensor.getElementType().isF32() || tensor.getElementType().isSignlessInteger(32) ||
          tensor.getElementType().isSignlessInteger(1));
}

OpOperand *initOf(Value result) {
  auto call = result.getDefiningOp<LibraryCall>();
  if (!call || call.getOverwritten().empty())
    return nullptr;
  return &call.getOverwritten()[cast<OpResult>(result).getResultNumber()];
}

bool isInit(OpOperand &operand) {
  auto call = dyn_cast<LibraryCall>(operand.getOwner());
  return call && llvm::is_contained(llvm::make_pointer_range(call.getOverwritten()), &operand);
}

Shape otherDimensions(ArrayRef<int64_t> dimensions, int64_t rank) {
  return llvm::filter_to_vector<4>(llvm::seq(rank),
                                   [&](int64_t d) { return !llvm::is_contained(dimensions, d); });
}

int64_t SegmentAttr::getNumElements() const {
  Shape local(getShape().asArrayRef());
  for (CutAttr cut : getCutList())
    local[cut.getDimension()] = llvm::sum_of(cut.getBlocks().asArrayRef());
  return ShapedType::getNumElements(local);
}

SmallVector<CutAttr> SegmentAttr::getCutList() const {
  return getCuts() ? llvm::to_vector(getCuts().getAsRange<CutAttr>()) : SmallVector<CutAttr>();
}

SegmentAttr SegmentAttr::withOffset(int64_t offset) const {
  return get(getContext(), getName(), getShape(), offset, getMean(), getDeviation(), getZeroRow(),
             getAliases(), getCuts(), getMatrices(), getDraw());
}

SegmentAttr SegmentAttr::withCuts(ArrayAttr cuts) const {
  return get(getContext(), getName(), getShape(), getOffset(), getMean(), getDeviation(),
             getZeroRow(), getAliases(), cuts, getMatrices(), getDraw());
}

CutAttr SegmentAttr::getExpertCut() const {
  SmallVector<CutAttr> cuts = getCutList();
  return getMatrices() && !cuts.empty() && cuts[0].getDimension() == 0 ? cuts[0] : nullptr;
}

SmallVector<SegmentAttr, 1> SegmentAttr::getNamedTensors() const {
  if (!getMatrices())
    return {*this};
  Builder builder(getContext());
  ArrayRef<int64_t> shape = getShape();
  int64_t held = std::ssize(getMatrices());
  SmallVector<Attribute> cuts;
  for (CutAttr cut : getCutList()) {
    if (cut == getExpertCut())
      held = held / shape[0] * cut.getBlocks()[0];
    else
      cuts.push_back(CutAttr::get(getContext(), cut.getDimension() + 2 - std::ssize(shape),
                                  cut.getAxes(), cut.getRuns(), cut.getBlocks()));
  }
  int64_t stride = getNumElements() / held;
  SmallVector<SegmentAttr, 1> tensors;
  for (auto name : getMatrices().getAsRange<StringAttr>())
    tensors.push_back(get(getContext(), name, builder.getDenseI64ArrayAttr(shape.take_back(2)),
                          getOffset() + std::ssize(tensors) % held * stride, getMean(),
                          getDeviation(), -1, nullptr, builder.getArrayAttr(cuts), nullptr,
                          getDraw()));
  return tensors;
}

LogicalResult DrawAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                               Distribution distribution, DenseF32ArrayAttr bounds) {
  int64_t needed = distribution == Distribution::LogCounts ? 0
                   : distribution == Distribution::Indices ? 1
                   : distribution == Distribution::Steps   ? 3
                                                           : 2;
  if (bounds.size() != needed)
    return emitError() << stringifyDistribution(distribution) << " needs " << needed
                       << " bounds, but has " << bounds.size();
  return success();
}

LogicalResult AttentionAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                    FloatAttr /*scale*/, bool causal, int64_t window,
                                    FloatAttr dropout, int64_t wholeHeads, int64_t wholeLength,
                                    FloatAttr softcap, bool /*alibi*/, int64_t /*longest*/,
                                    int64_t chunk, bool /*gaps*/, bool /*sharesLse*/) {
  if (softcap && softcap.getValueAsDouble() <= 0)
    return emitError() << "a softcap must be above 0, but is " << softcap;
  if (window < 0 || (window > 0 && !causal))
    return emitError() << "a window must be positive and causal, but is " << window;
  if (chunk < 0 || (chunk > 0 && !causal))
    return emitError() << "a chunk must be positive and causal, but is " << chunk;
  if (dropout && (dropout.getValueAsDouble() <= 0 || dropout.getValueAsDouble() >= 1))
    return emitError() << "dropout must lie between 0 and 1, but is " << dropout;
  if (wholeHeads < 0 || wholeLength < 0 || (wholeHeads > 0) != (wholeLength > 0))
    return emitError() << "whole_heads and whole_length must both be positive, or both absent";
  return success();
}

} // namespace lfc::graph
