#include "dialects/dist/Mesh.h"
#include "dialects/exec/Exec.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace mlir;

namespace lfc::exec {

SmallVector<Operation *> commandsOf(func::FuncOp task) {
  SmallVector<Operation *> commands;
  task.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (isCommand(op))
      commands.push_back(op);
    return isa<ReplaceableOp>(op) ? WalkResult::skip() : WalkResult::advance();
  });
  return commands;
}

Access accessTo(Value operand, bool writes) {
  auto view = operand.getDefiningOp<ViewOp>();
  if (!view)
    return {operand, 0, graph::typeOf(operand).getNumElements(), true};
  return {view.getBase(), view.getOffset(),
          view.getOffset() + spanOf(view.getType()) * graph::elementBytes(view.getType()), writes};
}

namespace {

SmallVector<Access> ownAccessesOf(Operation *command) {
  if (auto wait = dyn_cast<WaitOp>(command))
    command = wait.getAwaited();
  using Values = SmallVector<Value>;
  Values written =
      TypeSwitch<Operation *, Values>(command)
          .Case([](LaunchOp op) { return Values(op.getOutputs()); })
          .Case<GemmOp, GroupedGemmOp>([](auto op) { return Values{op.getC()}; })
          .Case([](DispatchOp op) { return Values(op.getOperands().drop_front()); })
          .Case([](AttentionOp op) { return Values{op.getOutput(), op.getLse()}; })
          .Case([](AttentionGradOp op) {
            return Values{op.getDQuery(), op.getDKey(), op.getDValue()};
          })
          .Case([](ScanOp op) { return Values{op.getOutput()}; })
          .Case([](ScanGradOp op) {
            Values all = {op.getDQuery(), op.getDKey(), op.getDValue(), op.getDLogDecay()};
            llvm::append_range(all, op.getDScales());
            return all;
          })
          .Case<ScatterAddOp, ScatterOp>([](auto op) { return Values{op.getTable()}; })
          .Case<StartOp, CopyOp>([](auto op) { return Values{op.getTarget()}; })
          .Case([](RepeatOp op) { return Values{op.getRound()}; })
          .Case([](ReplaceableOp) { return Values(); });
  auto accesses = llvm::map_to_vector(command->getOperands(), [&](Value operand) {
    return accessTo(operand, llvm::is_contained(written, operand));
  });
  if (auto wrapper = dyn_cast<ReplaceableOp>(command))
    for (Operation &op : *wrapper.getBody())
      accesses.append(ownAccessesOf(&op));
  return accesses;
}

} // namespace

SmallVector<Access> accessesOf(Operation *command) {
  SmallVector<Access> accesses = ownAccessesOf(command);
  if (auto repeat = dyn_cast<RepeatOp>(command))
    for (Operation &op : *repeat.getBody())
      if (isCommand(&op))
        accesses.append(ownAccessesOf(&op));
  return accesses;
}

SmallVector<Lifetime> lifetimesOf(func::FuncOp task) {
  llvm::MapVector<Operation *, Lifetime> lifetimes;
  int64_t time = 0, repeatBegin = 0, repeatEnd = -1;
  for (Operation *command : commandsOf(task)) {
    if (auto repeat = dyn_cast<RepeatOp>(command)) {
      repeatBegin = time;
      repeatEnd = time + llvm::count_if(llvm::make_pointer_range(*repeat.getBody()), isCommand);
    }
    for (const Access &access : ownAccessesOf(command)) {
      if (auto alloc = access.base.getDefiningOp<AllocOp>()) {
        Lifetime fresh{alloc, alloc.getType().getNumElements(), time, time};
        Lifetime &own = lifetimes.try_emplace(alloc, fresh).first->second;
        // What a repeat finds, its next round needs again.
        own.last = own.first <= repeatBegin ? std::max(time, repeatEnd) : time;
      }
    }
    ++time;
  }
  return llvm::to_vector(llvm::make_second_range(lifetimes));
}

