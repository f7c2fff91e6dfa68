#pragma once

#include "passes/Passes.h"
#include "runtime/options/Lora.h"
#include "runtime/options/MemoryOptions.h"
#include "runtime/options/Optimization.h"
#include "runtime/options/Parallelism.h"

#include <memory>
#include <vector>

namespace lfc::passes {

struct PipelineOptions {
  /// Whether a user wrote or changed the model.
  bool verifiesModel = false;
  std::optional<Lora> lora;
  int64_t sideCount = 1;     ///< as apply-lora takes it
  Optimization optimization; ///< whose `muon.matmulType` is not `auto`
  bool bf16 = false;
  /// Whether a matmul's kernel can take in a low-rank term.
  bool joinsAdapters = false;
  ApplyFp8Options fp8;
  ExpandScansOptions scans;
  ExpandDeltaRulesOptions deltaRules;
  Recomputation recompute;
  Offloading offload;
  double expertReserve = 0; ///< as expand-experts takes it
  unsigned microBatches = 1;
  uint64_t logitChunkBytes = 0;
  unsigned strips = 0;
  Parallelism parallel;
  bool trains = true;
  bool rewinds = false; ///< as `Objective` has it
};

/// A pass that the options have no use for keeps its place, so that every pipeline has every name.
struct Stage {
  std::unique_ptr<mlir::Pass> pass;
  bool runs = true;
};

/// The passes from a model's graph to a verified memory plan, in order. `assignLibraries` is the
/// back end's pass that says which commands go to libraries, and gives them their workspaces.
std::vector<Stage> buildPipeline(const PipelineOptions &options,
                                 std::unique_ptr<mlir::Pass> assignLibraries);

} // namespace lfc::passes
