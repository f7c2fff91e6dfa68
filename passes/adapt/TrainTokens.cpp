#include "dialects/graph/GraphBuilder.h"
#include "dialects/graph/Model.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/adapt/PeftNames.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_TRAINTOKENS
#include "passes/Passes.h.inc"

namespace {

class TokenTrainer {
public:
  TokenTrainer(ModuleOp model, ArrayRef<int64_t> ids)
      : symbols(model), ids(ids.begin(), ids.end()), count(std::ssize(ids)),
        renamed(modelFactsOf(model).renamed) {}

  LogicalResult adapt(func::FuncOp task) {
    isTraining = !task.getOps<MinimizeOp>().empty();
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(task.front()))) {
      lastLayer = std::max(lastLayer, layerOf(op).value_or(0));
      if (auto lookUp = dyn_cast<EmbeddingOp>(op); lookUp && failed(adaptLookUp(lookUp)))
        return failure();
      if (auto head = dyn_cast<LossHeadOp>(op); head && failed(adaptHead(head)))
        return failure();
      if (auto head = dyn_cast<LogitsOp>(op); head && failed(adaptHead(head)))
        return failure();
    }
    return success();
  }

private:
  ParameterOp tableOf(Value value) const {
    ParameterOp table = parameterBehind(value, symbols);
    bool isOwn = table && ownerOf(table).empty();
    return isOwn && cast<StringAttr>(table.getAxes()[0]) == "vocabulary" ? table : nullptr;
  }

  /// [tokens, hidden], under PEFT's name. The runtime fills it from the base.
  Tensor useRows(GraphBuilder &b, ParameterOp table) {
    Shape shape = {count, table.getType().getShape()[1]};
    auto type = RankedTensorType::get(shape, b.getF32Type());
    std::string weight = loadedName(table.getSymName(), renamed);
    StringAttr name = b.getStringAttr(StringRef(weight).rsplit('.').first +
                                      ".token_adapter.trainable_tokens_delta");
    if (!symbols.lookup(name)) {
      auto segment = SegmentAttr::get(b.getContext(), name, b.getDenseI64ArrayAttr(shape), 0,
                                      b.getF32FloatAttr(0), b.getF32FloatAttr(0), -1, nullptr,
                                      nullptr, nullptr, nullptr);
      TrainingAttr training = isTraining
                                  ? nullptr
                                  : TrainingAttr::get(b.getContext(), Optimizer::Frozen, nullptr,
                                                      nullptr, nullptr, StorageKind::Masters);
      OpBuilder plain(table);
      symbols.insert(
          ParameterOp::create(plain, table.getLoc(), name.getValue(), type,
                              b.getArrayAttr({b.getStringAttr("rank"), table.getAxes()[1]}),
                              b.getArrayAttr(segment), nullptr, 0, nullptr, nullptr, training));
    }
    return b(WeightOp::create(b, type, name));
  }

  LogicalResult adaptLookUp(EmbeddingOp op) {
    ParameterOp table = tableOf(op.getTable());
    if (!table)
      return success();
    if (int64_t size = shapeOf(op.getTable())[0], id = *llvm::max_element(ids); id >= size)
      return refuseRecipe(op.getContext())
             << "tokens.train has id " << id << ", but the model's vocab_size is " << size
             << "; leave it out, or resize the model first";
    GraphBuilder b(op);
    b.setInsertionPointAfter(op);
    Tensor tokens = b(op.getIds()), slots = tokens.filled(-1);
    std::optional<int64_t> paddingSlot;
    for (int64_t slot = 0; slot < count; ++slot) {
      slots = select(equal(tokens, tokens.filled(ids[slot])), tokens.filled(slot), slots);
      if (op.getPaddingId() == ids[slot])
        paddingSlot = slot;
    }
    Tensor rows = useRows(b, table), base = b(op.getResult());
    Tensor trained = rowsAt(rows, atLeast(slots, 0), paddingSlot);
    Tensor found = select(
        less(slots.alongRows(rows.shape()[1]), b.constant(typeOf(base).clone(tokens.element()), 0)),
        base, trained);
    op.getResult().replaceAllUsesExcept(found, found.getDefiningOp());
    return success();
  }

  /// The logits are never whole in memory, so the head takes the difference from the base's rows as
  /// an adapter, whose second factor puts each column in its place.
  template <typename Op>
  LogicalResult adaptHead(Op op) {
    if (!op.getAdapter().empty() || !tableOf(op.getWeight()))
      return refuseRecipe(op.getContext())
             << "tokens.train is set, but lora.targets has the head, which cannot take both; "
             << "leave it out of lora.targets, or set tokens.train=none";
    GraphBuilder b(op);
    b.layer = lastLayer; // a pipeline would put what follows from weights alone first
    Tensor weight = b(op.getWeight()), rows = useRows(b, tableOf(weight));
    Tensor base = rowsAt(weight, b.table<int32_t>(count, ids));
    if (op.getSettings() && op.getSettings()->getUnitRows()) // it divides by the base's lengths
      rows = rows * (inverseLengths(rows) / inverseLengths(base)).alongRows(rows.shape()[1]);
    Tensor change = rows - base;
    b.layer.reset();
    Tensor lowRank = matmul(b(op.getHidden()), change, {.transposeRhs = true});
    Shape shape = {weight.shape()[0], count};
    Tensor places = equal(b.iota(shape, 0), b.table<int32_t>(count, ids).forEachRow(shape));
    op.getAdapterMutable().assign(ValueRange{lowRank, onesWhere(places)});
    return success();
  }

  static Tensor inverseLengths(Tensor rows) {
    return atLeast((rows * rows).rowSum(), 1e-24).apply<math::RsqrtOp>();
  }

  SymbolTable symbols;
  SmallVector<int32_t> ids;
  int64_t count;
  std::vector<std::string> renamed;
  bool isTraining = false;
  int64_t lastLayer = 0;
};

struct TrainTokens : impl::TrainTokensBase<TrainTokens> {
  using Base::Base;

  void runOnOperation() override {
    TokenTrainer trainer(getOperation(), *ids);
    for (auto task : getOperation().getOps<func::FuncOp>())
      if (!ids.empty() && failed(trainer.adapt(task)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace lfc::passes
