#include "runtime/device/gpu/Libraries.h"

#include "runtime/device/cuda/CudaLibraries.h"

namespace lfc::runtime::gpu {

bool isLibraryCall(const schema::Command &command) {
  using enum schema::Operation;
  schema::Operation operation = command.operation_type();
  return operation == Gemm || operation == GroupedGemm || operation == Attention ||
         operation == AttentionGrad;
}

Enqueue Libraries::prepare(const schema::Command &call) {
  std::string name = nameFor(call);
  std::unique_ptr<KernelLibrary> &library = opened[name];
  if (!library)
    stamps[name] = Library::stampsOpenedBy([&] { library = openFor(call); });
  return library->prepare(call);
}

std::unique_ptr<KernelLibrary> Libraries::openFor(const schema::Command &call) const {
  if (call.operation_as_Gemm())
    return hasPlainBlas() ? openBlas(gpu) : openCublasLt(gpu, tuner);
  return call.operation_as_GroupedGemm() ? openCutlass(gpu, options.besideCollectives)
                                         : openCudnn(gpu, tuner, options.deterministic);
}

std::string Libraries::nameFor(const schema::Command &call) const {
  if (call.operation_as_Gemm())
    return hasPlainBlas() ? "the BLAS of " + gpu.info.binding().target : "cuBLASLt";
  return call.operation_as_GroupedGemm() ? "CUTLASS" : "cuDNN";
}

const std::string &Libraries::stampFor(const schema::Command &call) const {
  return stamps.at(nameFor(call));
}

} // namespace lfc::runtime::gpu
