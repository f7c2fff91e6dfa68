#include "codegen/tiles/scan/Channels.h"

#include "codegen/tiles/scan/ScanKernels.h"

#include <bit>
#include <numbers>

namespace lfc::codegen::scan {
namespace {

RegisterTile product(ChunkKernel &k, const RegisterTile &a, const RegisterTile &b) {
  return k.map(a.layout, [&](const Element &e) { return a[e] * b[e]; });
}

/// sums += a x b, element by element.
void addProduct(ChunkKernel &k, RegisterTile &sums, const RegisterTile &a, const RegisterTile &b) {
  sums = k.map(sums.layout, [&](const Element &e) { return multiplyAdd(a[e], b[e], sums[e]); });
}

/// 1 for each token that no sample's start parts from that edge of the chunk, and else 0.
RegisterTile reaches(ChunkKernel &k, Expr item, Factor edge, const Layout &layout) {
  RegisterTile own = k.factorsOfRows(item, edge, layout);
  return k.map(own.layout, [&](const Element &e) { return max(own[e], 0.0F); });
}

Expr isOnLevel(const Element &pair, Expr level) {
  Expr apart = pair.row() ^ pair.column();
  return ((apart >> level) == 0) & (pair.column() <= pair.row()) & ((1 << level) / 2 <= apart);
}

/// Replaces each column of an f32 tile with its running sums, which include their own row.
void sumAlongColumns(ChunkKernel &k, const SharedTile &tile, ScanDirection direction) {
  k.barrier();
  k.loop(k.thread(), tile.columns(), k.kernel().threads, {}, [&](Expr column) {
    Exprs sum = {0.0F};
    k.loop(0, tile.rows(), 1, {&sum}, [&](Expr round) {
      Expr row = direction == ScanDirection::Forward ? round : tile.rows() - 1 - round;
      sum[0] = sum[0] + k.loadRun(tile, row, column, 1).front();
      k.storeElement(tile, row, column, sum[0]);
    });
  });
  k.barrier();
}

/// Some channels of a chunk's queries and keys, and their decays.
class ChannelSlice {
public:
  ChannelSlice(ChunkKernel &k, const ChunkKernel::Chunk &chunk, Expr head, Expr column)
      : k(k), layout(k.sumsLayout(k.plan.tokens, k.plan.channels)),
        queries(k.load(k.rowsOf(k.at.query, chunk, head, column), layout)),
        keys(k.load(k.rowsOf(k.at.key, chunk, head, column), layout)),
        levelQueries(k.shared(k.plan.tokens, k.plan.channels)),
        levelKeys(k.shared(k.plan.tokens, k.plan.channels)),
        logs(k.shared(k.plan.tokens, k.plan.channels, k.ops().getF32Type())) {
    RegisterTile own = k.load(k.rowsOf(k.at.logDecay, chunk, head, column), layout);
    k.barrier();
    k.store(k.map(layout, [&](const Element &e) { return own[e] * std::numbers::log2e_v<float>; }),
            logs);
    sumAlongColumns(k, logs, ScanDirection::Forward);
  }

  /// The decay between each token and the one that `other` names for it.
  RegisterTile decaysTo(llvm::function_ref<Expr(Expr)> other) const {
    RegisterTile own = k.load(logs, layout);
    return k.map(layout, [&](const Element &e) {
      Expr difference = own[e] - k.loadRun(logs, other(e.row()), e.column(), 1).front();
      return fastExp2(min(difference, 0.0F - difference));
    });
  }
  RegisterTile toEnd() const {
    return decaysTo([&](Expr) { return k.constant(k.plan.tokens - 1); });
  }
  RegisterTile fromStart() const {
    RegisterTile own = k.load(logs, layout);
    return k.map(layout, [&](const Element &e) { return fastExp2(own[e]); });
  }
  /// The whole chunk's.
  Expr across(Expr column) const {
    return fastExp2(k.loadRun(logs, k.constant(k.plan.tokens - 1), column, 1).front());
  }

  /// Calls `body` with each level and its factors, once it has stored the queries and keys times
  /// those. The body needs a barrier before it reads them.
  void forEachLevel(llvm::ArrayRef<Exprs *> variables,
                    llvm::function_ref<void(Expr, const RegisterTile &)> body) const {
    k.loop(0, std::bit_width<uint64_t>(k.plan.tokens), 1, variables, [&](Expr level) {
      RegisterTile factors = decaysTo(
          [&](Expr token) { return (token >> level << level) + max((1 << level) / 2, 1) - 1; });
      k.store(product(k, queries, factors), levelQueries);
      k.store(product(k, keys, factors), levelKeys);
      body(level, factors);
      k.barrier();
    });
  }

