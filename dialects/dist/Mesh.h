#pragma once

#include "dialects/dist/Dist.h"
#include "dialects/graph/Sharding.h"

namespace lfc::dist {

using graph::Axes, graph::Sharding, graph::unionOf, graph::without;

/// A module's `dist.mesh`, or that of a single rank where it has none.
class Mesh final : public graph::DeviceMesh {
public:
  /// `op` is the module, or anything in it.
  explicit Mesh(mlir::Operation *op);

  llvm::ArrayRef<int64_t> sizes() const;
  int64_t sizeOf(llvm::ArrayRef<int64_t> axes) const override;
  int64_t pipelineRanks() const { return sizes().front(); }
  /// All axes but the pipeline's: those that shardings may use.
  Axes stageAxes() const;

  Axes axesFor(llvm::StringRef name) const override;
  Sharding shardingFor(mlir::ArrayAttr names) const override;
  Axes attentionHeads() const override;
  Axes ring() const override;
  int64_t ringWindow() const;
  bool scatters() const;

  /// Null stands for no axes. A name that the mesh lacks becomes the number after its last axis.
  Axes axesOf(mlir::ArrayAttr names) const;
  mlir::ArrayAttr namesOf(llvm::ArrayRef<int64_t> axes) const;
  Sharding shardingOf(ShardingAttr attribute) const;
  ShardingAttr attributeOf(const Sharding &sharding) const;

  Sharding shardingOf(mlir::Value value) const override;
  void rememberSharding(mlir::Operation *op, mlir::Value operand) const override;
  Axes rememberedAxes(mlir::Operation *op, int64_t dimension) const override;
  void setShardings(mlir::Operation *op, llvm::ArrayRef<Sharding> shardings) const;
  graph::Shape localShape(llvm::ArrayRef<int64_t> global, const Sharding &sharding) const;

  ChannelAttr channel(llvm::StringRef carries, llvm::ArrayRef<int64_t> axes,
                      llvm::ArrayRef<int64_t> pipelineRanks = {}) const;
  /// The channel of all ranks.
  ChannelAttr everyone() const;

  // For local graphs.

  /// The ring deals tokens in `zigzag`, which is the default; nothing deals weights so.
  graph::Tensor slice(graph::Tensor whole, const Sharding &sharding) const override;
  graph::Tensor slice(graph::Tensor whole, const Sharding &sharding, const Axes &zigzag) const;
  /// The k-th of equal, consecutive parts along a dimension, for the rank at position k over
  /// `axes`.
  graph::Tensor block(graph::Tensor whole, int64_t dimension, llvm::ArrayRef<int64_t> axes) const;
  graph::Tensor position(graph::GraphBuilder &builder, llvm::ArrayRef<int64_t> axes) const override;
  graph::Tensor reduceScatter(graph::Tensor x, llvm::ArrayRef<int64_t> axes,
                              int64_t dimension) const override;
  graph::Tensor allGather(graph::Tensor x, llvm::ArrayRef<int64_t> axes,
                          int64_t dimension) const override;

private:
  mlir::MLIRContext *context;
  mutable MeshOp op;
};

/// A collective in a local graph. With a channel of one member it is the identity.
graph::Tensor collective(CollectiveKind kind, graph::Tensor x, ChannelAttr channel,
                         int64_t joined = 0, int64_t dealt = 0);
graph::Tensor permute(graph::Tensor x, ChannelAttr channel, llvm::ArrayRef<int64_t> sources);

} // namespace lfc::dist
