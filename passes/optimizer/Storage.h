#pragma once

#include "dialects/dist/Mesh.h"
#include "dialects/exec/Exec.h"

namespace lfc::passes {

/// A large group's shards are multiples of this, so that its states can be read as matrices.
constexpr int64_t groupRowLength = 8192;

/// Looks up the stored form of a module's parameters.
class Storage {
public:
  explicit Storage(mlir::ModuleOp module);

  graph::ParameterOp parameter(mlir::FlatSymbolRefAttr name) const {
    return symbols.lookup<graph::ParameterOp>(name.getAttr());
  }
  graph::StateOp state(mlir::FlatSymbolRefAttr name) const {
    return symbols.lookup<graph::StateOp>(name.getAttr());
  }
  graph::GroupOp groupOf(graph::ParameterOp parameter) const {
    return symbols.lookup<graph::GroupOp>(parameter.getGroupAttr().getAttr());
  }
  /// In the order of their offsets.
  llvm::ArrayRef<graph::ParameterOp> membersOf(graph::GroupOp group) const {
    return members.at(group);
  }
  llvm::SmallVector<graph::GroupOp> groupsOn(int64_t pipelineRank) const;

  graph::StateOp optimizerState(graph::GroupOp group, llvm::StringRef name) const {
    return state(group.getOptimizerAttr().getAs<mlir::FlatSymbolRefAttr>(name));
  }
  /// The one state that has all of a packed group's.
  graph::StateOp wordsOf(graph::GroupOp group) const {
    return optimizerState(group, group.getOptimizerAttr().begin()->getName());
  }
  /// Whether its masters are bf16 weights, with corrections in those words.
  bool splitsMasters(graph::GroupOp group) const {
    return group.getPacked() && state(group.getMastersAttr()).getType().getElementType().isBF16();
  }
  mlir::Type gradientTypeOf(graph::GroupOp group) const {
    return state(group.getGradientsAttr()).getType().getElementType();
  }

  /// Over the mesh axes that the group's gradients are summed over, which also shard it.
  dist::ChannelAttr channelOf(graph::GroupOp group, llvm::StringRef carries) const {
    return mesh.channel(carries, mesh.axesOf(group.getSummed()));
  }

  /// The state behind an output, declared at its first use.
  graph::StateOp output(graph::GraphBuilder &builder, llvm::StringRef name, int64_t length = 1,
                        mlir::StringAttr per = nullptr);
  /// The state in which a rank sums a whole group's gradients over the micro-batches, likewise.
  graph::StateOp accumulatorOf(graph::GraphBuilder &builder, graph::GroupOp group);

  /// Writes what follows from a rank's masters: the copies that matmuls read.
  void writeCopies(graph::GroupOp group, graph::Tensor masters) const;

  /// Fails, with a diagnostic, if a parameter has no group yet.
  mlir::LogicalResult checkGrouped();

  const dist::Mesh mesh;

private:
  mlir::ModuleOp module;
  mlir::SymbolTable symbols;
  llvm::DenseMap<mlir::Operation *, llvm::SmallVector<graph::ParameterOp>> members;
};

/// Gives a group these states, each laid out as its masters are. Those of a packed group are one.
void declareOptimizerState(graph::GraphBuilder &builder, graph::GroupOp group,
                           llvm::ArrayRef<llvm::StringRef> names);

/// A flat tensor of `length` with these tensors at these increasing offsets, and zeros between.
graph::Tensor layFlat(graph::GraphBuilder &builder, int64_t length,
                      llvm::ArrayRef<std::pair<int64_t, graph::Tensor>> pieces);

/// Whether a step with this gradient norm and loss may change anything.
graph::Tensor isStepFinite(graph::Tensor norm, graph::Tensor loss);

/// Adds an empty task to the end of a pipeline rank's entry point, and moves `builder` into it.
mlir::func::FuncOp beginTaskIn(graph::GraphBuilder &builder, mlir::ModuleOp module,
                               llvm::StringRef entry, int64_t pipelineRank, llvm::StringRef name);

} // namespace lfc::passes