  ChunkKernel &k;
  const Layout layout;
  const RegisterTile queries, keys;
  const SharedTile levelQueries, levelKeys;
  const SharedTile logs; ///< from the chunk's start through each token, in base 2
};

/// A block has `plan.channels` of one item, and gives their d_query, d_key and d_log_decay.
///
/// A decay counts for each term that spans it. So its gradient sums what is `arriving` at its own
/// and later tokens, what is `leaving` the chunk from earlier ones, and what passes through.
class ChannelGradients {
public:
  ChannelGradients(const KernelSite &site, const Plan &plan)
      : plan(plan), slices(ceilDiv(plan.stateSize, plan.channels)),
        k(site, "_d_channels", plan, plan.items() * slices, plan.chunkWarps),
        layout(k.sumsLayout(plan.tokens, plan.channels)),
        square(k.sumsLayout(plan.tokens, plan.tokens)), dQueries(layout, 0.0F), dKeys(dQueries),
        dLeaving(dQueries), arriving(dQueries), dQueryScores(k.shared(plan.tokens, plan.tokens)),
        dKeyScores(k.shared(plan.tokens, plan.tokens)) {
    auto coordinates = delinearize(k.block(), {plan.batch, plan.chunks, plan.heads, slices});
    chunk = {coordinates[0], coordinates[1]};
    head = coordinates[2];
    column = coordinates[3] * plan.channels;
    item = k.itemOf(chunk, head);
  }

  GpuKernel emit() {
    k.unlessPadding(chunk, [&] {
      sumOverValues();
      const ChannelSlice slice(k, chunk, head, column);
      RegisterTile leaving = addDecaysToEdges(slice);
      addLevels(slice);
      k.store(dQueries, k.rowsOf(k.at.dQuery, chunk, head, column));
      k.store(dKeys, k.rowsOf(k.at.dKey, chunk, head, column));
      storeDecayGradient(slice, leaving);
    });
    return k.kernel();
  }

private:
  /// The gradients of the scores, and those that come by way of the state, still without decays.
  void sumOverValues() {
    ChunkKernel::Scope scope(k);
    const int64_t depth = std::min(plan.rows, plan.channels);
    SharedTile dOutputs = k.shared(plan.tokens, depth), dValues = k.shared(plan.tokens, depth);
    SharedTile updates = k.shared(plan.tokens, depth);
    SharedTile state = k.shared(depth, plan.channels), dState = k.shared(depth, plan.channels);
    RegisterTile ofQueries(square, 0.0F), ofKeys = ofQueries;
    passing = {0.0F};
    auto add = [&](Expr first) {
      k.copy(k.rowsOf(k.at.output, chunk, head, first), dOutputs);
      k.copy(k.rowsOf(k.at.dValue, chunk, head, first), dValues);
      k.copy(k.updatesOf(chunk, head, first), updates);
      k.copy(k.tileOf(plan.states, item, first, column), state);
      k.copy(k.tileOf(plan.dStates, item, first, column), dState);
      k.awaitCopies();
      k.multiply(ofQueries, dOutputs, updates.transposed());
      k.multiply(ofKeys, dValues, updates.transposed());
      k.multiply(dQueries, dOutputs, state);
      k.multiply(dKeys, dValues, state);
      k.multiply(dLeaving, updates, dState);
      k.loop(0, depth, 1, {&passing}, [&](Expr row) {
        auto own = [&](const SharedTile &tile) {
          return widen(k.loadRun(tile, row, k.thread() % plan.channels, 1).front());
        };
        passing[0] = multiplyAdd(own(state), own(dState), passing[0]);
      });
      k.barrier();
    };
    k.loop(0, plan.headSize, depth,
           {&ofQueries.values, &ofKeys.values, &dQueries.values, &dKeys.values, &dLeaving.values,
            &passing},
           add);
    storeScoreGradients(ofQueries, ofKeys);
  }

