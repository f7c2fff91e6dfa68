// Token t adds key[t] x update[t]^T to the state. In a chunk that begins with the state S, let
//
//     K+, Q+    the keys and queries, times the decay from the chunk's start through their token
//     K-        the keys, times the decay from after their token to the chunk's end
//     A, P      key[t] . key[s] for s < t, and query[t] . key[s] for s <= t, decayed from s to t
//
// An update depends on the earlier ones, so together they solve a triangular system:
//
//     U = beta x (V - K+ S - A U),  and so  U = T beta (V - K+ S),  where  T = (I + beta A)^-1
//     output = Q+ S + P U
//     next S = (the whole chunk's decay) x S + K-^T U
//
// The last line is an affine map of S, so a `StateTree` finds every chunk's S. A sample's start
// makes the decays that span it zero.
//
// Two tokens of a chunk are *apart by* n if n is the highest bit in which their places differ: they
// then lie in the two halves of one block of 2n. That serves twice.
//
//   - T is found for blocks of 2, 4, 8 and so on: T -= T (the part of beta A apart by n) T. Each
//     step gives an exact inverse, so nothing large cancels, as it would among the powers of A.
//   - A decay for each channel must go into both sides of a matmul. Split at the block's middle, it
//     is two factors that are at most 1, so neither overflows however fast the decay.
//
// T and the tree are f32 in any precision. There is a matrix for each chunk, sequence and head, in
// that order, so that any run of chunks is dense.

#include "dialects/graph/StateTree.h"

using namespace mlir;

namespace lfc::graph {
namespace {

class ChunkedDeltaRule {
public:
  template <typename Op>
  ChunkedDeltaRule(GraphBuilder &b, const DeviceMesh &mesh, Op op)
      : b(b), ring(mesh), element(elementOf(op.getValue())),
        decaysByChannel(shapeOf(op.getLogDecay()).size() == 4) {
    Tensor value = ring.parted(b(op.getValue()));
    batch = value.shape()[0];
    length = value.shape()[1];
    heads = value.shape()[2];
    keySize = shapeOf(op.getKey())[3];
    tokens =
        std::clamp<int64_t>(static_cast<int64_t>(llvm::PowerOf2Ceil(length)), 2, op.getChunk());
    chunks = llvm::divideCeilSigned(length, tokens);
    matrices = chunks * batch * heads;

    if (op.getPositions())
      positions = asMatrices(paddedPositions(ring.parted(b(op.getPositions())), chunks * tokens)
                                 .reshape({batch, chunks * tokens, 1}));
    findDecays(ring.parted(b(op.getLogDecay())));
    queries = asMatrices(ring.parted(b(op.getQuery())));
    keys = asMatrices(ring.parted(b(op.getKey())));
    values = asMatrices(value);
    beta = asMatrices(ring.parted(b(op.getBeta())));
    findScores();
    invert();
  }

  /// The output and, if there is a `state` to go on from, the next one.
  SmallVector<Value> forward(ShapedType type, Value state) {
    Tensor next = solve(state);
    Tensor output = batchMatmul(queryScores, updates);
    if (states)
      output = batchMatmul(scaled(queries, fromStart), states, {.addend = output});
    output = fromMatrices(output, type);
    if (!state)
      return {output};
    return {output, next.reshape(shapeOf(state))};
  }

