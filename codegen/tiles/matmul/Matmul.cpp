#include "codegen/tiles/matmul/Matmul.h"

#include "codegen/fusion/GpuFusion.h"
#include "codegen/tiles/matmul/MatmulKernel.h"

#include <cmath>

using namespace mlir;
using namespace lfc::codegen::matmul;

namespace lfc::codegen {
namespace {

KernelSite withSuffix(const KernelSite &site, const Twine &suffix) {
  return {site.module, site.location, (site.name + suffix).str(), site.gpu};
}

KernelCall emitTiles(const KernelSite &site, const Problem &problem, const TileSizes &sizes,
                     Value partialSums) {
  MatmulKernel kernel(site, problem, sizes, partialSums);
  kernel.tiles.when(kernel.block.isNeeded, [&] {
    LowRankTerm term(kernel);
    tiles::RegisterTile sums = multiplyTile(kernel);
    term.addTo(sums);
    finishTile(kernel, std::move(sums));
  });
  return kernel.call();
}

/// A thread adds up the sums that each column of tiles has left for its row, in order.
KernelCall emitRowTotals(const KernelSite &site, const Problem &problem, const TileSizes &sizes,
                         Value partialSums) {
  constexpr int64_t threads = 256;
  SmallVector<Value> views = {partialSums};
  SmallVector<MemRefType> types = {partialSumsType(problem, sizes)};
  for (unsigned output : problem.split.rowSums) {
    views.push_back(problem.epilogue.launch.getOutputs()[output]);
    types.push_back(cast<MemRefType>(views.back().getType()));
  }
  KernelBuilder kernel(site, types, ceilDiv(problem.rows, threads), threads);
  Value partial = kernel.nextArgument();
  int64_t stride = types.front().getDimSize(1) * problem.rows;
  Expr row = kernel.block() * threads + kernel.thread();
  kernel.when(row < problem.rows, [&] {
    for (int64_t number = 0; number < types.front().getDimSize(0); ++number) {
      Exprs total = {kernel.constant(0.0F)};
      kernel.loop(number * stride, (number + 1) * stride, problem.rows, {&total},
                  [&](Expr first) { total[0] = total[0] + kernel.load(partial, first + row); });
      kernel.store(kernel.nextArgument(), row, total[0]);
    }
  });
  return {kernel.kernel(), views};
}

/// The epilogue's own kernel, but that it reads the outputs which the matmul's has written.
KernelCall emitRemainder(const KernelSite &site, const Problem &problem) {
  exec::LaunchOp launch = problem.epilogue.launch;
  OwningOpRef<exec::KernelOp> kernel = problem.epilogue.kernel.clone();
  Block &body = kernel->getBody().front();
  Operation *yield = body.getTerminator();

  // New inputs go in front, since a limit must stay the last.
  SmallVector<Value> views;
  for (unsigned output : problem.split.elements) {
    Value stored = yield->getOperand(output);
    stored.replaceAllUsesWith(body.insertArgument(views.size(), stored.getType(), stored.getLoc()));
    views.push_back(launch.getOutputs()[output]);
  }
  auto added = std::ssize(views);
  llvm::append_range(views, launch.getInputs());
  Builder types(launch.getContext());
  kernel->setInputsAttr(types.getTypeArrayAttr(ValueRange(views).getTypes()));

  SmallVector<Value> results, outputs;
  SmallVector<int64_t> overwrites;
  for (unsigned output : problem.split.remainder) {
    results.push_back(yield->getOperand(output));
    outputs.push_back(launch.getOutputs()[output]);
    int64_t input = kernel->getOverwrites()[output];
    overwrites.push_back(input < 0 ? input : input + added);
    if (input < 0)
      views.push_back(outputs.back());
  }
  yield->setOperands(results);
  kernel->setOutputsAttr(types.getTypeArrayAttr(ValueRange(outputs).getTypes()));
  kernel->setOverwrites(overwrites);
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body))))
    if (op != yield && op->use_empty())
      op->erase();
  return {emitGpuFusion(site, *kernel), views};
}

