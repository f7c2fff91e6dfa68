#pragma once

#include "runtime/device/gpu/base/Tuner.h"

namespace lfc::runtime::gpu {

/// Attention by cuDNN. It must outlive the commands that it prepares, and their graphs.
class Cudnn {
public:
  virtual ~Cudnn() = default;

  /// Both throw InputError if no engine fits. They may be called after tuning, but not during a
  /// capture. Where a command has `spans`, the layout of its lse is private to the two passes.
  virtual Enqueue prepare(const schema::Attention &attention) = 0;
  virtual Enqueue prepare(const schema::AttentionGrad &gradient) = 0;
};

std::unique_ptr<Cudnn> openCudnn(const Gpu &gpu, Tuner &tuner, bool deterministic);

} // namespace lfc::runtime::gpu
