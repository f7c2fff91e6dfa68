// The ranks of one pipeline rank run one program, so what they exchange among themselves matches by
// construction. What is left to play is one rank of each, on the channels between them.
//
// The rules are the strictest that a transport may have. A channel does one thing at a time, in the
// order that they were started, and nothing is done until all members have started it.

#include "passes/Passes.h"

#include <map>

using namespace mlir;
using namespace lfc::dist;

namespace lfc::passes {

#define GEN_PASS_DEF_VERIFYRANKS
#include "passes/Passes.h.inc"

namespace {

/// One rank's part in something that crosses pipeline ranks.
struct Exchange {
  Operation *op;
  ChannelAttr channel;
  /// What all members must agree on, in words.
  std::string what;
};

struct Event {
  bool waits;
  ChannelAttr channel;
  size_t number; ///< among the rank's exchanges on that channel
};

/// What one pipeline rank does in an entry.
struct RankTrace {
  RankTrace(exec::EntryOp entry, const SymbolTable &symbols) {
    for (auto step : entry.getOps<exec::StepOp>()) {
      Operation *subject = symbols.lookup(step.getSubjectAttr().getAttr());
      auto transfer = dyn_cast<exec::TransferOp>(subject);
      if (!transfer)
        llvm::for_each(crossingCommandsOf(subject), [&](Operation *op) { follow(op); });
      else if (step.getAction() == exec::Action::Start)
        start(
            {subject, step.getMicroBatch()},
            {step, transfer.getChannel(),
             llvm::formatv("{0} of micro-batch {1}", transfer.getSymName(), step.getMicroBatch())});
      else
        wait({subject, step.getMicroBatch()});
    }
  }

  llvm::MapVector<ChannelAttr, std::vector<Exchange>> exchanges;
  std::vector<Event> events;

private:
  using Key = std::pair<Operation *, int64_t>;

  ArrayRef<Operation *> crossingCommandsOf(Operation *task) {
    auto [found, isNew] = crossingCommands.try_emplace(task);
    if (isNew)
      task->walk([&, &commands = found->second](Operation *op) {
        auto wait = dyn_cast<exec::WaitOp>(op);
        auto start = wait ? wait.getStart() : dyn_cast<exec::StartOp>(op);
        if (start && !start.getChannel().getRanks().empty())
          commands.push_back(op);
      });
    return found->second;
  }

  void follow(Operation *command) {
    auto op = dyn_cast<exec::StartOp>(command);
    if (!op)
      return wait({cast<exec::WaitOp>(command).getStart(), 0});
    start({op, 0}, {op, op.getChannel(),
                    llvm::formatv("{0} of {1}", stringifyCollectiveKind(op.getKind()),
                                  Type(op.getSource().getType()))});
  }

  void start(Key key, Exchange exchange) {
    std::vector<Exchange> &earlier = exchanges[exchange.channel];
    events.push_back(started[key] = {false, exchange.channel, earlier.size()});
    earlier.push_back(std::move(exchange));
  }

  void wait(Key key) {
    if (auto found = started.find(key); found != started.end())
      events.push_back({true, found->second.channel, found->second.number});
  }

  DenseMap<Key, Event> started;
  DenseMap<Operation *, SmallVector<Operation *>> crossingCommands;
};

using RankTraces = std::map<int64_t, RankTrace>;

LogicalResult checkMatching(const RankTraces &traces) {
  for (const auto &[rank, trace] : traces)
    for (const auto &[channel, own] : trace.exchanges) {
      if (!llvm::is_contained(channel.getRanks(), rank))
        return own.front().op->emitOpError() << "is on rank " << rank << ", outside its channel";
      for (int64_t other : channel.getRanks()) {
        ArrayRef<Exchange> theirs;
        if (auto found = traces.find(other); found != traces.end())
          if (const auto *list = found->second.exchanges.find(channel);
              list != found->second.exchanges.end())
            theirs = list->second;
        for (auto [number, exchange] : llvm::enumerate(own))
          if (number >= theirs.size() || theirs[number].what != exchange.what)
            return exchange.op->emitOpError()
                   << "is mismatched: rank " << rank << " starts " << exchange.what
                   << " where rank " << other << " starts "
                   << (number < theirs.size() ? theirs[number].what : "nothing");
      }
    }
  return success();
}

LogicalResult checkProgress(const RankTraces &traces) {
  DenseMap<std::pair<ChannelAttr, int64_t>, size_t> startedBy;
  auto lateRank = [&](const Event &event) -> std::optional<int64_t> {
    for (int64_t rank : event.channel.getRanks())
      if (event.waits && startedBy.lookup({event.channel, rank}) <= event.number)
        return rank;
    return std::nullopt;
  };
  DenseMap<int64_t, size_t> next;
  for (bool moved = true; std::exchange(moved, false);)
    for (const auto &[rank, trace] : traces)
      for (size_t &place = next[rank];
           place < trace.events.size() && !lateRank(trace.events[place]); ++place, moved = true)
        startedBy[{trace.events[place].channel, rank}] += trace.events[place].waits ? 0 : 1;

  for (const auto &[rank, trace] : traces)
    if (next[rank] < trace.events.size()) {
      const Event &event = trace.events[next[rank]];
      const Exchange &exchange = trace.exchanges.find(event.channel)->second[event.number];
      return exchange.op->emitOpError()
             << "deadlocks: rank " << rank << " waits for " << exchange.what << ", which rank "
             << *lateRank(event) << " never gets to";
    }
  return success();
}

struct VerifyRanks : impl::VerifyRanksBase<VerifyRanks> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    SymbolTable symbols(getOperation());
    std::map<StringRef, RankTraces> entries;
    for (auto entry : getOperation().getOps<exec::EntryOp>())
      entries[entry.getName()].try_emplace(entry.getRank(), entry, symbols);
    for (const auto &[name, traces] : entries)
      if (failed(checkMatching(traces)) || failed(checkProgress(traces)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace lfc::passes