std::string obstacleInOperands(const Problem &problem, const GpuDescription &gpu) {
  if (!problem.isFp8())
    return graph::elementOf(problem.a.view).isBF16() ? "" : "lfc's own matmuls take no f32";
  if (!gpu.mma->hasFp8)
    return "the description of " + gpu.chip + " has no FP8 tensor-core instruction";
  for (Value view : {problem.a.view, problem.b.view}) {
    if (view.getDefiningOp<exec::ViewOp>().getOffset() % graph::fp8Multiple != 0)
      return "an FP8 operand does not start at a multiple of 16 bytes";
    if (problem.epilogue && llvm::is_contained(problem.epilogue.launch.getInputs(), view))
      return "the epilogue reads an FP8 operand too";
  }
  return "";
}

} // namespace

std::optional<Offer> offerMatmul(const ReplacementRequest &request) {
  std::optional<exec::MatmulFusion> fusion = exec::MatmulFusion::of(request.command);
  if (!fusion)
    return std::nullopt;
  if (!request.gpu.mma)
    return Offer{"the description of " + request.gpu.chip + " has no tensor-core instruction"};
  Problem problem(*fusion);
  if (std::string obstacle = obstacleInOperands(problem, request.gpu); !obstacle.empty())
    return Offer{obstacle};
  SmallVector<TileSizes, 2> choices = chooseTileSizes(problem, request.gpu);
  if (choices.empty())
    return Offer{"no tile fits in the shared memory of " + request.gpu.chip};

  Offer offer;
  for (const TileSizes &sizes : choices)
    offer.workspaceBytes = std::max<int64_t>(
        offer.workspaceBytes, partialSumsType(problem, sizes).getNumElements() * sizeof(float));
  offer.extraBytes = 2 * offer.workspaceBytes + problem.split.bytesReadAgain;
  if (problem.isSymmetric) {
    auto down = static_cast<double>(ceilDiv(problem.rows, choices.front().rows));
    offer.flopShare = (down + 1) / (2 * down);
  }
  return offer;
}

SmallVector<TileChoice, 1> emitMatmul(const KernelSite &site, const ReplacementRequest &request) {
  Problem problem(*exec::MatmulFusion::of(request.command));
  SmallVector<TileSizes, 2> choices = chooseTileSizes(problem, request.gpu);
  if (!request.isTimed)
    choices.truncate(1);

  Value partialSums;
  if (!problem.split.rowSums.empty())
    partialSums = cast<exec::ReplaceableOp>(request.command).getWorkspace();
  std::optional<KernelCall> remainder;
  if (!problem.split.remainder.empty())
    remainder = emitRemainder(withSuffix(site, "_remainder"), problem);
  SmallVector<TileChoice, 1> emitted;
  for (const TileSizes &sizes : choices) {
    KernelSite own = withSuffix(site, "_" + Twine(sizes.rows) + "x" + Twine(sizes.columns));
    TileChoice &calls = emitted.emplace_back();
    calls.push_back(emitTiles(own, problem, sizes, partialSums));
    if (partialSums)
      calls.push_back(emitRowTotals(withSuffix(own, "_totals"), problem, sizes, partialSums));
    if (remainder)
      calls.push_back(*remainder);
  }
  return emitted;
}

/// Only x x^T is symmetric for any operand. The others get one number throughout.
std::optional<std::pair<float, float>> matmulRangeOf(Operation *command, Value operand) {
  Problem problem(*exec::MatmulFusion::of(command));
  bool isGram =
      problem.a.view == problem.b.view && problem.a.rowsAreDepth == problem.b.rowsAreDepth;
  bool isFactor = operand == problem.a.view || operand == problem.b.view;
  if (!problem.isSymmetric || (operand != problem.addend && (isGram || !isFactor)))
    return std::nullopt;
  float number = 1 / std::sqrt(static_cast<float>(problem.depth));
  return std::pair(number, number);
}

} // namespace lfc::codegen
