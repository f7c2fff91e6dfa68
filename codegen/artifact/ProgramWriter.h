#pragma once

#include "codegen/artifact/KernelLibrary.h"
#include "dialects/dist/Mesh.h"
#include "runtime/artifact/Artifact_generated.h"

namespace lfc::codegen {

template <typename Table>
Table &append(std::vector<std::unique_ptr<Table>> &tables) {
  return *tables.emplace_back(std::make_unique<Table>());
}

template <typename Numbers>
std::vector<uint32_t> narrowed(const Numbers &numbers) {
  return {numbers.begin(), numbers.end()};
}

/// Adds a program for each pipeline rank to `artifact`, with the channels, the locations and the
/// FLOPs that follow from them. Unless it `isToRun`, replacements have only their costs.
void writePrograms(mlir::ModuleOp module, KernelLibrary &kernels, schema::ArtifactT &artifact,
                   bool isToRun);

/// On what to compare a command's replacement with it. `offsetOf` places an operand, and
/// `extentOffset` the input with the command's extent, if it has one.
schema::TrialT trialOf(mlir::Operation *command, const Replacer &replacer,
                       const mlir::SymbolTable &symbols,
                       llvm::function_ref<uint64_t(mlir::Value)> offsetOf,
                       std::optional<uint64_t> extentOffset);

/// Adds the sizes, the rings, the peak and the entries' held bytes to `record`, which has its tasks
/// and entries already. `commandNumbers` has each command's place in its task there.
void writeMemory(const exec::Program &program, const mlir::SymbolTable &symbols,
                 const llvm::DenseMap<mlir::Operation *, uint32_t> &commandNumbers,
                 llvm::function_ref<uint32_t(mlir::Location)> locationNumber,
                 schema::ProgramT &record);

schema::ElementType elementTypeOf(mlir::ShapedType type);

/// Its place in the artifact's list, to which it is added at its first use; -1 for null.
int32_t extentNumber(graph::ExtentAttr extent, schema::ArtifactT &artifact);

} // namespace lfc::codegen
