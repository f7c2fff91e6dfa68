// From a config and a recipe's compile-time keys to an artifact. This header needs no MLIR.

#pragma once

#include "codegen/targets/Target.h"
#include "models/Traces.h"
#include "runtime/options/CompileKeys.h"
#include "tools/lib/compiler/ModelSurvey.h"

#include <set>

namespace lfc {

/// The recipe's `graph`.
struct GraphFile {
  std::string path, text;
};

/// With the compiler itself, everything but `recipe` determines an artifact's code.
struct CompileOptions : CompileKeys {
  std::string config;      ///< strict JSON, with `model_overrides` laid over it
  std::string givenConfig; ///< before `correctedConfig`; empty for the same
  std::string configPath;  ///< for messages
  /// The keys whose value `model_overrides` changes, and those of them that config.json lacks.
  std::vector<std::string> changedKeys, addedKeys;
  codegen::Target target;
  std::optional<uint64_t> memoryLimit; ///< empty for `none`
  std::string recipe;                  ///< YAML, stored as it is
  std::optional<GraphFile> graph;      ///< in the place of the model that `config` describes
  models::Traces traces;
  std::string teacherConfig, givenTeacherConfig; ///< as the model's own are
  /// An excerpt is cut into stages, and so leaves out any tasks that generate.
  bool isExcerpt = false;
};

/// Passes to run after a stage, in the syntax of mlir-opt's --pass-pipeline.
struct AddedPasses {
  std::string stage, passes;
};

/// What `lfc compile` alone takes. No cache key covers it, so it is apart from `CompileOptions`.
struct Instrumentation {
  std::vector<AddedPasses> added;
  bool hasMlirFlags = false; ///< whether `configureMlir` has been called
};

// These throw InputError for what the user can mend, and RunError otherwise.

/// As text, so that equal text means equal training.
std::string describe(const Lora &lora);
std::string describe(const models::Preference &preference);
/// The keys of the task's own section; empty for a task that has none.
std::string describeLoss(const models::Objective &objective);

/// Loads plugins, and takes MLIR's flags for printing and timing, for the whole process.
void configureMlir(const std::vector<std::string> &flags,
                   const std::vector<std::string> &passPlugins,
                   const std::vector<std::string> &dialectPlugins);

/// The bytes of an artifact file.
std::string compileArtifact(const CompileOptions &options,
                            const Instrumentation &instrumentation = {});

/// The memory of a pipeline rank that has one stage.
struct StageBytes {
  double states = 0, temporaries = 0;
  /// Of one micro-batch.
  ByHandover handedOver = {};
  /// Communicators: those for collectives, and those for transfers.
  double communicators = 0, links = 0;
};

/// All of compiling but the kernels' code and the last checks.
struct Sketch {
  /// An artifact without code, even if the plan exceeds `memoryLimit`.
  std::string artifact;
  /// What the fullest rank sets against that limit.
  uint64_t neededBytes = 0;
  /// The commands of all plans that were tried, which the time to make them goes by.
  uint64_t effort = 0;
  /// For an excerpt, by pipeline rank.
  std::vector<StageBytes> stages;
};

/// Several may run side by side. With `onlyLayers`, it is of an excerpt that has no others.
Sketch sketchArtifact(const CompileOptions &options, const std::set<int64_t> &onlyLayers = {});

/// Whatever the layout and the batch sizes are.
ModelSurvey surveyModel(CompileOptions options);

/// `model`, and then the passes in order.
std::vector<std::string> stageNames();
/// The forms in which kernels can be printed.
inline constexpr std::array<std::string_view, 3> kernelStages = {"llvm", "source", "ptx"};

/// The IR after one of `stageNames`, which lfc-opt reads, or one of `kernelStages`.
std::string emitStage(const CompileOptions &options, const std::string &stage,
                      const Instrumentation &instrumentation = {});

} // namespace lfc
