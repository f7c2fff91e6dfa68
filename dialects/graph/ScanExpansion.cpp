// Unrolled, a scan says that token s adds to the output of each token t from itself on:
//
//     output[t] += (query[t] . key[s]) x decay(s, t) x value[s]
//     decay(s, t) = exp(the sum of log_decay over s < u <= t)
//
// Where both are in one chunk, that is an attention with `decay` for its mask. Otherwise the decay
// has three factors: from s to its chunk's end, across the chunks between, and from the start of
// t's chunk to t. So each chunk sums its tokens into a state, a short recurrence carries the states
// from chunk to chunk, and each token reads the state that its chunk began with. A sample's start
// makes the factors that span it zero.
//
// The gradient of log_decay[u] is the sum of output's gradient times those terms that span u. It is
// taken case by case. As a difference of sums over the whole sequence it would cost less, but
// rounding would swamp it.
//
// Chunks are the outermost dimension of everything, so that any run of them is dense.

#include "dialects/graph/Recurrence.h"

using namespace mlir;

namespace lfc::graph {
namespace {

/// A run of chunks is unrolled, and its kernel has a result for each.
constexpr int64_t mostChunksInRun = 8;

/// The state that each step of state = factor x state + term begins with, from zero. `terms` is
/// [steps, heads, elements], and `factors` [steps, heads]. Each run of steps is folded into one,
/// the same is done to those, and each run then starts from its result: a kernel each way for a
/// level.
Tensor carryStates(Tensor terms, Tensor factors, Direction direction) {
  int64_t steps = terms.shape()[0], heads = terms.shape()[1], elements = terms.shape()[2];
  int64_t runs = llvm::divideCeilSigned(steps, mostChunksInRun);
  int64_t run = llvm::divideCeilSigned(steps, runs);
  Shape shape = {runs, 1, heads, elements};
  auto termAt = zeroPadded(terms, 0, runs * run)
                    .reshape({runs, run, heads, elements})
                    .widened()
                    .splitEvenly(1, run);
  auto factorAt =
      zeroPadded(factors, 0, runs * run).reshape({runs, run, heads}).splitEvenly(1, run);
  Shape order = llvm::to_vector<4>(llvm::seq(run));
  if (direction == Direction::Backward)
    std::ranges::reverse(order);
  auto advance = [&](Tensor state, int64_t step) {
    return state * factorAt[step].alongRows(elements) + termAt[step];
  };

  Tensor state = termAt[0].filled(0);
  if (runs > 1) {
    Tensor term = termAt[order[0]], factor = factorAt[order[0]];
    for (int64_t step : llvm::drop_begin(order)) {
      term = advance(term, step);
      factor = factor * factorAt[step];
    }
    term = term.reshape({runs, heads, elements});
    state = carryStates(term, factor.reshape({runs, heads}), direction).reshape(shape);
  }
  SmallVector<Tensor> starts(run);
  for (int64_t step : order) {
    starts[step] = state.apply<CopyOp>().to(terms.element());
    state = advance(state, step);
  }
  return withoutPadding(concat(starts, 1).reshape({runs * run, heads, elements}), 0, steps);
}

/// As `carryStates`, where each lane's steps are a piece of a ring, and go on from the pieces
/// before. A first pass finds what each piece does to a state, and a second starts from the result.
Tensor carryRoundRing(Tensor terms, Tensor factors, Direction direction, const RingPieces &ring,
                      int64_t pieces) {
  GraphBuilder &b = terms.getBuilder();
  const int64_t steps = terms.shape()[0], lanes = terms.shape()[1], elements = terms.shape()[2];
  const bool isForward = direction == Direction::Forward;
  auto after = [&](Tensor first, Tensor rest) {
    return isForward ? concat({first, rest}, 0) : concat({rest, first}, 0);
  };
  Tensor ownFactors = after(b.constant(typeOf(factors).clone({1, lanes}), 0), factors);
  auto startsFrom = [&](Tensor first, Tensor own) {
    Tensor all = carryStates(after(first, own), ownFactors, direction);
    return isForward ? all.split(0, {1, steps}).back() : all.split(0, {steps, 1}).front();
  };
  auto atEnd = [&](Tensor x) { return sliceAt(x, 0, isForward ? steps - 1 : 0).widened(); };

  Tensor total = atEnd(carryStates(terms, factors, direction)) * atEnd(factors).alongRows(elements);
  total = total + atEnd(terms);
  Tensor kept = startsFrom(b.constant(typeOf(factors).clone({1, lanes, 1}), 1),
                           b.constant(typeOf(factors).clone({steps, lanes, 1}), 0));
  kept = atEnd(kept).flattened() * atEnd(factors);

  Tensor totals = ring.gather(total.reshape({pieces, lanes / pieces * elements}));
  Tensor allKept = ring.gather(kept.reshape({pieces, lanes / pieces}));
  const int64_t all = totals.shape()[0];
  Tensor firsts = carryStates(totals.reshape({all, lanes / 2, elements}),
                              allKept.reshape({all, lanes / 2}), direction);
  Tensor first = ring.keep(firsts.reshape(totals.shape()), {1, lanes, elements});
  return startsFrom(first.to(terms.element()), terms);
}

/// `x` times a number for each token and head, in f32. A token's heads are one vector here, as they
/// are in the kernels before and after a scan, so that it joins those.
Tensor scaledByHead(Tensor x, Value scale) {
  Shape flat = {x.shape()[0], x.shape()[1], x.shape()[2] * x.shape()[3]};
  return x.reshape(flat).widened() * x.getBuilder()(scale).alongRows(x.shape()[3]).reshape(flat);
}

/// What the state takes in.
template <typename Op>
Tensor steppedValue(GraphBuilder &b, Op op) {
  Tensor value = b(op.getValue());
  return op.getScales().empty()
             ? value
             : scaledByHead(value, op.getScales()[0]).to(value.element()).reshape(value.shape());
}

/// A scan's operands, cut into chunks. There is a matrix for each chunk, sequence and group, or for
/// each of a group's heads too. In the shapes below, `...` stands for [chunks, batch, groups].
class ChunkedScan {
public:
  template <typename Op>
  ChunkedScan(GraphBuilder &b, const DeviceMesh &mesh, Op op)
      : b(b), ring(mesh), element(op.getValue().getType().getElementType()),
        batch(shapeOf(op.getKey())[0] * ring.count()),
        length(shapeOf(op.getKey())[1] / ring.count()), groups(shapeOf(op.getKey())[2]),
        heads(shapeOf(op.getValue())[2] / groups), size(shapeOf(op.getValue())[3]),
        stateSize(shapeOf(op.getKey())[3]), tokens(std::min(op.getChunk(), length)),
        chunks(llvm::divideCeilSigned(length, tokens)), matrices(chunks * batch * groups) {
    if (op.getPositions())
      positions = paddedPositions(ring.parted(b(op.getPositions())), chunks * tokens)
                      .reshape({batch, chunks, tokens})
                      .transpose({1, 0, 2});
    findDecays(b(op.getLogDecay()));
    auto byGroup = [&](Value x) {
      return stacked(cut(b(x), {groups, stateSize}).transpose({1, 0, 3, 2, 4}), stateSize);
    };
    queries = byGroup(op.getQuery());
    keys = byGroup(op.getKey());
    values = cut(steppedValue(b, op), {groups, heads, size});
  }

