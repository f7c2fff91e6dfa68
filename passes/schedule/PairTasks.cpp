// A task is cut into *stretches*, each of which ends by starting an exchange that its next matmul
// may have to wait for. The two tasks take turns, a stretch at a time:
//
//     backward   (little)               experts             attention
//     forward               attention             experts               attention  ...
//
// So each exchange has a stretch of the other task before its wait.

#include "mlir/IR/IRMapping.h"
#include "passes/Passes.h"

#include <map>

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_PAIRTASKS
#include "passes/Passes.h.inc"

namespace {

bool isExchange(Operation *command) {
  auto start = dyn_cast<exec::StartOp>(command);
  return start && start.getRoutes();
}

bool isMatmul(Operation *command) {
  return isa<exec::GemmOp, exec::GroupedGemmOp, exec::AttentionOp, exec::AttentionGradOp,
             exec::ScanOp, exec::ScanGradOp, exec::ReplaceableOp>(command);
}

bool hasExchanges(func::FuncOp task) {
  return llvm::any_of(llvm::make_pointer_range(task.front()), isExchange);
}

/// One task's commands in the interleaved task, and how many of them have their place.
struct CommandStream {
  bool isDone() const { return placed == commands.size(); }

  /// Where the stretch that is next ends.
  size_t stretchEnd() const {
    std::optional<size_t> end;
    for (size_t next = placed; next < commands.size(); ++next) {
      if (isExchange(commands[next]))
        end = next + 1;
      else if (end && (isMatmul(commands[next]) || isa<exec::RepeatOp>(commands[next])))
        break;
    }
    return end.value_or(commands.size());
  }

  int64_t matmulsInStretch() const {
    return std::count_if(commands.begin() + placed, commands.begin() + stretchEnd(), isMatmul);
  }

  SmallVector<Operation *> commands;
  size_t placed = 0;
};

/// For each of the second's commands, how many of the first's must come before it.
SmallVector<size_t> findOrder(const CommandStream &first, const CommandStream &second) {
  DenseMap<Value, SmallVector<std::pair<exec::Access, size_t>>> uses;
  for (auto [place, command] : llvm::enumerate(first.commands))
    for (const exec::Access &access : exec::accessesOf(command))
      uses[access.base].emplace_back(access, place + 1);
  return llvm::map_to_vector(second.commands, [&](Operation *command) {
    size_t before = 0;
    for (const exec::Access &access : exec::accessesOf(command))
      for (const auto &[earlier, count] : uses[access.base])
        if (earlier.conflictsWith(access))
          before = std::max(before, count);
    return before;
  });
}

void interleaveCommands(CommandStream first, CommandStream second, Operation *end) {
  SmallVector<size_t> before = findOrder(first, second);
  // The opening stretch hides nothing, so it had better be the short one.
  bool isSecondsTurn = second.matmulsInStretch() < first.matmulsInStretch();
  for (; !first.isDone() || !second.isDone(); isSecondsTurn = !isSecondsTurn) {
    CommandStream &stream = isSecondsTurn ? second : first;
    for (size_t stop = stream.stretchEnd();
         stream.placed < stop && (!isSecondsTurn || before[stream.placed] <= first.placed);)
      stream.commands[stream.placed++]->moveBefore(end);
  }
}

ExtentAttr forSecond(ExtentAttr own) {
  return own ? ExtentAttr::get(own.getContext(), own.getName(), own.getSize(), own.getUnit(),
                               own.getFirst(), true)
             : nullptr;
}

class TaskPairing {
public:
  explicit TaskPairing(ModuleOp module) : symbols(module) {}

  /// Makes one step of `step` and the next, if there is an exchange to hide.
  LogicalResult pair(exec::StepOp step) {
    auto next = dyn_cast_if_present<exec::StepOp>(step->getNextNode());
    if (step.getAction() != exec::Action::Run || !next || next.getAction() != exec::Action::Run ||
        next.getPaired() || !taskOf(next)->hasAttr(dist::stageKey) ||
        !taskOf(next)->hasAttr(dist::partsKey))
      return step.emitOpError() << "is paired, but not with one other task on a micro-batch";
    step.setPaired(false);
    func::FuncOp first = taskOf(step), second = taskOf(next);
    if (!hasExchanges(first) && !hasExchanges(second))
      return success();
    int64_t lead = next.getMicroBatch() - step.getMicroBatch();
    func::FuncOp &both = interleaved[{first.getOperation(), second.getOperation(), lead}];
    if (!both)
      both = join(first, second, lead);
    step.setSubject(both.getName());
    next.erase();
    return success();
  }

