#include "passes/schedule/Timetable.h"

using namespace mlir;

namespace lfc::passes {
namespace {

/// Moments on one rank: gap n, then turn n.
int64_t inGap(int64_t number) { return 2 * number; }
int64_t inTurn(int64_t number) { return 2 * number + 1; }

/// For each micro-batch, the first and the last moment at which a state holds it.
using Lives = std::vector<std::pair<int64_t, int64_t>>;

/// Both moments increase with the micro-batch, so those that are alive together are consecutive.
int64_t mostAlive(const Lives &lives) {
  int64_t most = 1;
  for (size_t newest = 0, oldest = 0; newest < lives.size(); ++newest) {
    while (lives[oldest].second < lives[newest].first)
      ++oldest;
    most = std::max<int64_t>(most, newest - oldest + 1);
  }
  return most;
}

} // namespace

Timetable::Timetable(const Schedule &schedule) : schedule(schedule) {
  for (const std::vector<Turn> &order : schedule.turns()) {
    gaps.emplace_back(order.size() + 1);
    for (auto [number, turn] : llvm::enumerate(order))
      for (const Work &work : turn.works)
        turnsOf[work.piece].push_back(number);
  }
}

void Timetable::add(Piece maker, const Holder &home, ArrayRef<Copy> copies) {
  auto readsOf = [&](const Holder &holder, int64_t microBatch) {
    return llvm::map_to_vector(holder.readers,
                               [&](Piece reader) { return turnsOf.at(reader)[microBatch]; });
  };
  int64_t sender = schedule.rankOf(maker.stage);
  Lives atHome;
  for (auto [microBatch, made] : llvm::enumerate(turnsOf.at(maker))) {
    auto &[first, last] = atHome.emplace_back(inTurn(made), inTurn(made));
    for (int64_t read : readsOf(home, microBatch))
      last = std::max(last, inTurn(read));
  }

  for (Copy copy : copies) {
    int64_t receiver = copy.transfer.getReceiver();
    const std::vector<Turn> &order = schedule.turns()[receiver];
    Lives lives;
    for (auto [microBatch, made] : llvm::enumerate(turnsOf.at(maker))) {
      int64_t moment = schedule.turns()[sender][made].end;
      Event event{copy.transfer, static_cast<int64_t>(microBatch), moment};
      int64_t sent = std::min(made + 2, std::ssize(gaps[sender]) - 1);
      gaps[sender][made + 1].start(event);
      gaps[sender][sent].waits.push_back(event);
      atHome[microBatch].second = std::max(atHome[microBatch].second, inGap(sent));

      int64_t posted = std::ranges::upper_bound(order, moment, {}, &Turn::end) - order.begin();
      auto [firstRead, lastRead] = std::ranges::minmax(readsOf(copy, microBatch));
      gaps[receiver][posted].start(event);
      gaps[receiver][firstRead].waits.push_back(event);
      lives.emplace_back(inGap(posted), inTurn(lastRead));
    }
    copy.state.setCopies(mostAlive(lives));
  }
  graph::StateOp(home.state).setCopies(mostAlive(atHome));
}

void Timetable::write(ModuleOp module, StringRef name, const std::map<Piece, func::FuncOp> &tasks) {
  for (auto [rank, order] : llvm::enumerate(schedule.turns())) {
    exec::EntryOp entry = exec::entryOf(module, name, rank);
    for (auto [number, gap] : llvm::enumerate(gaps[rank])) {
      for (const Event &event : gap.starts)
        exec::appendStep(entry, exec::Action::Start, event.transfer, event.microBatch);
      for (const Event &event : gap.waits)
        exec::appendStep(entry, exec::Action::Wait, event.transfer, event.microBatch);
      if (number == order.size())
        continue;
      auto works = llvm::filter_to_vector(
          order[number].works, [&](const Work &work) { return tasks.contains(work.piece); });
      for (const Work &work : works) {
        exec::appendStep(entry, exec::Action::Run, tasks.at(work.piece), work.microBatch);
        cast<exec::StepOp>(entry.getBody()->back()).setPaired(&work != &works.back());
      }
    }
  }
}

} // namespace lfc::passes
