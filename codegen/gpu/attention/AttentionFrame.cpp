#include "codegen/gpu/attention/AttentionFrame.h"

#include "codegen/Philox.h"
#include "dialects/graph/Graph.h"

#include <cmath>

using namespace mlir;

namespace lfc::codegen {
namespace {

constexpr int64_t wordsPerDraw = 4;

enum RandomWord { KeyLow, KeyHigh, Step, FirstSequence, UsedRandomWords };
enum SpanWord { SampleBegin, SampleEnd, TokenNumber, GapBegin, GapEnd };

/// A signed number, held between 0 and `most`.
Expr clampSigned(Expr x, Expr most) {
  ExprBuilder &kernel = *x.builder();
  Value value = x.emit(kernel);
  return min(kernel.create<arith::MaxSIOp>(value, Expr(0).emit(kernel, value.getType())), most);
}

} // namespace

AttentionArguments::AttentionArguments(KernelBuilder &kernel, const AttentionProblem &problem)
    : q(kernel.nextArgument()), k(kernel.nextArgument()), v(kernel.nextArgument()),
      random(problem.dropout != 0 ? kernel.nextArgument() : Value()),
      origin(problem.isBlock() ? kernel.nextArgument() : Value()),
      spans(problem.spanWords != 0 ? kernel.nextArgument() : Value()), out(kernel.nextArgument()),
      lse(kernel.nextArgument()) {}

AttentionFrame::AttentionFrame(KernelBuilder &kernel, const AttentionProblem &problem,
                               const AttentionArguments &arguments, Expr batch,
                               std::optional<Expr> rows)
    : batch(batch), queries(rows ? *rows : toWord(kernel.constant(problem.queries()))),
      keys(rows ? *rows : toWord(kernel.constant(problem.keys()))), kernel(kernel),
      problem(problem), spans(arguments.spans) {
  for (int number = 0; arguments.random && number < UsedRandomWords; ++number)
    random.push_back(kernel.load(arguments.random, number));
  Expr first = problem.cached ? batch * graph::originWords : kernel.constant(0);
  auto place = [&](int number) {
    return arguments.origin ? kernel.load(arguments.origin, first + number) : word(0);
  };
  origin = {place(0), place(1), place(2), place(3)};
}

Expr AttentionFrame::spanWord(Expr token, int64_t number) const {
  Expr entry = batch * problem.length() + toIndex(min(token, problem.length() - 1));
  return kernel.load(spans, entry * problem.spanWords + number);
}

Sight AttentionFrame::sightOf(Expr query) const {
  Expr token = tokenOf(query);
  Interval sample{word(0), word(problem.length())}, gap{word(0), word(0)};
  if (spans)
    sample = {spanWord(token, SampleBegin), spanWord(token, SampleEnd)};
  if (problem.hasGaps)
    gap = {spanWord(token, GapBegin), spanWord(token, GapEnd)};

  Sight sight;
  sight.gapLength = gap.end - gap.begin;
  sight.position = token - sample.begin - sight.gapLength;
  sight.shift = origin.key - sample.begin;
  Expr length = sample.end - sample.begin - sight.gapLength;
  auto ownKey = [&](Expr place) { return clampSigned(place - origin.key, keys); };
  auto keyAt = [&](Expr position) {
    Expr place = sample.begin + clampSigned(position, length);
    return ownKey(problem.hasGaps ? select(place < gap.begin, place, place + sight.gapLength)
                                  : place);
  };
  Exprs bounds = InlineCalls(kernel, problem.mask)({sight.position, length});
  sight.keys = {keyAt(bounds[0]), keyAt(bounds[1])};
  for (size_t hole = 2; hole < bounds.size(); hole += 2)
    sight.holes.push_back({keyAt(bounds[hole]), keyAt(bounds[hole + 1])});
  if (problem.hasGaps) {
    sight.holes.push_back({ownKey(gap.begin), ownKey(gap.end)});
    sight.gapEnd = sight.holes.back().end;
  }
  return sight;
}

Reach AttentionFrame::reachOf(Expr firstQuery, int64_t count, int64_t lanes) const {
  lanes = std::min<int64_t>(lanes, llvm::PowerOf2Ceil(count));
  Expr lane = toWord(kernel.thread()) % lanes;
  auto from = [&](int64_t first) {
    return Reach(sightOf(firstQuery + min(lane + first, count - 1)));
  };
  Reach reach = from(0);
  for (int64_t first = lanes; first < count; first += lanes)
    reach.join(from(first));
  reach.joinLanes(kernel, lanes);
  return reach;
}

Exprs AttentionFrame::scoreArguments(Expr score, Expr head, const Sight *sight, Expr key) const {
  bool isPlaced = problem.score.readsPositions();
  return {score, head + origin.head, isPlaced ? sight->position : 0,
          isPlaced ? sight->positionOf(key) : 0};
}

Expr AttentionFrame::lseIndex(Expr head, Expr query) const {
  return (batch * problem.heads() + toIndex(head)) * problem.queries() + toIndex(query);
}

//===-- Dropout --===//

Expr AttentionFrame::firstElementOf(Expr head, Expr query) const {
  int64_t length = problem.length();
  Expr token = tokenOf(query), place = token;
  Expr sequence = batch + toIndex(origin.sequence) + toIndex(random[FirstSequence]);
  if (problem.spanWords > TokenNumber) {
    Expr number = spanWord(token, TokenNumber);
    length = problem.longest;
    sequence = toIndex(number / length);
    place = number % length;
  }
  Expr wholeHead =
      sequence * std::max(problem.wholeHeads, problem.heads()) + toIndex(head + origin.head);
  Expr row = wholeHead * length + toIndex(place);
  return row * length + toIndex(place + origin.key) - toIndex(token);
}

Expr AttentionFrame::drawKeptBits(Expr counter) const {
  auto value = [&](Expr number) { return number.emit(kernel, kernel.ops().getI32Type()); };
  std::array<Value, wordsPerDraw> words = emitPhilox(
      kernel.ops(), kernel.location(),
      {value(toWord(counter)), value(toWord(counter >> 32)), value(random[Step]), value(0)},
      {value(random[KeyLow]), value(random[KeyHigh])});
  // The least word whose uniform number, its top 24 bits over 2^24, is not below the share.
  auto least =
      static_cast<int32_t>(static_cast<uint32_t>(std::ceil(problem.dropout * 0x1p24)) << 8);
  Expr bits = word(0);
  for (int64_t n = 0; n < wordsPerDraw; ++n)
    bits = bits | select(least <= Expr(kernel, words[n]), word(1 << n), 0);
  return bits;
}

Expr AttentionFrame::keptBits(Expr head, Expr query, Expr firstKey, int64_t count) const {
  // Keys before the first sample have negative indices, which count up to 0 like any others.
  Expr element = firstElementOf(head, query) + toIndex(firstKey);
  Expr counter = kernel.create<arith::ShRSIOp>(element.emit(kernel), Expr(2).emit(kernel));
  Exprs bits = {word(0)};
  kernel.loop(0, count / wordsPerDraw, 1, {&bits}, [&](Expr draw) {
    bits[0] = bits[0] | (drawKeptBits(counter + draw) << (toWord(draw) * wordsPerDraw));
  });
  if (problem.length() % wordsPerDraw == 0 && !problem.isBlock() &&
      problem.spanWords <= TokenNumber)
    return bits[0];
  // A row may begin anywhere in a draw, and its keys then reach into one more.
  Expr skipped = toWord(element) % wordsPerDraw;
  kernel.when(skipped != 0,
              [&] {
                Expr last = drawKeptBits(counter + count / wordsPerDraw);
                bits[0] = (bits[0] >> skipped) | (last << (count - skipped));
              },
              {&bits});
  return bits[0];
}

} // namespace lfc::codegen
