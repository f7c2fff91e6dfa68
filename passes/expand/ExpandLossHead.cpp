#include "dialects/dist/Mesh.h"
#include "dialects/graph/HeadProjection.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

using namespace mlir;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDLOSSHEAD
#include "passes/Passes.h.inc"

namespace {

/// Chunks of nearly one size, each as large as the budget allows: a chunk reads the whole weight
/// and rewrites its whole gradient, so fewer is faster. Chunks are unrolled, so rather than grow
/// too many they outgrow the budget.
SmallVector<int64_t> chunkSizes(int64_t tokens, int64_t bytesPerToken, int64_t budget) {
  constexpr int64_t tile = 128, mostChunks = 256;
  int64_t most = std::max(budget / bytesPerToken, llvm::divideCeilSigned(tokens, mostChunks));
  if (most > tile)
    most = most / tile * tile;
  int64_t even = llvm::divideCeilSigned(tokens, llvm::divideCeilSigned(tokens, most));
  int64_t size = std::min<int64_t>(most, llvm::alignTo(even, tile));
  SmallVector<int64_t> sizes(tokens / size, size);
  if (tokens % size != 0)
    sizes.push_back(tokens % size);
  return sizes;
}

/// The softmax of one chunk's logits, [tokens, this rank's part of the padded vocabulary].
class Softmax {
public:
  /// The vocabulary is cut by `axes`.
  Softmax(Tensor logits, Tensor targets, int64_t vocabulary, const dist::Mesh &mesh,
          const dist::Axes &axes)
      : mesh(mesh), axes(axes), vocabulary(vocabulary), columns(logits.shape()[1]),
        targets(targets), logits(logits) {
    Tensor masked = beginSweep();
    Tensor largest = masked.reduce(ReduceKind::Max, 1);
    Tensor picked = select(isTarget, masked, masked.filled(0)).rowSum();
    exponentials = (masked - largest.alongRows(columns)).apply<math::ExpOp>();
    total = exponentials.rowSum();
    if (!axes.empty()) {
      std::tie(largest, total, picked) = joinRanks(largest, total, picked);
      // To keep the exponentials across the exchange would take twice the logits' memory.
      exponentials = (beginSweep() - largest.alongRows(columns)).apply<math::ExpOp>();
    }
    isIgnored = less(targets, targets.filled(0));
    logProbability = unlessIgnored(picked - largest - total.apply<math::LogOp>());
  }

  /// The logits' gradient, given that of `logProbability`.
  Tensor gradient(Tensor g) const {
    g = unlessIgnored(g);
    Tensor direct = select(isTarget, g.alongRows(columns), exponentials.filled(0));
    return direct - exponentials * (g / total).alongRows(columns);
  }

  Tensor logProbability;

private:
  /// Finds the targets' columns, and gives the logits with padding masked. The mask is finite,
  /// since a rank may have nothing but padding.
  Tensor beginSweep() {
    int64_t whole = columns * mesh.sizeOf(axes);
    Tensor ids = mesh.block(logits.getBuilder().iota({logits.shape()[0], whole}, 1), 1, axes);
    isTarget = equal(ids, targets.alongRows(columns));
    if (whole == vocabulary)
      return logits;
    return select(less(ids, ids.filled(vocabulary)), logits, logits.filled(-0x1p100));
  }

  /// Each row's three numbers over the whole vocabulary, from one exchange.
  std::tuple<Tensor, Tensor, Tensor> joinRanks(Tensor largest, Tensor sum, Tensor picked) const {
    int64_t tokens = largest.shape()[0];
    auto all = mesh.allGather(concat({largest, sum, picked}, 0).reshape({1, 3 * tokens}), axes, 0)
                   .splitEvenly(1, 3);
    largest = all[0].reduce(ReduceKind::Max, 0);
    Tensor scaled = all[1] * (all[0] - largest.forEachRow(all[0].shape())).apply<math::ExpOp>();
    return {largest, scaled.reduce(ReduceKind::Sum, 0), all[2].reduce(ReduceKind::Sum, 0)};
  }

  Tensor unlessIgnored(Tensor x) const { return select(isIgnored, x.filled(0), x); }