  /// The output and, if there is a `state` to go on from, the next one.
  SmallVector<Value> forward(Value state) {
    Tensor scores = batchMatmul(queries, keys, {.transposeRhs = true});
    Tensor weights = weightsOf(scores, decaysWithin());
    Tensor output = fromHeads(batchMatmul(weights, byHead(values)));
    if (chunks == 1 && !state && !ring.hasRing())
      return {joined(output)};

    Tensor added = batchMatmul(byGroup(values, toEnd), keys, {.transposeLhs = true});
    Tensor states =
        state ? b(state).to(element).reshape(added.shape()) : carried(added, Direction::Forward);
    Tensor read = batchMatmul(queries, states, {.transposeRhs = true});
    output = joined(output + fromGroups(read, fromStart));
    if (!state)
      return {output};
    ArrayRef<int64_t> shape = shapeOf(state);
    Tensor kept = b(state) * across.reshape(shape.take_front(2)).broadcast(shape, {0, 1});
    return {output, kept + added.reshape(shape).widened()};
  }

  /// The gradients of the query, key, value and decay.
  SmallVector<Value> backward(Tensor outputGradient) {
    Tensor g = cut(outputGradient, {groups, heads, size});
    Gradients sums = gradientsWithin(g);
    if (chunks > 1 || ring.hasRing())
      addGradientsBetween(g, sums);
    Tensor ofValues = joined(sums.values); // before another matmul, to join the sum's kernel
    Tensor decays = sums.arriving + sumsAfter(sums.arriving);
    if (sums.leaving)
      decays = decays + sums.leaving;
    auto ofGroups = [&](Tensor x) {
      return joined(x.reshape(withinGroups({tokens, stateSize})).transpose({1, 0, 3, 2, 4}));
    };
    Tensor ofDecays = decays.transpose({1, 0, 4, 2, 3}).apply<CopyOp>();
    return {ofGroups(sums.queries), ofGroups(sums.keys), ofValues,
            trimmed(ofDecays.reshape({batch, chunks * tokens, groups * heads}))};
  }

private:
  struct Gradients {
    Tensor queries, keys; ///< as matrices
    Tensor values;        ///< as `cut` has them
    /// [..., heads, tokens]. A decay's gradient is the sum of `arriving` from its token to the
    /// chunk's end, plus `leaving`, which may be null.
    Tensor arriving, leaving;
  };

