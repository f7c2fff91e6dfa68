#include "codegen/tiles/scan/ChunkKernel.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace lfc::codegen::scan {
namespace {

SmallVector<MemRefType> argumentTypesOf(const Plan &plan) {
  SmallVector<MemRefType> types = plan.types.present();
  types.push_back((plan.isGradient() ? plan.dStates : plan.states).type);
  types.push_back(MemRefType::get({plan.workspaceBytes / 4}, plan.factors.type.getElementType()));
  return types;
}

} // namespace

ChunkKernel::ChunkKernel(const KernelSite &site, StringRef suffix, const Plan &plan, int64_t blocks,
                         int64_t warps)
    : TileBuilder({site.module, site.location, site.name + suffix.str(), site.gpu},
                  argumentTypesOf(plan), blocks, warps),
      plan(plan), at(*this, plan), narrowWorkspace(nextArgument()), wideWorkspace(nextArgument()) {}

Expr ChunkKernel::itemOf(const Chunk &chunk, Expr head) const {
  return (chunk.sequence * plan.chunks + chunk.number) * plan.heads + head;
}

void ChunkKernel::unlessPadding(const Chunk &chunk, function_ref<void()> body) {
  if (at.count)
    when(firstTokenOf(chunk) < at.realTokens, body);
  else
    body();
}

GlobalTile ChunkKernel::rowsOf(const StridedArray &tensor, const Chunk &chunk, Expr head,
                               Expr column) const {
  GlobalTile tile{
      tensor.array, tensor.type, {chunk.sequence, firstTokenOf(chunk), head, column}, 1};
  return at.count ? tile.endingAt(at.realTokens) : tile;
}

StridedArray ChunkKernel::arrayOf(const Section &section) {
  return {this, section.type.getElementType().isF32() ? wideWorkspace : narrowWorkspace,
          section.type};
}

GlobalTile ChunkKernel::tileOf(const Section &section, Expr matrix, Expr row, Expr column) {
  return {arrayOf(section).array, section.type, {matrix + section.first, row, column}, 1};
}

void ChunkKernel::storeBetaGradient(const RegisterTile &products, const Chunk &chunk, Expr head,
                                    Expr share) {
  storeRows(products, [&](Expr row, Expr product) {
    Expr token = firstTokenOf(chunk) + row,
         beta = loadFactor(itemOf(chunk, head), Factor::Beta, row);
    when((share == 0) & (token < plan.length),
         [&] { at.dStep.store({chunk.sequence, token, head}, product / (beta * beta)); });
  });
}

RegisterTile ChunkKernel::partialSums(const Layout &layout) {
  Layout own = layout;
  own.registers = layout.perRow().registers;
  return {own, 0.0F};
}

RegisterTile ChunkKernel::dotRows(const RegisterTile &a, const RegisterTile &b) {
  RegisterTile sums = partialSums(a.layout);
  forEach(a.layout, [&](const Element &e) { sums[e] = multiplyAdd(a[e], b[e], sums[e]); });
  return sumRows(sums);
}

void ChunkKernel::storeRows(const RegisterTile &tile, function_ref<void(Expr, Expr)> store) {
  when(isOwner(tile.layout),
       [&] { forEach(tile.layout, [&](const Element &e) { store(e.row(), tile[e]); }); });
}

void ChunkKernel::storeRows(const RegisterTile &tile, const Section &section, Expr matrix,
                            Expr row) {
  storeRows(tile, [&](Expr place, Expr value) {
    arrayOf(section).store({matrix + section.first, row, place}, value);
  });
}

ChunkDecays::ChunkDecays(ChunkKernel &kernel, tiles::Pipeline &pipeline, ScanDirection direction)
    : kernel(kernel), isForward(direction == ScanDirection::Forward) {
  for (SharedTile *tile : {&logs, &edges, &stepSizes})
    *tile = pipeline.add(1, kernel.plan.tokens, kernel.ops().getF32Type());
}

void ChunkDecays::fetch(tiles::Fetch &fetch, Expr item) const {
  fetch.copy(kernel.factorOf(item, Factor::Log), logs);
  fetch.copy(kernel.factorOf(item, isForward ? Factor::FromStart : Factor::ToEnd), edges);
  fetch.copy(kernel.factorOf(item, Factor::Step), stepSizes);
}

RegisterTile ChunkDecays::steps(const tiles::Stage &stage, const Layout &layout) const {
  return kernel.load(stage(stepSizes).transposed(), layout.perRow());
}

RegisterTile ChunkDecays::toEdge(const tiles::Stage &stage, const Layout &layout) const {
  RegisterTile edge = kernel.load(stage(edges).transposed(), layout.perRow());
  return kernel.map(edge.layout, [&](const Element &e) { return max(edge[e], 0.0F); });
}

RegisterTile ChunkDecays::weigh(const tiles::Stage &stage, const RegisterTile &scores,
                                int64_t first, bool stepped) const {
  const Layout &layout = scores.layout;
  auto ofRows = [&](const SharedTile &tile) {
    return kernel.load(stage(tile).transposed(), layout.perRow());
  };
  auto ofColumns = [&](const SharedTile &tile) {
    return kernel.load(stage(tile).slice({0, first}, 1, layout.columns), layout.perColumn());
  };
  RegisterTile rowLog = ofRows(logs), columnLog = ofColumns(logs), edge = ofRows(edges), step;
  if (stepped)
    step = isForward ? ofColumns(stepSizes) : ofRows(stepSizes);

  // A row's partners lie within `radius` of `middle`, which is counted from the thread's first
  // column. So an element's mask is a subtraction and a comparison.
  RegisterTile radius = kernel.map(edge.layout, [&](const Element &e) {
    return select(edge[e] < 0.0F, -1.0F - edge[e], kernel.plan.tokens) * 0.5F;
  });
  RegisterTile middle = radius;
  kernel.forEach(layout, [&](const Element &e) {
    if (e.offset.column != 0)
      return;
    Expr own = toReal(e.row()) - toReal(e.firstColumn + first);
    middle[e] = isForward ? own - radius[e] : own + radius[e];
  });
  return kernel.map(layout, [&](const Element &e) {
    Expr decay = fastExp2(isForward ? rowLog[e] - columnLog[e] : columnLog[e] - rowLog[e]);
    Expr distance = kernel.create<math::AbsFOp>((middle[e] - e.offset.column).emit(kernel));
    return select(distance <= radius[e], scores[e] * (stepped ? decay * step[e] : decay), 0.0F);
  });
}

} // namespace lfc::codegen::scan
