#pragma once

#include "dialects/graph/MicroBatch.h"
#include "dialects/graph/Sharding.h"

namespace lfc::graph {

/// What the ops of one generating task remember of each sequence, and that sequence's next *chunk*
/// of tokens. A prompt's chunks lie end to end, so that they cost their own tokens, and are padded
/// to [sequences, width] only for the ops that keep a state. At a width of 1, each sequence has its
/// own place already.
///
/// All tasks have the same ops in the same order, so the n-th state that each asks for is the same.
/// Each state is read as [sequences x n, ...], and a sequence has position p in its row p % n.
class DecodeState {
public:
  /// Rewrites the ops of one kind in all tasks that generate.
  static void addTo(mlir::ModuleOp module, DecodeKind kind, const DeviceMesh &mesh,
                    bool hasRings = false);

  /// From the task's tokens to [sequences, width, ...]. What follows a chunk repeats some real
  /// token.
  Tensor bySequence(mlir::Value x) const;
  Tensor byToken(mlir::Value x) const;

  /// [sequences, width]: those of each chunk's tokens, counted on past its end.
  Tensor positions() const { return starts.alongRows(width) + builder.iota({sequences, width}, 1); }

  // For `DecodeKind::KvCache`.

  /// Stores each of the task's tokens at its position, and returns [sequences, cacheLength, ...].
  Tensor cached(mlir::Value incoming);

  /// The same for attention that sees only so many tokens, in a ring of that size. It returns
  /// [sequences, n, ...], in which a chunk begins at `ringStarts`. A chunk of one token sees all
  /// up to there, though not in order; a wider one sees its window.
  Tensor recent(mlir::Value incoming, int64_t window);
  Tensor ringStarts(int64_t window) const;

  /// As `graph.attention` takes it, for chunks that begin at these keys.
  Tensor originAt(Tensor firstQueries) const;

  // For `DecodeKind::Recurrent`.

  /// The f32 state, [sequences, ...], that the last task kept; zeros for a sequence that starts.
  Tensor recall(llvm::ArrayRef<int64_t> shape);
  /// Follows each `recall`.
  void keep(Tensor state) { builder.write(states[next - 1], 0, state); }
  /// What `bySequence` gave, with zeros after each chunk.
  Tensor onlyReal(Tensor x) const { return zeroUnless(isReal.broadcast(x.shape(), {0, 1}), x); }

  GraphBuilder &builder;
  const DeviceMesh &mesh;
  const MicroBatch batch;
  const int64_t sequences, width, cacheLength;
  /// Whether attention with a window should keep no more than that.
  const bool hasRings;
  /// [sequences]: the position of each chunk's first token, and how many it has.
  const Tensor starts, lengths;
  /// With a KV cache: `originAt(starts)`.
  Tensor origin;

private:
  DecodeState(GraphBuilder &builder, const DeviceMesh &mesh, DecodeOpInterface first, bool hasRings,
              llvm::SmallVector<StateOp> &states);
  Tensor readNext(llvm::StringRef prefix, llvm::ArrayRef<int64_t> shape, mlir::Type element);
  /// The row of a ring that holds each of [sequences, n] positions.
  Tensor ringRows(Tensor positions, int64_t window) const;

  llvm::SmallVector<StateOp> &states;
  size_t next = 0;
  Tensor cachePlaces; ///< [tokens]
  Tensor goesOn;      ///< [sequences]
  Tensor isReal;      ///< [sequences, width]
};

} // namespace lfc::graph