  Gradients gradientsWithin(Tensor g) {
    Tensor scores = batchMatmul(queries, keys, {.transposeRhs = true}), gByHead = byHead(g);
    Tensor dWeights = batchMatmul(gByHead, byHead(values), {.transposeRhs = true});
    Tensor decays = decaysWithin(), weights = weightsOf(scores, decays);
    Tensor dScoresByHead = dWeights.reshape(decays.shape()).widened() * decays;
    // A pair counts from its later token back, and is taken off again from its earlier one back.
    Tensor pairs = keepWhere(less(b.iota(decays.shape(), 5), b.iota(decays.shape(), 4)),
                             dScoresByHead * forEachHead(scores));
    Tensor byLater = pairs.rowSum();
    Gradients sums{.arriving = byLater - pairs.reduce(ReduceKind::Sum, 4)};
    Tensor stored = dScoresByHead.to(element).widened();
    Tensor dScores = stored.reduce(ReduceKind::Sum, 3).to(element).reshape(scores.shape());
    sums.queries = batchMatmul(dScores, keys);
    sums.keys = batchMatmul(dScores, queries, {.transposeLhs = true});
    sums.values = fromHeads(batchMatmul(weights, gByHead, {.transposeLhs = true}));
    return sums;
  }

  void addGradientsBetween(Tensor g, Gradients &sums) {
    Tensor written = byGroup(values, toEnd), dRead = byGroup(g, fromStart);
    Tensor states = carried(batchMatmul(written, keys, {.transposeLhs = true}), Direction::Forward);
    Tensor dAdded =
        carried(batchMatmul(dRead, queries, {.transposeLhs = true}), Direction::Backward);
    Shape flat = withinGroups({heads, size * stateSize});
    Tensor passing = across * dots(states, dAdded, flat);

    auto forEachToken = [&](Tensor first, Tensor second) {
      return dots(first, second, withinGroups({tokens, heads, size})).transpose({0, 1, 2, 4, 3});
    };
    sums.queries = batchMatmul(dRead, states, {.addend = sums.queries});
    sums.keys = batchMatmul(written, dAdded, {.addend = sums.keys});
    Tensor read = batchMatmul(queries, states, {.transposeRhs = true});
    sums.arriving = sums.arriving + forEachToken(dRead, read);
    Tensor dWritten = batchMatmul(keys, dAdded, {.transposeRhs = true});
    Tensor before = sumsBefore(forEachToken(written, dWritten).apply<CopyOp>());
    sums.leaving = before + passing.alongRows(tokens);
    sums.values = sums.values + fromGroups(dWritten, toEnd);
  }

  //===-- Decays --===//

