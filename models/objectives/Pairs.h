// What losses over pairs share. Sequences 2i and 2i + 1 are pair i's chosen and rejected ones.

#pragma once

#include "models/ModelBuilder.h"

namespace lfc::models {

/// -log(logistic(x)). It cannot overflow, and its derivative is right at 0, where DPO starts.
inline Tensor logisticLoss(Tensor x) {
  Tensor isNegative = less(x, x.filled(0));
  Tensor tail =
      (select(isNegative, x, -x).apply<mlir::math::ExpOp>() + 1).apply<mlir::math::LogOp>();
  return tail - keepWhere(isNegative, x);
}

/// A pair's sequences lie end to end, or in two batch entries. A value for each pair is
/// [groups, count], where a group is one such entry or two.
class Pairs {
public:
  explicit Pairs(ModelBuilder &b)
      : b(b), batch(b.microBatch()), count(std::max<int64_t>(1, batch.slots() / 2)),
        groups(b.batch.batchSize * batch.slots() / 2 / count),
        numbers(input("pair_numbers", b.getI32Type())) {
    Tensor side = b.iota({groups, count, 2}, 2), targets = b.tokenInput("targets");
    isChosen = equal(side, side.filled(0));
    isTarget = less(targets.filled(-1), targets);
  }

  Tensor input(llvm::StringRef name, mlir::Type element) const {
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

  /// Each pair's value at its index in the global batch, and zeros elsewhere.
  Tensor inGlobalBatch(Tensor values) const {
    int64_t all = b.batch.pairsInStep;
    Tensor indices = numbers.alongRows(all);
    return keepWhere(equal(b.iota(indices.shape(), 2), indices), values.alongRows(all))
        .reduce(graph::ReduceKind::Sum, {0, 1});
  }

  void finish(Tensor losses, Tensor margins) const {
    auto sum = [&](Tensor each) {
      return keepWhere(less(numbers.filled(-1), numbers), each).sum();
    };
    Tensor loss = sum(losses);
    b.reportMean("loss", loss);
    b.reportMean("margin", sum(margins));
    b.reportMean("accuracy", sum(onesWhere(less(margins.filled(0), margins))));
    if (b.isTraining())
      b.minimizeMean(loss, 1);
  }

  ModelBuilder &b;
  const graph::MicroBatch batch;
  const int64_t count, groups;
  Tensor numbers, isChosen, isTarget;
};

} // namespace lfc::models
