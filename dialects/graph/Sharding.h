// How an op can be shared among ranks.
//
// An op's rule is like an einsum. The op has *factors*, and each dimension of an operand or a
// result is a product of some. Give each factor some mesh axes, and every tensor's sharding
// follows:
//
//     matmul   [b, s, k] x [n, k] -> [b, s, n]     b: dp, k: tp
//              [dp, -, tp] x [-, tp] -> [dp, -, -], unreduced over tp
//
// A result that lacks a factor is a sum over it, so it is unfinished over that factor's axes. That
// is the only source of sums: of gradients over replicas, of row-parallel matmuls, of a shared KV
// head's gradient. Propagation chooses the axes, and the verifier checks them, from the rule alone.

#pragma once

#include "dialects/graph/GraphBuilder.h"

namespace lfc::graph {

/// Axes, by their place in the mesh.
using Axes = llvm::SmallVector<int64_t, 4>;

/// These two return sorted sets.
Axes unionOf(llvm::ArrayRef<int64_t> first, llvm::ArrayRef<int64_t> second);
Axes without(llvm::ArrayRef<int64_t> axes, llvm::ArrayRef<int64_t> removed);

/// `ShardingAttr`, in a form to compute with.
struct Sharding {
  llvm::SmallVector<Axes, 4> dimensions;
  Axes unreduced; ///< sorted

  /// Every rank has the whole tensor.
  static Sharding replicated(size_t rank) { return {llvm::SmallVector<Axes, 4>(rank), {}}; }
  /// The axes that cut any dimension, sorted.
  Axes cutting() const;

  bool operator==(const Sharding &) const = default;
};

/// What an op's rules may ask of the mesh of ranks. `dist::Mesh` answers.
class DeviceMesh {
public:
  virtual ~DeviceMesh() = default;

  virtual int64_t sizeOf(llvm::ArrayRef<int64_t> axes) const = 0;
  /// What cuts a dimension of this name. Of a merged one, `heads+kv_heads`, any part will tell.
  virtual Axes axesFor(llvm::StringRef name) const = 0;
  /// For dimensions with these names. An axis goes to the first that asks for it.
  virtual Sharding shardingFor(mlir::ArrayAttr names) const = 0;
  virtual Axes attentionHeads() const = 0;
  /// The ring's axes. To deal in zigzag over each in turn is to do so over all at once.
  virtual Axes ring() const = 0;

  /// Of a value in a global graph.
  virtual Sharding shardingOf(mlir::Value value) const = 0;
  /// Lets `op` remember, in the local graph, how one of its operands was sharded.
  virtual void rememberSharding(mlir::Operation *op, mlir::Value operand) const = 0;
  /// The axes that cut a dimension of that operand.
  virtual Axes rememberedAxes(mlir::Operation *op, int64_t dimension) const = 0;

  // For local graphs.

  /// This rank's part of `whole`, whose dimensions are cut as `sharding` says.
  virtual Tensor slice(Tensor whole, const Sharding &sharding) const = 0;
  /// This rank's row-major position over `axes`, as an i32 scalar.
  virtual Tensor position(GraphBuilder &builder, llvm::ArrayRef<int64_t> axes) const = 0;
  /// Joins the activations of the ranks along `axes`.
  virtual Tensor allGather(Tensor x, llvm::ArrayRef<int64_t> axes, int64_t dimension) const = 0;
  /// Its transpose: this rank's part of the sum.
  virtual Tensor reduceScatter(Tensor x, llvm::ArrayRef<int64_t> axes, int64_t dimension) const = 0;
};

/// A dimension's factors, the outermost first. An inner one can be cut only where each rank has a
/// single element of those before it. A dimension with none stays whole.
using DimMapping = llvm::SmallVector<unsigned, 2>;

struct TensorMapping {
  llvm::SmallVector<DimMapping, 4> dimensions;
  /// An operand that is added to the first result, and so must be as unfinished as that.
  bool isAddend = false;
  /// A result whose sums the op finishes itself.
  bool isFinished = false;
  /// For a result of an op that imposes a sharding: the operand whose own it should go back to.
  std::optional<unsigned> returnsTo;
  /// An operand that only multiplies the others, and so is finished even where they are not.
  bool isCoefficient = false;
};

struct ShardingRule {
  struct Factor {
    int64_t size = 1;
    /// The axes that it must have: none, for one that cannot be cut.
    std::optional<Axes> fixed;
  };

  /// The op's own rule.
  ShardingRule(ShardingRuleOpInterface op, const DeviceMesh &mesh) : mesh(mesh) {
    op.populateShardingRule(*this);
  }

  DimMapping factor(int64_t size, std::optional<Axes> fixed = std::nullopt);
  /// A new factor for each dimension of `value`.
  TensorMapping freely(mlir::Value value, const std::optional<Axes> &fixed = std::nullopt);
  TensorMapping wholly(mlir::Value value) { return freely(value, Axes()); }
  /// For GQA: the query, the key, and [batch, heads, sequence].
  std::array<TensorMapping, 3> groupedHeads(mlir::Value query, mlir::Value key);
  /// For an op whose queries each read any keys: those two dimensions. Ranks may share the queries
  /// in any way. No reshard undoes a ring's zigzag, so on a ring the op gathers the keys itself.
  std::array<DimMapping, 2> queriesAndKeys(int64_t queries);
  /// For a look-up: the table, the ids, and the rows that they find.
  std::array<TensorMapping, 3> lookUp(mlir::Value table, mlir::Value ids);

  const DeviceMesh &mesh;
  llvm::SmallVector<Factor> factors;
  llvm::SmallVector<TensorMapping, 3> operands, results;
  /// The op commutes with sums: if all operands are unfinished alike, so are the results.
  bool isLinear = false;
  /// Its sums are as large as the residual stream, and worth finishing in parts.
  bool scatters = false;
};

} // namespace lfc::graph
