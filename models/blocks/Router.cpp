#include "models/blocks/Router.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// Each row of `x`, `count` times: [..., n] as [..., count, n].
Tensor repeatRows(Tensor x, int64_t count) {
  Shape shape(x.shape());
  shape.insert(shape.end() - 1, count);
  auto dimensions = llvm::to_vector(llvm::seq(x.rank()));
  ++dimensions.back();
  return x.broadcast(shape, dimensions);
}

/// How many of its row come before each element, best first. To compare all pairs is one sweep with
/// no sort, and small beside one expert's matmul.
Tensor ranksOf(Tensor x) {
  GraphBuilder &b = x.getBuilder();
  Tensor own = x.alongRows(x.shape().back()), other = repeatRows(x, x.shape().back());
  Tensor isEarlier = less(b.iota(own.shape(), x.rank()), b.iota(own.shape(), x.rank() - 1));
  return onesWhere(select(equal(own, other), isEarlier, less(own, other))).rowSum();
}

/// Whether each element is one of its row's `count` greatest.
Tensor isInTopK(Tensor x, int64_t count) { return less(ranksOf(x), x.filled(count)); }

/// For each token and expert: its rank in the order of choice, and its weight if it is chosen.
struct Picks {
  Tensor ranks, weights;
};

struct Pick {
  Tensor isPicked, weights;
};

/// `open` is the logits without a gradient, and minus infinity for an expert that is taken.
Pick pickOne(ModelBuilder &b, const std::string &site, Tensor logits, Tensor open, double epsilon) {
  const int64_t experts = logits.shape().back();
  Tensor never = open.filled(-INFINITY), own = logits.apply<DetachOp>();
  Tensor best = open.reduce(ReduceKind::Max, 2).alongRows(experts);
  Tensor size = select(less(own, -own), -own, own);
  Tensor gap = (best - own) / select(less(size, best), best, size);
  Tensor near = select(less(gap.filled(2 * epsilon), gap), never, open), isNear = less(never, near);
  Tensor exponentials = keepWhere(isNear, keepWhere(isNear, logits - best).apply<math::ExpOp>());
  Tensor weights = exponentials / exponentials.rowSum().alongRows(experts);
  if (!b.isStochastic())
    return {isInTopK(near, 1), weights};

  Tensor state = b.randomState("hidden_dropout", site);
  Tensor exponential =
      -atLeast(b.microBatch().random(state, logits.shape()), 0x1p-25).apply<math::LogOp>();
  // Heun's rule: three times in four, a pick other than the best has a third of its weight, though
  // all of its gradient.
  Tensor uniform = b.microBatch().random(state, logits.shape().drop_back(), 1).alongRows(experts);
  Tensor cut =
      select(less(uniform.filled(0.75), uniform), uniform.filled(0), uniform.filled(0.6667));
  Tensor lost = keepWhere(less(near, best), (weights * cut).apply<DetachOp>());
  return {isInTopK(near - exponential.apply<math::LogOp>(), 1), weights - lost};
}

/// SparseMixer (Liu and others, 2023) picks two experts in turn, each from those whose logits are
/// within `epsilon` of the best one left, and weighs it by a softmax over just those. Training
/// draws the pick from that softmax, and anything else takes the best.
Picks sparseMixer(ModelBuilder &b, const std::string &name, Tensor logits, double epsilon) {
  Tensor open = logits.apply<DetachOp>();
  Pick first = pickOne(b, name + ".first", logits, open, epsilon);
  Pick second = pickOne(b, name + ".second", logits,
                        select(first.isPicked, open.filled(-INFINITY), open), epsilon);
  return {select(first.isPicked, open.filled(0),
                 select(second.isPicked, open.filled(1), open.filled(2))),
          select(first.isPicked, first.weights, second.weights)};
}

/// An expert that a token's row names twice is taken once, at twice the weight.
Picks pickByTable(ModelBuilder &b, const std::string &name, Tensor scores, const Router &router) {
  Tensor table = b.indexBuffer(name, {{"tokens", router.vocabulary}, {"choices", router.topK}},
                               router.experts);
  Tensor named = repeatRows(exactRowsAt(table, b.tokenInput("tokens")), router.experts);
  Tensor times = onesWhere(equal(named, b.iota(named.shape(), 2).widened())).rowSum();
  return {ranksOf(times), scores * times};
}

