#include "dialects/graph/Model.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_VERIFYMODEL
#include "passes/Passes.h.inc"

namespace {

// What a trainer supplies and reads. docs/formats.md says what each name means.

/// i32, of the shape of `tokens`.
constexpr auto tokenInputs = std::to_array<StringRef>(
    {"tokens", "targets", "next_targets", "positions", "sequence_lengths", "numbers",
     "token_targets", "counted_targets", "target_tokens", "token_cells"});
/// f32 scalars. The first two may divide a metric.
constexpr auto countInputs =
    std::to_array<StringRef>({"target_count", "row_count", "micro_batch_count"});
/// The runtime checks their types as it binds them.
constexpr auto otherInputs = std::to_array<StringRef>(
    {"random", "extent", "spans", "lengths", "bounds", "pair_numbers", "cell_tokens",
     "grid_positions", "patches", "patch_places", "patch_spans", "reference_margins"});
constexpr auto randomStreams = std::to_array<StringRef>({"attention_dropout", "hidden_dropout"});
/// The outputs that are no metrics.
constexpr auto plainOutputs = std::to_array<StringRef>({"margins", "length_threshold"});

constexpr int64_t mostModelLayers = 1 << 12;

LogicalResult verifyName(Operation *op, StringRef what, StringRef name, ArrayRef<StringRef> known) {
  if (llvm::is_contained(known, name))
    return success();
  return op->emitOpError() << "has the " << what << " \"" << name
                           << "\", but it must be one of: " << llvm::join(known, ", ");
}

/// The precision is the recipe's to choose, so a model has no narrower floats.
LogicalResult verifyModelType(Operation *op, Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  Type element = tensor ? tensor.getElementType() : nullptr;
  if (tensor && !tensor.getEncoding() &&
      llvm::all_of(tensor.getShape(), [](int64_t size) { return size > 0 && size <= INT32_MAX; }) &&
      (element.isF32() || element.isSignlessInteger(32) || element.isSignlessInteger(1)))
    return success();
  return op->emitOpError() << "has " << type
                           << ", but needs a tensor of f32, i32 or i1 with static sizes above 0";
}

bool isListOfNames(ArrayAttr list) {
  return !list || (!list.empty() && llvm::all_of(list, llvm::IsaPred<StringAttr>));
}

LogicalResult verifyParameter(ParameterOp op, int64_t vocabulary) {
  ShapedType type = op.getType();
  if (failed(verifyModelType(op, type)))
    return failure();
  if (op.getGroupAttr() || op.getSummedAttr() || op.getTrainingAttr())
    return op.emitOpError() << "says how it is trained or stored, but the recipe does that, with "
                               "`optimizer.groups` and `lora`; start from --emit=model";
  auto segment = op.getSegments().size() == 1 ? cast<SegmentAttr>(op.getSegments()[0]) : nullptr;
  // A checkpoint may have a correction bias as a matrix of one row.
  if (!segment || segment.getName() != op.getSymName() || segment.getCuts() ||
      type.getRank() == 0 || segment.getNumElements() != type.getNumElements() ||
      (type.getRank() > 1 && segment.getShape().asArrayRef() != type.getShape()))
    return op.emitOpError() << "needs a dimension, and one segment with its own name and shape";
  ArrayAttr matrices = segment.getMatrices();
  if (!isListOfNames(segment.getAliases()) || !isListOfNames(matrices) ||
      (matrices && (type.getRank() < 3 ||
                    std::ssize(matrices) != rowsBefore(type.getShape(), type.getRank() - 2))))
    return op.emitOpError() << "needs strings for aliases, and one for each of its matrices";
  if (cast<StringAttr>(op.getAxes()[0]) == "vocabulary" && type.getDimSize(0) < vocabulary)
    return op.emitOpError() << "has " << type.getDimSize(0) << " entries, but " << modelKey
                            << " has a vocabulary of " << vocabulary;
  return success();
}

struct VerifyModel : impl::VerifyModelBase<VerifyModel> {
  void runOnOperation() override {
    if (failed(verifyModule(getOperation())))
      signalPassFailure();
  }

private:
  LogicalResult verifyModule(ModuleOp module) {
    if (!module->hasAttr(modelKey) || module->getDiscardableAttrDictionary().size() > 1)
      return module.emitOpError() << "needs the attribute " << modelKey
                                  << ", and no other, as --emit=model writes it";
    for (StringRef name : {"train", "evaluate"})
      if (!module.lookupSymbol<func::FuncOp>(name))
        return module.emitOpError() << "has no func.func @" << name;
    int64_t vocabulary = modelFactsOf(module).vocabulary;
    for (Operation &op : *module.getBody())
      if (failed(TypeSwitch<Operation *, LogicalResult>(&op)
                     .Case([&](ParameterOp own) { return verifyParameter(own, vocabulary); })
                     .Case([&](func::FuncOp task) { return verifyTask(task); })
                     .Case([](SliceFunctionOp offer) -> LogicalResult {
                       if (offer.getMatrices().size() == 1)
                         return success();
                       return offer.emitOpError() << "must name the one matrix that it is for";
                     })
                     .Default([](Operation *other) {
                       return other->emitOpError() << "cannot stand at the top of a model";
                     })))
        return failure();
    return success();
  }

