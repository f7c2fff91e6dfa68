#pragma once

#include "codegen/targets/Target.h"

#include "mlir/Pass/Pass.h"
#include "llvm/Support/Error.h"

namespace lfc::codegen {

/// Gives the target that the pass's option names.
using TargetFinder = std::function<llvm::Expected<Target>(const std::string &)>;

/// `assign-libraries`: marks the matmuls and attentions that the target's libraries cannot take as
/// `generated`, marks what has a replacement, and gives each command the workspace that it needs.
/// The module's `exec.fallbacks` attribute then says, a sentence for each reason, what runs as a
/// plain kernel and why. The last two arguments are a recipe's.
std::unique_ptr<mlir::Pass> createAssignLibraries(TargetFinder findTarget,
                                                  bool deterministic = false,
                                                  const std::string &kernels = "auto");

} // namespace lfc::codegen
