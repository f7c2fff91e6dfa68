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
  int64_t window = diagonal && settings.getWindow() >= shape[1] ? 0 : settings.getWindow();
  bool masked = diagonal || window > 0 || spans;
  bool placed =
      random || settings.getAlibi() || (spans && !starts.empty()) || (!diagonal && window > 0);
  auto own = AttentionAttr::get(b.getContext(), settings.getScale(), settings.getCausal() && masked,
                                window, settings.getDropout(), placed ? wholeHeads : 0,
                                placed ? wholeLength : 0, settings.getSoftcap(),
                                settings.getAlibi(), settings.getLongest());
  Value origin = placed ? originOf(query, starts) : Value();

  Type lse = RankedTensorType::get({shape[0], shape[2], shape[1]}, b.getF32Type());
  Type output = typeOf(query).clone({shape[0], shape[1], shape[2], value.shape()[3]});
  Operation *block =
      operands.size() == 3
          ? AttentionOp::create(b, output, lse, query, key, value, random, origin, spans, own)
                .getOperation()
          : AttentionGradOp::create(b, query.getType(), key.getType(), value.getType(), query, key,
                                    value, operands[3], operands[4], operands[5], random, origin,
                                    spans, own);
  return llvm::map_to_vector(block->getResults(), [&](Value result) { return b(result); });
}

namespace {

struct ExpandAttention : impl::ExpandAttentionBase<ExpandAttention> {
  void runOnOperation() override {
    Mesh mesh(getOperation());
    Block &block = getOperation().front();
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
  }
};

} // namespace
} // namespace lfc::passes
