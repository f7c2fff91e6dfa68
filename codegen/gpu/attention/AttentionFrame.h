// Where one sequence's queries and keys lie in the whole attention, and what follows from that: the
// mask, the score function's arguments, and dropout's numbers. Heads, queries and keys are i32.

#pragma once

#include "codegen/gpu/attention/AttentionProblem.h"
#include "codegen/gpu/attention/Visibility.h"

namespace lfc::codegen {

/// A kernel's arguments of `AttentionProblem::operands`. Those that are absent are null.
struct AttentionArguments {
  AttentionArguments(KernelBuilder &kernel, const AttentionProblem &problem);

  mlir::Value q, k, v, random, origin, spans, out, lse;
};

class AttentionFrame {
public:
  /// With `rows`, only so many of the queries and of the keys exist.
  AttentionFrame(KernelBuilder &kernel, const AttentionProblem &problem,
                 const AttentionArguments &arguments, Expr batch,
                 std::optional<Expr> rows = std::nullopt);

  /// A query past the last is taken for the last, here and below.
  Sight sightOf(Expr query) const;
  /// Of `count` queries. Each warp's `lanes` work it out together.
  Reach reachOf(Expr firstQuery, int64_t count, int64_t lanes) const;

  /// The score function's, for `score`. `sight` is the query's, and may be null if no position is
  /// read.
  Exprs scoreArguments(Expr score, Expr head, const Sight *sight, Expr key) const;

  /// Bit n says whether dropout keeps the n-th of `count` keys from `firstKey`; higher bits are
  /// arbitrary. Both are multiples of 4, which is one draw of Philox, and `count` is at most 32.
  Expr keptBits(Expr head, Expr query, Expr firstKey, int64_t count) const;

  /// Where a query's entry lies in lse.
  Expr lseIndex(Expr head, Expr query) const;

  const Expr batch, queries, keys;

private:
  Expr word(int64_t number) const { return toWord(kernel.constant(number)); }
  /// The query's place in its sequence of the whole.
  Expr tokenOf(Expr query) const { return min(query, queries - 1) + origin.query; }
  Expr spanWord(Expr token, int64_t number) const;
  /// The index of the query's score with key 0, in the tensor that dropout numbers.
  Expr firstElementOf(Expr head, Expr query) const;
  /// One draw's four bits.
  Expr drawKeptBits(Expr counter) const;

  KernelBuilder &kernel;
  const AttentionProblem &problem;
  mlir::Value spans;
  /// The first words of the `RandomState`.
  Exprs random;
  /// Where the tensors begin in the whole attention. Without an origin these zeros fold away.
  struct {
    Expr sequence, head, query, key;
  } origin;
};

} // namespace lfc::codegen
