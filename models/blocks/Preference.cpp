#include "models/blocks/Preference.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::models {
namespace {

/// -log(logistic(x)). It cannot overflow, and its derivative is right at 0, where DPO starts.
Tensor logisticLoss(Tensor x) {
  Tensor isNegative = less(x, x.filled(0));
  Tensor tail = (select(isNegative, x, -x).apply<math::ExpOp>() + 1).apply<math::LogOp>();
  return tail - keepWhere(isNegative, x);
}

/// A pair's sequences lie end to end, or in two rows. A value for each pair is [groups, count],
/// where a group is one such row or two.
class Pairs {
public:
  explicit Pairs(ModelBuilder &b)
      : b(b), batch(b.microBatch()), count(std::max<int64_t>(1, batch.slots() / 2)),
        groups(b.getBatch().rows * batch.slots() / 2 / count),
        numbers(input("pair_numbers", b.getI32Type())) {
    Tensor side = b.iota({groups, count, 2}, 2), targets = b.tokenInput("targets");
    isChosen = equal(side, side.filled(0));
    isTarget = less(targets.filled(-1), targets);
  }

  Tensor input(StringRef name, Type element) const {
    return b.input(name, {groups, count}, element, {"batch", "slots"});
  }

  /// These two take a value for each sequence.
  Tensor difference(Tensor each) const {
    each = each.reshape(isChosen.shape());
    return select(isChosen, each, -each).rowSum();
  }
  Tensor chosen(Tensor each) const {
    return keepWhere(isChosen, each.reshape(isChosen.shape())).rowSum();
  }

  /// Each pair's value at its place in the global batch, and zeros elsewhere.
  Tensor inGlobalBatch(Tensor values) const {
    int64_t all = b.getBatch().pairsInStep;
    Tensor places = numbers.alongRows(all);
    return keepWhere(equal(b.iota(places.shape(), 2), places), values.alongRows(all))
        .reduce(ReduceKind::Sum, {0, 1});
  }

  void finish(Tensor losses, Tensor margins) const {
    auto sum = [&](Tensor each) {
      return keepWhere(less(numbers.filled(-1), numbers), each).sum();
    };
    Tensor loss = sum(losses);
    b.reportOverRows("loss", loss);
    b.reportOverRows("margin", sum(margins));
    b.reportOverRows("accuracy", sum(onesWhere(less(margins.filled(0), margins))));
    if (b.isTraining())
      b.minimizeOverRows(loss, 1);
  }

  ModelBuilder &b;
  const MicroBatch batch;
  const int64_t count, groups;
  Tensor numbers, isChosen, isTarget;
};

Tensor lossOf(Tensor lead, const Preference &settings) {
  if (settings.loss == "ipo") {
    Tensor error = lead + -0.5 / settings.beta;
    return error * error;
  }
  Tensor scaled = (settings.margin == 0 ? lead : lead + -settings.margin) * settings.beta;
  if (settings.loss == "hinge")
    return atLeast(1 - scaled, 0);
  double flipped = settings.labelSmoothing;
  Tensor loss = logisticLoss(scaled) * (1 - flipped);
  return flipped == 0 ? loss : loss + logisticLoss(-scaled) * flipped;
}

} // namespace

void addPreferenceLoss(ModelBuilder &b, Tensor logProbabilities) {
  const Preference &settings = b.getObjective().preference;
  b.setName("dpo");
  Pairs pairs(b);
  Tensor sums = pairs.batch.sumBySequence(logProbabilities);
  auto means = [&] {
    return sums / atLeast(pairs.batch.sumBySequence(onesWhere(pairs.isTarget)), 1);
  };
  Tensor lead = pairs.difference(settings.averagesTokens() ? means() : sums);
  if (settings.hasReference()) {
    if (!b.isTraining())
      b.report("margins", pairs.inGlobalBatch(lead));
    lead = lead - pairs.input("reference_margins", b.getF32Type());
  }
  Tensor losses = lossOf(lead, settings);
  if (settings.sftLoss != 0)
    losses = losses - pairs.chosen(means()) * settings.sftLoss;
  pairs.finish(losses, lead * settings.beta);
}

void addRewardLoss(ModelBuilder &b, Tensor values) {
  Pairs pairs(b);
  Tensor lead = pairs.difference(pairs.batch.sumBySequence(keepWhere(pairs.isTarget, values)));
  pairs.finish(logisticLoss(lead), lead);
}

} // namespace lfc::models