Tensor limitToGroups(Tensor scores, const Router &router) {
  Shape shape(scores.shape().drop_back());
  shape.append({router.groups, router.experts / router.groups});
  Tensor grouped = scores.reshape(shape);
  Tensor best = keepWhere(isInTopK(grouped, router.scoring), grouped).rowSum();
  return select(isInTopK(best, router.topKGroups).alongRows(shape.back()), grouped,
                grouped.filled(-INFINITY))
      .reshape(scores.shape());
}

/// Auxiliary losses are computed per sequence. Returns each expert's count of tokens.
Tensor addAuxiliaryLosses(ModelBuilder &b, const Router &router, Tensor probabilities,
                          Tensor logSumExp, Tensor isChosen, int64_t layers) {
  MicroBatch batch = b.microBatch();
  Tensor lengths = batch.divisors(), forExperts = lengths.alongRows(router.experts);
  Tensor counts = batch.sumBySequence(onesWhere(isChosen));
  Tensor loads = counts * (1.0 * router.experts / router.topK) / forExperts;
  // Each sum over sequences comes last, so that replicas need not finish it before the step ends.
  Tensor balance = (loads * batch.sumBySequence(probabilities) / forExperts).sum();
  Tensor z = (batch.sumBySequence(logSumExp * logSumExp) / lengths).sum();
  b.reportMean("balance_loss", balance);
  b.reportMean("z_loss", z);
  b.reportMean("busiest_expert",
               (loads.reduce(ReduceKind::Max, 2) * (1.0 / layers / b.objective.sideCount())).sum());

  const Balancing &settings = b.balancing;
  if (router.tableName.empty()) // or no score could change the loads
    b.minimizeMean(balance, settings.balanceLoss.value_or(router.balanceLoss));
  b.minimizeMean(z, settings.zLoss);
  return counts.reduce(ReduceKind::Sum, {0, 1});
}

/// The mean square of U x U^T - I, where U has the experts' vectors at unit length. No token has a
/// part in it, so each micro-batch adds an equal share, and replicas need not meet.
void addOrthogonalityLoss(ModelBuilder &b, Tensor vectors) {
  Tensor scales = atLeast((vectors * vectors).rowSum(), 1e-24).apply<math::RsqrtOp>();
  Tensor units = vectors * scales.alongRows(vectors.shape().back());
  Tensor cosines = matmul(units, units, {.transposeRhs = true, .exact = true});
  Tensor errors =
      cosines - onesWhere(equal(b.iota(cosines.shape(), 0), b.iota(cosines.shape(), 1)));
  Tensor share = (errors * errors).sum() * (1.0 / typeOf(errors).getNumElements()) /
                 b.scalarInput("micro_batch_count");
  b.reportMean("orthogonality_loss", share * b.scalarInput("row_count"));
  MinimizeOp::create(b, share * b.balancing.orthogonalityLoss);
}

int64_t capacityOf(const Router &router, double factor, int64_t length) {
  // The slack undoes the factor's rounding: 1.1 x 50 comes to just above 55.
  double exact = factor * length * router.topK / router.experts * (1 - 1e-14);
  return static_cast<int64_t>(std::clamp<double>(std::ceil(exact), 1, length));
}

/// For each token, the capacity for a sequence as long as its own.
Tensor capacitiesOf(ModelBuilder &b, const Router &router) {
  int64_t longest = b.getSeqLength();
  std::vector<float> byLength(longest + 1);
  for (int64_t length = 1; length <= longest; ++length)
    byLength[length] = static_cast<float>(capacityOf(router, b.balancing.capacityFactor, length));
  MicroBatch batch = b.microBatch();
  Tensor lengths = batch.lengths();
  return batch.forTokens(
      rowsAt(b.table<float>({longest + 1, 1}, byLength), lengths).reshape(lengths.shape()));
}

