#pragma once

#include "test/gpu/Harness.h"

namespace lfc::test {

struct ScanOptions {
  bool isPlain = false;
  int64_t chunk = 0;
  /// The fewer there are, the more heads a block takes.
  int64_t multiprocessors = 1;
  bool isDelta = false;
};

/// Adds the kernels of a scan, or of its gradient, whose names start with `name`. `tensors` are the
/// fifteen of `codegen::ScanTensors`, with null for one that is absent. Returns the bytes of their
/// workspace, which follows the tensors twice, or once for the plain kernels; 0 for none.
int64_t addScan(Kernels &kernels, const std::string &name, const ScanOptions &options,
                const std::vector<Tensor *> &tensors);

} // namespace lfc::test
