#pragma once

#include "dialects/graph/GraphBuilder.h"
#include "models/Models.h"

namespace lfc::models {

using graph::Tensor;

/// A dimension and its name, which is all that a model says about layout.
struct Axis {
  llvm::StringRef name;
  int64_t size = 0;
};

/// Fresh weights are normal, but for a padding token's row.
struct Fresh {
  double mean = 0;
  double deviation = 0;
  std::optional<int64_t> zeroRow;
};

/// Builds one task: the forward pass of a micro-batch, in f32, for one imaginary device.
class ModelBuilder : public graph::GraphBuilder {
public:
  enum class Mode { Train, Evaluate };

  ModelBuilder(mlir::ModuleOp module, BatchShape batch, Mode mode);

  BatchShape getBatch() const { return batch; }
  bool isTraining() const { return mode == Mode::Train; }

  /// i32 [batch, sequence].
  Tensor tokenInput(graph::InputKind kind);

  /// The parameter with this name in a checkpoint, declared at its first use.
  Tensor weight(const llvm::Twine &name, llvm::ArrayRef<Axis> axes, const Fresh &fresh);
  /// Another use of `original`, which checkpoints may also hold under `alias`.
  Tensor tiedWeight(Tensor original, llvm::StringRef alias);

private:
  mlir::SymbolTable symbols;
  mlir::func::FuncOp task;
  BatchShape batch;
  Mode mode;
};

} // namespace lfc::models
