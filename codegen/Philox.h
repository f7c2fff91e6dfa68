#pragma once

#include "mlir/IR/Builders.h"

#include <array>

namespace lfc::codegen {

/// Philox4x32-10. The counter's words are all i32, or all vectors of i32; the key's are i32.
std::array<mlir::Value, 4> emitPhilox(mlir::OpBuilder &builder, mlir::Location location,
                                      std::array<mlir::Value, 4> counter,
                                      std::array<mlir::Value, 2> key);

/// The f32 in [0, 1) that a random word stands for, lane by lane.
mlir::Value emitUniform(mlir::OpBuilder &builder, mlir::Location location, mlir::Value word);

} // namespace lfc::codegen
