#include "dialects/graph/GraphBuilder.h"
#include "passes/Passes.h"
#include "passes/adapt/Chunks.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_ADDRECURRENTSTATE
#include "passes/Passes.h.inc"

namespace {

/// Rewrites one task. The tasks have the same ops in the same order, and so share the `states`.
class StateCarrier {
public:
  StateCarrier(ModuleOp module, SmallVector<StateOp> &states)
      : module(module), states(states), b(module.getContext()) {}

  /// The earlier inputs go before the new ones, and the last of the real ones are kept.
  void carry(ConvolutionOp op) {
    Tensor x = begin(op, op.getInput());
    int64_t kept = shapeOf(op.getWeight()).back() - 1, channels = x.shape().back();
    if (kept == 0)
      return;
    Tensor all = concat({recall({rows, kept, channels}), x}, 1);
    Tensor whole = b(ConvolutionOp::create(b, all.getType(), all, op.getWeight(), nullptr));
    op.getResult().replaceAllUsesWith(chunks->byToken(whole.split(1, {kept, width}).back()));

    Tensor first = b.iota(rows, 0) * static_cast<double>(kept + width) + lengths;
    Tensor places = first.alongRows(kept) + b.iota({rows, kept}, 1);
    keep(rowsAt(all.reshape({rows * (kept + width), channels}), places));
    op.erase();
  }

  /// Padding adds nothing, and lets nothing decay.
  void carry(ScanOp op) {
    Tensor value = begin(op, op.getValue());
    auto onlyReal = [&](Tensor x) {
      return keepWhere(isReal.broadcast(x.shape(), {0, 1}), x.widened()).to(x.element());
    };
    Tensor real = onlyReal(value), decay = onlyReal(chunks->byRow(b(op.getLogDecay())));
    Tensor state = recall({rows, value.shape()[2], value.shape()[3], shapeOf(op.getKey())[3]});
    Tensor query = chunks->byRow(b(op.getQuery())), key = chunks->byRow(b(op.getKey()));
    auto scan = ScanOp::create(b, value.getType(), state.getType(), query, key, real, decay,
                               nullptr, state, width);
    op.getOutput().replaceAllUsesWith(chunks->byToken(b(scan.getOutput())));
    keep(b(scan.getNextState()));
    op.erase();
  }

private:
  Tensor begin(Operation *op, Value tokens) {
    b.setInsertionPoint(op);
    b.actFor(op);
    if (!chunks) {
      chunks.emplace(b, tokens);
      std::tie(rows, width, lengths) = std::tuple(chunks->rows, chunks->width, chunks->lengths);
      isReal = less(b.iota({rows, width}, 1), lengths.alongRows(width));
      // A row that rests has no tokens, and starts at position 0 too.
      Tensor zero = lengths.filled(0);
      goesOn = less(zero, select(equal(lengths, zero), zero.filled(1), chunks->starts));
    }
    return chunks->byRow(b(tokens));
  }

  Tensor recall(ArrayRef<int64_t> shape) {
    if (next == states.size())
      states.push_back(b.declareState(module, "recurrent." + Twine(next),
                                      ShapedType::getNumElements(shape), b.getF32Type(),
                                      MemoryKind::Other));
    Tensor old = b.read(states[next], 0, shape);
    return keepWhere(goesOn.broadcast(shape, 0), old);
  }

  void keep(Tensor value) { b.write(states[next++], 0, value); }

  ModuleOp module;
  SmallVector<StateOp> &states;
  GraphBuilder b;
  size_t next = 0;
  std::optional<Chunks> chunks;
  int64_t rows = 0, width = 0;
  Tensor lengths, goesOn; ///< [rows]
  Tensor isReal;          ///< [rows, width]
};

struct AddRecurrentState : impl::AddRecurrentStateBase<AddRecurrentState> {
  using Base::Base;

  void runOnOperation() override {
    if (!generates)
      return markAllAnalysesPreserved();
    SmallVector<StateOp> states;
    for (auto task : getOperation().getOps<func::FuncOp>()) {
      StateCarrier carrier(getOperation(), states);
      for (Operation &op : llvm::make_early_inc_range(task.front()))
        TypeSwitch<Operation *>(&op).Case<ConvolutionOp, ScanOp>(
            [&](auto known) { carrier.carry(known); });
    }
  }
};

} // namespace
} // namespace lfc::passes
