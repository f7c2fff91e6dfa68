#pragma once

#include "codegen/targets/Target.h"

#include "mlir/Pass/Pass.h"
#include "llvm/Support/Error.h"

namespace lfc::codegen {

/// Gives the target that the pass's option names.
using TargetFinder = std::function<llvm::Expected<Target>(const std::string &)>;

/// `assign-libraries`: marks the matmuls and attentions that the target's libraries cannot take as
/// `generated`, and gives each command the workspace that it needs. The module's `exec.fallbacks`
/// attribute then says, a sentence for each reason, what was generated and why.
std::unique_ptr<mlir::Pass> createAssignLibraries(TargetFinder findTarget,
                                                  bool deterministic = false);

} // namespace lfc::codegen
