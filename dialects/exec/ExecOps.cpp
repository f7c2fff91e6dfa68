#include "dialects/exec/Exec.h"
#include "dialects/graph/Fusion.h"

#include "mlir/IR/Builders.h"

#include "dialects/exec/ExecDialect.cpp.inc"
#include "dialects/exec/ExecEnums.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/exec/ExecOps.cpp.inc"

using namespace mlir;

namespace lfc::exec {
namespace {

SmallVector<Type> typesIn(ArrayAttr types) {
  return llvm::to_vector(types.getAsValueRange<TypeAttr>());
}

LogicalResult verifyReach(Operation *user, SymbolTableCollection &symbols, Attribute name,
                          int64_t bytes) {
  auto symbol = dyn_cast<FlatSymbolRefAttr>(name);
  auto buffer = symbol ? symbols.lookupNearestSymbolFrom<BufferOp>(user, symbol) : nullptr;
  if (!buffer || buffer.getBytes() < bytes)
    return user->emitOpError() << "needs " << name << " to be a buffer of at least " << bytes
                               << " bytes";
  return success();
}

LogicalResult verifyDense(Operation *command) {
  for (Type type : command->getOperandTypes())
    if (!cast<MemRefType>(type).getLayout().isIdentity())
      return command->emitOpError() << "needs dense views, but has " << type;
  return success();
}

} // namespace

void ExecDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dialects/exec/ExecOps.cpp.inc"
      >();
}

int64_t spanOf(MemRefType view) {
  if (view.getLayout().isIdentity()) // whose strides MLIR finds by simplifying affine maps
    return view.getNumElements();
  int64_t span = 1;
  for (auto [size, stride] : llvm::zip_equal(view.getShape(), view.getStridesAndOffset().first))
    span += (size - 1) * stride;
  return span;
}

bool isCommand(Operation *op) {
  return isa<LaunchOp, GemmOp, AttentionOp, AttentionGradOp, ScanOp, ScanGradOp, ScatterAddOp,
             DispatchOp, ScatterOp, GroupedGemmOp, StartOp, CopyOp, WaitOp, RepeatOp,
             ReplaceableOp>(op);
}

int64_t BufferOp::getStride() { return llvm::alignTo(getBytes(), arenaAlignment); }

LogicalResult BucketOp::verifySymbolUses(SymbolTableCollection &symbols) {
  int64_t bytes = getLength() / std::max<int64_t>(1, getShards()) * 4;
  for (NamedAttribute state : getOptimizer())
    if (failed(verifyReach(*this, symbols, state.getValue(), bytes)))
      return failure();
  int64_t perWord = getScales() ? graph::nf4PerWord : getNarrow() ? 2 : 1;
  return verifyReach(*this, symbols, getMastersAttr(), bytes / perWord);
}

LogicalResult ParameterOp::verifySymbolUses(SymbolTableCollection &symbols) {
  int64_t end = getSegment().getOffset() + getSegment().getNumElements();
  auto bucket = symbols.lookupNearestSymbolFrom<BucketOp>(*this, getBucketAttr());
  if (!bucket || bucket.getLength() < end)
    return emitOpError() << "needs " << getBucketAttr() << " to be a bucket of at least " << end
                         << " elements";
  return success();
}

LogicalResult TransferOp::verify() {
  if (getChannel().getMembers() != 2 || getChannel().getRanks().size() != 2 ||
      getSender() == getReceiver())
    return emitOpError() << "needs a channel between two pipeline ranks";
  return success();
}

LogicalResult StepOp::verifySymbolUses(SymbolTableCollection &symbols) {
  Operation *subject = symbols.lookupNearestSymbolFrom(*this, getSubjectAttr());
  if (getAction() == Action::Run)
    return isa_and_present<func::FuncOp>(subject)
               ? success()
               : emitOpError() << "refers to " << getSubjectAttr() << ", which is no task";
  auto transfer = dyn_cast_if_present<TransferOp>(subject);
  int64_t rank = getParentOp().getRank();
  if (!transfer || !llvm::is_contained(transfer.getChannel().getRanks(), rank))
    return emitOpError() << "refers to " << getSubjectAttr() << ", which is no transfer of rank "
                         << rank;
  return success();
}

