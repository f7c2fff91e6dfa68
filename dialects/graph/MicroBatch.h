// What depends on where a micro-batch's sequences lie: one to each batch entry, or end to end.

#pragma once

#include "dialects/graph/GraphBuilder.h"

namespace lfc::graph {

/// The inputs of the task that a builder is in, whose tokens are [batch, length]. An entry has
/// `slots` places for sequences. The two sequences of a pair may share their first tokens.
class MicroBatch {
public:
  MicroBatch(GraphBuilder &b, int64_t batchSize, int64_t length);

  bool isEndToEnd() const { return layout && layout.getSlots() > 0; }
  int64_t slots() const { return isEndToEnd() ? layout.getSlots() : 1; }
  /// That of a count which the host gives, or null if all tokens are always computed.
  ExtentAttr extent(llvm::StringRef name, int64_t size) const;

  /// i32 [batch, length], or with so many `words` for each token.
  Tensor tokenInput(llvm::StringRef name, std::optional<int64_t> words = std::nullopt) const;
  /// [batch, ...]. The second dimension is shared among ranks as a sequence's is.
  Tensor sequenceInput(llvm::StringRef name, llvm::ArrayRef<int64_t> shape, mlir::Type element,
                       ExtentAttr follows) const;
  /// [batch, ...], of which each of a replica's ranks has all.
  Tensor batchInput(llvm::StringRef name, llvm::ArrayRef<int64_t> rest, mlir::Type element) const;

  /// [batch, length]: whether each token is a sequence's, and not padding.
  Tensor isReal() const;
  /// i32 [batch, slots]: each sequence's tokens.
  Tensor lengths() const;
  /// The same in f32, but 1 for none.
  Tensor divisors() const { return atLeast(lengths().widened(), 1); }

  /// From f32 [batch, length, ...] to [batch, slots, ...]: the sums over each sequence's tokens.
  Tensor sumBySequence(Tensor x) const;
  /// The reverse: each token gets its sequence's values. None may be shared, and padding gets any.
  Tensor forTokens(Tensor each) const;
  /// For each element of [batch, length, n], the sum over the earlier tokens of its sequence.
  Tensor sumOfEarlier(Tensor x) const;

  /// Uniform numbers of [batch, length, ...], which go by each token's place in the global batch.
  Tensor random(Tensor state, llvm::ArrayRef<int64_t> shape, int64_t draw = 0) const;

private:
  /// Each [batch, slots]: where a sequence begins and ends, and the tokens in between that are not
  /// its.
  llvm::SmallVector<Tensor, 3> bounds() const;
  /// [batch, slots, length]: whether each token is that sequence's.
  Tensor membership() const;

  GraphBuilder &b;
  BatchAttr layout;
  int64_t batchSize, length;
};

} // namespace lfc::graph
