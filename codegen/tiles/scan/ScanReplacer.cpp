#include "codegen/tiles/scan/ScanReplacer.h"

#include "codegen/tiles/scan/ScanKernels.h"
#include "dialects/exec/Exec.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace lfc::codegen {
namespace {

std::optional<ScanProblem> scanProblemOf(Operation *command) {
  if (auto forward = dyn_cast<exec::ScanOp>(command))
    return ScanProblem::of(forward);
  if (auto gradient = dyn_cast<exec::ScanGradOp>(command))
    return ScanProblem::of(gradient);
  return std::nullopt;
}

bool hasAlignedRows(Value operand) {
  auto type = cast<MemRefType>(operand.getType());
  if (!type.getElementType().isBF16())
    return true;
  SmallVector<int64_t> steps = stridesOf(type);
  steps.back() = type.getShape().back();
  return exec::accessTo(operand, false).begin % 16 == 0 &&
         llvm::all_of(steps, [](int64_t step) { return step % 8 == 0; });
}

} // namespace

std::optional<Offer> offerScan(const ReplacementRequest &request) {
  std::optional<ScanProblem> problem = scanProblemOf(request.command);
  if (!problem)
    return std::nullopt;
  if (!request.gpu.mma)
    return Offer{"the target describes no MMA instruction"};
  if (!llvm::all_of(request.command->getOperands(), hasAlignedRows))
    return Offer{"an operand's rows do not start at multiples of 16 bytes"};
  std::optional<scan::Plan> plan = scan::Plan::of(*problem, request.gpu);
  if (!plan)
    return Offer{llvm::formatv("a head's state of {0} x {1} does not fit a block",
                               problem->headSize, problem->stateSize)};
  return Offer{.workspaceBytes = plan->workspaceBytes, .extraBytes = plan->extraBytes()};
}

SmallVector<TileChoice, 1> emitScan(const KernelSite &site, const ReplacementRequest &request) {
  SmallVector<Value> arguments(request.command->getOperands());
  Value workspace = arguments.back();
  arguments.push_back(workspace);
  TileChoice choice;
  for (GpuKernel kernel :
       emitKernels(site, *scan::Plan::of(*scanProblemOf(request.command), request.gpu)))
    choice.push_back({kernel, arguments});
  return {choice};
}

} // namespace lfc::codegen