LogicalResult KernelOp::verifyRegions() {
  SmallVector<Type> inputs = typesIn(getInputs()), outputs = typesIn(getOutputs());
  if (!llvm::all_of(llvm::concat<Type>(inputs, outputs), llvm::IsaPred<MemRefType>) ||
      getOverwrites().size() != outputs.size() || getAlignment() == 0)
    return emitOpError() << "needs memref types, an `overwrites` entry for each output, and an "
                         << "alignment";
  if (failed(graph::verifyFusionBody(*this, getBody().front(), inputs, outputs)))
    return failure();
  graph::FusionAnalysis fusion(getBody().front());
  for (auto [output, input] : llvm::enumerate(getOverwrites()))
    if (input >= 0 && (input >= static_cast<int64_t>(inputs.size()) ||
                       inputs[input] != outputs[output] || !fusion.mayOverwrite(input, output)))
      return emitOpError() << "cannot store output " << output << " over input " << input;
  return success();
}

LogicalResult AddressOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyReach(*this, symbols, getBufferAttr(), getType().getNumElements());
}

LogicalResult ViewOp::verify() {
  if (!getType().isStrided() || !getType().isLastDimUnitStride())
    return emitOpError() << "needs a last stride of 1, but has " << getType();
  int64_t element = graph::elementBytes(getType());
  int64_t end = getOffset() + spanOf(getType()) * element;
  if (getOffset() % element != 0 || end > getBase().getType().getNumElements())
    return emitOpError() << "covers bytes " << getOffset() << " to " << end << " of "
                         << getBase().getType() << ", which is misaligned or outside it";
  return success();
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel = symbols.lookupNearestSymbolFrom<KernelOp>(*this, getKernelAttr());
  if (!kernel || !llvm::equal(typesIn(kernel.getInputs()), getInputs().getTypes()) ||
      !llvm::equal(typesIn(kernel.getOutputs()), getOutputs().getTypes()))
    return emitOpError() << "needs " << getKernelAttr() << " to be a kernel of its operands' types";
  for (auto [output, input] : llvm::zip_equal(getOutputs(), kernel.getOverwrites()))
    if (input >= 0 && getInputs()[input] != output)
      return emitOpError() << "must pass input " << input << " as the output that overwrites it";
  for (Value operand : getOperands()) {
    auto view = operand.getDefiningOp<ViewOp>();
    if (!view || (view.getType().getRank() > 0 &&
                  view.getOffset() / graph::elementBytes(view.getType()) % kernel.getAlignment()))
      return emitOpError() << "needs views aligned to " << kernel.getAlignment() << " elements";
  }
  return success();
}

LogicalResult GemmOp::verify() {
  if (failed(graph::verifyScales(*this, getA(), getB(), getScales(),
                                 getScaling().value_or(graph::Scaling::Tensor), false,
                                 !getTransposeA() && getTransposeB())))
    return failure();
  if (getC().getType().getRank() == 3 && !getBias() && !getAccumulate())
    return graph::verifyBatchMatmul(*this, getA(), getTransposeA(), getB(), getTransposeB(),
                                    getAddend(), getC(), getSymmetric());
  if (getSymmetric())
    return emitOpError() << "may be symmetric only for a batch of matmuls";
  if (getAddend() || getScale() || getAddendScale())
    return emitOpError() << "may have scales and an addend only for a batch of matmuls";
  if (!llvm::all_of(ValueRange{getA(), getB(), getC()},
                    [](Value view) { return graph::typeOf(view).getRank() == 2; }))
    return emitOpError() << "needs matrices";
  return graph::verifyMatmul(*this, getA(), getTransposeA(), getB(), getTransposeB(), getBias(),
                             getC());
}

LogicalResult AttentionOp::verify() { return graph::verifyAttention(*this); }

LogicalResult AttentionGradOp::verify() {
  if (failed(graph::verifyAttention(*this)))
    return failure();
  return graph::verifyAttention(*this, getDQuery(), getDKey(), getDValue(), getDOutput(), getLse(),
                                getRandom(), getOrigin(), getSpans(), getSettings());
}

LogicalResult ScanOp::verify() {
  return success(succeeded(graph::verifyScan(*this, graph::ScanOperands::of(*this))) &&
                 succeeded(graph::verifyLikeOperands(*this, getValue(), getOutput())));
}

LogicalResult ScanGradOp::verify() {
  SmallVector<Value> operands = {getValue(), getQuery(), getKey(), getValue(), getLogDecay()};
  SmallVector<Value> gradients = {getDOutput(), getDQuery(), getDKey(), getDValue(),
                                  getDLogDecay()};
  llvm::append_range(operands, getScales());
  llvm::append_range(gradients, getDScales());
  return success(succeeded(graph::verifyScan(*this, graph::ScanOperands::of(*this))) &&
                 succeeded(graph::verifyLikeOperands(*this, operands, gradients)));
}