  /// Of those that were interleaved into others.
  void eraseTasksThatNeverRun(ModuleOp module) {
    DenseSet<Operation *> idle;
    for (const auto &[key, both] : interleaved) {
      idle.insert(std::get<0>(key));
      idle.insert(std::get<1>(key));
    }
    for (auto entry : module.getOps<exec::EntryOp>())
      for (auto step : entry.getOps<exec::StepOp>())
        idle.erase(taskOf(step));
    for (Operation *task : idle)
      symbols.erase(task);
  }

private:
  func::FuncOp taskOf(exec::StepOp step) const {
    return symbols.lookup<func::FuncOp>(step.getSubjectAttr().getAttr());
  }

  func::FuncOp join(func::FuncOp first, func::FuncOp second, int64_t lead) {
    func::FuncOp both = first.clone();
    both.setName((first.getName() + "+" + second.getName()).str());
    symbols.insert(both, Block::iterator(first));
    OpBuilder b(both.front().getTerminator());
    both->setDiscardableAttr(dist::secondStageKey, second->getDiscardableAttr(dist::stageKey));
    both->setDiscardableAttr(dist::secondPartsKey, second->getDiscardableAttr(dist::partsKey));
    both->setDiscardableAttr(dist::leadKey, b.getI64IntegerAttr(lead));

    std::array<CommandStream, 2> streams;
    llvm::copy_if(llvm::make_pointer_range(both.front()), std::back_inserter(streams[0].commands),
                  exec::isCommand);
    IRMapping mapping;
    for (Operation &op : second.front().without_terminator()) {
      Operation *copy = b.clone(op, mapping);
      copy->walk([&](Operation *own) { followSecondExtent(own); });
      if (auto address = dyn_cast<exec::AddressOp>(copy))
        pointAtSecond(address);
      else if (exec::isCommand(copy))
        streams[1].commands.push_back(copy);
    }
    mergeAddresses(both);
    interleaveCommands(streams[0], streams[1], both.front().getTerminator());
    return both;
  }

  void pointAtSecond(exec::AddressOp address) {
    auto buffer = symbols.lookup<exec::BufferOp>(address.getBufferAttr().getAttr());
    if (!buffer.getBatched())
      return address.setSecond(buffer.getKind() == MemoryKind::Activations);
    address.setBuffer(twinOf(buffer).getSymName());
  }

  /// A replacement reads the extent's input, which is no operand.
  void followSecondExtent(Operation *op) {
    ExtentAttr extent = extentOf(op);
    if (extent && exec::replacementOf(op) != exec::Replacement::None)
      twinOf(symbols.lookup<exec::BufferOp>(exec::extentInputName(extent)));
    setExtent(op, forSecond(extent));
  }

  exec::BufferOp twinOf(exec::BufferOp buffer) {
    exec::BufferOp &twin = secondInputs[buffer];
    if (!twin) {
      twin = buffer.clone();
      twin.setSymName((buffer.getSymName() + ".second").str());
      twin.setSecond(true);
      twin.setExtentAttr(forSecond(buffer.getExtentAttr()));
      symbols.insert(twin, std::next(Block::iterator(buffer)));
    }
    return twin;
  }

  /// Accesses conflict only if they have the same base, so memory that all micro-batches share must
  /// have one address. A ring has room for both, as verify-streams checks.
  static void mergeAddresses(func::FuncOp task) {
    DenseMap<std::pair<Attribute, unsigned>, exec::AddressOp> known;
    for (auto address : llvm::make_early_inc_range(task.getOps<exec::AddressOp>()))
      if (auto [kept, isNew] =
              known.try_emplace({address.getBufferAttr(), unsigned{address.getSecond()}}, address);
          !isNew) {
        address.replaceAllUsesWith(kept->second.getResult());
        address.erase();
      }
  }

  SymbolTable symbols;
  std::map<std::tuple<Operation *, Operation *, int64_t>, func::FuncOp> interleaved;
  DenseMap<Operation *, exec::BufferOp> secondInputs;
};

struct PairTasks : impl::PairTasksBase<PairTasks> {
  void runOnOperation() override {
    TaskPairing pairing(getOperation());
    for (auto entry : getOperation().getOps<exec::EntryOp>())
      for (auto step : entry.getOps<exec::StepOp>())
        if (step.getPaired() && failed(pairing.pair(step)))
          return signalPassFailure();
    pairing.eraseTasksThatNeverRun(getOperation());
  }
};

} // namespace
} // namespace lfc::passes
