#pragma once

#include "codegen/targets/Target.h"
#include "runtime/artifact/Artifact_generated.h"

#include "mlir/IR/BuiltinOps.h"

namespace lfc::codegen {

/// An artifact without code tells its memory and its costs, but cannot be loaded.
enum class Code { Compiled, LeftOut };

/// Compiles the kernels of a planned module, and returns the bytes of its artifact file.
/// `artifact` holds what the module does not say: the recipe, its settings and the model's config.
/// Failure comes with a diagnostic.
mlir::FailureOr<std::string> writeArtifact(mlir::ModuleOp program, const Target &target,
                                           schema::ArtifactT artifact, Code code = Code::Compiled);

} // namespace lfc::codegen