LogicalResult ScatterAddOp::verify() {
  return success(succeeded(verifyDense(*this)) &&
                 succeeded(graph::verifyLookUp(*this, getTable(), getIds(), getRows())));
}

LogicalResult ScatterOp::verify() {
  return success(succeeded(verifyDense(*this)) &&
                 succeeded(graph::verifyLookUp(*this, getTable(), getIds(), getRows())));
}

LogicalResult DispatchOp::verify() {
  return success(succeeded(verifyDense(*this)) &&
                 succeeded(graph::verifyDispatch(*this, getIds(), getOperands().drop_front())));
}

LogicalResult GroupedGemmOp::verify() {
  return success(succeeded(verifyDense(*this)) &&
                 succeeded(graph::verifyScales(*this, getA(), getB(), getScales(),
                                               graph::Scaling::Squares, true, getTransposeB())) &&
                 succeeded(graph::verifyGroupedMatmul(*this, getA(), getB(), getOffsets(), getC(),
                                                      getTransposeB(), getSumsRows())));
}

LogicalResult ReplaceableOp::verifyRegions() {
  if (getBody()->empty() || !llvm::all_of(*getBody(), [](Operation &op) {
        return isa<LaunchOp, GemmOp, GroupedGemmOp, ScatterOp, ScatterAddOp>(op) &&
               replacementOf(&op) == Replacement::None;
      }))
    return emitOpError() << "needs launches, matmuls or scatters that have no replacement of "
                         << "their own, and nothing else";
  return success();
}

LogicalResult StartOp::verify() {
  MemRefType source = getSource().getType(), target = getTarget().getType();
  for (MemRefType type : {source, target})
    if (type.getRank() != 2 || !type.getLayout().isIdentity() ||
        type.getElementType() != source.getElementType())
      return emitOpError() << "needs dense matrices of one element type, but has " << type;
  if (!getToken().hasOneUse())
    return emitOpError() << "needs exactly one wait";
  if (getRoutes())
    return dist::verifyExchange(*this, getKind(), getChannel(), getSource(), getTarget(),
                                getRoutes());
  if (dist::isRouted(getKind()))
    return emitOpError() << "needs routes";
  if (getOwnership() || dist::isHandover(getKind()))
    return dist::verifyHandover(*this, getKind(), getChannel(), getSource(), getTarget(),
                                getOwnershipAttr());
  return dist::verifyCollective(*this, getKind(), getChannel(), getSources(), source.getShape(),
                                target.getShape(), 1, 1);
}

LogicalResult CopyOp::verify() {
  if (!getToken().hasOneUse() || isa<RepeatOp>((*this)->getParentOp()) ||
      !getSource().getDefiningOp<ViewOp>() || !getTarget().getDefiningOp<ViewOp>())
    return emitOpError() << "needs two views and exactly one wait, and cannot be repeated";
  return success();
}

LogicalResult WaitOp::verify() {
  if (!isa_and_present<StartOp, CopyOp>(getAwaited()) ||
      getAwaited()->getBlock() != (*this)->getBlock())
    return emitOpError() << "needs the token of an exec.start or an exec.copy beside it";
  return success();
}

LogicalResult RepeatOp::verifyRegions() {
  auto starts = getOps<StartOp>();
  if (starts.empty() ||
      llvm::any_of(starts, [&](StartOp start) { return start.getRoutes() != getRoutes(); }) ||
      !getOps<RepeatOp>().empty())
    return emitOpError() << "needs exchanges by its own routes, and no other collective or repeat";
  return success();
}

graph::Cost GemmOp::getCost() { return graph::matmulCost(getA(), getC()); }
graph::Cost GroupedGemmOp::getCost() { return graph::matmulCost(getA(), getC(), getMeanRows()); }

graph::Cost ScanOp::getCost() { return graph::scanCost(graph::ScanOperands::of(*this)); }
graph::Cost ScanGradOp::getCost() { return graph::scanGradCost(graph::ScanOperands::of(*this)); }

graph::Cost AttentionOp::getCost() {
  return graph::attentionCost(getQuery(), getKey(), getOutput(), getSettings());
}

graph::Cost AttentionGradOp::getCost() {
  return graph::attentionGradCost(
      graph::attentionCost(getQuery(), getKey(), getOutput(), getSettings()));
}

} // namespace lfc::exec