/// For each token and expert, how many earlier tokens of the sequence chose that expert. In
/// training it reports the choices that find it full.
Tensor queuesOf(ModelBuilder &b, const Router &router, Tensor isChosen, Tensor capacities,
                int64_t layers) {
  MicroBatch batch = b.microBatch();
  Tensor choices = keepWhere(batch.isReal().alongRows(router.experts), onesWhere(isChosen));
  Tensor queues = batch.sumOfEarlier(choices);
  if (b.isTraining()) {
    Tensor fits = less(queues, capacities.alongRows(router.experts));
    Tensor dropped = batch.sumBySequence(select(fits, choices.filled(0), choices).rowSum());
    double each = 1.0 / router.topK / layers / b.objective.sideCount();
    b.reportMean("dropped_share", (dropped / batch.divisors() * each).sum());
  }
  return queues;
}

struct Scores {
  Scores(Tensor logits, Router::Score kind) : logits(logits) {
    using enum Router::Score;
    const int64_t experts = logits.shape().back();
    largest = logits.apply<DetachOp>().reduce(ReduceKind::Max, 2);
    Tensor exponentials = (logits - largest.alongRows(experts)).apply<math::ExpOp>();
    total = exponentials.rowSum();
    values = kind == Softmax   ? exponentials / total.alongRows(experts)
             : kind == Sigmoid ? logits.apply<LogisticOp>()
                               : atLeast(softplus(logits), 1e-30).apply<math::SqrtOp>();
  }

  Tensor logits, values, largest, total;
};

/// Sends a choice that finds its expert full, and padding, to none. `isTaken` is [batch, sequence,
/// topK, experts], and `isChosen` the same for any of a token's choices.
void applyCapacity(ModelBuilder &b, const Router &router, Routing &routing, Tensor isTaken,
                   Tensor isChosen, int64_t layers) {
  BatchShape batch = b.batch;
  auto keepOnly = [&](Tensor condition) {
    routing.ids = select(condition, routing.ids, routing.ids.filled(router.experts));
  };
  if (b.balancing.capacityFactor != 0) {
    // Each further sequence of a batch entry may round up once more.
    routing.capacity =
        std::min(batch.length, capacityOf(router, b.balancing.capacityFactor, batch.length) +
                                   std::max<int64_t>(0, batch.slots - 1));
    Tensor capacities = capacitiesOf(b, router);
    Tensor queues = queuesOf(b, router, isChosen, capacities, layers);
    Tensor ahead = keepWhere(isTaken, repeatRows(queues, router.topK)).rowSum();
    keepOnly(less(ahead, capacities.alongRows(router.topK)));
  }
  if (routing.capacity || batch.counted || batch.slots > 0) {
    routing.capacity = routing.capacity.value_or(batch.length);
    keepOnly(b.microBatch().isReal().alongRows(router.topK));
  }
}

void addBalancing(ModelBuilder &b, const Router &router, const Scores &scores, Tensor bias,
                  Tensor isChosen, int64_t layers) {
  Tensor probabilities = router.score == Router::Score::Softmax
                             ? scores.values
                             : scores.values / scores.values.rowSum().alongRows(router.experts);
  Tensor counts =
      addAuxiliaryLosses(b, router, probabilities,
                         scores.largest + scores.total.apply<math::LogOp>(), isChosen, layers);
  if (bias && b.balancing.biasUpdateRate != 0)
    AccumulateOp::create(b, bias.getDefiningOp<WeightOp>().getParameterAttr(), counts);
  if (b.balancing.orthogonalityLoss != 0)
    addOrthogonalityLoss(b, b(scores.logits.getDefiningOp<MatmulOp>().getRhs()));
}

} // namespace

void Router::readGroups(Config &config, int64_t defaultGroups, int64_t defaultTopK, int64_t best) {
  groups = config.size("n_group", defaultGroups);
  topKGroups = config.integer("topk_group", defaultTopK, 1, groups);
  scoring = best;
  if (experts % groups != 0)
    throw ConfigError("n_group is {0}, but must divide the {1} experts", groups, experts);
  int64_t size = experts / groups;
  if (size < best)
    throw ConfigError("n_group is {0}, which leaves {1} of the experts in a group, but a group is "
                      "scored by its best {2}; lower it",
                      groups, size, best);
  if (size * topKGroups < topK)
    throw ConfigError("topk_group keeps {0} groups of {1} experts, but a token takes {2}; lower "
                      "n_group, or raise topk_group",
                      topKGroups, size, topK);
}

