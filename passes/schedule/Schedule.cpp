#include "passes/schedule/Schedule.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/MathExtras.h"

#include <deque>
#include <map>
#include <set>

namespace lfc::passes {
namespace {

/// Writes one rank's order of work. Each part of a chunk takes the next of its micro-batches.
class RankOrder {
public:
  RankOrder(int64_t rank, int64_t ranks, std::vector<int64_t> stages)
      : rank(rank), ranks(ranks), stages(std::move(stages)), done(this->stages.size()) {}

  void forward(int64_t chunk = 0) { add(chunk, Part::Forward); }
  /// The input's gradient alone.
  void input(int64_t chunk = 0) {
    add(chunk, Part::InputGradient);
    owed.push_back(chunk);
  }
  /// The weight gradient that has been put off for longest.
  void weights() {
    add(owed.front(), Part::WeightGradient);
    owed.pop_front();
  }
  void backward(int64_t chunk = 0) {
    add(chunk, Part::InputGradient);
    add(chunk, Part::WeightGradient);
  }
  /// A chunk's forward pass and the other's backward pass, whose input gradient may run beside it.
  void pair(int64_t chunk) {
    forward(chunk);
    backward(1 - chunk);
    pairs.emplace(works.end()[-3], works.end()[-2]);
  }

  const int64_t rank, ranks;
  const std::vector<int64_t> stages; ///< by chunk
  std::vector<Work> works;
  std::set<std::pair<Work, Work>> pairs;
  std::deque<int64_t> owed;

private:
  void add(int64_t chunk, Part part) {
    works.push_back({{stages[chunk], part, part}, done[chunk][static_cast<size_t>(part)]++});
  }

  std::vector<std::array<int64_t, 3>> done;
};

template <typename Body>
void repeat(int64_t count, Body body) {
  for (int64_t time = 0; time < count; ++time)
    body();
}

/// `ahead` forward passes, then one of each in turn, then the backward passes that are left.
template <typename Forward, typename Backward>
void alternate(int64_t count, int64_t ahead, Forward forward, Backward backward) {
  ahead = std::min(ahead, count);
  for (int64_t number = 0; number < count + ahead; ++number) {
    if (number < count)
      forward(number);
    if (number >= ahead)
      backward(number - ahead);
  }
}

void gpipe(RankOrder &order, int64_t m) {
  alternate(m, m, [&](int64_t) { order.forward(); }, [&](int64_t) { order.backward(); });
}

void oneForwardOneBackward(RankOrder &order, int64_t m) {
  alternate(
      m, order.ranks - order.rank - 1, [&](int64_t) { order.forward(); },
      [&](int64_t) { order.backward(); });
}

/// Rank r puts r weight gradients off, into the time that it would wait at the end. No rank then
/// holds more micro-batches than the first does anyway.
void zeroBubble(RankOrder &order, int64_t m) {
  alternate(
      m, order.ranks - order.rank - 1, [&](int64_t) { order.forward(); },
      [&](int64_t) {
        order.input();
        repeat(std::ssize(order.owed) - order.rank, [&] { order.weights(); });
      });
  repeat(std::ssize(order.owed), [&] { order.weights(); });
}

/// As many micro-batches as there are ranks go through one chunk, and then through the next.
void interleaved(RankOrder &order, int64_t m) {
  int64_t p = order.ranks, chunks = std::ssize(order.stages);
  if (chunks == 1)
    return oneForwardOneBackward(order, m);
  alternate(
      static_cast<int64_t>(llvm::alignTo(m, p)) * chunks,
      2 * (p - order.rank - 1) + (chunks - 1) * p,
      [&](int64_t number) { order.forward(number / p % chunks); },
      [&](int64_t number) { order.backward(chunks - 1 - number / p % chunks); });
}

void dualPipeV(RankOrder &order, int64_t m) {
  int64_t below = order.ranks - order.rank - 1, above = order.rank + 1;
  repeat(2 * below, [&] { order.forward(0); });
  repeat(above, [&] { order.forward(0), order.forward(1); });
  repeat(below, [&] { order.input(1), order.weights(), order.forward(1); });
  for (int64_t number = 0; number < std::max(m, 2 * order.ranks) - 2 * order.ranks + above;
       ++number) {
    if (number == 0 && below == 0) // its gradient is late, and the forward pass fills that time
      order.forward(0), order.backward(1);
    else
      order.pair(0);
    order.pair(1);
  }
  repeat(below, [&] { order.backward(1), order.pair(1); });
  for (int64_t number = 0; number < 2 * above; ++number)
    number < above ? order.backward(1 - number % 2) : order.input(1 - number % 2);
  repeat(below, [&] { order.weights(), order.input(0); });
  repeat(above, [&] { order.weights(); });
}

} // namespace

std::string Piece::letters() const {
  return llvm::StringRef("FIW")
      .slice(static_cast<size_t>(first), static_cast<size_t>(last) + 1)
      .str();
}

int64_t stageCount(llvm::StringRef schedule, int64_t ranks, int64_t chunks) {
  return ranks * (schedule == "dualpipev" ? 2 : schedule == "interleaved" ? chunks : 1);
}

std::optional<Schedule> Schedule::named(llvm::StringRef name, int64_t ranks, int64_t chunks,
                                        int64_t microBatches, bool forwardOnly, bool pairs) {
  auto *write = llvm::StringSwitch<void (*)(RankOrder &, int64_t)>(name)
                    .Case("gpipe", gpipe)
                    .Case("1f1b", oneForwardOneBackward)
                    .Case("zero-bubble", zeroBubble)
                    .Case("interleaved", interleaved)
                    .Case("dualpipev", dualPipeV)
                    .Default(nullptr);
  if (!write)
    return std::nullopt;
  if (ranks == 1 && write != oneForwardOneBackward) // there is nothing to wait for
    return named("1f1b", 1, 1, microBatches, forwardOnly, pairs);

  Schedule schedule;
  schedule.ranksOfStages.resize(stageCount(name, ranks, chunks));
  std::vector<std::vector<Work>> orders;
  std::set<std::pair<Work, Work>> allowedPairs;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    std::vector<int64_t> stages;
    for (int64_t stage = rank; stage < schedule.stages(); stage += ranks)
      stages.push_back(write == dualPipeV && stage != rank ? 2 * ranks - 1 - rank : stage);
    for (int64_t stage : stages)
      schedule.ranksOfStages[stage] = rank;
    RankOrder order(rank, ranks, stages);
    write(order, microBatches);
    // Some tables are written for more micro-batches. To leave work out can never cause a wait.
    std::erase_if(order.works, [&](const Work &work) {
      return work.microBatch >= microBatches || (forwardOnly && work.piece.first != Part::Forward);
    });
    orders.push_back(std::move(order.works));
    if (pairs)
      allowedPairs.merge(order.pairs);
  }

