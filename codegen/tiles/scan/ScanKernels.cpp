#include "codegen/tiles/scan/ScanKernels.h"

namespace lfc::codegen::scan {

llvm::SmallVector<GpuKernel> emitKernels(const KernelSite &site, const Plan &plan) {
  using enum ScanDirection;
  llvm::SmallVector<GpuKernel> kernels = {emitDecays(site, plan), emitStates(site, plan, Forward)};
  if (!plan.isGradient()) {
    kernels.push_back(emitHeads(site, plan, Forward));
    return kernels;
  }
  kernels.append({emitStates(site, plan, Backward), emitHeads(site, plan, Backward),
                  emitGroups(site, plan, Forward), emitGroups(site, plan, Backward)});
  if (plan.sharesOf(plan.ofGroups) > 1)
    kernels.push_back(emitSumOfShares(site, plan));
  kernels.push_back(emitDecayGradient(site, plan));
  return kernels;
}

} // namespace lfc::codegen::scan
