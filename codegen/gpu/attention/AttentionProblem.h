// What the generators of attention's kernels are told, plain and on tensor cores alike.
//
// They know no mask and no score modifier by name: each is a function. Both count positions from
// the start of the query's sample, and as if a shared prompt's gap were not there. So a function
// that is written for one sequence serves packed samples, a ring's blocks and a KV cache unchanged.

#pragma once

#include "codegen/gpu/attention/ScoreFunction.h"

namespace lfc::codegen {

struct AttentionProblem {
  mlir::MemRefType q, k, v, out;
  float scale = 1;
  /// (query: i32, length of its sample: i32) -> (begin, end, ...), all signed. The query sees the
  /// keys [begin, end), but for those in a *hole*, of which each further pair of results is one.
  /// These may reach outside the sample. Which tiles are skipped, and which need no masking,
  /// follows from this function alone, in both passes.
  ScalarFunction mask;
  ScoreFunction score;
  float dropout = 0;
  /// Those of the attention that this one is a block of; 0 where there is no origin.
  int64_t wholeHeads = 0, wholeLength = 0;
  /// Whether the keys are a KV cache, and each sequence has an origin. Such an attention has no
  /// gradient.
  bool cached = false;
  /// As `Attention` in Artifact.fbs has them, but that there are no words without spans.
  int64_t spanWords = 0, longest = 0;
  bool hasGaps = false;

  int64_t batch() const { return q.getDimSize(0); }
  int64_t queries() const { return q.getDimSize(1); }
  int64_t keys() const { return k.getDimSize(1); }
  int64_t heads() const { return q.getDimSize(2); }
  int64_t kvHeads() const { return k.getDimSize(2); }
  /// The heads that share a KV head, under GQA.
  int64_t group() const { return heads() / kvHeads(); }
  int64_t keySize() const { return k.getDimSize(3); }
  int64_t valueSize() const { return v.getDimSize(3); }
  bool isBlock() const { return wholeLength != 0; }
  /// Of a sequence of the whole.
  int64_t length() const { return isBlock() ? wholeLength : queries(); }
  /// The mask's, and the gap.
  int64_t holes() const { return mask.resultCount() / 2 - 1 + (hasGaps ? 1 : 0); }

  /// q, k, v, [random], [origin], [spans], out, lse: what every kernel's arguments start with.
  /// `random` is a `RandomState` as 8 x i32. Artifact.fbs defines the others.
  llvm::SmallVector<mlir::MemRefType> operands() const;
};

struct AttentionGradProblem {
  AttentionProblem forward;
  mlir::MemRefType dOut, dq, dk, dv;

  /// The forward pass's, and then d_out, dq, dk, dv.
  llvm::SmallVector<mlir::MemRefType> operands() const;
};

/// Of an `exec.attention`, or the forward pass of an `exec.attention_grad`.
AttentionProblem attentionProblemOf(mlir::Operation *command);
AttentionGradProblem attentionGradProblemOf(mlir::Operation *command);
/// The views that `operands` describes, with null for one that is absent.
llvm::SmallVector<mlir::Value> attentionOperandsOf(mlir::Operation *command);

} // namespace lfc::codegen