  void storeScoreGradients(const RegisterTile &ofQueries, const RegisterTile &ofKeys) {
    RegisterTile edge = k.factorsOfRows(item, Factor::FromStart, square);
    auto inSample = [&](const Element &e, Expr x) {
      Expr reach = select(edge[e] < 0.0F, -1.0F - edge[e], plan.tokens);
      return select(toReal(e.row()) - toReal(e.column()) <= reach, x, 0.0F);
    };
    RegisterTile diagonal = ChunkKernel::partialSums(square);
    k.store(k.map(square, [&](const Element &e) { return inSample(e, ofQueries[e]); }),
            dQueryScores);
    k.store(k.map(square,
                  [&](const Element &e) {
                    Expr isOwn = e.row() == e.column();
                    diagonal[e] = select(isOwn, ofKeys[e], diagonal[e]);
                    return select(isOwn, 0.0F, inSample(e, 0.0F - ofKeys[e]));
                  }),
            dKeyScores);
    k.storeBetaGradient(k.sumRows(diagonal), chunk, head, column);
  }

  /// Returns what is leaving.
  RegisterTile addDecaysToEdges(const ChannelSlice &slice) {
    RegisterTile fromStart =
        product(k, slice.fromStart(), reaches(k, item, Factor::FromStart, layout));
    dQueries = product(k, dQueries, fromStart);
    dKeys = k.map(layout, [&](const Element &e) { return 0.0F - dKeys[e] * fromStart[e]; });
    addProduct(k, arriving, slice.queries, dQueries);
    addProduct(k, arriving, slice.keys, dKeys);
    dLeaving =
        product(k, product(k, dLeaving, slice.toEnd()), reaches(k, item, Factor::ToEnd, layout));
    dKeys = k.map(layout, [&](const Element &e) { return dKeys[e] + dLeaving[e]; });
    return product(k, slice.keys, dLeaving);
  }

  /// What is arriving takes the rounded operands, so that a pair's term cancels exactly.
  void addLevels(const ChannelSlice &slice) {
    ChunkKernel::Scope scope(k);
    SharedTile ofQueries = k.shared(plan.tokens, plan.tokens),
               ofKeys = k.shared(plan.tokens, plan.tokens);
    auto add = [&](Expr level, const RegisterTile &factors) {
      for (auto [all, own] : {std::pair(dQueryScores, ofQueries), std::pair(dKeyScores, ofKeys)}) {
        RegisterTile each = k.load(all, square);
        k.store(k.map(square,
                      [&](const Element &e) { return select(isOnLevel(e, level), each[e], 0.0F); }),
                own);
      }
      k.barrier();
      RegisterTile asQuery(layout, 0.0F), asLater = asQuery, asEarlier = asQuery;
      k.multiply(asQuery, ofQueries, slice.levelKeys);
      addProduct(k, dQueries, asQuery, factors);
      addProduct(k, arriving, asQuery, k.load(slice.levelQueries, layout));
      k.multiply(asLater, ofKeys, slice.levelKeys);
      k.multiply(asEarlier, ofQueries.transposed(), slice.levelQueries);
      k.multiply(asEarlier, ofKeys.transposed(), slice.levelKeys);
      RegisterTile keys = k.load(slice.levelKeys, layout);
      k.forEach(layout, [&](const Element &e) {
        dKeys[e] = multiplyAdd(asLater[e] + asEarlier[e], factors[e], dKeys[e]);
        arriving[e] = multiplyAdd(asLater[e] - asEarlier[e], keys[e], arriving[e]);
      });
    };
    slice.forEachLevel({&dQueries.values, &dKeys.values, &arriving.values}, add);
  }

  void storeDecayGradient(const ChannelSlice &slice, const RegisterTile &leaving) {
    mlir::Type f32 = k.ops().getF32Type();
    SharedTile later = k.shared(plan.tokens, plan.channels, f32);
    SharedTile earlier = k.shared(plan.tokens, plan.channels, f32);
    k.store(arriving, later);
    k.store(leaving, earlier);
    k.barrier();
    k.when(k.thread() < plan.channels, [&] { // it joins the last token's, and so reaches all
      Expr last = k.constant(plan.tokens - 1);
      Expr across =
          slice.across(k.thread()) * max(k.loadFactor(item, Factor::FromStart, last), 0.0F);
      k.storeElement(
          later, last, k.thread(),
          multiplyAdd(passing[0], across, k.loadRun(later, last, k.thread(), 1).front()));
    });
    sumAlongColumns(k, later, ScanDirection::Backward);
    sumAlongColumns(k, earlier, ScanDirection::Forward);
    RegisterTile from = k.load(later, layout);
    auto sum = [&](const Element &e) {
      Expr before = k.loadRun(earlier, max(e.row(), 1) - 1, e.column(), 1).front();
      return from[e] + select(e.row() == 0, 0.0F, before);
    };
    k.store(k.map(layout, sum), k.rowsOf(k.at.dLogDecay, chunk, head, column));
  }