  /// The gradients of the query, key, value, decay and beta.
  SmallVector<Value> backward(DeltaRuleGradOp op) {
    solve(nullptr);
    Tensor g = asMatrices(ring.parted(b(op.getDOutput())));
    Tensor dUpdates = batchMatmul(queryScores, g, {.transposeLhs = true}), dNext, errors = values;
    if (states) {
      Tensor read = batchMatmul(scaled(queries, fromStart), g, {.transposeLhs = true});
      read = batchMatmul(erasing, dUpdates, {.transposeLhs = true, .addend = read, .scale = -1});
      dNext = carried(read.widened(), Direction::Backward).to(element);
      dUpdates = batchMatmul(keysToEnd, dNext, {.addend = dUpdates});
      errors = batchMatmul(keysFromStart, states, {.addend = errors, .scale = -1});
    }
    // An update is beta times its error.
    errors = batchMatmul(keyScores.to(element), updates, {.addend = errors, .scale = -1});
    Tensor solved = batchMatmul(inverse.to(element), dUpdates, {.transposeLhs = true});
    Tensor dBeta = (solved.widened() * errors.widened()).rowSum();
    Tensor dValues = (solved.widened() * beta.alongRows(values.shape()[2])).to(element);

    Gradients sums = gradientsWithin(g, dValues);
    if (states)
      addGradientsBetween(g, dValues, dNext, sums);
    Tensor dDecays = decayGradient(sums, op.getLogDecay().getType());
    // A token's score with itself has no decay.
    Tensor dOwn = (g.widened() * updates.widened()).rowSum().alongRows(keySize);
    Tensor dQueries = sums.queries + dOwn * keys.widened();
    Tensor dKeys = dOwn * queries.widened() + sums.laterKeys;
    dKeys = plus(sums.leavingKeys, dKeys + sums.earlierKeys);
    return {fromMatrices(dQueries, op.getQuery().getType()),
            fromMatrices(dKeys, op.getKey().getType()),
            fromMatrices(dValues, op.getValue().getType()), dDecays,
            fromMatrices(dBeta, op.getBeta().getType())};
  }

private:
  /// The pairs of tokens that are `apart` by so much, with the decay that each side takes. A decay
  /// for each head comes after the matmul instead, so one such set, with no factors, has all pairs.
  struct Pairs {
    int64_t apart = 0;
    Tensor factors, queries, keys;
  };

  /// In f32. A key has a gradient as the later token of a pair, as the earlier, and by the state.
  struct Gradients {
    Tensor queries, laterKeys, earlierKeys;
    Tensor leavingKeys, across; ///< null if no state is carried
  };

  static Tensor plus(Tensor sum, Tensor term) { return sum ? sum + term : term; }

  //===-- Decays --===//

  /// For each token, the sum of `x` over its chunk's tokens up to it, or else from it on. Both are
  /// [batch, sequence, heads, ...], in whole chunks.
  Tensor runningSums(Tensor x, Direction direction, bool isInclusive = true) const {
    const Shape square = {batch * chunks, tokens, tokens};
    Tensor earlier = b.iota(square, 2), later = b.iota(square, 1);
    Tensor triangle = onesWhere(less(earlier, isInclusive ? later + 1 : later));
    Tensor rows = x.reshape({square[0], tokens, typeOf(x).getNumElements() / square[0] / tokens});
    return batchMatmul(triangle, rows, {.transposeLhs = direction == Direction::Backward})
        .reshape(x.shape());
  }

  void findDecays(Tensor logDecay) {
    Tensor own = zeroPadded(logDecay, 1, chunks * tokens).apply<CopyOp>();
    logFromStart = asMatrices(runningSums(own, Direction::Forward));
    ArrayRef<int64_t> shape = logFromStart.shape();
    fromStart = exponential(logFromStart);
    toEnd = exponential(forEachToken(sliceAt(logFromStart, 1, tokens - 1)) - logFromStart);
    if (positions) {
      Tensor place = b.iota(shape, 1);
      fromStart = keepWhere(less(place, positions.broadcast(shape, {0, 1})), fromStart);
      Tensor last = place + sliceAt(positions, 1, tokens - 1).broadcast(shape, 0);
      toEnd = keepWhere(less(place.filled(tokens - 2), last), toEnd);
    }
    across = byChannel(sliceAt(fromStart, 1, tokens - 1));
  }

  /// Repeats what a chunk has, to the shape of the decays.
  Tensor forEachToken(Tensor x) const {
    return x.broadcast(logFromStart.shape(), otherDimensions(1, logFromStart.rank()));
  }
  /// From decays to keys' channels, and back by a sum.
  Tensor byChannel(Tensor x) const { return decaysByChannel ? x : x.alongRows(keySize); }
  Tensor byDecay(Tensor x) const { return decaysByChannel ? x : x.rowSum(); }

  /// Queries or keys times their decays, in f32; and in the operands' type.
  Tensor decayed(Tensor x, Tensor decays) const {
    return decays ? x.widened() * byChannel(decays) : x.widened();
  }
  Tensor scaled(Tensor x, Tensor decays) const { return decayed(x, decays).to(element); }

  /// The decay between each token and the middle of its block of 2 x `half`.
  Tensor toMiddle(int64_t half) const {
    Tensor blocks = logFromStart.reshape({matrices, tokens / half / 2, 2 * half, keySize});
    Tensor middle = sliceAt(blocks, 2, half - 1).broadcast(blocks.shape(), {0, 1, 3});
    return exponential(-(logFromStart - middle.reshape(keys.shape())).apply<math::AbsFOp>());
  }

