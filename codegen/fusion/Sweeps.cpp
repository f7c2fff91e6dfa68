#include "codegen/fusion/Sweeps.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::codegen {
namespace {

using Values = SmallVector<Value>;

/// These wait until all loads are done, since an output may lie over an input.
using Stores = SmallVector<std::tuple<unsigned, Position, Value>>;

void emitOutputs(ElementEmitter &e, ArrayRef<unsigned> outputs, const Position &position,
                 Stores &stores) {
  for (unsigned output : outputs) {
    Value result = e.plan.getResults()[output];
    auto pairs = result.getDefiningOp<ConcatOp>();
    if (!pairs) {
      stores.emplace_back(output, position, e.emit(result, position));
      continue;
    }
    std::array parts = {e.emit(pairs.getParts()[0], position),
                        e.emit(pairs.getParts()[1], position)};
    std::array<Position, 2> places = e.pairsAt(position, e.plan.getDomain().shape);
    for (int64_t half : {0, 1}) {
      auto source = [&](int64_t lane) {
        return lane % 2 * e.options.width + (half * e.options.width + lane) / 2;
      };
      stores.emplace_back(output, places[half],
                          position.wide ? e.shuffle(parts[0], parts[1], source) : parts[half]);
    }
  }
}

void store(ElementEmitter &e, const Stores &stores) {
  for (const auto &[output, place, element] : stores)
    e.store(output, place, element);
}

void storeOutputs(ElementEmitter &e, ArrayRef<unsigned> outputs, const Position &position) {
  Stores stores;
  emitOutputs(e, outputs, position, stores);
  store(e, stores);
}

class StripEmitter {
public:
  StripEmitter(ElementEmitter &emitter, const Team &team)
      : e(emitter), plan(e.plan), index(e.index), team(team), wide(e.options.width > 1),
        turns(llvm::divideCeilSigned(plan.columns(), team.size * e.options.width)) {
    for (auto [output, result] : llvm::enumerate(plan.getResults())) {
      if (auto op = result.getDefiningOp<StripSumOp>()) {
        auto type = MemRefType::get(turns * e.options.width, e.b.getF32Type());
        Value totals = memref::AllocaOp::create(e.b, type, e.b.getI64IntegerAttr(64));
        stripSums.push_back({op.getInput(), static_cast<unsigned>(output), totals});
      } else {
        (plan.spansDomain(result) ? elementOutputs : rowOutputs).push_back(output);
      }
    }
    if (team.unrolled)
      for (int64_t turn = 0; turn < turns; ++turn)
        unrolledTurns.push_back(turnAt(index.constant(turn), turn + 1 == turns));
  }

  void emitStrip(Value strip) {
    forEachTotal([&](const StripSum &sum, const Turn &turn) {
      e.storeFlat(sum.totals, turn.slot, e.literal(0, wide));
    });
    Value first = index.multiply(strip, plan.stripRows());
    if (plan.stripRows() == 1)
      emitRow(first);
    else
      e.loop(first, endOfStrip(first), [&](Value row) { emitRow(row); });
    forEachTotal([&](const StripSum &sum, const Turn &turn) {
      e.store(sum.output, e.positionAt({strip, turn.column}),
              e.loadFlat(sum.totals, turn.slot, wide));
    });
  }

private:
  /// A member keeps the totals of its own columns in private memory until the strip ends.
  struct StripSum {
    Value input;
    unsigned output;
    Value totals;
  };

  /// One of a member's vectors in a row.
  struct Turn {
    Value column;
    Value slot;     ///< in `StripSum::totals`
    Value isInside; ///< null where it always is
  };

  Value endOfStrip(Value first) {
    Value end = index.atMost(index.add(first, plan.stripRows()), plan.rows());
    if (!plan.limit())
      return end;
    return arith::MaxUIOp::create(e.b, first,
                                  arith::MinUIOp::create(e.b, end, neededRuns(e, plan.columns())));
  }

  Turn turnAt(Value turn, bool mayBeLast) {
    int64_t width = e.options.width;
    Value column = index.multiply(index.add(index.multiply(turn, team.size), team.member), width);
    bool ragged = mayBeLast && plan.columns() % (team.size * width) != 0;
    return {column, index.multiply(turn, width),
            ragged ? index.isBelow(column, plan.columns()) : nullptr};
  }

  /// `body` gets up to `together` turns, all inside the row. A long row is swept `backward` after a
  /// sweep forward, since the cache then still has its end.
  Values sweep(Values carried, function_ref<Values(ArrayRef<Turn>, ValueRange)> body,
               int64_t together = 1, bool backward = false) {
    auto guarded = [&](const Turn &turn, ValueRange values) {
      return e.when(turn.isInside, values, [&] { return body(turn, values); });
    };
    if (team.unrolled) {
      for (const Turn &turn : unrolledTurns)
        carried = guarded(turn, carried);
      return carried;
    }
    // LLVM would unroll a shorter loop, and keep the row in more registers than there are.
    int64_t wholeTurns = plan.columns() / (team.size * e.options.width);
    together = std::clamp<int64_t>(wholeTurns / 3, 1, together);
    int64_t groups = wholeTurns / together;
    auto sweepGroups = [&] {
      auto sweepGroup = [&](Value group, ValueRange values) {
        if (backward)
          group = arith::SubIOp::create(e.b, index.constant(groups - 1), group);
        Value first = index.multiply(group, together);
        auto turnOf = [&](int64_t own) { return turnAt(index.add(first, own), false); };
        return body(llvm::map_to_vector(llvm::seq(together), turnOf), values);
      };
      if (groups > 0)
        carried = e.loop(index.constant(0), index.constant(groups), carried, sweepGroup);
    };
    if (!backward)
      sweepGroups();
    SmallVector<Turn> rest;
    for (int64_t turn = groups * together; turn < turns; ++turn)
      rest.push_back(turnAt(index.constant(turn), turn + 1 == turns));
    if (!rest.empty() && rest.back().isInside)
      carried = guarded(rest.pop_back_val(), carried);
    if (!rest.empty())
      carried = body(rest, carried);
    if (backward)
      sweepGroups();
    return carried;
  }

