// How a step's sequences are laid out in micro-batches, which depends on the task, the model and
// the target.

#pragma once

#include "models/Models.h"
#include "runtime/artifact/Artifact_generated.h"
#include "tools/lib/compiler/Compiler.h"

namespace lfc {

/// What the layout needs to know of a model.
struct ModelTraits {
  ModelTraits() = default;
  /// From its graph, before any pass.
  explicit ModelTraits(mlir::ModuleOp model);

  int64_t width = 1;
  /// A layer's experts over those that a token takes.
  int64_t expertsPerChosen = 1;
  bool takesImages = false, hasDropout = false, hasScans = false, compresses = false,
       hasWindow = false, hasExperts = false;
  /// Of its attention.
  uint64_t keySize = 128, valueSize = 128;
  bool dropsScores = false;
  /// Whether a token's values depend on the length of its sequence, as under LongRoPE.
  bool followsLengths = false;
  /// Whether it stores its matrices as [in, out].
  bool isInputMajor = false;
};

/// The sizes to try where the compiler chooses, the best first: the smallest that runs at full
/// speed, and then smaller ones.
std::vector<int64_t> microBatchSizes(const CompileOptions &options, const ModelTraits &model);

/// The sequences that a replica decodes at a time, where training samples.
int64_t samplingBatchSizeOf(const CompileOptions &options);

/// Each sequence padded to full length, which suits any model.
models::BatchShape paddedShapeOf(const CompileOptions &options);
models::BatchShape batchShapeOf(const CompileOptions &options, const ModelTraits &model);

/// But for what only the finished program can tell.
std::unique_ptr<schema::BatchingT> describeBatching(const CompileOptions &options,
                                                    const ModelTraits &model);

} // namespace lfc