  LogicalResult verifyTask(func::FuncOp task) {
    if (failed(verifyName(task, "name", task.getName(), {"train", "evaluate"})))
      return failure();
    if (!task.getBody().hasOneBlock() || task.getNumArguments() + task.getNumResults() > 0 ||
        !task->hasAttr(batchKey))
      return task.emitOpError() << "needs one block, no arguments or results, and a " << batchKey;
    if (task.getOps<MinimizeOp>().empty() == (task.getName() == "train"))
      return task.emitOpError() << "needs a graph.minimize if it is @train, and only then";
    if (llvm::none_of(task.getOps<ReportOp>(),
                      [](ReportOp op) { return op.getOutput() == "loss"; }))
      return task.emitOpError() << "has no graph.report \"loss\"";
    auto inputs = task.getOps<InputOp>();
    auto tokens = llvm::find_if(inputs, [](InputOp op) { return op.getName() == "tokens"; });
    if (tokens == inputs.end() || (*tokens).getType().getRank() != 2)
      return task.emitOpError() << "needs a graph.input \"tokens\" of two dimensions";
    for (Operation &op : task.front().without_terminator())
      if (failed(verifyForwardOp(&op)) ||
          (isa<InputOp>(op) && failed(verifyInput(cast<InputOp>(op), shapeOf(*tokens)))) ||
          (isa<ReportOp>(op) && failed(verifyReport(cast<ReportOp>(op)))))
        return failure();
    return success();
  }

  static LogicalResult verifyForwardOp(Operation *op) {
    if (op->getName().getStringRef().ends_with("_grad") || phaseOf(op) != Phase::Forward ||
        isa<SymbolOpInterface, SliceFunctionOp, FusionOp, QuantizeOp, StripSumOp, OrthogonalizeOp>(
            op))
      return op->emitOpError() << "is no part of a forward pass; start from --emit=model";
    if (auto experts = dyn_cast<ExpertsOp>(op))
      for (Value stacked : {experts.getGateUp(), experts.getDown()})
        if (auto weight = stacked.getDefiningOp<WeightOp>();
            weight && !firstSegmentOf(SymbolTable::lookupNearestSymbolFrom<ParameterOp>(
                                          op, weight.getParameterAttr()))
                           .getMatrices())
          return op->emitOpError() << "needs weights whose segments name their `matrices`";
    for (NamedAttribute attribute : op->getDiscardableAttrs())
      if (failed(verifyName(op, "attribute", attribute.getName(), {"graph.layer"})))
        return failure();
    if (int64_t layer = layerOf(op).value_or(0); layer < 0 || layer >= mostModelLayers)
      return op->emitOpError() << "has graph.layer = " << layer << ", but it must be from 0 to "
                               << mostModelLayers - 1;
    if (auto literal = dyn_cast<arith::ConstantOp>(op);
        literal && !isa<SplatElementsAttr>(literal.getValue()))
      return op->emitOpError() << "must be a splat tensor; other constants are a graph.table";
    return success(llvm::all_of(op->getResultTypes(),
                                [&](Type type) { return succeeded(verifyModelType(op, type)); }));
  }

  LogicalResult verifyInput(InputOp op, ArrayRef<int64_t> tokens) {
    StringRef name = op.getName();
    auto known = llvm::to_vector_of<StringRef>(
        llvm::concat<const StringRef>(tokenInputs, countInputs, otherInputs));
    if (failed(verifyName(op, "name", name, known)) ||
        (op.getStream() && failed(verifyName(op, "stream", *op.getStream(), randomStreams))))
      return failure();
    Builder b(op);
    Type needed = types.try_emplace(("input " + name).str(), op.getType()).first->second;
    if (llvm::is_contained(tokenInputs, name))
      needed = RankedTensorType::get(tokens, b.getI32Type());
    else if (llvm::is_contained(countInputs, name))
      needed = RankedTensorType::get({}, b.getF32Type());
    if (op.getType() != needed)
      return op.emitOpError() << "has " << op.getType() << ", but " << name << " is " << needed;
    return success();
  }

  LogicalResult verifyReport(ReportOp op) {
    StringRef name = op.getOutput();
    Type type = op.getValue().getType();
    if (types.try_emplace(("output " + name).str(), type).first->second != type)
      return op.emitOpError() << "has " << type << ", unlike an earlier report of " << name;
    if (llvm::is_contained(plainOutputs, name))
      return success();
    if (!op.getPer() || !shapeOf(op.getValue()).empty() || name.empty() || name == "grad_norm" ||
        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != StringRef::npos)
      return op.emitOpError() << "has the unknown output \"" << name << "\"; a metric of your own "
                              << "is a scalar with a new name in lower case, and a `per`";
    return verifyName(op, "divisor", *op.getPer(), ArrayRef(countInputs).take_front(2));
  }

  llvm::StringMap<Type> types; ///< of each input and output, where it first occurs
};

} // namespace
} // namespace lfc::passes
