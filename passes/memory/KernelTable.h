#pragma once

#include "dialects/exec/Exec.h"

#include <map>

namespace lfc::passes {

/// A module's kernels. Layers are unrolled, so most fusions repeat, and each is compiled once.
class KernelTable {
public:
  /// The kernel that runs `fusion` on these `exec.view`s. It may take the fusion's body.
  exec::KernelOp kernelFor(graph::FusionOp fusion, mlir::ValueRange inputs,
                           mlir::ValueRange outputs);

private:
  std::map<std::vector<uintptr_t>, exec::KernelOp> kernels;
};

} // namespace lfc::passes