  schedule.findPieces(orders);
  for (const std::vector<Work> &order : orders) {
    std::vector<Turn> &turns = schedule.table.emplace_back();
    const Work *previous = nullptr; // of those that begin a piece
    for (const Work &work : order) {
      Piece piece = schedule.pieceOf(work.piece.stage, work.piece.first);
      if (piece.first != work.piece.first)
        continue;
      if (!previous || !allowedPairs.contains({*previous, work}))
        turns.emplace_back();
      turns.back().works.push_back({piece, work.microBatch});
      previous = &work;
    }
  }
  schedule.play();
  return schedule;
}

void Schedule::findPieces(const std::vector<std::vector<Work>> &orders) {
  // Whether a part always comes straight after the one before. Only the last stage has no other
  // stage's work between its forward and its backward pass.
  std::vector<std::array<bool, 3>> follows(stages(), {false, false, true});
  follows.back()[1] = true;
  for (const std::vector<Work> &order : orders)
    for (auto [number, work] : llvm::enumerate(order)) {
      auto part = static_cast<size_t>(work.piece.first);
      if (part < 2)
        follows[work.piece.stage][part + 1] &=
            number + 1 < order.size() && order[number + 1].microBatch == work.microBatch &&
            order[number + 1].piece.stage == work.piece.stage &&
            order[number + 1].piece.first == static_cast<Part>(part + 1);
    }

  pieces.resize(stages());
  for (int64_t stage = 0; stage < stages(); ++stage)
    for (int part : {0, 1, 2}) {
      int first = part, last = part;
      while (follows[stage][first])
        --first;
      while (last < 2 && follows[stage][last + 1])
        ++last;
      pieces[stage][part] = {stage, static_cast<Part>(first), static_cast<Part>(last)};
    }
}

void Schedule::play() {
  std::map<Piece, std::vector<int64_t>> ends; // by micro-batch
  auto readyAt = [&](const Work &work) -> std::optional<int64_t> {
    auto [stage, part, last] = work.piece;
    int64_t from = stage + (part == Part::Forward ? -1 : 1);
    if (part == Part::WeightGradient || from < 0 || from == stages())
      return 0;
    const std::vector<int64_t> &before = ends[pieceOf(from, part)];
    return work.microBatch < std::ssize(before) ? std::optional(before[work.microBatch])
                                                : std::nullopt;
  };

  std::vector<size_t> next(table.size());
  for (bool moved = true; std::exchange(moved, false);)
    for (auto [order, place] : llvm::zip_equal(table, next))
      for (; place < order.size() && llvm::all_of(order[place].works, readyAt);
           ++place, moved = true) {
        Turn &turn = order[place];
        int64_t start = place > 0 ? order[place - 1].end : 0, parts = 0;
        for (const Work &work : turn.works) {
          start = std::max(start, *readyAt(work));
          parts += std::ssize(work.piece.letters());
        }
        turn.end = start + parts;
        for (const Work &work : turn.works)
          ends[work.piece].push_back(turn.end);
      }
}

} // namespace lfc::passes
