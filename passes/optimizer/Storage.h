#pragma once

#include "dialects/exec/Exec.h"
#include "dialects/graph/GraphBuilder.h"

namespace lfc::passes {

/// A group's length is a multiple of this, so that its states can be read as matrices.
constexpr int64_t groupRowLength = 8192;

/// Looks up the stored form of a module's parameters.
class Storage {
public:
  explicit Storage(mlir::ModuleOp module) : module(module), symbols(module) {}

  graph::ParameterOp parameter(mlir::FlatSymbolRefAttr name) const {
    return symbols.lookup<graph::ParameterOp>(name.getAttr());
  }
  graph::StateOp state(mlir::FlatSymbolRefAttr name) const {
    return symbols.lookup<graph::StateOp>(name.getAttr());
  }
  graph::GroupOp groupOf(graph::ParameterOp parameter) const {
    return symbols.lookup<graph::GroupOp>(parameter.getGroupAttr().getAttr());
  }

  /// The scalar state behind an output, declared at its first use.
  graph::StateOp output(graph::GraphBuilder &builder, graph::OutputKind kind);

  /// Fails, with a diagnostic, if a parameter has no group yet.
  mlir::LogicalResult checkGrouped();

private:
  mlir::ModuleOp module;
  mlir::SymbolTable symbols;
};

/// Appends an invocation of `task` to the entry point `name`, declared at its first use.
void appendToEntry(mlir::ModuleOp module, llvm::StringRef name, mlir::func::FuncOp task,
                   llvm::ArrayRef<int64_t> microBatches = {0});

} // namespace lfc::passes
