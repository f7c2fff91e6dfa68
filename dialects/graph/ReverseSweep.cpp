#include "dialects/graph/ReverseSweep.h"

#include "dialects/graph/Fusion.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace lfc::graph {

ReverseSweep::ReverseSweep(GraphBuilder &builder, Block &block, ValueRange inputs)
    : builder(builder), forward(llvm::make_pointer_range(block.without_terminator())),
      active(inputs.begin(), inputs.end()) {
  for (Operation *op : forward)
    if (!op->hasTrait<traits::NoGradient>() &&
        llvm::any_of(op->getOperands(), [&](Value operand) { return active.contains(operand); }))
      for (Value result : op->getResults())
        if (isa<FloatType>(elementOf(result)))
          active.insert(result);
}

LogicalResult ReverseSweep::run() {
  for (Operation *op : llvm::reverse(forward)) {
    bool reached =
        llvm::any_of(op->getResults(), [&](Value each) { return gradients.contains(each); });
    if (op->getNumOperands() == 0 || !(reached || isa<MinimizeOp>(op)))
      continue;
    auto differentiable = dyn_cast<DerivativeOpInterface>(op);
    if (!differentiable)
      return reportMissing<DerivativeOpInterface>(op);
    builder.actFor(op);
    builder.phase = Phase::InputGradient;
    differentiable.differentiate(*this);
    if (isRefused)
      return failure();
  }
  flush();
  return success();
}

void ReverseSweep::add(Value value, function_ref<Tensor()> term) {
  if (!active.contains(value))
    return;
  Value source = sourceOf(value);
  bool isOfWeight = source && source.getDefiningOp<WeightOp>();
  llvm::SaveAndRestore phase(builder.phase,
                             isOfWeight ? Phase::WeightGradient : Phase::InputGradient);
  Tensor gradient = term();
  if (auto weight = value.getDefiningOp<WeightOp>()) {
    AccumulateOp::create(builder, weight.getParameterAttr(), gradient.widened());
    return;
  }
  if (Tensor earlier = gradientOf(value))
    gradient = earlier.widened() + gradient.widened();
  gradients[value] = gradient.to(elementOf(value));
}

void ReverseSweep::addEach(ValueRange values, ValueRange terms) {
  for (auto [term, value] : llvm::zip_first(terms, values))
    add(value, [&] { return builder(term); });
}

void ReverseSweep::addLater(Value value, std::function<Tensor()> term) {
  deferred.push_back({value, std::move(term), builder.getLoc(), builder.layer});
}

void ReverseSweep::flush() {
  Location location = builder.getLoc();
  for (Deferred &entry : deferred) {
    llvm::SaveAndRestore layer(builder.layer, entry.layer);
    builder.setLoc(entry.location);
    add(entry.value, entry.term);
  }
  deferred.clear();
  builder.setLoc(location);
}

} // namespace lfc::graph
