#include "dialects/dist/Mesh.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_PADVOCABULARY
#include "passes/Passes.h.inc"

namespace {

/// Whether an op's result has a row for each of this operand's: the steps that add an adapter.
bool keepsRows(OpOperand &use) {
  auto matrix = [](Value value) {
    return shapeOf(value).drop_while([](int64_t n) { return n == 1; });
  };
  if (auto reshape = dyn_cast<ReshapeOp>(use.getOwner()))
    return matrix(use.get()) == matrix(reshape);
  auto gemm = dyn_cast<BatchMatmulOp>(use.getOwner());
  return gemm && &use != &gemm.getRhsMutable();
}

/// Gives this many rows to a matrix that is computed from its indices.
void lengthen(Value matrix, int64_t rows) {
  Operation *op = matrix.getDefiningOp();
  for (Value operand : op->getOperands())
    if (shapeOf(operand) == shapeOf(matrix))
      lengthen(operand, rows);
  auto type = typeOf(matrix).clone({rows, shapeOf(matrix)[1]});
  matrix.setType(type);
  if (auto literal = dyn_cast<arith::ConstantOp>(op))
    literal.setValueAttr(cast<DenseElementsAttr>(literal.getValue()).resizeSplat(type));
}

/// Trained tokens reach the logits through a one-hot matrix, which is no weight.
template <typename Op>
void padTokenPlaces(Op head) {
  if (ValueRange factors = head.getAdapter();
      !factors.empty() && !factors[1].getDefiningOp<WeightOp>())
    lengthen(factors[1], shapeOf(head.getWeight())[0]);
}

struct PadVocabulary : impl::PadVocabularyBase<PadVocabulary> {
  using Base::Base;

  void runOnOperation() override {
    llvm::MapVector<StringAttr, SmallVector<WeightOp>> uses;
    getOperation().walk([&](WeightOp op) { uses[op.getParameterAttr().getAttr()].push_back(op); });

    SymbolTable symbols(getOperation());
    dist::Mesh mesh(getOperation());
    for (auto &[name, weights] : uses) {
      SmallVector<Value> values(weights.begin(), weights.end());
      SmallVector<Operation *> users;
      for (size_t next = 0; next < values.size(); ++next)
        for (OpOperand &use : values[next].getUses())
          if (keepsRows(use))
            values.push_back(use.getOwner()->getResult(0));
          else
            users.push_back(use.getOwner());
      // These are the ops that never look at the extra rows.
      if (users.empty() || !llvm::all_of(users, llvm::IsaPred<LogitsOp, LossHeadOp, EmbeddingOp>))
        continue;
      auto parameter = symbols.lookup<ParameterOp>(name);
      Shape shape(parameter.getType().getShape());
      if (shape.size() > 2)
        continue;
      int64_t ranks = mesh.sizeOf(mesh.shardingFor(parameter.getAxes()).dimensions[0]);
      bool makesLogits = llvm::any_of(users, llvm::IsaPred<LogitsOp, LossHeadOp>);
      shape[0] =
          llvm::alignTo(shape[0], ranks * (makesLogits ? std::max(1U, multiple.getValue()) : 1));
      parameter.setType(parameter.getType().clone(shape));
      for (Value value : values) {
        Shape own(shapeOf(value));
        own[own.size() - shape.size()] = shape[0];
        value.setType(typeOf(value).clone(own));
      }
    }
    getOperation().walk([](LossHeadOp head) { padTokenPlaces(head); });
    getOperation().walk([](LogitsOp head) { padTokenPlaces(head); });
  }
};

} // namespace
} // namespace lfc::passes
