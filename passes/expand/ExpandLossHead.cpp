#include "dialects/dist/Mesh.h"
#include "dialects/graph/HeadProjection.h"
#include "dialects/graph/ReverseSweep.h"
#include "passes/BlockUtils.h"
#include "passes/Passes.h"

#include "mlir/IR/IRMapping.h"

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

/// A head's body, still for one token, and after it the ops of its gradient.
struct TokenLoss {
  explicit TokenLoss(Region &body) {
    IRMapping mapping;
    body.cloneInto(&region, mapping);
    value = region.front().getTerminator()->getOperand(0);
  }

  /// Adds a last argument for the gradient of `value`.
  LogicalResult differentiate() {
    Block &block = region.front();
    GraphBuilder b(block.getTerminator());
    SmallVector<Value> reals(block.getArguments().take_front(gradients.size()));
    reals.erase(&reals[LossArgument::Target]);
    ReverseSweep sweep(b, block, reals);
    sweep.add(value, [&] { return b(block.addArgument(value.getType(), b.getLoc())); });
    if (failed(sweep.run()))
      return failure();
    for (auto [gradient, argument] : llvm::zip_first(gradients, block.getArguments()))
      gradient = sweep.gradientOf(argument);
    return success();
  }

  Region region;
  Value value;
  std::array<Value, 4> gradients; ///< by `LossArgument`; null for one that has none
};

/// The loss of one chunk's logits, [tokens, this rank's part of the padded vocabulary].
class ChunkLoss {
public:
  /// The vocabulary is cut by `axes`. `others` has what the body takes after its first four: a
  /// teacher's logits, and the gradient of the losses.
  ChunkLoss(TokenLoss &loss, Tensor logits, Tensor targets, ArrayRef<Value> others,
            const dist::Mesh &mesh, const dist::Axes &axes)
      : b(logits.getBuilder()), loss(loss), mesh(mesh), axes(axes), tokens(logits.shape()[0]),
        columns(logits.shape()[1]),
        vocabulary(shapeOf(loss.region.getArgument(LossArgument::Logits))[0]) {
    auto beginSweep = [&] {
      Tensor ids = tokenIds();
      isTarget = equal(ids, targets.alongRows(columns));
      return withPadding(logits, lowest, ids);
    };
    Tensor masked = beginSweep();
    Tensor largest = masked.reduce(ReduceKind::Max, 1);
    Tensor picked = keepWhere(isTarget, masked).rowSum();
    exponentials = (masked - largest.alongRows(columns)).apply<math::ExpOp>();
    total = exponentials.rowSum();
    if (!axes.empty()) {
      std::tie(largest, total, picked) = joinRanks(largest, total, picked);
      // To keep the exponentials across the exchange would take twice the logits' memory.
      exponentials = (beginSweep() - largest.alongRows(columns)).apply<math::ExpOp>();
    }
    isIgnored = less(targets, targets.filled(0));
    Tensor shifted = picked - largest, logTotal = total.apply<math::LogOp>();
    SmallVector<Value> arguments = {logits, largest + logTotal, targets, shifted - logTotal};
    llvm::append_range(arguments, others);
    batched.map(loss.region.getArguments(), arguments);
    inlineOps(Phase::Forward);
    losses = unlessIgnored(loss.value);
  }

  /// The logits' gradient: the body's own, and what reaches them through the softmax.
  Tensor gradient() {
    inlineOps(Phase::InputGradient);
    auto gradients = llvm::map_to_vector(loss.gradients, [&](Value g) { return unlessIgnored(g); });
    Tensor dLogProb = gradients[LossArgument::LogProb];
    if (!dLogProb)
      dLogProb = total.filled(0);
    Tensor dLse = gradients[LossArgument::Lse], dLogits = gradients[LossArgument::Logits];
    Tensor direct = keepWhere(isTarget, dLogProb.alongRows(columns));
    Tensor g =
        direct - exponentials * ((dLse ? dLogProb - dLse : dLogProb) / total).alongRows(columns);
    return dLogits ? g + withPadding(dLogits, 0, tokenIds()) : g;
  }

