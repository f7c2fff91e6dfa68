#include "codegen/tiles/scan/ScanKernels.h"

namespace lfc::codegen::scan {

llvm::SmallVector<GpuKernel> emitKernels(const KernelSite &site, const Plan &plan) {
  using enum ScanDirection;
  llvm::SmallVector<GpuKernel> kernels = {emitDecays(site, plan)};
  if (plan.isDelta)
    kernels.append({emitInverses(site, plan), emitCorrections(site, plan, Forward)});
  else
    kernels.push_back(emitStates(site, plan, Forward));
  if (!plan.isGradient()) {
    kernels.push_back(plan.decaysByChannel() ? emitOutputs(site, plan)
                                             : emitHeads(site, plan, Forward));
    return kernels;
  }
  if (plan.decaysByChannel()) {
    kernels.append({emitCorrections(site, plan, Backward), emitChannelGradients(site, plan)});
    return kernels;
  }
  if (plan.isDelta)
    kernels.append({emitCorrections(site, plan, Backward),
                    emitGroups(site, plan, Forward, Reader::Key),
                    emitGroups(site, plan, Backward, Reader::Key)});
  else
    kernels.append({emitStates(site, plan, Backward), emitHeads(site, plan, Backward)});
  for (ScanDirection direction : {Forward, Backward})
    kernels.push_back(emitGroups(site, plan, direction, Reader::Query));
  if (plan.dKeys.type)
    kernels.push_back(emitSumOfShares(site, plan));
  kernels.push_back(emitDecayGradient(site, plan));
  return kernels;
}

} // namespace lfc::codegen::scan
