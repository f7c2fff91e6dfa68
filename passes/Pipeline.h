#pragma once

#include "passes/MemoryOptions.h"
#include "passes/Optimization.h"
#include "passes/Parallelism.h"
#include "passes/Passes.h"

#include "mlir/Pass/Pass.h"

#include <memory>
#include <vector>

namespace lfc::passes {

struct PipelineOptions {
  bool bf16 = false;
  ApplyFp8Options fp8;
  Recomputation recompute;
  Offloading offload;
  double expertReserve = 0; ///< as expand-experts takes it
  unsigned microBatches = 1;
  uint64_t logitChunkBytes = 0;
  unsigned strips = 0;
  Parallelism parallel;
  /// Above 0 for a program that generates rows of up to this length, and trains nothing.
  int64_t cacheLength = 0;
  MuonSettings muon; ///< whose `matmulType` is not `auto`
};

/// The passes from a model's graph to a verified memory plan, in order. `assignLibraries` is the
/// back end's pass that says which commands go to libraries, and gives them their workspaces.
std::vector<std::unique_ptr<mlir::Pass>> buildPipeline(const PipelineOptions &options,
                                                       std::unique_ptr<mlir::Pass> assignLibraries);

} // namespace lfc::passes