  Tensor losses;

private:
  /// Finite, since a rank may have nothing but padding.
  static constexpr double lowest = -0x1p100;

  /// Writes the body's ops of one phase out for all tokens of the chunk.
  void inlineOps(Phase phase) {
    for (Operation &op : loss.region.front().without_terminator()) {
      if (phaseOf(&op) != phase)
        continue;
      if (isa<IotaOp>(op))
        batched.map(op.getResult(0), Value(tokenIds()));
      else if (isa<DetachOp>(op))
        batched.map(op.getResult(0), batched.lookup(op.getOperand(0)));
      else if (auto reduce = dyn_cast<ReduceOp>(op); reduce && !reduce.getDimensions().empty())
        batched.map(op.getResult(0),
                    Value(overVocabulary(reduce.getKind(), b(batched.lookup(op.getOperand(0))))));
      else
        cloneBatched(b, op, batched, [&](const Shape &own) {
          return own.empty() ? Shape{tokens} : Shape{tokens, columns};
        });
    }
  }

  Tensor tokenIds() const {
    return mesh.block(b.iota({tokens, columns * mesh.sizeOf(axes)}, 1), 1, axes);
  }

  Tensor withPadding(Tensor x, double value, Tensor ids) const {
    if (columns * mesh.sizeOf(axes) == vocabulary)
      return x;
    return select(less(ids, ids.filled(vocabulary)), x, x.filled(value));
  }

  Tensor overVocabulary(ReduceKind kind, Tensor x) const {
    x = withPadding(x, kind == ReduceKind::Sum ? 0 : lowest, tokenIds()).reduce(kind, 1);
    return axes.empty() ? x : mesh.allGather(x.reshape({1, tokens}), axes, 0).reduce(kind, 0);
  }

  /// The softmax's three numbers for each token over the whole vocabulary, from one exchange.
  std::tuple<Tensor, Tensor, Tensor> joinRanks(Tensor largest, Tensor sum, Tensor picked) const {
    auto all = mesh.allGather(concat({largest, sum, picked}, 0).reshape({1, 3 * tokens}), axes, 0)
                   .splitEvenly(1, 3);
    largest = all[0].reduce(ReduceKind::Max, 0);
    Tensor scaled = all[1] * (all[0] - largest.forEachRow(all[0].shape())).apply<math::ExpOp>();
    return {largest, scaled.reduce(ReduceKind::Sum, 0), all[2].reduce(ReduceKind::Sum, 0)};
  }

  /// A value of the body for all tokens, with zeros for those that have no target. Null stays null.
  Tensor unlessIgnored(Value own) const {
    if (!own)
      return {};
    Tensor x = b(batched.lookup(own));
    return select(isIgnored.broadcast(x.shape(), 0), x.filled(0), x);
  }

  GraphBuilder &b;
  TokenLoss &loss;
  const dist::Mesh &mesh;
  const dist::Axes &axes;
  int64_t tokens, columns, vocabulary;
  IRMapping batched; ///< from the body's values
  Tensor isTarget, isIgnored, exponentials, total;
};

