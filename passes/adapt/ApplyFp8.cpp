#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/adapt/Fp8Operands.h"

#include <deque>
#include <map>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_APPLYFP8
#include "passes/Passes.h.inc"

namespace {

/// The argument by which a repeat's body gets `value`, which it may not have taken before.
Value passInto(dist::RepeatOp repeat, Value value) {
  if (!value)
    return nullptr;
  size_t place = llvm::find(repeat.getInputs(), value) - repeat.getInputs().begin();
  if (place == repeat.getInputs().size()) {
    repeat.getInputsMutable().append(value);
    repeat.getBody().insertArgument(1 + place, value.getType(), value.getLoc());
  }
  return repeat.getBody().getArgument(1 + place);
}

void dropUnusedInputs(dist::RepeatOp repeat) {
  for (size_t place : llvm::reverse(llvm::seq(repeat.getInputs().size())))
    if (repeat.getBody().getArgument(1 + place).use_empty()) {
      repeat.getInputsMutable().erase(place);
      repeat.getBody().eraseArgument(1 + place);
    }
}

/// A task's matmuls that take FP8.
class Matmuls {
public:
  Matmuls(func::FuncOp task, Fp8Encoding encoding, const SymbolTable &symbols)
      : task(task), symbols(symbols), scales(task.front()) {
    for (Block *block : blocksOf(task))
      for (bool isForward : {true, false})
        passes[{block, isForward}] = &operands.emplace_back(encoding, scales);
  }

  void add(Operation *gemm, Fp8Form lhs, Fp8Form rhs) {
    gemms.push_back({gemm, {want(gemm->getOpOperand(0), lhs), want(gemm->getOpOperand(1), rhs)}});
  }

  void convert() {
    for (Fp8Operands &own : operands)
      own.convert();
    for (auto &[gemm, sides] : gemms) {
      SmallVector<Value, 2> factors;
      for (auto [number, side] : llvm::enumerate(sides)) {
        Fp8Operand made = side.operands->get(side.value, side.form);
        if (side.repeat)
          made = {passInto(side.repeat, made.values), passInto(side.repeat, made.scales)};
        gemm->setOperand(number, made.values);
        if (made.scales)
          factors.push_back(made.scales);
      }
      if (!factors.empty())
        TypeSwitch<Operation *>(gemm).Case<MatmulOp, GroupedMatmulOp>([&](auto op) {
          op.getScalesMutable().assign(factors);
          op.setTransposeRhs(true);
          if constexpr (std::is_same_v<decltype(op), MatmulOp>)
            op.setTransposeLhs(false);
        });
    }
    for (auto repeat : task.getOps<dist::RepeatOp>()) {
      eraseUnused(repeat.getBody().front());
      dropUnusedInputs(repeat);
    }
    eraseUnused(task.front());
  }

private:
  struct Side {
    Fp8Operands *operands;
    Value value;
    Fp8Form form;
    dist::RepeatOp repeat; ///< that it has to be passed into
  };

  /// The experts' further rounds take the weights that the first round has quantized.
  Side want(OpOperand &operand, Fp8Form form) {
    auto argument = dyn_cast<BlockArgument>(operand.get());
    auto repeat = argument ? dyn_cast<dist::RepeatOp>(argument.getOwner()->getParentOp()) : nullptr;
    OpOperand &use = repeat ? repeat->getOpOperand(argument.getArgNumber()) : operand;
    Fp8Operands *own =
        passes.at({use.getOwner()->getBlock(), phaseOf(use.getOwner()) == Phase::Forward});
    ParameterOp parameter = parameterBehind(use.get(), symbols);
    own->want(use, form, parameter && storageKindOf(parameter) == StorageKind::Masters);
    return {own, use.get(), form, repeat};
  }

  func::FuncOp task;
  const SymbolTable &symbols;
  TensorScales scales;
  /// For each block, those of the forward pass and then those of the backward pass.
  std::deque<Fp8Operands> operands;
  std::map<std::pair<Block *, bool>, Fp8Operands *> passes;
  SmallVector<std::pair<Operation *, std::array<Side, 2>>, 0> gemms;
};

struct ApplyFp8 : impl::ApplyFp8Base<ApplyFp8> {
  using Base::Base;

  void runOnOperation() override {
    if (scaling.empty())
      return markAllAnalysesPreserved();
    SymbolTable symbols(getOperation());
    for (auto task : getOperation().getOps<func::FuncOp>()) {
      Matmuls matmuls(task, encoding == "e4m3fnuz" ? e4m3fnuz : e4m3, symbols);
      task.walk([&](Operation *op) {
        TypeSwitch<Operation *>(op).Case<MatmulOp, GroupedMatmulOp>([&](auto gemm) {
          if (layerOf(gemm) && typeOf(gemm.getLhs()).getElementType().isBF16())
            plan(gemm, matmuls);
        });
      });
      matmuls.convert();
    }
  }

  void note(const Twine &sentence) { exec::noteFallback(getOperation(), sentence); }

  /// Whether the target multiplies FP8 itself, with a note if not.
  bool isNative(bool inBlocks) {
    if (!tensors)
      note("the target has no FP8 matmuls, so their operands are rounded to FP8 and multiplied in "
           "higher precision, which is slower than precision=bf16");
    else if (inBlocks && !blocks)
      note("the target has no FP8 matmuls with a scale for each block, so those are rounded to FP8 "
           "and multiplied in bf16, which is slower than precision=bf16; fp8.scaling=tensor avoids "
           "that, but for experts");
    return inBlocks ? blocks : tensors;
  }

  /// A linear layer's three matmuls have the same three sizes, so all are FP8 or none.
  void plan(MatmulOp op, Matmuls &matmuls) {
    for (Value operand : {op.getLhs(), op.getRhs()})
      for (int64_t size : {rowsOf(shapeOf(operand)), columnsOf(shapeOf(operand))})
        if (size % fp8Multiple != 0)
          return note("matmuls with a size of " + Twine(size) + " on a rank stay in bf16: FP8 " +
                      "takes multiples of " + Twine(fp8Multiple));
    bool inBlocks = scaling != "tensor", native = isNative(inBlocks);
    Scaling lhs = inBlocks ? Scaling::Lines : Scaling::Tensor;
    // Only a weight's gradient transposes its first operand, and only it has no weight.
    Scaling rhs = inBlocks && !op.getTransposeLhs() ? Scaling::Squares : lhs;
    matmuls.add(op, {lhs, op.getTransposeLhs(), false, native},
                {rhs, !op.getTransposeRhs(), false, native});
    if (native)
      op.setScaling(rhs);
  }

  /// Experts always have blocks: one scale would follow rows that no expert has, which are
  /// undefined. Their weights' gradients stay bf16, since an expert's rows do not end where a block
  /// does.
  void plan(GroupedMatmulOp op, Matmuls &matmuls) {
    if (op.getSumsRows())
      return;
    bool native = isNative(/*inBlocks=*/true);
    for (int64_t size : {columnsOf(shapeOf(op.getLhs())), columnsOf(shapeOf(op))})
      if (native && size % scaleBlock != 0) {
        note("a rank's hidden size or expert width comes to " + Twine(size) + ", no multiple of " +
             Twine(scaleBlock) +
             ", so the experts' operands are rounded to FP8 and multiplied in bf16");
        native = false;
      }
    matmuls.add(op, {Scaling::Lines, false, true, native},
                {Scaling::Squares, !op.getTransposeRhs(), true, native});
  }
};

} // namespace
} // namespace lfc::passes
