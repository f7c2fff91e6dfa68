#pragma once

#include "runtime/device/gpu/base/Tuner.h"

namespace lfc::runtime::gpu {

/// A vendor's library for matmuls, grouped matmuls or attention. It must outlive the commands that
/// it prepares, and their graphs.
class KernelLibrary {
public:
  virtual ~KernelLibrary() = default;

  /// For a command of the library's kind, which must outlive the result. Throws InputError if the
  /// library cannot do it. It may come after tuning, but not during a capture.
  virtual Enqueue prepare(const schema::Command &call) = 0;
};

} // namespace lfc::runtime::gpu