  void findDecays(Tensor logDecay) {
    SmallVector<float> ones;
    for (int64_t at : llvm::seq(tokens * tokens))
      ones.push_back(at / tokens < at % tokens ? 1 : 0);
    triangle = b.table<float>({tokens, tokens}, ones);

    Tensor own = cut(logDecay, {groups, heads}).transpose({1, 0, 3, 4, 2}).apply<CopyOp>();
    Tensor before = sumsBefore(own), after = sumsAfter(own);
    logFromStart = before + own;
    fromStart = exponential(logFromStart);
    toEnd = exponential(after);
    if (positions) {
      Tensor place = b.iota(own.shape(), 4);
      fromStart = keepWhere(less(place, positions.broadcast(own.shape(), {0, 1, 4})), fromStart);
      Tensor last = lastOf(positions).broadcast(own.shape(), {0, 1});
      toEnd = keepWhere(less(place.filled(tokens - 2), place + last), toEnd);
    }
    across = lastOf(fromStart);
  }

  /// For each token, the sum of those before it in its chunk, and of those after it.
  Tensor sumsBefore(Tensor x) const { return matmul(x, triangle, {.exact = true}); }
  Tensor sumsAfter(Tensor x) const {
    return matmul(x, triangle, {.transposeRhs = true, .exact = true});
  }

  Tensor lastOf(Tensor x) const {
    Tensor last = tokens == 1 ? x : x.split(x.rank() - 1, {tokens - 1, 1}).back();
    return last.reshape(x.shape().drop_back());
  }

  /// [..., heads, t, s]: decay(s, t), or zero where t does not see s.
  Tensor decaysWithin() const {
    Shape shape = withinGroups({heads, tokens, tokens});
    Tensor later = b.iota(shape, 4), distance = later - b.iota(shape, 5);
    Tensor upToLater = logFromStart.alongRows(tokens);
    Tensor all = exponential(upToLater - logFromStart.broadcast(shape, {0, 1, 2, 3, 5}));
    Tensor zero = all.filled(0), seen = select(less(distance, distance.filled(0)), zero, all);
    return positions ? select(less(positions.broadcast(shape, {0, 1, 4}), distance), zero, seen)
                     : seen;
  }

  Tensor forEachHead(Tensor scores) const {
    return scores.reshape(withinGroups({tokens, tokens}))
        .widened()
        .broadcast(withinGroups({heads, tokens, tokens}), {0, 1, 2, 4, 5});
  }

  Tensor weightsOf(Tensor scores, Tensor decays) const {
    return (forEachHead(scores) * decays).to(element).reshape({matrices * heads, tokens, tokens});
  }

  /// From what each chunk adds, [matrices, heads x size, state size], to what each begins with.
  Tensor carried(Tensor added, Direction direction) const {
    Shape shape = {chunks, batch * groups * heads, size * stateSize};
    Tensor terms = added.reshape(shape), factors = across.reshape({chunks, shape[1]});
    return (ring.hasRing() ? carryRoundRing(terms, factors, direction, ring, batch)
                           : carryStates(terms, factors, direction))
        .reshape(added.shape());
  }

  /// The sums of two tensors' elementwise products, along the last dimension of `shape`.
  static Tensor dots(Tensor first, Tensor second, ArrayRef<int64_t> shape) {
    Tensor wide = first.reshape(shape).widened();
    return (wide * second.reshape(shape).widened()).rowSum();
  }

  //===-- Layouts --===//

  Shape withinGroups(ArrayRef<int64_t> inner) const {
    Shape shape = {chunks, batch, groups};
    llvm::append_range(shape, inner);
    return shape;
  }

  /// From [batch, length, ...] to [batch, chunks, tokens, inner...].
  Tensor cut(Tensor x, ArrayRef<int64_t> inner) const {
    Shape shape = {batch, chunks, tokens};
    llvm::append_range(shape, inner);
    return zeroPadded(ring.parted(x), 1, chunks * tokens).reshape(shape);
  }

  /// And back, to four dimensions in the operands' type.
  Tensor joined(Tensor x) const {
    Shape shape = {batch, chunks * tokens, rowsOf(x.shape().drop_front(3)), x.shape().back()};
    return trimmed(x.apply<CopyOp>().to(element).reshape(shape));
  }

  Tensor trimmed(Tensor x) const { return ring.joined(withoutPadding(x, 1, length)); }

  /// Matrices in memory, with a row for each token.
  Tensor stacked(Tensor x, int64_t columns) const {
    int64_t count = typeOf(x).getNumElements() / tokens / columns;
    return x.apply<CopyOp>().to(element).reshape({count, tokens, columns});
  }

