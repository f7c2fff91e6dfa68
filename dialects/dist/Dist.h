#pragma once

#include "dialects/graph/Graph.h"

#include "dialects/dist/DistDialect.h.inc"
#include "dialects/dist/DistEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/dist/DistAttrs.h.inc"
#define GET_OP_CLASSES
#include "dialects/dist/DistOps.h.inc"

namespace lfc::dist {

// The attributes that the dialect's description explains.
constexpr llvm::StringLiteral shardingsKey = "dist.shardings";
constexpr llvm::StringLiteral blockOfKey = "dist.block_of";
constexpr llvm::StringLiteral stageKey = "dist.stage";
constexpr llvm::StringLiteral partsKey = "dist.parts";
/// On a task that finishes its step's sums, and so must run even with no tokens.
constexpr llvm::StringLiteral closesKey = "dist.closes";
constexpr llvm::StringLiteral secondStageKey = "dist.second_stage";
constexpr llvm::StringLiteral secondPartsKey = "dist.second_parts";
constexpr llvm::StringLiteral leadKey = "dist.lead";
/// On a module that has been cut: the count of layers of each stage.
constexpr llvm::StringLiteral layersKey = "dist.layers";

inline bool joins(CollectiveKind kind) {
  return kind == CollectiveKind::AllGather || kind == CollectiveKind::AllToAll;
}
inline bool deals(CollectiveKind kind) {
  return kind == CollectiveKind::ReduceScatter || kind == CollectiveKind::AllToAll;
}
inline bool sums(CollectiveKind kind) {
  return kind == CollectiveKind::AllReduce || kind == CollectiveKind::ReduceScatter;
}

inline bool isRouted(CollectiveKind kind) {
  return kind == CollectiveKind::ToExperts || kind == CollectiveKind::FromExperts;
}

inline bool isHandover(CollectiveKind kind) {
  return kind == CollectiveKind::ToOwners || kind == CollectiveKind::FromOwners;
}

/// What a collective makes of a local shape, whose dealt dimension `members` must divide.
graph::Shape shapeAfter(CollectiveKind kind, int64_t members, llvm::ArrayRef<int64_t> shape,
                        int64_t joined, int64_t dealt);

/// Checks a collective's local shapes, whether of tensors or of views of memory.
mlir::LogicalResult verifyCollective(mlir::Operation *op, CollectiveKind kind, ChannelAttr channel,
                                     std::optional<llvm::ArrayRef<int64_t>> sources,
                                     llvm::ArrayRef<int64_t> input, llvm::ArrayRef<int64_t> result,
                                     int64_t joined, int64_t dealt);
/// And those of an exchange.
mlir::LogicalResult verifyExchange(mlir::Operation *op, CollectiveKind kind, ChannelAttr channel,
                                   mlir::Value source, mlir::Value target, mlir::Value routes);
/// And those of a handover. `ownership` may be null, which is an error.
mlir::LogicalResult verifyHandover(mlir::Operation *op, CollectiveKind kind, ChannelAttr channel,
                                   mlir::Value source, mlir::Value target, OwnershipAttr ownership);

} // namespace lfc::dist
