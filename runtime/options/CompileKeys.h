// The keys that go from a recipe to the compiler as they are read.

#pragma once

#include "runtime/options/Balancing.h"
#include "runtime/options/Lora.h"
#include "runtime/options/MemoryOptions.h"
#include "runtime/options/Objective.h"
#include "runtime/options/Optimization.h"
#include "runtime/options/Parallelism.h"

namespace lfc {

struct CompileKeys {
  std::string precision = "auto", fp8Scaling = "block", recompute = "auto", kernels = "auto";
  Offloading offload;
  bool deterministic = false;
  int64_t seqLength = 0;
  int64_t microBatchSize = 0;
  bool choosesMicroBatch = false; ///< whether the compiler may raise that from 1
  int64_t globalBatchSize = 0;    ///< a multiple of `microBatchSize` x `parallel.dp`
  int64_t samplingBatchSize = 0;  ///< 0 leaves it to the compiler
  Parallelism parallel;
  models::Balancing balancing;
  models::Objective objective;
  std::optional<Lora> lora;
  Optimization optimization;

  /// Those that each data-parallel rank accumulates gradients over.
  int64_t microBatches() const { return globalBatchSize / microBatchSize / parallel.dp; }
};

} // namespace lfc