  void forEachTotal(function_ref<void(const StripSum &, const Turn &)> body) {
    for (const StripSum &sum : stripSums)
      sweep({}, [&](ArrayRef<Turn> own, ValueRange) {
        for (const Turn &turn : own)
          body(sum, turn);
        return Values();
      });
  }

  void emitRow(Value number) {
    Position row{index.delinearize(number, ArrayRef(plan.getDomain().shape).drop_back())};
    for (int64_t stage = 0; stage < plan.getStageCount(); ++stage)
      emitStage(stage, row);
    if (!rowOutputs.empty())
      e.when(team.size > 1 ? index.isBelow(team.member, 1) : nullptr,
             [&] { storeOutputs(e, rowOutputs, row); });
  }

  void emitStage(int64_t stage, const Position &row) {
    SmallVector<ReduceOp> reductions;
    for (auto op : plan.getBody().getOps<ReduceOp>())
      if (op.isRowReduction() && plan.stageOf(op.getInput()) == stage)
        reductions.push_back(op);
    auto kinds = llvm::map_to_vector(reductions, [](ReduceOp op) { return op.getKind(); });
    auto outputs = llvm::filter_to_vector(
        elementOutputs, [&](unsigned i) { return plan.stageOf(plan.getResults()[i]) == stage; });

    Values totals = llvm::map_to_vector(kinds, [&](ReduceKind k) { return e.identityOf(k, wide); });
    auto take = [&](ArrayRef<Turn> own, Values after) {
      Stores stores;
      for (const Turn &turn : own) {
        Position position = e.positionAt(row.coordinates);
        position.coordinates.push_back(turn.column);
        for (auto [op, total] : llvm::zip_equal(reductions, after))
          total = e.combine(op.getKind(), total, e.emit(op.getInput(), position));
        for (const StripSum &sum : stripSums)
          if (plan.stageOf(sum.input) == stage)
            e.storeFlat(sum.totals, turn.slot,
                        e.combine(ReduceKind::Sum, e.loadFlat(sum.totals, turn.slot, wide),
                                  e.emit(sum.input, position)));
        emitOutputs(e, outputs, position, stores);
      }
      store(e, stores);
      return after;
    };
    // Results that wait to be stored take registers too.
    int64_t together = llvm::divideCeilSigned(team.turnsInFlight, outputs.empty() ? 1 : 2);
    totals = sweep(totals, take, together, /*backward=*/team.size > 1 && stage % 2 == 1);
    for (unsigned output : outputs)
      e.markStored(output);

    for (auto [kind, total] : llvm::zip_equal(kinds, totals))
      total = reduceLanes(kind, total);
    if (team.size > 1 && !totals.empty())
      team.reduce(totals, kinds);
    for (auto [op, total] : llvm::zip_equal(reductions, totals))
      e.define(op, row, total);
  }

  /// In a fixed tree, which unlike `vector.reduction` is both repeatable and short.
  Value reduceLanes(ReduceKind kind, Value total) {
    if (!wide)
      return total;
    Values lanes;
    for (int64_t lane = 0; lane < e.options.width; ++lane)
      lanes.push_back(vector::ExtractOp::create(e.b, total, lane));
    for (size_t half = lanes.size() / 2; half > 0; half /= 2)
      for (size_t lane = 0; lane < half; ++lane)
        lanes[lane] = e.combine(kind, lanes[lane], lanes[lane + half]);
    return lanes[0];
  }

  ElementEmitter &e;
  const KernelPlan &plan;
  const IndexMath &index;
  const Team &team;
  const bool wide;
  const int64_t turns;
  SmallVector<Turn> unrolledTurns;
  SmallVector<StripSum> stripSums;
  SmallVector<unsigned> elementOutputs, rowOutputs;
};

} // namespace

Value neededRuns(ElementEmitter &e, int64_t elements) {
  int64_t all = ShapedType::getNumElements(e.plan.getDomain().shape), runs = e.plan.limitRuns();
  Value needed = e.index.constant(all);
  if (Value limit = e.plan.limit())
    needed = e.index.multiply(e.index.atMost(e.index.from(e.emit(limit, {})), runs), all / runs);
  return e.index.divide(e.index.add(needed, elements - 1), elements);
}

void emitElements(ElementEmitter &e, Value number) {
  Value first = e.index.multiply(number, e.options.width);
  storeOutputs(e, llvm::to_vector(llvm::seq<unsigned>(e.plan.getResults().size())),
               e.positionAt(e.index.delinearize(first, e.plan.getDomain().shape)));
}

void emitStrips(ElementEmitter &emitter, const Team &team,
                function_ref<void(function_ref<void(Value)>)> forEachStrip) {
  StripEmitter strips(emitter, team);
  forEachStrip([&](Value strip) { strips.emitStrip(strip); });
}

} // namespace lfc::codegen
