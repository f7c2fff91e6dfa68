#pragma once

#include "dialects/graph/MicroBatch.h"
#include "dialects/graph/Sharding.h"

namespace lfc::graph {

/// What the ops of one generating task remember of each sequence, and that sequence's next *chunk*
/// of tokens. A prompt's chunks lie end to end, so that they cost their own tokens, and are padded
/// to [sequences, width] only for the ops that keep a state.
///
/// All tasks have the same ops in the same order, so the n-th state that each asks for is the same.
class DecodeState {
public:
  /// Rewrites the ops of one kind in all tasks. A KV cache has `cacheLength` positions a sequence.
  static void addTo(mlir::ModuleOp module, DecodeKind kind, const DeviceMesh &mesh,
                    int64_t cacheLength = 0);

  /// From the task's tokens to [sequences, width, ...]. What follows a chunk repeats some real
  /// token.
  Tensor bySequence(mlir::Value x) const;
  Tensor byToken(mlir::Value x) const;

  /// [sequences, width]: those of each chunk's tokens, counted on past its end.
  Tensor positions() const { return starts.alongRows(width) + builder.iota({sequences, width}, 1); }

  // For `DecodeKind::KvCache`.

  /// Stores each of the task's tokens at its position, and returns [sequences, cacheLength, ...].
  Tensor cached(mlir::Value incoming);

  // For `DecodeKind::Recurrent`.

  /// The f32 state, [sequences, ...], that the last task kept; zeros for a sequence that starts.
  Tensor recall(llvm::ArrayRef<int64_t> shape);
  /// Follows each `recall`.
  void keep(Tensor state);
  /// What `bySequence` gave, with zeros after each chunk.
  Tensor onlyReal(Tensor x) const { return zeroUnless(isReal.broadcast(x.shape(), {0, 1}), x); }

  GraphBuilder &builder;
  const DeviceMesh &mesh;
  const MicroBatch batch;
  const int64_t sequences, width, cacheLength;
  /// [sequences]: the position of each chunk's first token, and how many it has.
  const Tensor starts, lengths;
  /// With a KV cache, each chunk's `origin`, as `graph.attention` takes it.
  Tensor origin;

private:
  DecodeState(GraphBuilder &builder, const DeviceMesh &mesh, DecodeOpInterface first,
              int64_t cacheLength, llvm::SmallVector<StateOp> &states);
  Tensor readNext(llvm::StringRef prefix, llvm::ArrayRef<int64_t> shape, mlir::Type element);

  llvm::SmallVector<StateOp> &states;
  size_t next = 0;
  Tensor cachePlaces; ///< [tokens]
  Tensor goesOn;      ///< [sequences]
  Tensor isReal;      ///< [sequences, width]
};

} // namespace lfc::graph