/// Expands `head`, `grad` or both in one sweep, in the place of the first. If that `scalesLater`,
/// it takes 1 for the gradient of each loss, which it does not know yet.
template <typename First>
LogicalResult expand(First first, LossHeadOp head, LossHeadGradOp grad, int64_t budget,
                     bool scalesLater = false) {
  TokenLoss loss(first.getBody());
  if (grad && failed(loss.differentiate()))
    return failure();
  GraphBuilder b(first);
  dist::Mesh mesh(first);
  dist::Axes axes = mesh.rememberedAxes(first, 0);
  // The sweep cannot be taken apart, so a pipeline runs all of it with the input's gradient.
  if (grad)
    b.phase = Phase::InputGradient;
  Tensor weight = b(first.getWeight());
  int64_t tokens = first.getTargets().getType().getNumElements();
  int64_t models = first.getTeacher().empty() ? 1 : 2;
  SmallVector<int64_t> sizes =
      chunkSizes(tokens, models * weight.shape()[0] * elementBytes(typeOf(weight)), budget);
  SmallVector<Tensor, 2> rows = rowsOfHead(b, first);
  auto inChunks = [&](Tensor all) {
    return all.reshape({tokens, all.shape().back()}).split(0, sizes);
  };
  auto parts = llvm::map_to_vector(rows, inChunks);
  auto targets = b(first.getTargets()).reshape(tokens).split(0, sizes);
  SmallVector<Tensor> seeds(sizes.size()), losses;
  SmallVector<SmallVector<Tensor>> dParts(rows.size());
  if (grad)
    seeds =
        (scalesLater ? b(head).filled(1) : b(grad.getDResult())).reshape(tokens).split(0, sizes);

  HeadProjection projection(b, first);
  std::optional<HeadProjection> teacher;
  SmallVector<Tensor, 3> teacherParts;
  if (ValueRange operands = first.getTeacher(); !operands.empty()) {
    teacher.emplace(b(operands[1]), operands.size() > 2 ? b(operands[2]) : Tensor(),
                    first.getTeacherSettingsAttr());
    teacherParts = inChunks(b(operands[0]));
  }
  auto scaled = [&](Tensor x) { return first.getScale() ? x * b(first.getScale()) : x; };
  for (size_t chunk = 0; chunk < sizes.size(); ++chunk) {
    if (grad)
      b.phase = head ? Phase::InputGradient : Phase::Recompute;
    auto own = llvm::map_to_vector(parts, [&](auto &each) { return each[chunk]; });
    SmallVector<Value, 2> others;
    if (teacher)
      others.push_back(scaled(teacher->forward(teacherParts[chunk])));
    if (grad)
      others.push_back(seeds[chunk]);
    ChunkLoss chunkLoss(loss, scaled(projection.forward(own)), targets[chunk], others, mesh, axes);
    losses.push_back(chunkLoss.losses);
    if (!grad)
      continue;
    b.phase = Phase::InputGradient;
    for (auto [all, gradient] :
         llvm::zip_equal(dParts, projection.backward(own, scaled(chunkLoss.gradient()))))
      all.push_back(gradient);
  }

  if (head) {
    b.actFor(head);
    head.getResult().replaceAllUsesWith(concat(losses, 0).reshape(shapeOf(head)));
  }
  if (!grad)
    return success();
  b.actFor(grad);
  if (scalesLater)
    b.setInsertionPoint(grad);
  for (auto [own, all] : llvm::zip_equal(rows, dParts)) {
    own = concat(all, 0).reshape(own.shape());
    if (scalesLater)
      own = (own.widened() * b(grad.getDResult()).alongRows(own.shape().back())).to(own.element());
  }
  grad->replaceAllUsesWith(projection.gradients(rows));
  return success();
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
        return llvm::equal(head->getOperands().take_front(3), grad->getOperands().take_front(3)) &&
               head.getBias() == grad.getBias() &&
               llvm::equal(head.getAdapter(), grad.getAdapter()) &&
               head.getScale() == grad.getScale() &&
               llvm::equal(head.getTeacher(), grad.getTeacher()) &&
               head.getSettings() == grad.getSettings() &&
               OperationEquivalence::isRegionEquivalentTo(&head.getBody(), &grad.getBody(),
                                                          OperationEquivalence::IgnoreLocations);
      });
      // DPO knows a token's weight only once it has all logits. A frozen head has no sum over the
      // tokens to weigh, so the logits need not be made again.
      bool waits = own != heads.end() && dependsOn(grad.getDResult(), *own);
      bool isAlone = own == heads.end() || (waits && !grad->getResults().drop_front().use_empty());
      if (failed(isAlone ? expand(grad, nullptr, grad, chunkBytes)
                         : expand(*own, *own, grad, chunkBytes, waits)))
        return signalPassFailure();
      if (!isAlone)
        heads.erase(own);
    }
    for (LossHeadOp head : heads)
      std::ignore = expand(head, head, nullptr, chunkBytes); // only a gradient can fail
    for (LogitsOp logits : block.getOps<LogitsOp>())
      expand(logits);
    hoistDefinitions(block);
    eraseUnused(block);
  }
};

} // namespace
} // namespace lfc::passes
