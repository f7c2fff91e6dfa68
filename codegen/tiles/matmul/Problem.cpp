#include "codegen/tiles/matmul/Problem.h"

using namespace mlir;

namespace lfc::codegen::matmul {
namespace {

/// As `Scales` in Artifact.fbs lays them out.
Scales scalesOf(Value value, graph::Scaling scaling, bool isGrouped) {
  Scales scales{cast<View>(value)};
  if (scaling == graph::Scaling::Tensor)
    return scales;
  SmallVector<int64_t> strides = scales.view.getType().getStridesAndOffset().first;
  strides.insert(strides.begin(), 3 - strides.size(), 0);
  bool isLines = scaling == graph::Scaling::Lines;
  if (isLines && !isGrouped)
    std::swap(strides[1], strides[2]);
  return {scales.view, isLines ? 1 : graph::scaleBlock, strides[0], strides[1], strides[2]};
}

void describeScales(Problem &problem, ValueRange scales, graph::Scaling ofB, bool isGrouped) {
  if (scales.empty())
    return;
  graph::Scaling ofA = ofB == graph::Scaling::Tensor ? ofB : graph::Scaling::Lines;
  problem.a.scales = scalesOf(scales[0], ofA, isGrouped);
  problem.b.scales = scalesOf(scales[1], ofB, isGrouped);
}

void describe(Problem &problem, exec::GemmOp op) {
  problem.a = {op.getA(), op.getTransposeA()};
  problem.b = {op.getB(), !op.getTransposeB()};
  problem.c = op.getC();
  problem.bias = op.getBias();
  problem.addend = op.getAddend();
  problem.accumulates = op.getAccumulate();
  problem.isSymmetric = op.getSymmetric();
  problem.scale = op.getScale().value_or(APFloat(1.0F)).convertToFloat();
  problem.addendScale = op.getAddendScale().value_or(APFloat(1.0F)).convertToFloat();
  problem.matrices = op.getC().getType().getRank() == 3 ? graph::shapeOf(op.getC()).front() : 1;
  problem.extent = graph::extentOf(op);
  describeScales(problem, op.getScales(), op.getScaling().value_or(graph::Scaling::Tensor), false);
}

void describe(Problem &problem, exec::GroupedGemmOp op) {
  problem.a = {op.getA(), op.getSumsRows()};
  problem.b = {op.getB(), !op.getTransposeB()};
  problem.c = op.getC();
  problem.offsets = op.getOffsets();
  problem.accumulates = op.getAccumulate();
  problem.matrices = graph::shapeOf(op.getOffsets()).front() - 1;
  problem.grouping = op.getSumsRows() ? Grouping::Depth : Grouping::Rows;
  problem.groupedRows = op.getMeanRows().value_or(graph::shapeOf(op.getA()).front());
  describeScales(problem, op.getScales(), graph::Scaling::Squares, true);
}

} // namespace

FusedLaunch::FusedLaunch(exec::LaunchOp launch) : launch(launch) {
  if (launch)
    kernel = SymbolTable::lookupNearestSymbolFrom<exec::KernelOp>(launch, launch.getKernelAttr());
}

Problem::Problem(const exec::MatmulFusion &fusion)
    : epilogue(fusion.epilogue), storesResult(fusion.storesResult) {
  if (auto gemm = dyn_cast<exec::GemmOp>(fusion.matmul))
    describe(*this, gemm);
  else
    describe(*this, cast<exec::GroupedGemmOp>(fusion.matmul));
  rows = graph::shapeOf(c).end()[-2];
  columns = graph::shapeOf(c).back();
  depth = graph::shapeOf(a.view).end()[a.rowsAreDepth ? -2 : -1] / (isFp8() ? 2 : 1);

  if (fusion.lowRankTerm) {
    Problem term(exec::MatmulFusion{fusion.lowRankTerm});
    lowRankA = term.a;
    lowRankB = term.b;
    accumulates = false;
  }
  a.prologue = FusedLaunch(fusion.prologues[0]);
  b.prologue = FusedLaunch(fusion.prologues[1]);
  if (epilogue) {
    split = *exec::Epilogue::of(epilogue.kernel, fusion.resultInput, columns);
    resultAsInput = epilogue.launch.getInputs()[fusion.resultInput];
  }
}

} // namespace lfc::codegen::matmul
