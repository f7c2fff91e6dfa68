#include "codegen/tiles/matmul/MatmulKernel.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/ADT/SetVector.h"

#include <numeric>

using namespace mlir;

namespace lfc::codegen::matmul {
namespace {

constexpr int64_t widestAccess = 16;

/// No two arguments are the same memory if one is written, so c stands for the epilogue's view too.
SmallVector<Value> viewsOf(const Problem &problem, Value partialSums) {
  llvm::SetVector<Value> views;
  for (const Operand &operand : {problem.a, problem.b}) {
    if (operand.prologue)
      views.insert_range(operand.prologue.launch.getInputs());
    else
      views.insert(operand.view);
    if (operand.scales.view)
      views.insert(operand.scales.view);
  }
  if (exec::LaunchOp launch = problem.epilogue.launch)
    views.insert_range(launch.getOperands());
  views.remove(problem.resultAsInput);
  for (Value view :
       std::array<Value, 7>{problem.lowRankA.view, problem.lowRankB.view, problem.offsets,
                            problem.bias, problem.addend, problem.c, partialSums})
    if (view)
      views.insert(view);
  return llvm::to_vector(views);
}

/// An FP8 operand moves in pairs, each of which passes for a bf16.
MemRefType typeToMove(const Problem &problem, Value view) {
  auto type = cast<MemRefType>(view.getType());
  if (!problem.isFp8() || (view != problem.a.view && view != problem.b.view))
    return type;
  SmallVector<int64_t> shape(type.getShape()), strides = stridesOf(type);
  shape.back() /= 2;
  for (int64_t &stride : llvm::drop_end(strides))
    stride /= 2;
  MLIRContext *context = type.getContext();
  return MemRefType::get(shape, BFloat16Type::get(context),
                         StridedLayoutAttr::get(context, 0, strides));
}

SmallVector<MemRefType> argumentTypesOf(const Problem &problem, const TileSizes &sizes,
                                        ArrayRef<Value> views, Value partialSums) {
  auto types = llvm::map_to_vector(views, [&](Value view) {
    return view == partialSums ? partialSumsType(problem, sizes)
                               : flatTypeOf(typeToMove(problem, view));
  });
  if (problem.extent)
    types.push_back(MemRefType::get(1, IntegerType::get(problem.c.getContext(), 32)));
  return types;
}

/// As `KernelPlan::argumentTypes` has them.
SmallVector<Value> arraysOf(const MatmulKernel &kernel, const FusedLaunch &fused) {
  SmallVector<Value> views(fused.launch.getInputs());
  for (auto [output, input] :
       llvm::zip_equal(fused.launch.getOutputs(), fused.kernel.getOverwrites()))
    if (input < 0)
      views.push_back(output);
  return llvm::map_to_vector(views, [&](Value view) { return kernel.arrayOf(view); });
}

ElementOptions optionsFor(const KernelPlan &plan, int64_t columns) {
  int64_t widest = widestAccess / (plan.touchesNarrowReals() ? 2 : 4);
  return {.width = std::gcd(plan.vectorWidth(widest, /*aligned=*/true), columns),
          .indexBits = plan.needsWideIndices() ? 64U : 32U,
          .aligned = true,
          .approximate = true};
}

} // namespace

MemRefType partialSumsType(const Problem &problem, const TileSizes &sizes) {
  return MemRefType::get({std::ssize(problem.split.rowSums),
                          ceilDiv(problem.partColumns(), sizes.columns / problem.parts()),
                          problem.rows},
                         Float32Type::get(problem.c.getContext()));
}

MatmulKernel::MatmulKernel(const KernelSite &site, const Problem &problem, const TileSizes &sizes,
                           Value partialSums)
    : problem(problem), sizes(sizes), gpu(site.gpu), partialSums(partialSums),
      views(viewsOf(problem, partialSums)),
      tiles(site, argumentTypesOf(problem, sizes, views, partialSums), countBlocks(problem, sizes),
            sizes.warps) {
  for (Value view : views)
    arrays[view] = tiles.nextArgument();
  if (problem.epilogue)
    arrays.insert({problem.resultAsInput, arrayOf(problem.c)});
  block = tileOfBlock(tiles, problem, sizes, arrayOf(problem.offsets),
                      problem.extent ? tiles.nextArgument() : Value());
}

tiles::GlobalTile MatmulKernel::tileOf(View view, Expr row, Expr column) const {
  tiles::GlobalTile tile{arrayOf(view), typeToMove(problem, view), {row, column}};
  if (view.getType().getRank() == 3) {
    tile.origin.insert(tile.origin.begin(), block.matrix);
    tile.rowDimension = 1;
  }
  if (view.getDefiningOp<exec::ViewOp>().getOffset() % widestAccess != 0)
    tile.alignment = graph::elementBytes(view.getType());
  return tile;
}

FusionEvaluator::FusionEvaluator(MatmulKernel &kernel, const FusedLaunch &fused, int64_t columns)
    : tiles(kernel.tiles), kernelPlan(fused.kernel), builder(tiles.location(), tiles.ops()),
      emitter(builder, kernelPlan, arraysOf(kernel, fused), optionsFor(kernelPlan, columns)) {}

ElementEmitter *FusionEvaluator::operator->() {
  builder.restoreInsertionPoint(tiles.ops().saveInsertionPoint());
  return &emitter;
}

Position FusionEvaluator::positionOf(Expr element) {
  Value flat = (*this)->index.from(element.emit(tiles));
  return emitter.positionAt(emitter.index.delinearize(flat, kernelPlan.getDomain().shape));
}

Value FusionEvaluator::pack(ArrayRef<Expr> lanes) {
  auto values = llvm::map_to_vector(lanes, [&](Expr lane) { return lane.emit(tiles); });
  if (values.size() == 1)
    return values.front();
  auto type = VectorType::get(std::ssize(values), values.front().getType());
  return vector::FromElementsOp::create(tiles.ops(), tiles.location(), type, values);
}

Exprs FusionEvaluator::unpack(Value vector) {
  if (width() == 1)
    return {Expr(tiles, vector)};
  return llvm::map_to_vector(llvm::seq(width()), [&](int64_t lane) {
    return tiles.create<vector::ExtractOp>(vector, lane);
  });
}

void FusionEvaluator::supply(const exec::Epilogue &epilogue, const Position &position,
                             function_ref<Exprs(int64_t)> lanesOf) {
  for (auto [value, part] : epilogue.reads) {
    Exprs lanes = lanesOf(part);
    if (graph::elementOf(value).isF32())
      llvm::transform(lanes, lanes.begin(), widen);
    (*this)->define(value, position, pack(lanes));
  }
}

void forEachRun(tiles::TileBuilder &tiles, const tiles::Layout &layout, int64_t width,
                function_ref<void(const tiles::Element &, size_t)> body) {
  size_t next = 0;
  tiles.forEach(layout, [&](const tiles::Element &element) {
    if (size_t number = next++; number % width == 0)
      body(element, number);
  });
}

} // namespace lfc::codegen::matmul
