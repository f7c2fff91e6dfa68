#include "test/gpu/ScanKernels.h"

#include "codegen/gpu/plain/Scan.h"
#include "codegen/tiles/scan/ScanKernels.h"
#include "test/gpu/HarnessState.h"

namespace lfc::test {

int64_t addScan(Kernels &kernels, const std::string &name, const ScanOptions &options,
                const std::vector<Tensor *> &tensors) {
  Kernels::State &state = *kernels.state;
  state.target.gpu->multiprocessors = options.multiprocessors;
  auto next = tensors.begin();
  auto types = codegen::ScanTensors<int>().map([&](int) {
    const Tensor *tensor = *next++;
    return tensor ? state.typeOf(*tensor) : mlir::MemRefType();
  });
  if (types.count)
    types.count = mlir::MemRefType::get({}, types.count.getElementType());
  codegen::ScanProblem problem(types, options.chunk, options.isDelta);
  if (options.isPlain) {
    llvm::append_range(state.kernels, emitPlainScan(state.site(name), problem));
    return problem.plainWorkspaceBytes();
  }
  codegen::scan::Plan plan = codegen::scan::Plan::of(problem, *state.target.gpu).value();
  llvm::append_range(state.kernels, emitKernels(state.site(name), plan));
  return plan.workspaceBytes;
}

} // namespace lfc::test
