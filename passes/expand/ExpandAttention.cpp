#include "passes/BlockUtils.h"
#include "passes/Passes.h"
#include "passes/expand/AttentionBlocks.h"

using namespace mlir;
using namespace lfc::dist;
using namespace lfc::graph;

namespace lfc::passes {

#define GEN_PASS_DEF_EXPANDATTENTION
#include "passes/Passes.h.inc"

AttentionBlocks::AttentionBlocks(GraphBuilder &builder, const dist::Mesh &mesh, Operation *op)
    : b(builder), mesh(mesh),
      sharding(mesh.shardingOf(op->getAttrOfType<dist::ShardingAttr>(dist::blockOfKey))),
      wholeHeads(shapeOf(op->getOperand(0))[2] * mesh.sizeOf(sharding.dimensions[2])),
      wholeLength(shapeOf(op->getOperand(0))[1] * mesh.sizeOf(sharding.dimensions[1])) {
  TypeSwitch<Operation *>(op).Case<AttentionOp, AttentionGradOp>([&](auto known) {
    settings = known.getSettings();
    random = known.getRandom();
    spans = known.getSpans();
  });
}

Tensor AttentionBlocks::ownRow(ArrayRef<int32_t> table) {
  return mesh.block(b.table(table.size(), table), 0, mesh.ring());
}

Tensor AttentionBlocks::originOf(Tensor query, const Starts &starts) {
  SmallVector<int32_t> table;
  for (auto [firstQuery, firstKey] : starts)
    table.append({0, 0, static_cast<int32_t>(firstQuery), static_cast<int32_t>(firstKey)});
  Tensor word = b.iota(originWords, 0);
  Tensor origin = starts.empty() ? word.filled(0) : ownRow(table);
  for (auto [place, dimension] : {std::pair(0, 0), std::pair(1, 2)})
    if (const dist::Axes &axes = sharding.dimensions[dimension]; !axes.empty()) {
      Tensor first = mesh.position(b, axes) * static_cast<double>(query.shape()[dimension]);
      origin = select(equal(word, word.filled(place)), first.forEachRow(originWords), origin);
    }
  return origin;
}

SmallVector<Tensor> AttentionBlocks::compute(ArrayRef<Tensor> operands, const Starts &starts) {
  Tensor query = operands[0], key = operands[1], value = operands[2];
  ArrayRef<int64_t> shape = query.shape();
  // A library knows no origin, so a block has one only where its mask, its slopes or its dropout
  // need it.
  bool diagonal = starts.empty() || starts.front().first == starts.front().second;
  AttentionAttr::Fields fields = settings.getFields();
  if (diagonal && fields.window >= shape[1])
    fields.window = 0;
  bool cutsSequence = spans || fields.chunk > 0;
  fields.causal &= diagonal || fields.window > 0 || cutsSequence;
  bool placed = random || fields.alibi || (cutsSequence && !starts.empty()) ||
                (!diagonal && fields.window > 0);
  fields.wholeHeads = placed ? wholeHeads : 0;
  fields.wholeLength = placed ? wholeLength : 0;
  auto own = AttentionAttr::get(fields);
  Value origin = placed ? originOf(query, starts) : Value();

  Type lse = RankedTensorType::get({shape[0], shape[2], shape[1]}, b.getF32Type());
  Type output = typeOf(query).clone({shape[0], shape[1], shape[2], value.shape()[3]});
  Operation *block =
      operands.size() == 3
          ? AttentionOp::create(b, output, lse, query, key, value, random, origin, spans, nullptr,
                                own)
                .getOperation()
          : AttentionGradOp::create(b, query.getType(), key.getType(), value.getType(), query, key,
                                    value, operands[3], operands[4], operands[5], random, origin,
                                    spans, own);
  return llvm::map_to_vector(block->getResults(), [&](Value result) { return b(result); });
}

SmallVector<Tensor> mergeBlocks(ArrayRef<SmallVector<Tensor>> blocks) {
  if (blocks.size() == 1)
    return blocks.front();
  Tensor largest = blocks.front()[1], total, output;
  for (const SmallVector<Tensor> &block : blocks.drop_front())
    largest = select(less(largest, block[1]), block[1], largest);
  SmallVector<Tensor> weights;
  for (const SmallVector<Tensor> &block : blocks) {
    weights.push_back((block[1] - largest).apply<math::ExpOp>());
    total = total ? total + weights.back() : weights.back();
  }
  for (auto [block, weight] : llvm::zip_equal(blocks, weights)) {
    if (!block[0])
      continue;
    Tensor term = block[0].widened() * (weight / total).broadcast(block[0].shape(), {0, 2, 1});
    output = output ? output + term : term;
  }
  return {output, largest + total.apply<math::LogOp>()};
}

namespace {

/// The sinks are one more block, of one key whose value is zero. So no kernel or library sees them.
void detachSinks(AttentionOp op) {
  GraphBuilder b(op);
  auto rest = cast<AttentionOp>(b.clone(*op));
  rest.getSinksMutable().clear();
  Tensor output = b(rest.getOutput()), lse = b(rest.getLse());
  Tensor sinks = b(op.getSinks()).broadcast(lse.shape(), {1});
  SmallVector<Tensor> merged = mergeBlocks({{Tensor(), sinks}, {output, lse}});
  op->replaceAllUsesWith(ValueRange{merged[0].to(output.element()), merged[1]});
  op.erase();
}

/// A library lays lse out in its own way only for packed sequences.
template <typename Op>
void markSharedLse(Op op) {
  Value lse = op.getLse();
  if (!op.getSpans() || (lse.getDefiningOp<AttentionOp>() &&
                         llvm::all_of(lse.getUsers(), llvm::IsaPred<AttentionGradOp>)))
    return;
  AttentionAttr::Fields fields = op.getSettings().getFields();
  fields.sharesLse = true;
  op.setSettingsAttr(AttentionAttr::get(fields));
}

struct ExpandAttention : impl::ExpandAttentionBase<ExpandAttention> {
  void runOnOperation() override {
    Mesh mesh(getOperation());
    Block &block = getOperation().front();
    for (AttentionOp op : llvm::make_early_inc_range(block.getOps<AttentionOp>()))
      if (op.getSinks())
        detachSinks(op);
    for (Operation &op : llvm::make_early_inc_range(block)) {
      if (!isa<AttentionOp, AttentionGradOp>(op) || !op.hasAttr(blockOfKey))
        continue;
      GraphBuilder b(&op);
      AttentionBlocks blocks(b, mesh, &op);
      auto operands = llvm::map_to_vector(op.getOperands().take_front(isa<AttentionOp>(op) ? 3 : 6),
                                          [&](Value operand) { return b(operand); });
      if (!mesh.ring().empty() && !blocks.getSettings().getCausal()) {
        op.emitOpError() << "must be causal to go round a zigzag ring";
        return signalPassFailure();
      }
      SmallVector<Tensor> results = mesh.ring().empty() ? blocks.compute(operands, {})
                                                        : ringAttention(blocks, mesh, operands);
      op.replaceAllUsesWith(llvm::to_vector_of<Value>(results));
      op.erase();
    }
    eraseUnused(block);
    llvm::for_each(block.getOps<AttentionOp>(), markSharedLse<AttentionOp>);
    llvm::for_each(block.getOps<AttentionGradOp>(), markSharedLse<AttentionGradOp>);
  }
};

} // namespace
} // namespace lfc::passes
