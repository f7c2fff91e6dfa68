#include "runtime/device/gpu/Libraries.h"

namespace lfc::runtime::gpu {

bool isLibraryCall(const schema::Command &command) {
  using enum schema::Operation;
  schema::Operation operation = command.operation_type();
  return operation == Gemm || operation == GroupedGemm || operation == Attention ||
         operation == AttentionGrad;
}

Enqueue Libraries::prepare(const schema::Command &call) {
  auto opened = [&](auto &library, const auto &open) {
    if (!library)
      stamps[nameFor(call)] = Library::stampsOpenedBy([&] { library = open(); });
    return library.get();
  };
  if (const schema::Gemm *gemm = call.operation_as_Gemm())
    return opened(products,
                  [&] { return hasPlainBlas() ? openBlas(gpu) : openCublasLt(gpu, tuner); })
        ->prepare(*gemm);
  if (const schema::GroupedGemm *gemm = call.operation_as_GroupedGemm())
    return opened(cutlass, [&] { return openCutlass(gpu, options.besideCollectives); })
        ->prepare(*gemm);
  opened(cudnn, [&] { return openCudnn(gpu, tuner, options.deterministic); });
  if (const schema::Attention *attention = call.operation_as_Attention())
    return cudnn->prepare(*attention);
  return cudnn->prepare(*call.operation_as_AttentionGrad());
}

std::string Libraries::nameFor(const schema::Command &call) const {
  if (call.operation_as_Gemm())
    return hasPlainBlas() ? "the BLAS of " + gpu.card.binding().target : "cuBLASLt";
  return call.operation_as_GroupedGemm() ? "CUTLASS" : "cuDNN";
}

const std::string &Libraries::stampFor(const schema::Command &call) const {
  return stamps.at(nameFor(call));
}

} // namespace lfc::runtime::gpu