void Router::readBiasedSigmoid(Config &config, int64_t defaultGroups, int64_t defaultTopK,
                               double defaultScale) {
  config.refuseUnless("scoring_func", "sigmoid");
  config.refuseUnless("topk_method", "noaux_tc");
  score = Score::Sigmoid;
  renormalizes = !config.isNull("norm_topk_prob") && config.flag("norm_topk_prob", true);
  scale = config.positive("routed_scaling_factor", defaultScale);
  biasName = ".gate.e_score_correction_bias";
  biasShape = {experts};
  readGroups(config, defaultGroups, defaultTopK, 2);
}

Routing route(ModelBuilder &b, const std::string &name, Tensor x, const Router &router,
              double stddev, int64_t layers) {
  const int64_t experts = router.experts;
  Tensor logits = linear(b, name + router.module, x, "hidden", {"scores", experts},
                         {.stddev = stddev, .bias = router.hasLogitBias, .exact = true});
  const Scores scored(logits, router.score);
  Tensor scores = scored.values, choiceScores = scores, bias;
  if (!router.biasName.empty()) {
    bias = b.correctionBias(name + router.biasName, router.biasShape);
    choiceScores = choiceScores + bias.forEachRow(choiceScores.shape());
  }
  if (router.topKGroups < router.groups)
    choiceScores = limitToGroups(choiceScores, router);
  auto [ranks, gates] =
      router.sparseMixerEpsilon
          ? sparseMixer(b, name + router.module, logits, *router.sparseMixerEpsilon)
      : !router.tableName.empty() ? pickByTable(b, name + router.tableName, scores, router)
                                  : Picks{ranksOf(choiceScores), scores};

  Tensor ranked = repeatRows(ranks, router.topK);
  Tensor isTaken = equal(ranked, b.iota(ranked.shape(), 2).widened());
  auto take = [&](Tensor each) { return keepWhere(isTaken, each).rowSum(); };
  Tensor ids = take(b.iota(ranked.shape(), 3).widened()).to(b.getI32Type());
  Tensor weights = take(repeatRows(gates, router.topK));
  if (router.renormalizes)
    weights = weights / atLeast(weights.rowSum(), router.minSum).alongRows(router.topK);
  if (!router.scalesName.empty())
    weights =
        weights * take(b.weight(name + router.scalesName, Axis{"scores", experts}, {.mean = 1})
                           .forEachRow(ranked.shape()));

  Routing routing{ids, weights * router.scale};
  Tensor isChosen = less(ranks, ranks.filled(router.topK));
  applyCapacity(b, router, routing, isTaken, isChosen, layers);
  if (b.isTraining())
    addBalancing(b, router, scored, bias, isChosen, layers);
  return routing;
}

Routing adoptRouting(ModelBuilder &b, const Router &router, Routing made, Tensor logits,
                     Tensor bias, int64_t layers) {
  Tensor ids = made.ids.alongRows(router.experts), isTaken = equal(ids, b.iota(ids.shape(), 3));
  Tensor times = onesWhere(isTaken).reduce(ReduceKind::Sum, 2);
  Tensor isChosen = less(times.filled(0), times);
  applyCapacity(b, router, made, isTaken, isChosen, layers);
  if (!b.isTraining())
    return made;
  const Balancing &settings = b.balancing;
  if (logits)
    addBalancing(b, router, {logits, router.score}, bias, isChosen, layers);
  else if (settings.balanceLoss.value_or(router.balanceLoss) != 0 || settings.zLoss != 0 ||
           settings.orthogonalityLoss != 0)
    throw ConfigError("a router's auxiliary losses need its logits, but this one's come from no "
                      "single linear layer; set moe.balance_loss=0, and no other loss of `moe`");
  return made;
}

} // namespace lfc::models
