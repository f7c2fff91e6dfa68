#include "codegen/tiles/attention/AttentionKernel.h"

using namespace mlir;

namespace lfc::codegen::tiles {
namespace {

SmallVector<MemRefType> allOperands(ArrayRef<MemRefType> operands, int64_t workspaceFloats,
                                    const OperandFacts &facts) {
  Builder types(operands.front().getContext());
  SmallVector<MemRefType> all(operands);
  if (workspaceFloats > 0)
    all.push_back(MemRefType::get({workspaceFloats}, types.getF32Type()));
  if (facts.tokensPerCount > 0)
    all.push_back(MemRefType::get({1}, types.getI32Type()));
  return all;
}

} // namespace

AttentionKernel::AttentionKernel(const KernelSite &site, const Twine &suffix,
                                 const AttentionProblem &problem, const OperandFacts &facts,
                                 ArrayRef<MemRefType> operands, int64_t workspaceFloats,
                                 int64_t blocks, int64_t warps)
    : tiles({site.module, site.location, (site.name + suffix).str(), site.gpu},
            allOperands(operands, workspaceFloats, facts), blocks, warps),
      problem(problem), arguments(tiles, problem), alignment(facts.alignment) {
  for (size_t n = problem.operands().size(); n < operands.size(); ++n)
    others.push_back(tiles.nextArgument());
  if (workspaceFloats > 0)
    workspace = tiles.nextArgument();
  if (facts.tokensPerCount > 0)
    tokens = min(tiles.load(tiles.nextArgument(), 0) * facts.tokensPerCount, problem.queries());
}

GlobalTile AttentionKernel::rowsOf(Value array, MemRefType type, Expr batch, Expr head, Expr row,
                                   Expr column) {
  GlobalTile tile{array, type, {batch, toIndex(row), head, column}, 1, alignment};
  return tokens ? tile.endingAt(toIndex(*tokens)) : tile;
}

GlobalTile AttentionKernel::workspaceTile(ArrayRef<int64_t> shape, ArrayRef<Expr> origin) {
  return {workspace, MemRefType::get(shape, tiles.ops().getF32Type()), Exprs(origin),
          std::ssize(shape) - 2};
}

int64_t typicalRowsOf(const AttentionProblem &problem) {
  constexpr int64_t typicalSample = 1024;
  return ceilDiv(std::min(problem.keys(), problem.spanWords > 0 ? typicalSample : INT64_MAX), 2);
}

int64_t otherRegistersOf(const AttentionProblem &problem) {
  return (problem.dropout != 0 ? 8 : 0) + (problem.score.readsPositions() ? 16 : 0);
}

} // namespace lfc::codegen::tiles