  const Plan &plan;
  int64_t slices;
  ChunkKernel k;
  Layout layout, square; ///< of [tokens, channels], and of [tokens, tokens]
  RegisterTile dQueries, dKeys, dLeaving, arriving;
  SharedTile dQueryScores, dKeyScores;
  Exprs passing; ///< state . d_state, in the channel that has the thread's number
  ChunkKernel::Chunk chunk;
  Expr head, column, item;
};

} // namespace

void findChannelScores(ChunkKernel &k, const ChunkKernel::Chunk &chunk, Expr head,
                       RegisterTile &ofKeys, RegisterTile &ofQueries) {
  const Plan &plan = k.plan;
  ChunkKernel::Scope scope(k);
  Expr item = k.itemOf(chunk, head);
  const std::array<Exprs *, 2> scores = {&ofKeys.values, &ofQueries.values};
  k.loop(0, plan.stateSize, plan.channels, scores, [&](Expr column) {
    const ChannelSlice slice(k, chunk, head, column);
    auto leave = [&](const RegisterTile &x, const RegisterTile &decays, const Section &section) {
      k.store(product(k, x, decays), k.tileOf(section, item, 0, column));
    };
    RegisterTile fromStart = slice.fromStart();
    leave(slice.queries, fromStart, plan.queriesFromStart);
    leave(slice.keys, fromStart, plan.keysFromStart);
    leave(slice.keys, slice.toEnd(), plan.keysToEnd);
    k.when((k.thread() < plan.channels) & (column + k.thread() < plan.stateSize), [&] {
      k.arrayOf(plan.across)
          .store({item + plan.across.first, 0, column + k.thread()}, slice.across(k.thread()));
    });
    slice.forEachLevel(scores, [&](Expr level, const RegisterTile &) {
      k.barrier();
      for (auto [sums, left] :
           {std::pair(&ofKeys, slice.levelKeys), std::pair(&ofQueries, slice.levelQueries)}) {
        RegisterTile all(sums->layout, 0.0F);
        k.multiply(all, left, slice.levelKeys.transposed());
        k.forEach(all.layout, [&](const Element &e) {
          (*sums)[e] = (*sums)[e] + select(isOnLevel(e, level), all[e], 0.0F);
        });
      }
    });
  });
}

/// output = Q+ S^T + P U, for a panel of one item's values.
GpuKernel emitOutputs(const KernelSite &site, const Plan &plan) {
  const int64_t width = std::min(plan.rows, panel), parts = ceilDiv(plan.headSize, width);
  ChunkKernel k(site, "_outputs", plan, plan.items() * parts, plan.chunkWarps);
  auto coordinates = delinearize(k.block(), {plan.batch, plan.chunks, plan.heads, parts});
  const ChunkKernel::Chunk chunk{coordinates[0], coordinates[1]};
  Expr head = coordinates[2], first = coordinates[3] * width, item = k.itemOf(chunk, head);
  k.unlessPadding(chunk, [&] {
    SharedTile queries = k.shared(plan.tokens, plan.columns), state = k.shared(width, plan.columns);
    SharedTile scores = k.shared(plan.tokens, plan.tokens), updates = k.shared(plan.tokens, width);
    k.copy(k.tileOf(plan.queriesFromStart, item), queries);
    k.copy(k.tileOf(plan.states, item, first), state);
    k.copy(k.tileOf(plan.scores, item), scores);
    k.copy(k.updatesOf(chunk, head, first), updates);
    k.awaitCopies();
    RegisterTile output(k.sumsLayout(plan.tokens, width), 0.0F);
    k.multiply(output, queries, state.transposed());
    output = product(k, output, reaches(k, item, Factor::FromStart, output.layout));
    k.multiply(output, scores, updates);
    k.storeCoalesced(output, k.rowsOf(k.at.output, chunk, head, first));
  });
  return k.kernel();
}

GpuKernel emitChannelGradients(const KernelSite &site, const Plan &plan) {
  return ChannelGradients(site, plan).emit();
}

} // namespace lfc::codegen::scan
