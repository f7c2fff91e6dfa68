// How tensor-core kernels stand in for commands. Each family of kernels has one `Replacer`, which
// codegen/artifact/Replacers.cpp lists.

#pragma once

#include "codegen/gpu/GpuKernel.h"

namespace lfc::codegen {

/// A matmul, an attention or an `exec.replaceable`, and what its kernels must respect.
struct ReplacementRequest {
  mlir::Operation *command;
  const GpuDescription &gpu;
  bool deterministic = false;
  /// Whether the runtime times the tile choices. If not, only the first is emitted.
  bool isTimed = false;
};

struct Offer {
  /// Why the kernels cannot take the command, as a clause for the user; empty if they can.
  std::string obstacle;
  /// For any tile choice. It may hold anything when the first kernel starts.
  int64_t workspaceBytes = 0;
  /// For the cost model: what the kernels read and write beyond each operand once, as through the
  /// workspace; and their share of the commands' FLOPs.
  int64_t extraBytes = 0;
  double flopShare = 1;
};

struct KernelCall {
  GpuKernel kernel;
  /// Operands of the command, or of those that it wraps; the workspace is one. Nulls are skipped.
  llvm::SmallVector<mlir::Value> arguments;
  /// Whether one more argument follows: an i32 with the value of `graph::extentOf(command)`.
  bool takesExtent = false;
};

/// Kernels to run in order.
using TileChoice = llvm::SmallVector<KernelCall, 2>;

/// Commands that differ only in where their operands lie share kernels, so these functions may go
/// by attributes, types, which operands are the same value or overlap and how, which are internal,
/// and whether each starts at a multiple of 16 bytes.
struct Replacer {
  /// Nothing for a command of another family.
  std::optional<Offer> (*offer)(const ReplacementRequest &);
  /// The best guess comes first. Each kernel's name is `site.name` and a suffix.
  llvm::SmallVector<TileChoice, 1> (*emit)(const KernelSite &site, const ReplacementRequest &);
  /// Optional. The range of the floats in an operand on which the kernels are compared with the
  /// commands at load, where -1 to 1 makes no sense.
  std::optional<std::pair<float, float>> (*rangeOf)(mlir::Operation *command,
                                                    mlir::Value operand) = nullptr;
};

} // namespace lfc::codegen
