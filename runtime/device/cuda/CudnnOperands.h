// Puts a command's tensors in the forms that cuDNN takes. docs/attention.md describes them.

#pragma once

#include "runtime/device/cuda/CudnnPlan.h"
#include "runtime/device/gpu/base/Gpu.h"

namespace lfc::runtime::gpu {

/// A pass as calls of one plan, between kernels of ours.
struct StagedPass {
  CudnnProblem problem;
  std::vector<Enqueue> before, after;
  std::vector<PortAddresses> calls;
  /// What our kernels leave to cuDNN of the command's.
  void *workspace = nullptr;
};

class CudnnOperands {
public:
  CudnnOperands(const Gpu &gpu, bool deterministic) : gpu(gpu), deterministic(deterministic) {}

  /// `gradient` is null for a forward pass. Throws InputError for tensors that cuDNN cannot take.
  StagedPass stage(const schema::Attention &forward, const schema::AttentionGrad *gradient);

private:
  class Staging;
  struct Room {
    int64_t tokens = 0, length = 0;
  };

  const Gpu &gpu;
  bool deterministic;
  /// Loaded when a pass first needs it.
  Owned<Module> kernels;
  /// The most that ragged passes of the same heads and workspace have had. A shortened pass is
  /// planned for that, so that all lengths share a plan.
  std::map<PlanKey, Room> rooms;
};

} // namespace lfc::runtime::gpu
