// What each of attention's kernels on tiles starts from.

#pragma once

#include "codegen/gpu/attention/AttentionFrame.h"
#include "codegen/tiles/attention/Tiling.h"

namespace lfc::codegen::tiles {

/// What a command says of its operands beyond their types.
struct OperandFacts {
  /// In bytes, of the addresses of the bf16 tensors.
  int64_t alignment = 16;
  /// The tokens that each count of the extent stands for; 0 if there is no extent.
  int64_t tokensPerCount = 0;
};

/// Its arguments are `operands`, an f32 workspace unless that is empty, and the extent if any.
class AttentionKernel {
public:
  AttentionKernel(const KernelSite &site, const llvm::Twine &suffix,
                  const AttentionProblem &problem, const OperandFacts &facts,
                  llvm::ArrayRef<mlir::MemRefType> operands, int64_t workspaceFloats,
                  int64_t blocks, int64_t warps);

  AttentionFrame frameOf(Expr batch) { return {tiles, problem, arguments, batch, tokens}; }
  /// One head of a [batch, sequence, heads, size] argument from an i32 row on, up to the extent.
  GlobalTile rowsOf(mlir::Value array, mlir::MemRefType type, Expr batch, Expr head, Expr row,
                    Expr column = 0);
  /// A dense f32 tensor at the start of the workspace, whose last two dimensions are the tile's.
  GlobalTile workspaceTile(llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<Expr> origin);

  TileBuilder tiles;
  const AttentionProblem &problem;
  const AttentionArguments arguments;
  /// The operands after those of the forward pass.
  llvm::SmallVector<mlir::Value> others;
  mlir::Value workspace;

private:
  int64_t alignment;
  std::optional<Expr> tokens;
};

/// A sweep's `typicalRows` and `otherRegisters`.
int64_t typicalRowsOf(const AttentionProblem &problem);
int64_t otherRegistersOf(const AttentionProblem &problem);

} // namespace lfc::codegen::tiles