graph::MemoryKind kindOf(AllocOp alloc) {
  bool travels = false, servesForward = false, servesBackward = false;
  for (Operation *view : alloc->getUsers())
    for (Operation *command : view->getUsers()) {
      travels |= isa<StartOp>(command);
      (graph::phaseOf(command) == graph::Phase::Forward ? servesForward : servesBackward) = true;
    }
  return travels && !(servesForward && servesBackward) ? graph::MemoryKind::Communication
                                                       : alloc.getKind();
}

std::vector<int64_t> liveBytesOf(ArrayRef<Lifetime> lifetimes, size_t commands) {
  std::vector<int64_t> changes(commands + 1);
  for (Lifetime each : lifetimes)
    if (!each.alloc.getHost()) {
      changes[each.first] += each.bytes;
      changes[each.last + 1] -= each.bytes;
    }
  changes.pop_back();
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

MemoryUse memoryUseOf(const Program &program) {
  MemoryUse use;
  auto reach = [&](int64_t end) {
    int64_t &bytes = end > hostBase ? use.hostBytes : use.arenaBytes;
    bytes = std::max(bytes, end % hostBase);
  };
  auto isCache = [](BufferOp buffer) { return buffer.getKind() == graph::MemoryKind::Cache; };
  int64_t mostLive = 0, cacheBytes = 0;
  for (BufferOp buffer : llvm::make_filter_range(program.buffers, isCache))
    cacheBytes += buffer.getTotalBytes();
  for (func::FuncOp task : program.tasks) {
    SmallVector<Lifetime> lifetimes = lifetimesOf(task);
    for (Lifetime &each : lifetimes)
      reach(*each.alloc.getOffset() + each.bytes);
    std::vector<int64_t> live = liveBytesOf(lifetimes, commandsOf(task).size());
    auto fullest = llvm::max_element(live);
    int64_t kept = program.keepsCaches(task) ? cacheBytes : 0;
    if (fullest == live.end() || *fullest + kept <= mostLive)
      continue;
    mostLive = *fullest + kept;
    use.peakTask = task;
    use.peakCommand = fullest - live.begin();
    use.alive = llvm::filter_to_vector<0>(lifetimes, [&](Lifetime each) {
      return !each.alloc.getHost() && each.first <= use.peakCommand && use.peakCommand <= each.last;
    });
  }
  for (const Lifetime &each : use.alive)
    use.byKind[static_cast<size_t>(kindOf(each.alloc))] += each.bytes;
  for (BufferOp buffer : program.buffers) {
    reach(*buffer.getOffset() + buffer.getTotalBytes());
    if (!buffer.getHost() &&
        !(isCache(buffer) && use.peakTask && !program.keepsCaches(use.peakTask)))
      use.byKind[static_cast<size_t>(buffer.getKind())] += buffer.getTotalBytes();
  }
  int64_t gaps = use.arenaBytes - llvm::sum_of(use.byKind);
  use.byKind[static_cast<size_t>(graph::MemoryKind::Other)] += gaps;
  return use;
}

SmallVector<int64_t> communicatorPeers(const Program &program) {
  using enum dist::CollectiveKind;
  llvm::MapVector<dist::ChannelAttr, int64_t> channels;
  for (func::FuncOp task : program.tasks)
    for (auto start : task.getOps<StartOp>()) {
      int64_t &peers = channels[start.getChannel()];
      if (!llvm::is_contained({AllReduce, AllGather, ReduceScatter, Permute}, start.getKind()))
        peers = start.getChannel().getMembers() - 1;
    }
  for (TransferOp transfer : program.transfers)
    channels.insert({transfer.getChannel(), 0});
  auto peers = llvm::to_vector(llvm::make_second_range(channels));
  if (!peers.empty()) // a save sends each shard to its file's writer
    peers.push_back(llvm::product_of(dist::Mesh(program.tasks.front()).sizes()) - 1);
  return peers;
}

} // namespace lfc::exec