  //===-- Within a chunk --===//

  /// These three take and give f32 [matrices, later token, earlier token].
  Tensor onlyApart(int64_t apart, Tensor x) const {
    return apart == 0 ? x : keepWhere(equal(distances.forEachRow(x.shape()), x.filled(apart)), x);
  }

  Tensor onDiagonal(Tensor diagonal, Tensor x) const {
    Tensor later = b.iota(x.shape(), 1);
    return select(equal(later, b.iota(x.shape(), 2)), diagonal, x);
  }

  /// Keeps the pairs of different tokens in one sample, times any decay that their head has.
  Tensor weighted(Tensor x) const {
    if (!decaysByChannel) {
      Tensor later = logFromStart.alongRows(tokens);
      x = x * exponential(later - logFromStart.broadcast(x.shape(), {0, 2}));
    }
    Tensor later = b.iota(x.shape(), 1), distance = later - b.iota(x.shape(), 2);
    x = keepWhere(less(distance.filled(0), distance), x);
    return positions ? keepWhere(less(distance + -1, positions.alongRows(tokens)), x) : x;
  }

  void findScores() {
    SmallVector<float> apart;
    for (int64_t later : llvm::seq(tokens))
      for (int64_t earlier : llvm::seq(tokens))
        apart.push_back(earlier < later ? llvm::bit_floor<uint32_t>(later ^ earlier) : 0);
    distances = b.table<float>({tokens, tokens}, apart);

    if (!decaysByChannel)
      pairs.push_back({.queries = queries, .keys = keys});
    for (int64_t half = 1; decaysByChannel && half < tokens; half *= 2) {
      Tensor factors = toMiddle(half);
      pairs.push_back({half, factors, scaled(queries, factors), scaled(keys, factors)});
    }
    Tensor own = (queries.widened() * keys.widened()).rowSum(), ofQueries, ofKeys;
    for (const Pairs &each : pairs) {
      Tensor withQueries = batchMatmul(each.queries, each.keys, {.transposeRhs = true});
      Tensor withKeys = batchMatmul(each.keys, each.keys, {.transposeRhs = true});
      ofQueries = plus(ofQueries, onlyApart(each.apart, withQueries.widened()));
      ofKeys = plus(ofKeys, onlyApart(each.apart, withKeys.widened()));
    }
    queryScores = onDiagonal(own.alongRows(tokens), weighted(ofQueries)).to(element);
    keyScores = weighted(ofKeys);
  }

  void invert() {
    Tensor lower = keyScores * beta.alongRows(tokens), ones = lower.filled(1);
    inverse = onDiagonal(ones, -onlyApart(1, lower));
    for (int64_t half = 2; half < tokens; half *= 2) {
      Tensor reached = batchMatmul(onlyApart(half, lower), inverse);
      inverse = batchMatmul(inverse, reached, {.addend = inverse, .scale = -1});
    }
  }

  Gradients gradientsWithin(Tensor g, Tensor dValues) const {
    Tensor ofQueries = batchMatmul(g, updates, {.transposeRhs = true});
    Tensor ofKeys = batchMatmul(dValues, updates, {.transposeRhs = true, .scale = -1});
    ofQueries = weighted(ofQueries.widened());
    ofKeys = weighted(ofKeys.widened());
    Gradients sums;
    for (const Pairs &each : pairs) {
      Tensor dQueryScores = onlyApart(each.apart, ofQueries).to(element);
      Tensor dKeyScores = onlyApart(each.apart, ofKeys).to(element);
      Tensor dQueries = batchMatmul(dQueryScores, each.keys);
      Tensor dLater = batchMatmul(dKeyScores, each.keys);
      Tensor dEarlier = batchMatmul(dQueryScores, each.queries, {.transposeLhs = true});
      dEarlier = batchMatmul(dKeyScores, each.keys, {.transposeLhs = true, .addend = dEarlier});
      sums.queries = plus(sums.queries, decayed(dQueries, each.factors));
      sums.laterKeys = plus(sums.laterKeys, decayed(dLater, each.factors));
      sums.earlierKeys = plus(sums.earlierKeys, decayed(dEarlier, each.factors));
    }
    return sums;
  }

  //===-- Between chunks --===//

