#include "dialects/dist/Mesh.h"
#include "passes/Passes.h"
#include "passes/schedule/Stages.h"
#include "passes/schedule/Timetable.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_CUTSTAGES
#include "passes/Passes.h.inc"

namespace {

void describe(func::FuncOp task, Piece piece) {
  Builder builder(task.getContext());
  task->setDiscardableAttr(stageKey, builder.getI64IntegerAttr(piece.stage));
  task->setDiscardableAttr(partsKey, builder.getStringAttr(piece.letters()));
}

/// Cuts one micro-batch's graph into a task for each piece. A value that another task needs goes
/// through a state, and from there by a transfer to each other rank.
class StagePartitioner {
public:
  StagePartitioner(func::FuncOp whole, const Anchors &anchors, ArrayRef<int64_t> stageOfDepth,
                   const Schedule &schedule)
      : whole(whole), module(whole->getParentOfType<ModuleOp>()), mesh(module), schedule(schedule),
        b(whole.getContext()) {
    for (Operation &op : whole.getOps())
      if (const Anchors::Anchor *anchor = anchors.find(&op)) {
        Piece piece = schedule.pieceOf(stageOfDepth[anchor->depth], anchor->part);
        pieceOf[&op] = piece;
        members[piece].insert(&op);
      }
  }

  void cut() {
    for (auto &[piece, ops] : members)
      gatherOperands(piece, ops);
    Timetable timetable(schedule);
    for (auto &[value, crossing] : crossings) {
      auto copies = llvm::to_vector(llvm::make_second_range(crossing.copies));
      timetable.add(pieceOf.at(value.getDefiningOp()), crossing.home, copies);
    }
    std::map<Piece, func::FuncOp> tasks;
    for (auto &[piece, ops] : members)
      tasks[piece] = writeTask(piece, ops.takeVector());
    timetable.write(module, whole.getName(), tasks);
    whole.erase();
  }

private:
  struct Crossing {
    Timetable::Holder home;
    std::map<int64_t, Timetable::Copy> copies; ///< by rank
  };

  /// Adds the ops that are repeated wherever they are needed, and notes what comes from elsewhere.
  void gatherOperands(Piece piece, llvm::SetVector<Operation *> &ops) {
    for (size_t next = 0; next < ops.size(); ++next)
      for (Value operand : ops[next]->getOperands()) {
        Operation *source = operand.getDefiningOp();
        if (!pieceOf.contains(source))
          ops.insert(source);
        else if (pieceOf.at(source) != piece)
          holderFor(operand, piece).readers.push_back(piece);
      }
  }

  Timetable::Holder &holderFor(Value value, Piece reader) {
    Piece maker = pieceOf.at(value.getDefiningOp());
    auto declare = [&](const Twine &name) {
      return b.declareState(module, name, typeOf(value).getNumElements(),
                            typeOf(value).getElementType(), MemoryKind::Activations);
    };
    Crossing &crossing = crossings[value];
    if (!crossing.home.state)
      crossing.home.state = declare(whole.getName() + ".value" + Twine(crossings.size() - 1));
    int64_t from = schedule.rankOf(maker.stage), to = schedule.rankOf(reader.stage);
    if (from == to)
      return crossing.home;

    Timetable::Copy &copy = crossing.copies[to];
    if (!copy.state) {
      std::string name = (crossing.home.state.getSymName() + ".to" + Twine(to)).str();
      std::string carries = (reader.stage > maker.stage ? "activations" : "gradients") +
                            (" to rank " + std::to_string(to));
      copy.state = declare(name + ".copy");
      OpBuilder builder(whole);
      copy.transfer =
          exec::TransferOp::create(builder, value.getLoc(), name, crossing.home.state.getSymName(),
                                   copy.state.getSymName(), mesh.channel(carries, {}, {from, to}));
    }
    return copy;
  }

  func::FuncOp writeTask(Piece piece, SmallVector<Operation *, 0> ops) {
    llvm::sort(ops, [](Operation *a, Operation *c) { return a->isBeforeInBlock(c); });
    b.actFor(whole);
    func::FuncOp task = b.beginTask(
        module, (whole.getName() + "." + Twine(piece.stage) + "." + piece.letters()).str());
    describe(task, piece);
    IRMapping mapping;
    for (Operation *op : ops) {
      b.actFor(op);
      for (Value operand : op->getOperands())
        if (!mapping.contains(operand))
          mapping.map(operand, b.read(holderFor(operand, piece).state, 0, shapeOf(operand)));
      b.clone(*op, mapping);
      for (Value result : op->getResults())
        if (auto *crossing = crossings.find(result); crossing != crossings.end())
          b.write(crossing->second.home.state, 0, b(mapping.lookup(result)));
    }
    return task;
  }

  func::FuncOp whole;
  ModuleOp module;
  const Mesh mesh;
  const Schedule &schedule;
  GraphBuilder b;
  DenseMap<Operation *, Piece> pieceOf;
  std::map<Piece, llvm::SetVector<Operation *>> members;
  llvm::MapVector<Value, Crossing> crossings;
};

struct CutStages : impl::CutStagesBase<CutStages> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    int64_t ranks = Mesh(module).pipelineRanks();
    int64_t layerCount = 0; // of the model: a graph need not have its last layers
    module.walk(
        [&](Operation *op) { layerCount = std::max(layerCount, layerOf(op).value_or(-1) + 1); });
    for (auto whole : llvm::to_vector(module.getOps<func::FuncOp>())) {
      bool forwardOnly = llvm::all_of(whole.getOps(),
                                      [](Operation &op) { return phaseOf(&op) == Phase::Forward; });
      // A pair takes more memory, which pays only where it hides exchanges.
      bool pairs = !whole.getOps<ExchangeOp>().empty();
      std::optional<Schedule> table =
          Schedule::named(schedule, ranks, std::max(1U, chunks.getValue()),
                          generates(whole) ? 1 : microBatches.getValue(), forwardOnly, pairs);
      if (!table) {
        module.emitError() << "there is no schedule " << schedule;
        return signalPassFailure();
      }
      if (ranks > 1) {
        if (failed(cut(whole, layerCount, *table)))
          return signalPassFailure();
        continue;
      }
      Piece all = table->pieceOf(0, Part::Forward);
      describe(whole, all);
      Timetable(*table).write(module, whole.getName(), {{all, whole}});
    }
    stageOfDepth.clear();
  }

  /// The first graph decides the stages for all, since they share the weights.
  LogicalResult cut(func::FuncOp whole, int64_t layerCount, const Schedule &table) {
    Anchors anchors(whole.front(), layerCount);
    if (stageOfDepth.empty()) {
      std::vector<int64_t> counts(layers.begin(), layers.end());
      if (counts.empty())
        counts = balanceStages(anchors.costs(), table.stages());
      getOperation()->setAttr(layersKey, DenseI64ArrayAttr::get(&getContext(), counts));
      stageOfDepth = {0};
      for (auto [stage, count] : llvm::enumerate(counts))
        stageOfDepth.append(count, stage);
      stageOfDepth.push_back(std::ssize(counts) - 1);
    }
    if (std::ssize(stageOfDepth) != layerCount + 2 || stageOfDepth.back() != table.stages() - 1 ||
        whole.getNumArguments() > 0)
      return whole.emitOpError() << "must take no arguments, and have its " << layerCount
                                 << " layers shared among " << table.stages() << " stages";
    StagePartitioner(whole, anchors, stageOfDepth, table).cut();
    return success();
  }

  SmallVector<int64_t> stageOfDepth;
};

} // namespace
} // namespace lfc::passes
