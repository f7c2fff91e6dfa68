// From a config and a recipe's compile-time keys to an artifact. This header needs no MLIR.

#pragma once

#include "codegen/targets/Target.h"
#include "models/Balancing.h"
#include "models/Objective.h"
#include "passes/Lora.h"
#include "passes/MemoryOptions.h"
#include "passes/Optimization.h"
#include "passes/Parallelism.h"
#include "tools/lib/compiler/ModelSurvey.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lfc {

/// With the compiler itself, everything but `recipe` determines an artifact's code.
struct CompileOptions {
  std::string config;      ///< strict JSON, with `model_overrides` laid over it
  std::string givenConfig; ///< before `correctedConfig`; empty for the same
  std::string configPath;  ///< for messages
  /// The keys whose value `model_overrides` changes, and those of them that config.json lacks.
  std::vector<std::string> changedKeys, addedKeys;
  codegen::Target target;
  std::string precision = "auto";
  std::string fp8Scaling = "block";
  std::string recompute = "auto";
  Offloading offload;
  bool deterministic = false;
  int64_t seqLength = 0;
  int64_t microBatchSize = 0;
  bool choosesMicroBatch = false; ///< and may then raise that
  int64_t globalBatchSize = 0;    ///< a multiple of `microBatchSize` x `parallel.dp`
  Parallelism parallel;
  models::Balancing balancing;
  models::Objective objective;
  std::optional<Lora> lora;
  Optimization optimization;
  std::optional<uint64_t> memoryLimit; ///< empty for `none`
  std::string recipe;                  ///< YAML, stored as it is
};

// These throw InputError for what the user can mend, and RunError otherwise.

/// As text, so that equal text means equal training.
std::string describe(const Lora &lora);
std::string describe(const models::Preference &preference);

/// The bytes of an artifact file.
std::string compileArtifact(const CompileOptions &options);

/// All of compiling but the kernels' code and the last checks.
struct Sketch {
  /// An artifact without code, even if the plan exceeds `memoryLimit`.
  std::string artifact;
  /// What the fullest rank sets against that limit.
  uint64_t neededBytes = 0;
  /// The commands of all plans that were tried, which the time to make them goes by.
  uint64_t effort = 0;
};

/// Several may run side by side.
Sketch sketchArtifact(const CompileOptions &options);

/// Whatever the layout and the batch sizes are.
ModelSurvey surveyModel(CompileOptions options);

/// The IR after `stage`, which lfc-opt reads; or for the last two, `source` and `ptx`, a GPU's
/// kernels.
std::string emitStage(const CompileOptions &options, const std::string &stage);

/// What `emitStage` accepts, in pipeline order.
std::vector<std::string> stageNames();

} // namespace lfc