  /// Finds the `updates`, and the `states` if there are any. Returns what follows a `given` state.
  Tensor solve(Value given) {
    Tensor solver = (inverse * beta.broadcast(inverse.shape(), {0, 2})).to(element), next;
    if (chunks == 1 && !given && !ring.hasRing()) {
      updates = batchMatmul(solver, values);
      return next;
    }
    keysFromStart = scaled(keys, fromStart);
    keysToEnd = scaled(keys, toEnd);
    erasing = batchMatmul(solver, keysFromStart);
    Tensor erased = batchMatmul(keysToEnd, erasing, {.transposeLhs = true}).widened();
    Tensor kept = across.alongRows(keySize);
    tree.emplace(onDiagonal(kept, erased.filled(0)) - erased, batch * heads);
    if (ring.hasRing())
      ringTree.emplace(ofAllPieces(tree->wholeMap()), batch * heads / 2);

    Tensor fromZero = batchMatmul(solver, values);
    Tensor added = batchMatmul(keysToEnd, fromZero, {.transposeLhs = true}).widened();
    auto goOn = [&](Tensor total) {
      Tensor first = b(given).reshape(total.shape());
      next = batchMatmul(tree->wholeMap(), first, {.addend = total});
      return first;
    };
    states =
        given ? tree->carry(added, Direction::Forward, goOn) : carried(added, Direction::Forward);
    states = states.to(element);
    updates = batchMatmul(erasing, states, {.addend = fromZero, .scale = -1});
    return next;
  }

  /// From a matrix for each head of this rank's pieces to the steps of `ringTree`.
  Tensor ofAllPieces(Tensor own) const {
    const int64_t rows = own.shape()[1], columns = own.shape()[2];
    Tensor all = ring.gather(own.reshape({batch, heads * rows * columns}));
    return all.reshape({all.shape()[0] * all.shape()[1] * heads, rows, columns});
  }

  /// From what each chunk adds to what each begins with.
  Tensor carried(Tensor terms, Direction direction) const {
    if (!ringTree)
      return tree->carry(terms, direction);
    return tree->carry(terms, direction, [&](Tensor totals) {
      Tensor all = ringTree->carry(ofAllPieces(totals), direction);
      const int64_t pieces = all.shape()[0] / heads / (batch / 2);
      return ring.keep(all.reshape({pieces, batch / 2, typeOf(totals).getNumElements() / batch}),
                       totals.shape());
    });
  }

  void addGradientsBetween(Tensor g, Tensor dValues, Tensor dNext, Gradients &sums) const {
    Tensor dQueries = batchMatmul(g, states, {.transposeRhs = true});
    Tensor dLater = batchMatmul(dValues, states, {.transposeRhs = true, .scale = -1});
    Tensor dLeaving = batchMatmul(updates, dNext, {.transposeRhs = true});
    sums.across = byDecay((states.widened() * dNext.widened()).rowSum() * across);
    sums.queries = sums.queries + decayed(dQueries, fromStart);
    sums.laterKeys = sums.laterKeys + decayed(dLater, fromStart);
    sums.leavingKeys = decayed(dLeaving, toEnd);
  }

  /// A decay counts for each term that spans it: from a pair's later token back, less from its
  /// earlier one back; and from after a token on, for what that leaves in the state.
  Tensor decayGradient(const Gradients &sums, ShapedType type) const {
    Tensor ofKeys = keys.widened() * (sums.laterKeys - sums.earlierKeys);
    Tensor arriving = byDecay(queries.widened() * sums.queries + ofKeys), leaving;
    if (sums.across) {
      Tensor place = b.iota(arriving.shape(), 1);
      arriving =
          arriving + keepWhere(equal(place, place.filled(tokens - 1)), forEachToken(sums.across));
      leaving = inSequence(byDecay(keys.widened() * sums.leavingKeys), heads);
    }
    Tensor sum = runningSums(inSequence(arriving, heads), Direction::Backward);
    if (leaving)
      sum = sum + runningSums(leaving, Direction::Forward, /*isInclusive=*/false);
    return trimmed(sum, type);
  }

  //===-- Layouts --===//

  /// From [batch, sequence, groups, ...] to [matrices, tokens, ...], with a copy for each head.
  Tensor asMatrices(Tensor x) const {
    const int64_t groups = x.shape()[2], columns = x.rank() == 4 ? x.shape()[3] : 1;
    Shape shape = {matrices, tokens};
    llvm::append_range(shape, x.shape().drop_front(3));
    return zeroPadded(x, 1, chunks * tokens)
        .reshape({batch, chunks, tokens, groups, columns})
        .broadcast({chunks, batch, groups, heads / groups, tokens, columns}, {1, 0, 4, 2, 5})
        .apply<CopyOp>()
        .reshape(shape);
  }