  const dist::Mesh &mesh;
  const dist::Axes &axes;
  int64_t vocabulary, columns;
  Tensor targets, logits, isTarget, isIgnored, exponentials, total;
};

/// Expands `head`, `grad` or both in one sweep, in the place of the first. If that `scalesLater`,
/// it takes 1 for the gradient of each log-probability, which it does not know yet.
template <typename First>
void expand(First first, LossHeadOp head, LossHeadGradOp grad, int64_t budget,
            bool scalesLater = false) {
  GraphBuilder b(first);
  dist::Mesh mesh(first);
  dist::Axes axes = mesh.rememberedAxes(first, 0);
  // The sweep cannot be taken apart, so a pipeline runs all of it with the input's gradient.
  if (grad)
    b.phase = Phase::InputGradient;
  Tensor weight = b(first.getWeight());
  int64_t tokens = first.getTargets().getType().getNumElements();
  SmallVector<int64_t> sizes =
      chunkSizes(tokens, weight.shape()[0] * elementBytes(typeOf(weight)), budget);
  SmallVector<Tensor, 2> rows = rowsOfHead(b, first);
  auto parts = llvm::map_to_vector(
      rows, [&](Tensor all) { return all.reshape({tokens, all.shape().back()}).split(0, sizes); });
  auto targets = b(first.getTargets()).reshape(tokens).split(0, sizes);
  SmallVector<Tensor> seeds, logProbabilities;
  SmallVector<SmallVector<Tensor>> dParts(rows.size());
  if (grad)
    seeds =
        (scalesLater ? b(head).filled(1) : b(grad.getDResult())).reshape(tokens).split(0, sizes);

  HeadProjection projection(b, first);
  for (size_t chunk = 0; chunk < sizes.size(); ++chunk) {
    if (grad)
      b.phase = head ? Phase::InputGradient : Phase::Recompute;
    auto own = llvm::map_to_vector(parts, [&](auto &each) { return each[chunk]; });
    Softmax softmax(projection.forward(own), targets[chunk], first.getVocabulary(), mesh, axes);
    logProbabilities.push_back(softmax.logProbability);
    if (!grad)
      continue;
    b.phase = Phase::InputGradient;
    for (auto [all, gradient] :
         llvm::zip_equal(dParts, projection.backward(own, softmax.gradient(seeds[chunk]))))
      all.push_back(gradient);
  }

  if (head) {
    b.actFor(head);
    head.getResult().replaceAllUsesWith(concat(logProbabilities, 0).reshape(shapeOf(head)));
  }
  if (!grad)
    return;
  b.actFor(grad);
  if (scalesLater)
    b.setInsertionPoint(grad);
  for (auto [own, all] : llvm::zip_equal(rows, dParts)) {
    own = concat(all, 0).reshape(own.shape());
    if (scalesLater)
      own = (own.widened() * b(grad.getDResult()).alongRows(own.shape().back())).to(own.element());
  }
  grad->replaceAllUsesWith(projection.gradients(rows));
}

void expand(LogitsOp op) {
  GraphBuilder b(op);
  dist::Mesh mesh(op);
  Tensor logits = HeadProjection(b, op).forward(rowsOfHead(b, op), b.getF32Type());
  int64_t last = logits.rank() - 1;
  logits = mesh.allGather(logits, mesh.rememberedAxes(op, 0), last);
  op.getResult().replaceAllUsesWith(withoutPadding(logits, last, shapeOf(op).back()));
}

bool dependsOn(Value value, Operation *source) {
  llvm::SetVector<Operation *> reached;
  reached.insert(value.getDefiningOp());
  for (size_t next = 0; next < reached.size(); ++next)
    if (reached[next] && source->isBeforeInBlock(reached[next]))
      for (Value operand : reached[next]->getOperands())
        reached.insert(operand.getDefiningOp());
  return reached.contains(source);
}

struct ExpandLossHead : impl::ExpandLossHeadBase<ExpandLossHead> {
  using Base::Base;

  void runOnOperation() override {
    Block &block = getOperation().front();
    auto heads = llvm::to_vector(block.getOps<LossHeadOp>());
    for (LossHeadGradOp grad : llvm::to_vector(block.getOps<LossHeadGradOp>())) {
      auto *own = llvm::find_if(heads, [&](LossHeadOp head) {
        return llvm::equal(head->getOperands().take_front(3), grad->getOperands().take_front(3));
      });
      // DPO knows a token's weight only once it has all logits. A frozen head has no sum over the
      // tokens to weigh, so the logits need not be made again.
      bool waits = own != heads.end() && dependsOn(grad.getDResult(), *own);
      if (own == heads.end() || (waits && !grad->getResults().drop_front().use_empty())) {
        expand(grad, nullptr, grad, chunkBytes);
        continue;
      }
      expand(*own, *own, grad, chunkBytes, waits);
      heads.erase(own);
    }
    for (LossHeadOp head : heads)
      expand(head, head, nullptr, chunkBytes);
    for (LogitsOp logits : block.getOps<LogitsOp>())
      expand(logits);
    hoistDefinitions(block);
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