  /// These two take what `cut` gives. In a group's matrix its heads lie side by side, each token
  /// times its `decay`.
  Tensor byHead(Tensor x) const { return stacked(x.transpose({1, 0, 3, 4, 2, 5}), size); }
  Tensor byGroup(Tensor x, Tensor decay) const {
    Tensor wide = x.transpose({1, 0, 3, 2, 4, 5}).widened();
    return stacked(wide * decay.broadcast(wide.shape(), {0, 1, 2, 4, 3}), heads * size);
  }

  /// And these go back, to f32.
  Tensor fromHeads(Tensor x) const {
    return x.reshape(withinGroups({heads, tokens, size})).transpose({1, 0, 4, 2, 3, 5}).widened();
  }
  Tensor fromGroups(Tensor x, Tensor decay) const {
    Tensor wide =
        x.reshape(withinGroups({tokens, heads, size})).transpose({1, 0, 3, 2, 4, 5}).widened();
    return wide * decay.broadcast(wide.shape(), {1, 0, 3, 4, 2});
  }

  GraphBuilder &b;
  RingPieces ring;
  Type element;
  /// A ring's pieces count as sequences. `heads` are a group's, and `tokens` a chunk's.
  int64_t batch, length, groups, heads, size, stateSize, tokens, chunks, matrices;
  Tensor queries, keys; ///< [matrices, tokens, state size]
  Tensor values;        ///< [batch, chunks, tokens, groups, heads, size]
  Tensor positions;     ///< [chunks, batch, tokens], or null
  Tensor triangle;      ///< [tokens, tokens], with ones above the diagonal
  /// [..., heads, tokens]: the decay from the chunk's start through a token, and on from a token.
  Tensor logFromStart, fromStart, toEnd;
  Tensor across; ///< [..., heads]
};

/// One token needs no matmuls: its step is a single sweep of the state.
SmallVector<Value> stepOnce(GraphBuilder &b, ScanOp op) {
  ArrayRef<int64_t> shape = shapeOf(op.getState());
  int64_t groups = shapeOf(op.getKey())[2];
  auto forEachHead = [&](Value ofGroups) {
    return b(ofGroups)
        .reshape({shape[0], groups, shape[3]})
        .broadcast({shape[0], groups, shape[1] / groups * shape[2], shape[3]}, {0, 1, 3})
        .reshape(shape)
        .widened();
  };
  Tensor decay = exponential(b(op.getLogDecay())).reshape(shape.take_front(2));
  Tensor value = steppedValue(b, op).reshape(shape.drop_back()).widened().alongRows(shape[3]);
  Tensor kept = b(op.getState()) * decay.broadcast(shape, {0, 1});
  Tensor next = kept + value * forEachHead(op.getKey());
  Tensor output = (next * forEachHead(op.getQuery())).rowSum();
  ShapedType type = op.getOutput().getType();
  return {output.to(type.getElementType()).reshape(type.getShape()), next};
}

} // namespace

SmallVector<Value> ScanOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  bool isOneStep = getState() && shapeOf(getValue())[1] == 1;
  SmallVector<Value> results =
      isOneStep ? stepOnce(b, *this) : ChunkedScan(b, mesh, *this).forward(getState());
  if (getScales().empty())
    return results;
  Tensor value = b(getValue()), skipped = scaledByHead(value, getScales()[1]);
  Tensor sum = b(results[0]).reshape(skipped.shape()).widened() + skipped;
  results[0] = sum.to(value.element()).reshape(value.shape());
  return results;
}

SmallVector<Value> ScanGradOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  Tensor g = b(getDOutput()), value = b(getValue());
  SmallVector<Value> results = ChunkedScan(b, mesh, *this).backward(g);
  if (getScales().empty())
    return results;
  Tensor ofStepped = b(results[2]);
  for (Tensor gradient : {ofStepped, g})
    results.push_back((gradient.widened() * value.widened()).rowSum());
  Tensor sum = scaledByHead(ofStepped, getScales()[0]) + scaledByHead(g, getScales()[1]);
  results[2] = sum.to(value.element()).reshape(value.shape());
  return results;
}

} // namespace lfc::graph