  /// And back, to four dimensions in whole chunks, with each group's heads summed.
  Tensor inSequence(Tensor x, int64_t groups, Type type = nullptr) const {
    const int64_t columns = x.rank() == 3 ? x.shape()[2] : 1;
    Tensor sum = groups == heads
                     ? x.reshape({chunks, batch, groups, tokens, columns})
                     : x.reshape({chunks, batch, groups, heads / groups, tokens, columns})
                           .reduce(ReduceKind::Sum, 3);
    return sum.transpose({1, 0, 3, 2, 4})
        .apply<CopyOp>()
        .to(type ? type : x.element())
        .reshape({batch, chunks * tokens, groups, columns});
  }

  Tensor trimmed(Tensor x, ShapedType type) const {
    if (length < chunks * tokens)
      x = withoutPadding(x, 1, length).apply<CopyOp>();
    return x.reshape(type.getShape());
  }

  Tensor fromMatrices(Tensor x, ShapedType type) const {
    return trimmed(inSequence(x, type.getDimSize(2), type.getElementType()), type);
  }

  GraphBuilder &b;
  RingPieces ring;
  Type element;
  bool decaysByChannel;
  /// A ring's pieces count as sequences. `tokens` are a chunk's.
  int64_t batch = 0, length = 0, heads = 0, keySize = 0, tokens = 0, chunks = 0, matrices = 0;

  Tensor queries, keys, values; ///< [matrices, tokens, size]
  Tensor beta, positions;       ///< [matrices, tokens]; the second may be null
  /// Likewise, perhaps with channels: the decay from the chunk's start through a token, and on.
  Tensor logFromStart, fromStart, toEnd;
  Tensor across;    ///< [matrices, key size]: the whole chunk's
  Tensor distances; ///< [tokens, tokens]: by how much a pair is apart, below the diagonal
  SmallVector<Pairs, 0> pairs;
  Tensor keyScores, queryScores, inverse;   ///< A, P and T
  Tensor keysFromStart, keysToEnd, erasing; ///< K+, K-, and T beta K+
  Tensor states, updates;                   ///< S, which may be null, and U
  std::optional<StateTree> tree, ringTree;  ///< over a piece's chunks, and over all pieces
};

/// One token needs no matmuls.
SmallVector<Value> correctOnce(GraphBuilder &b, DeltaRuleOp op) {
  ArrayRef<int64_t> shape = shapeOf(op.getState());
  const int64_t batch = shape[0], heads = shape[1], keySize = shape[2], valueSize = shape[3];
  const int64_t groups = shapeOf(op.getKey())[2];
  auto forEachRow = [&](Value ofGroups) {
    return b(ofGroups)
        .reshape({batch, groups, keySize})
        .broadcast({batch, groups, heads / groups, keySize}, {0, 1, 3})
        .reshape(shape.drop_back())
        .widened()
        .alongRows(valueSize);
  };
  Tensor decay = exponential(sliceAt(b(op.getLogDecay()), 1, 0));
  Tensor kept = b(op.getState()) * decay.broadcast(shape, llvm::to_vector(llvm::seq(decay.rank())));
  Tensor key = forEachRow(op.getKey()), known = (kept * key).reduce(ReduceKind::Sum, 2);
  Tensor error = sliceAt(b(op.getValue()), 1, 0).widened() - known;
  Tensor update = error * sliceAt(b(op.getBeta()), 1, 0).alongRows(valueSize);
  Tensor next = kept + key * update.broadcast(shape, {0, 1, 3});
  Tensor output = (next * forEachRow(op.getQuery())).reduce(ReduceKind::Sum, 2);
  return {output.to(elementOf(op.getOutput())).reshape(shapeOf(op.getOutput())), next};
}

} // namespace

SmallVector<Value> DeltaRuleOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  if (getState() && shapeOf(getValue())[1] == 1)
    return correctOnce(b, *this);
  return ChunkedDeltaRule(b, mesh, *this).forward(getOutput().getType(), getState());
}

SmallVector<Value> DeltaRuleGradOp::expand(GraphBuilder &b, const DeviceMesh &mesh) {
  return ChunkedDeltaRule(b, mesh, *this).backward(*this);
}

} // namespace lfc::graph
