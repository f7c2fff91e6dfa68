#pragma once

#include "runtime/device/Extents.h"
#include "runtime/device/host/Workers.h"

#include <memory>

namespace lfc::runtime::host {

/// What a command is prepared for.
struct Context {
  std::byte *arena;
  const VectorRoutines &routines;
  int threads;
  Share share;
};

/// One of an artifact's commands, with its addresses resolved and its work divided.
/// Its result never depends on the number of threads.
class Command {
public:
  virtual ~Command() = default;

  /// For each thread.
  virtual int64_t scratchFloats() const { return 0; }
  virtual void run(Workers &workers) const = 0;
};

std::unique_ptr<Command> prepareGemm(const schema::Gemm &gemm, const Context &context);
std::unique_ptr<Command> prepareGroupedGemm(const schema::GroupedGemm &gemm,
                                            const Context &context);

/// Matmuls of FP8 operands, which only an emulated GPU asks for. They are plain loops.
std::unique_ptr<Command> prepareScaledGemm(const schema::Gemm &gemm, const Context &context);
std::unique_ptr<Command> prepareScaledGemm(const schema::GroupedGemm &gemm, const Context &context);

std::unique_ptr<Command> prepareAttention(const schema::Attention &attention,
                                          const Context &context);
std::unique_ptr<Command> prepareAttentionGrad(const schema::AttentionGrad &gradient,
                                              const Context &context);

/// For a matmul, a grouped matmul, or a pass of attention.
inline std::unique_ptr<Command> prepareLibraryCall(const schema::Command &call,
                                                   const Context &context) {
  if (const schema::Gemm *gemm = call.operation_as_Gemm())
    return gemm->scales() ? prepareScaledGemm(*gemm, context) : prepareGemm(*gemm, context);
  if (const schema::GroupedGemm *gemm = call.operation_as_GroupedGemm())
    return gemm->scales() ? prepareScaledGemm(*gemm, context) : prepareGroupedGemm(*gemm, context);
  if (const schema::Attention *attention = call.operation_as_Attention())
    return prepareAttention(*attention, context);
  return prepareAttentionGrad(*call.operation_as_AttentionGrad(), context);
}

/// The best rate that the threads reach on operands in the first-level cache. Takes about 10 ms.
double measurePeakFlops(const VectorRoutines &routines, Workers &workers, bool inBf16 = false);

} // namespace lfc::runtime::host
