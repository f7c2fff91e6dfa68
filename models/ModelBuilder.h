#pragma once

#include "dialects/graph/MicroBatch.h"
#include "dialects/graph/Slicing.h"
#include "models/Models.h"

namespace lfc::models {

using graph::Tensor;

/// A dimension and its name, which is all that a model says about layout.
struct Axis {
  llvm::StringRef name;
  int64_t size = 0;
};

/// Initial weights are normal, or follow a `distribution` as `DrawAttr` says, but for a padding
/// token's row.
struct Initializer {
  double mean = 0;
  double stddev = 0;
  std::optional<int64_t> zeroRow;
  std::optional<graph::Distribution> distribution;
  llvm::SmallVector<double, 3> bounds;
};

/// Builds one task: the forward pass of a micro-batch, in f32, for one imaginary device.
class ModelBuilder : public graph::GraphBuilder {
public:
  enum class Mode { Train, Evaluate, Prefill, Score, Decode, Encode };

  ModelBuilder(mlir::ModuleOp module, BatchShape batch, Mode mode, const Balancing &balancing,
               const Objective &objective);
  /// For a frozen second model, whose forward pass goes into the first one's task.
  ModelBuilder(const ModelBuilder &first, llvm::StringRef owner);

  /// That of all that this task's tokens can see. Their own is `batch.length`.
  int64_t getSeqLength() const { return batch.sequence; }
  graph::MicroBatch microBatch() { return {*this, batch.batchSize, batch.length}; }
  bool isTraining() const { return mode == Mode::Train; }
  bool generates() const { return mode != Mode::Train && mode != Mode::Evaluate; }
  /// Whether the config's dropout and routers' noise apply. They would blur each of DPO's margins,
  /// and make the model that trains another than the one that sampled.
  bool isStochastic() const {
    return isTraining() && !objective.samples() &&
           (objective.task != Task::Dpo || objective.preference.dropout);
  }

  /// i32 [batch, sequence].
  Tensor tokenInput(llvm::StringRef name) { return microBatch().tokenInput(name); }
  /// Likewise: each token's position in its sequence. Null if that is its index in the tensor.
  Tensor positions();
  /// The same, but never null.
  Tensor allPositions();
  /// Likewise: the index of each token's key, in its batch entry or else in its KV cache.
  Tensor keyPlaces();
  /// Whether a batch entry in training has several sequences, none of which may see another.
  bool separatesSequences() const {
    return !generates() && (objective.packed || batch.slots > 0 || batch.counted);
  }
  /// Reports a mean over the step's sequences or pairs, given a sum over the micro-batch's.
  void reportMean(llvm::StringRef metric, Tensor sum) { report(metric, sum, "row_count"); }
  /// Adds `coefficient` times such a mean to the loss.
  void minimizeMean(Tensor sum, double coefficient);

  /// The parameter with this name in a checkpoint, declared at its first use. It may instead stack
  /// many of a checkpoint's `matrices`, which its last two axes describe.
  Tensor weight(const llvm::Twine &name, llvm::ArrayRef<Axis> axes, const Initializer &initializer,
                llvm::ArrayRef<std::string> matrices = {});
  /// Another use of `original`, which checkpoints may also hold under `alias`.
  Tensor tiedWeight(Tensor original, llvm::StringRef alias);
  /// A router's bias for each expert, which a checkpoint holds in `shape`. It takes no gradient.
  Tensor correctionBias(const llvm::Twine &name, llvm::ArrayRef<int64_t> shape);
  /// What a checkpoint holds and nothing trains.
  Tensor buffer(const llvm::Twine &name, llvm::ArrayRef<Axis> axes, const Initializer &initializer);
  /// A number that a checkpoint holds in a tensor of one element, and that nothing trains.
  Tensor scalarBuffer(const llvm::Twine &name, double initial);
  /// A table of whole numbers below `bound`, which nothing trains.
  Tensor indexBuffer(const llvm::Twine &name, llvm::ArrayRef<Axis> axes, int64_t bound);
  /// Lets a recipe choose `function` for a declared matrix, as `slice: title`.
  void offerSlices(const llvm::Twine &matrix, llvm::StringRef title,
                   const graph::SliceFunction &function);

  const BatchShape batch;
  const Mode mode;
  const Balancing balancing = {};
  const Objective objective;
  /// The family, its blocks and the objective each add what they know.
  ModelFacts facts;

private:
  /// Declares the parameter at its first use, with `segment` as its only one. A scalar is stored as
  /// one element.
  Tensor use(llvm::ArrayRef<Axis> axes, graph::SegmentAttr segment, mlir::FloatAttr rate = nullptr);
  graph::SegmentAttr segmentFor(const llvm::Twine &name, llvm::ArrayRef<int64_t> shape,
                                const Initializer &initializer, mlir::ArrayAttr matrices = nullptr);

  mlir::SymbolTable symbols;
  mlir::func::FuncOp task;
  llvm::StringRef owner; ///< as `graph::ownerOf` gives it
};

/// What predicts tokens: cap(scale x hidden x weight^T + bias).
struct Head {
  bool tied = false; ///< to the embedding
  double stddev = 0;
  std::string name = "lm_head";
  bool bias = false;
  bool unitRows = false; ///< whether the weight's rows are taken at unit length
  double scale = 1;
  double softcap = 0; ///< 0 for none
};

/// Where a family ends and an objective begins.
struct ModelOutput {
  Tensor hidden;    ///< the last hidden state, after the final norm
  Tensor embedding; ///< the table, [vocabulary, hidden], which only a tied head needs
  Head head;
  Tensor mtpHidden; ///< that of the multi-token prediction layer, if this task trains one
};

} // namespace lfc::models
